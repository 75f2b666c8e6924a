"""The peer: Strands Agents on llama-server."""

import json
import urllib.request
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.peer import DIRECT, launch
from benchmarks.plan import MAX_CYCLES

SLOT_FILE = "slot.bin"


class Strands:
    """Strands is imported only once the server is starting, so that the two overlap."""

    def __init__(self, plan, tools, url):
        from strands.models.llamacpp import LlamaCppModel

        params = {"temperature": 0, "max_tokens": plan.max_tokens}
        self.model = LlamaCppModel(url, timeout=3600, params=params)
        self.plan, self.url, self.agents = plan, url, {}
        self.tools = [agent_tool(tool) for tool in tools]

    def agent(self, conversation):
        from strands import Agent
        from strands.session import FileSessionManager

        if conversation not in self.agents:
            options = {}
            if self.plan.durable:
                options["session_manager"] = FileSessionManager(conversation, "sessions")
            if self.plan.tuning.window:
                options["conversation_manager"] = window(*self.plan.tuning.window)
            self.agents[conversation] = Agent(
                self.model, tools=self.tools, callback_handler=None, **options
            )
        return self.agents[conversation]

    async def ask(self, conversation, prompt):
        from strands.types.exceptions import MaxTokensReachedException

        agent = self.agent(conversation)
        try:
            result = await agent.invoke_async(prompt, limits={"turns": MAX_CYCLES})
        except MaxTokensReachedException:
            return "".join(block.get("text", "") for block in agent.messages[-1]["content"]), True
        return str(result) if result.stop_reason == "end_turn" else "", False

    def totals(self):
        with DIRECT.open(f"{self.url}/metrics") as page:
            lines = page.read().decode().splitlines()
        values = dict(line.rsplit(" ", 1) for line in lines if line.startswith("llamacpp:"))
        names = ("llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total")
        return tuple(int(float(values[name])) for name in names)

    def slot(self, action):
        body = json.dumps({"filename": SLOT_FILE}).encode()
        DIRECT.open(urllib.request.Request(f"{self.url}/slots/0?action={action}", body)).close()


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
    flags = ["--threads", str(plan.threads), "--ctx-size", str(plan.context), "--metrics"]
    flags += plan.tuning.flags
    if plan.tuning.save_slot:
        flags += ["--slot-save-path", "."]
    with launch(Path(plan.gguf), flags, **plan.tuning.environment) as server:
        side = Strands(plan, tools, server.url)
        side.agent((plan.warm_up or plan.prompts)[0][0])
        server.wait_until_ready()
        if Path(SLOT_FILE).exists():
            side.slot("restore")
        yield side
        if plan.tuning.save_slot:
            side.slot("save")
        await side.model.client.aclose()
