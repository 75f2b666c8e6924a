"""What the calls that users make cost, at a usual size and at ten times that."""

import tempfile
import time
from pathlib import Path

from benchmarks.loops import echo
from loopl_actors import Agent, LocalModel, Message, events, tool
from loopl_actors.testing import ScriptedModel


def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def first_token(agent):
    def read():
        for event in agent.stream("Name a colour.", conversation=str(time.time())):
            if isinstance(event, events.Text):
                break

    return timed(read)


def with_tools(count):
    def start():
        tools = [tool(echo, name=f"echo_{n}") for n in range(count)]
        with Agent(ScriptedModel(["Hello."], 10**6), tools=tools) as agent:
            agent("Hi")

    return [timed(start)]


def with_store(count):
    """Seconds to open a store and answer a prompt, to list it, and to read a whole history."""
    messages = [Message(("user", "assistant")[n % 2], f"{n:200}") for n in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        path, agents = Path(folder, "agent.db"), []
        with Agent(ScriptedModel([]), store=path) as agent:
            agent.replace_messages("default", messages)
            agent.replace_messages("default", messages[-40:])

        def reopen():
            agents.append(Agent(ScriptedModel(["Hello."]), store=path))
            agents[0]("Hi")

        opening = timed(reopen)
        with agents[0] as agent:
            return [opening, timed(agent.conversations), timed(agent.history)]


def report(gguf, scale=1.0):
    with Agent(LocalModel(gguf)) as agent:
        cold, warm = first_token(agent), first_token(agent)
    rows = [
        ["First token, with the model still to load", cold],
        ["First token, once it is loaded", warm],
    ]
    tools, messages = round(200 * scale), round(100_000 * scale)
    for measure, size, names in [
        (with_tools, tools, [f"Describe {tools} tools, start, and answer a scripted prompt"]),
        (
            with_store,
            messages,
            [
                f"Open a store of {messages:,} messages and answer a scripted prompt",
                "`conversations()` on it",
                "`history()` of all its messages",
            ],
        ),
    ]:
        rows += zip(names, measure(size), measure(10 * size), strict=True)
    lines = ["| Seconds to | Usual size | Ten times that |", "|---|---:|---:|"]
    for name, *seconds in rows:
        usual, large, *_ = (*(f"{each:.3f}" for each in seconds), "")
        lines.append(f"| {name} | {usual} | {large} |")
    return "\n".join(lines)
