"""The peer: Strands Agents on llama-server."""

import asyncio
import json
import os
import urllib.request
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from benchmarks.peer import DIRECT, launch
from benchmarks.plan import MAX_CYCLES


class Strands:
    """Strands is imported only once the server is starting, so that the two overlap."""

    def __init__(self, plan, tools, url):
        from strands.models.llamacpp import LlamaCppModel

        params = {"temperature": 0, "max_tokens": plan.max_tokens}
        self.model = LlamaCppModel(url, timeout=3600, params=params)
        self.plan, self.url, self.agents = plan, url, {}
        self.tools = [agent_tool(tool) for tool in tools]
        limit = plan.tuning.background_limit
        self.background = asyncio.Semaphore(limit) if limit else nullcontext()

    def agent(self, conversation):
        from strands import Agent

        if conversation not in self.agents:
            options = {}
            if self.plan.tuning.window:
                options["conversation_manager"] = window(*self.plan.tuning.window)
            self.agents[conversation] = Agent(
                self.model, tools=self.tools, callback_handler=None, **options
            )
        return self.agents[conversation]

    async def ask(self, conversation, prompt, background):
        from strands.types.exceptions import MaxTokensReachedException

        agent = self.agent(conversation)
        try:
            async with self.background if background else nullcontext():
                result = await agent.invoke_async(prompt, limits={"turns": MAX_CYCLES})
        except MaxTokensReachedException:
            return "".join(block.get("text", "") for block in agent.messages[-1]["content"]), True
        return str(result) if result.stop_reason == "end_turn" else "", False

    def set_history(self, conversation, history):
        messages = self.agent(conversation).messages
        messages.clear()

        def add(role, **block):
            messages.append({"role": role, "content": [block]})

        for turn in history:
            add("user", text=turn.prompt)
            for (name, arguments), text in turn.calls:
                use = {"toolUseId": f"call_{len(messages)}"}
                add("assistant", toolUse=use | {"name": name, "input": arguments})
                add("user", toolResult=use | {"status": "success", "content": [{"text": text}]})
            add("assistant", text=turn.answer)

    async def idle(self, seconds):
        """Neither Strands nor llama-server does anything between prompts, so nothing is slept."""

    def totals(self):
        with DIRECT.open(f"{self.url}/metrics") as page:
            lines = page.read().decode().splitlines()
        values = dict(line.rsplit(" ", 1) for line in lines if line.startswith("llamacpp:"))
        names = ("llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total")
        return tuple(int(float(values[name])) for name in names)

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with DIRECT.open(urllib.request.Request(self.url + path, data)) as response:
            return json.load(response)

    def slot_file(self):
        """Saved state loads only in a server with the same number of slots."""
        return f"{len(self.request('/slots'))}-slots.bin"

    def slot(self, number, action):
        self.request(f"/slots/{number}?action={action}", {"filename": self.slot_file()})

    def save_used_slot(self):
        used = max(self.request("/slots"), key=lambda slot: slot.get("n_prompt_tokens", 0))
        self.slot(used["id"], "save")

    def warm_slots(self, folder):
        """Leave the server as long service would: with the tools read in each slot that it needs.

        Loading the saved state only spares the benchmark the untimed minutes of reading them.
        """
        specs = self.agent("warm-up").tool_registry.get_all_tool_specs()
        concurrent = self.plan.at_once or self.plan.background
        for number in range(len(self.request("/slots")) if concurrent else 1):
            if saved := (folder / self.slot_file()).exists():
                self.slot(number, "restore")
            messages = [{"role": "user", "content": [{"text": f"Say {number}."}]}]
            body = self.model._format_request(messages, specs, None)
            body |= {"id_slot": number, "max_tokens": 1, "stream": False}
            self.request("/v1/chat/completions", body)
            if concurrent and not saved:
                self.slot(number, "save")


def agent_tool(tool):
    from strands.tools import PythonAgentTool

    def run(use, **_):
        try:
            status, text = "success", tool.function(**use["input"])
        except Exception as error:  # Worded as Strands' own decorator words it.
            status, text = "error", f"Error: {error}"
        return {"toolUseId": use["toolUseId"], "status": status, "content": [{"text": text}]}

    spec = {"name": tool.name, "description": tool.description}
    return PythonAgentTool(tool.name, spec | {"inputSchema": {"json": tool.schema}}, run)


def window(low, high):
    from strands.agent.conversation_manager import SlidingWindowConversationManager

    class RareCuts(SlidingWindowConversationManager):
        def apply_management(self, agent, **options):
            if len(agent.messages) > high:
                self.reduce_context(agent)

    return RareCuts(window_size=low)


@asynccontextmanager
async def open_side(plan, tools):
    folder = Path(os.environ["LOOPL_CACHE"])  # Each side keeps there what outlasts a process.
    flags = ["--threads", str(plan.threads), "--ctx-size", str(plan.context), "--metrics"]
    flags += ["--offline", "--slot-save-path", folder, *plan.tuning.flags]
    with launch(Path(plan.gguf), flags, **plan.tuning.environment) as server:
        side = Strands(plan, tools, server.url)
        side.agent((plan.warm_up or plan.prompts)[0].conversation)
        server.wait_until_ready()
        cold = not any(folder.iterdir())
        if plan.warm_up:
            side.warm_slots(folder)
        elif plan.tuning.restore_slot and not cold:
            side.slot(0, "restore")
        yield side
        if cold and not plan.warm_up:
            side.save_used_slot()
        await side.model.client.aclose()
