"""What the loop itself costs, with a model that answers at once, beside three other loops."""

import asyncio
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import pykka

from benchmarks.loops import arguments, echo
from benchmarks.measure import ENVIRONMENT
from benchmarks.report import table
from loopl_actors import Agent, AgentConfig, Limits, Prompt, ToolUse, events
from loopl_actors.testing import ScriptedModel
from tests.support import postgres

ROWS = {
    "`Agent`": ("ours", {}),
    "messages": ("ours", {"interface": "messages"}),
    "`Agent.stream`": ("ours", {"interface": "stream"}),
    "asyncio": ("ours", {"interface": "asyncio"}),
    "Strands": ("strands", {}),
    "LangGraph": ("langgraph", {}),
    "agno": ("agno", {}),
    "`Agent`, with a store file": ("ours", {"store": True}),
    "LangGraph, with its SQLite checkpointer": ("langgraph", {"store": True}),
    "`Agent`, with 200 tools": ("ours", {"tools": 200}),
    "Strands, with 200 tools": ("strands", {"tools": 200}),
}
RUNS = {20: 20, 200: 2, 1000: 1}  # By cycles: how many runs each process times.
POSTGRES_ROWS = {
    "`Agent`, with PostgreSQL": "ours",
    "LangGraph, with its PostgreSQL checkpointer": "langgraph",
}
POSTGRES_RUNS = {20: 15, 200: 1}
ROUNDS = 3


def launch(name, runs, cycles, options):
    """The seconds of each run, and those from the start of the process to the first one's end."""
    order = json.dumps([name, runs, cycles, options])
    started = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.loops", order],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    if done.returncode and "recursion" in done.stderr.lower():
        return [], None
    if done.returncode:
        raise RuntimeError(done.stderr)
    lines = [[float(word) for word in line.split()] for line in done.stdout.splitlines()]
    return [seconds for seconds, _ in lines], lines[0][1] - started


def cycle_costs(rounds):
    """The sides take turns, so that a slow spell of the machine falls on all of them."""
    costs = defaultdict(list)
    for cycles, runs in RUNS.items():
        for _ in range(rounds if runs > 1 else 1):
            for label, (name, options) in ROWS.items():
                costs[label, cycles] += launch(name, runs, cycles, options)[0]
    ms = {key: 1000 * statistics.median(s) / key[1] for key, s in costs.items() if s}
    cells = {key: f"{cost:.2f}" for key, cost in ms.items()}
    rows = [[label, *(cells.get((label, n), "recursion error") for n in RUNS)] for label in ROWS]
    for peer in ("Strands", "LangGraph", "agno"):
        shares = (f"{ms['`Agent`', n] / ms[peer, n]:.3f}" if (peer, n) in ms else "" for n in RUNS)
        rows.append([f"**`Agent` over {peer}**", *shares])
    return table(["Milliseconds a tool cycle", *(f"Run of {n:,}" for n in RUNS)], rows)


def postgres_costs(rounds):
    """The server syncs each commit, as it does by default.

    A process keeps its connection, as a daemon does. Its first run also pays for the server's cold
    caches and new files, and is shown apart.
    """
    if not postgres.binaries():
        return f"{postgres.MISSING}.\n"
    costs = defaultdict(list)
    with postgres.Server(durable=True) as server:
        for (cycles, runs), _ in itertools.product(POSTGRES_RUNS.items(), range(rounds)):
            for label, name in POSTGRES_ROWS.items():
                url = server.new_database()
                postgres.execute(server.url(), "CHECKPOINT")  # Or one could fall within a run.
                first, *later = launch(name, 1 + runs, cycles, {"url": url})[0]
                costs[label, f"Run of {cycles}"] += [seconds / cycles for seconds in later]
                costs[label, f"First run of {cycles}"].append(first / cycles)
    columns = [f"{kind} of {n}" for kind in ("Run", "First run") for n in POSTGRES_RUNS]
    ours, theirs = (
        [1000 * statistics.median(costs[label, column]) for column in columns]
        for label in POSTGRES_ROWS
    )
    shares = [our / their for our, their in zip(ours, theirs, strict=True)]
    labels = [*POSTGRES_ROWS, "**`Agent` over LangGraph**"]
    rows = zip(labels, (ours, theirs, shares), strict=True)
    return table(
        ["Milliseconds a tool cycle", *columns],
        [[label, *(f"{each:.2f}" for each in figures)] for label, figures in rows],
    )


def start_up(rounds):
    labels = ["`Agent`", "Strands", "LangGraph", "agno"]
    times = [[launch(ROWS[label][0], 1, 0, {})[1] for label in labels] for _ in range(2 * rounds)]
    medians = [f"{statistics.median(column):.2f}" for column in zip(*times, strict=True)]
    return table(["", *labels], [["Seconds from process start to the first result", *medians]])


class Reader(pykka.ThreadingActor):
    def __init__(self, done):
        super().__init__()
        self.done, self.pieces = done, []

    def on_receive(self, event):
        if isinstance(event, events.Text):
            self.pieces.append(event.delta)
        elif isinstance(event, events.Terminal):
            self.done.set(self.pieces)
            self.stop()


def by_actor(agent):
    done = pykka.ThreadingFuture()
    agent.supervisor.tell(Prompt("Go", reply_to=Reader.start(done)))
    return done.get()


def by_stream(agent):
    return [event.delta for event in agent.stream("Go") if isinstance(event, events.Text)]


def by_asyncio(agent):
    async def read():
        return [e.delta async for e in agent.stream_async("Go") if isinstance(e, events.Text)]

    return asyncio.run(read())


def delta_rate(read, count):
    config = AgentConfig(limits=Limits(max_reply_chars=10 * count))
    with Agent(ScriptedModel([iter(["word "] * count)], 10**7), config=config) as agent:
        started = time.perf_counter()
        pieces = read(agent)
        seconds = time.perf_counter() - started
    assert "".join(pieces) == "word " * count
    return count / seconds


def deltas(rounds, count):
    readers = {"an actor": by_actor, "`Agent.stream`": by_stream, "asyncio": by_asyncio}
    rates = [
        f"{round(statistics.median(delta_rate(read, count) for _ in range(rounds)), -3):,.0f}"
        for read in readers.values()
    ]
    return table(["", *readers], [["Text deltas a second that reach", *rates]])


def drift(cycles):
    """The time of a long run's last tenth, over that of its second."""
    stamps, numbers, tenth = [], arguments(cycles), cycles // 10

    def script(request):
        stamps.append(time.perf_counter())
        return ToolUse("echo", {"n": n}) if (n := next(numbers)) else "Done"

    with Agent(ScriptedModel(script, 2048), tools=[echo]) as agent:
        agent("Go")
    return (stamps[-1] - stamps[-1 - tenth]) / (stamps[2 * tenth] - stamps[tenth])


def report(scale=1.0):
    rounds, cycles = max(round(ROUNDS * scale), 1), max(int(10_000 * scale), 100)
    low, middle, high = sorted(drift(cycles) for _ in range(3))
    steady = (
        f"In a run of {cycles:,} cycles in a 2,048-token context, the last tenth took {middle:.2f} "
        f"times as long as the second (three runs; from {low:.2f} to {high:.2f}).\n"
    )
    costs = cycle_costs(rounds), postgres_costs(rounds)
    return "\n".join([*costs, deltas(rounds, 20 * cycles), start_up(rounds), steady])
