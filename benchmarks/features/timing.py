"""A figure is the median processor time of one run, from sending it to holding its result.

That of `Agent.connect` covers both sides. That of a command is from one try.
"""

import asyncio
import contextlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.features.cases import ANSWER, CASES, Heard, messages
from benchmarks.measure import ENVIRONMENT
from benchmarks.report import table
from loopl_actors import Agent, Deliver, Prompt, Schedule, ToolUse, events
from tests.support.mock_api import MockAPI, Ollama

WAYS = "Messages", "`Agent`", "asyncio", "`Agent.connect`", "`loopl send`", "`loopl run`"
RUNS = 15
TEXT = "Set the light of room 7, and look up w3 w50 w700."


def by_messages(agent, ticks, **options):
    heard = ticks or Heard()
    command = Schedule(TEXT, at=0, **options) if ticks else Prompt(TEXT, reply_to=heard, **options)
    agent.supervisor.tell(command)
    while isinstance(event := heard.take(), events.ResultNeeded):
        agent.supervisor.tell(Deliver(event.tool_use_id, "That one."))
    return event.result


def blocking(agent, ticks, **options):
    if ticks:
        agent.schedule(TEXT, at=0, **options)
        return ticks.take().result
    for event in agent.stream(TEXT, **options):
        if isinstance(event, events.ResultNeeded):
            agent.deliver(event.tool_use_id, "That one.")
    return event.result


async def awaiting(agent, ticks, **options):
    if ticks:
        return await asyncio.to_thread(blocking, agent, ticks, **options)
    async for event in agent.stream_async(TEXT, **options):
        if isinstance(event, events.ResultNeeded):
            await asyncio.to_thread(agent.deliver, event.tool_use_id, "That one.")
    return event.result


def median_ms(case, size, agent, send, runs):
    """Every run starts from the same window. The first one warms up, and does not count."""
    window, options, costs = messages(case.window(size)), {"images": case.pictures(size)}, []
    if ticks := Heard() if case.scheduled else None:
        agent.subscribe(ticks, "default")
    for _ in range(runs + 1):
        agent.replace_messages("default", window)
        if ticks:
            options["schedule_id"] = f"once-{time.monotonic_ns()}"
        began = time.process_time()
        result = send(agent, ticks, **options)
        costs.append(time.process_time() - began)
        (called,) = (each for message in result.messages for each in message.tool_results)
        assert called.status == "success" and result.text.startswith(ANSWER), result
    if ticks:
        agent.unsubscribe(ticks)
    return statistics.median(costs[1:]) * 1000


class Server(MockAPI):
    """The command line takes no scripted model, so this plays one as Ollama."""

    def __init__(self, case, size):
        super().__init__()
        self._case, self._size = case, size

    async def answer(self, body):
        reply = self._case.reply(self._size, body["messages"][-1]["role"] == "tool")
        if isinstance(reply, ToolUse):
            return Ollama.call(reply.name, reply.input)
        return Ollama.say(*reply)


def command_ms(store, *arguments):
    """The whole process of a `loopl` command, from its start to its exit."""
    command = [Path(sys.executable).with_name("loopl"), *arguments, "--store", store]
    began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, env=ENVIRONMENT, check=False
    )
    assert not done.returncode, done.stderr.decode()
    return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - began) * 1000


def image_options(case, size, folder):
    for number, image in enumerate(case.pictures(size)):
        (file := folder / f"{number}.png").write_bytes(image.data)
        yield from ("--image", file)


def run_ms(case, size, store):
    kit = f"from benchmarks.features.tools import KITS, hide\nTOOLS = KITS[{case.kit!r}]({size})\n"
    (tools := store.with_name("kit.py")).write_text(f"{kit}HOOKS = [hide] * {case.hooked}\n")
    options = [*image_options(case, size, store.parent), "--tools", tools]
    with contextlib.closing(Server(case, size)) as server:
        options += ["--model", "ollama:m", "--base-url", server.url, "--context-length", "32768"]
        return command_ms(store, "run", TEXT, *options)


def send_ms(case, size, store, agent):
    """With the daemon's part. For a run that waits for a result, the command is `loopl deliver`."""
    arguments = ["send", TEXT, *image_options(case, size, store.parent)]
    if case.kit == "question":
        agent.supervisor.tell(Prompt(TEXT, reply_to=(heard := Heard())))
        arguments = ["deliver", heard.take().tool_use_id, "That one."]
    began = time.process_time()
    return command_ms(store, *arguments) + (time.process_time() - began) * 1000


def measure(case, size, scale):
    """The milliseconds in each column, or None where the feature has no such command."""
    runs = max(round(RUNS * scale), 1)
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as loop:
        store = Path(folder, "agent.db")

        def under_asyncio(*arguments, **options):
            return loop.run(awaiting(*arguments, **options))

        with case.agent(size, store) as agent, Agent.connect(store) as connected:
            ways = (by_messages, blocking, under_asyncio, blocking)
            senders = zip((agent, agent, agent, connected), ways, strict=True)
            costs = [median_ms(case, size, *sender, runs) for sender in senders]
            costs.append(None if case.scheduled else send_ms(case, size, store, agent))
        return [*costs, run_ms(case, size, store) if case.in_run else None]


def report(scale):
    def cell(usual, large):
        return "" if usual is None else f"{_brief(usual)} / {_brief(large)}"

    rows = []
    for case in CASES:
        sizes = case.usual, 10 * case.usual
        cells = map(cell, *(measure(case, size, scale) for size in sizes))
        rows.append([case.name, f"{sizes[0]:,} / {sizes[1]:,} {case.unit}", *cells])
    return table(["Processor ms", "Size", *WAYS], rows)


def _brief(ms):
    return f"{ms:.1f}" if ms < 10 else f"{ms:.0f}"
