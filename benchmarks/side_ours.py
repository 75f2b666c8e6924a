"""Our side: an `Agent` on a `LocalModel`, with a store file and nothing tuned."""

import asyncio
from contextlib import asynccontextmanager

from benchmarks.plan import MAX_CYCLES
from loopl_actors import Agent, AgentConfig, Budget, LocalModel, MaxTokensReachedError, Tool
from loopl_actors.protocol.content import Message, ToolResult, ToolUse


class Ours:
    def __init__(self, agent, model):
        self.agent, self.model = agent, model

    async def ask(self, conversation, prompt, background):
        budget = Budget(max_iterations=MAX_CYCLES)
        options = {"budget": budget, "priority": "background" if background else "interactive"}
        try:
            result = await self.agent.invoke_async(prompt, conversation=conversation, **options)
        except MaxTokensReachedError as error:
            return error.result.text, True
        return result.text if result.outcome == "answered" else "", False

    def set_history(self, conversation, history):
        messages = []
        for turn in history:
            messages.append(Message("user", turn.prompt))
            for call, result in turn.calls:
                messages.append(Message("assistant", [use := ToolUse(*call)]))
                messages.append(Message("user", [ToolResult(use.id, result)]))
            messages.append(Message("assistant", turn.answer))
        self.agent.replace_messages(conversation, messages)

    async def idle(self, seconds):
        await asyncio.sleep(seconds)

    def totals(self):
        stats = self.model.stats()
        return stats.prefilled_tokens, stats.generated_tokens


@asynccontextmanager
async def open_side(plan, tools):
    settings = {"context_length": plan.context, "max_tokens": plan.max_tokens, "temperature": 0}
    model = LocalModel(plan.gguf, **{"threads": plan.threads, **settings, **plan.options})
    offered = [Tool(tool.name, tool.description, tool.schema, tool.function) for tool in tools]
    config = AgentConfig(tool_search=False)  # The peers are shown every tool.
    async with Agent(model, tools=offered, store="agent.db", config=config) as agent:
        yield Ours(agent, model)
