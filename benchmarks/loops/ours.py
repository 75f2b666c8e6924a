import asyncio

from benchmarks.loops import arguments, echo, names
from loopl_actors import Agent, Prompt, ToolUse, tool
from loopl_actors.testing import ScriptedModel


async def last_event(agent):
    return [event async for event in agent.stream_async("Go")][-1]


INTERFACES = {
    "messages": lambda agent: agent.supervisor.ask(Prompt("Go")).result,
    "call": lambda agent, **options: agent("Go", **options),
    "stream": lambda agent: list(agent.stream("Go"))[-1].result,
    "asyncio": lambda agent: asyncio.run(last_event(agent)).result,
}


def prepare(cycles, tools=1, store=None, interface="call"):
    numbers = arguments(cycles)
    model = ScriptedModel(
        lambda request: ToolUse("echo", {"n": n}) if (n := next(numbers)) else "Done", 10**6
    )
    agent = Agent(model, tools=[tool(echo, name=name) for name in names(tools)], store=store)

    def run(**options):
        messages = INTERFACES[interface](agent, **options).messages
        return sum(result.status == "success" for m in messages for result in m.tool_results)

    run.close = agent.shutdown
    return run
