"""Our side: an `Agent` on a `LocalModel`, with nothing tuned."""

from contextlib import asynccontextmanager

from benchmarks.plan import MAX_CYCLES
from loopl_actors import Agent, Budget, LocalModel, MaxTokensReachedError, Tool


class Ours:
    def __init__(self, agent, model):
        self.agent, self.model = agent, model

    async def ask(self, conversation, prompt):
        budget = Budget(max_iterations=MAX_CYCLES)
        try:
            result = await self.agent.invoke_async(prompt, conversation=conversation, budget=budget)
        except MaxTokensReachedError as error:
            return error.result.text, True
        return result.text if result.outcome == "answered" else "", False

    def totals(self):
        stats = self.model.stats()
        return stats.prefilled_tokens, stats.generated_tokens


@asynccontextmanager
async def open_side(plan, tools):
    model = LocalModel(
        plan.gguf,
        context_length=plan.context,
        max_tokens=plan.max_tokens,
        temperature=0,
        threads=plan.threads,
    )
    offered = [Tool(tool.name, tool.description, tool.schema, tool.function) for tool in tools]
    async with Agent(model, tools=offered, store="agent.db" if plan.durable else None) as agent:
        yield Ours(agent, model)
