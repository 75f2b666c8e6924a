"""What the loop itself costs, with a model that answers at once."""

import asyncio
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from loopl_actors import Agent, Prompt, ToolUse, tool
from loopl_actors.testing import ScriptedModel


def echo(n: int) -> int:
    """Give the number back."""
    return n


def stepping(cycles, stamps=None, context_length=2048):
    """A model that calls `echo` this many times, and then answers."""
    count = itertools.count(1)

    def script(request):
        if stamps is not None:
            stamps.append(time.perf_counter())
        return ToolUse("echo", {"n": n}) if (n := next(count)) <= cycles else "Done"

    return ScriptedModel(script, context_length)


async def _drain(agent):
    async for _ in agent.stream_async("Go"):
        pass


INTERFACES = {
    "messages": lambda agent: agent.supervisor.ask(Prompt("Go")),
    "`Agent`": lambda agent: agent("Go"),
    "`Agent.stream`": lambda agent: list(agent.stream("Go")),
    "asyncio": lambda agent: asyncio.run(_drain(agent)),
}


def ours(cycles, call=INTERFACES["`Agent`"], spare_tools=0, on_disk=False):
    spare = [tool(echo, name=f"spare_{n}") for n in range(spare_tools)]
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "agent.db") if on_disk else None
        with Agent(stepping(cycles, None, 10**6), tools=[echo, *spare], store=store) as agent:
            started = time.perf_counter()
            call(agent)
            seconds = time.perf_counter() - started
            assert agent.runs()[0].result.metrics.tool_calls == cycles
    return seconds


def strands(cycles, spare_tools=0):
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    import strands

    count = itertools.count(1)

    class Instant(strands.models.Model):
        get_config = update_config = structured_output = lambda self, *a, **k: {}

        async def stream(self, *arguments, **keywords):
            calls = (n := next(count)) <= cycles
            start = {"toolUse": {"name": "echo", "toolUseId": f"call_{n}"}} if calls else {}
            delta = {"toolUse": {"input": json.dumps({"n": n})}} if calls else {"text": "Done"}
            yield {"messageStart": {"role": "assistant"}}
            yield {"contentBlockStart": {"start": start}}
            yield {"contentBlockDelta": {"delta": delta}}
            yield {"contentBlockStop": {}}
            yield {"messageStop": {"stopReason": "tool_use" if calls else "end_turn"}}

    names = ["echo", *(f"spare_{n}" for n in range(spare_tools))]
    tools = [strands.tool(name=name)(echo) for name in names]
    agent = strands.Agent(model=Instant(), tools=tools, callback_handler=None)
    started = time.perf_counter()
    result = agent("Go")
    seconds = time.perf_counter() - started
    assert result.metrics.tool_metrics["echo"].success_count == cycles
    return seconds


def drift(cycles):
    """The time of a long run's last tenth, over that of its second."""
    stamps, tenth = [], cycles // 10
    with Agent(stepping(cycles, stamps), tools=[echo]) as agent:
        agent("Go")
    return (stamps[-1] - stamps[-1 - tenth]) / (stamps[2 * tenth] - stamps[tenth])


def report(scale=1.0):
    def row(name, measure, **options):
        times = [statistics.median(measure(n, **options) for _ in range(5)) / n for n in (20, 200)]
        return f"| {name} | " + " | ".join(f"{1000 * each:.2f}" for each in times) + " |"

    rows = [row(name, ours, call=call) for name, call in INTERFACES.items()]
    rows += [
        row("`Agent`, with a store file", ours, on_disk=True),
        row("`Agent`, with 200 tools", ours, spare_tools=199),
        row("Strands", strands),
        row("Strands, with 200 tools", strands, spare_tools=199),
    ]
    cycles = max(int(10_000 * scale), 100)
    drifts = sorted(drift(cycles) for _ in range(5))
    return "\n".join(
        [
            "| Milliseconds a tool cycle, median of 5 | run of 20 | run of 200 |",
            "|---|---:|---:|",
            *rows,
            "",
            f"In one run of {cycles:,} cycles in a 2,048-token context, the last tenth took "
            f"{drifts[2]:.2f} times as long as the second (median of 5 runs; from {drifts[0]:.2f} "
            f"to {drifts[-1]:.2f}).",
        ]
    )
