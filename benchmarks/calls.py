"""What the calls that users make cost, at a usual size and at ten times that."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.loops import echo
from benchmarks.measure import ROOT
from benchmarks.report import table
from loopl_actors import Agent, LocalModel, Message, events, tool
from loopl_actors.testing import ScriptedModel
from tests.cli.harness import LOOPL, Server, Terminal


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
    """Seconds to open a store and answer a prompt, then to list and read it in both ways."""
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
            calls = [timed(agent.conversations), timed(agent.history)]
        history = ("history", "--store", path)
        return [opening, *calls, loopl(*history), loopl(*history, "default", "--json")]


def loopl(*arguments):
    return timed(lambda: subprocess.run([LOOPL, *arguments], stdout=subprocess.DEVNULL, check=True))


def with_scenarios(count):
    stories = sorted((ROOT / "scenarios").rglob("*.yaml"))
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            shutil.copy(stories[number % len(stories)], Path(folder, f"{number}.yaml"))
        return [loopl("replay", folder)]


def with_reply(length):
    """From Enter to the line of figures, with a server that sends 20 characters a chunk."""
    part = "Some **bold** words, and then more of them.\n\n```python\nx = 1\n```\n\n- an item\n\n"
    text, server = part * (length // len(part)), Server()
    server.replies = [["Hi."], [text[at : at + 20] for at in range(0, len(text), 20)]]
    with Terminal("chat", *server.flags) as terminal:
        terminal.at_prompt()
        terminal.type("Hi\r")
        terminal.at_prompt("tokens/s")
        terminal.type("Go\r")
        seconds = timed(lambda: terminal.skip_to(b"tokens/s"))
    server.close()
    return [seconds]


SIZED = [
    (with_tools, 200, ["Describe {:,} tools, start, and answer a scripted prompt"]),
    (
        with_store,
        100_000,
        [
            "Open a store of {:,} messages and answer a scripted prompt",
            "`conversations()` on it",
            "`history()` of all its messages",
            "`loopl history`, to list it",
            "`loopl history --json`, to export it",
        ],
    ),
    (with_scenarios, 100, ["`loopl replay` {:,} scenarios"]),
    (with_reply, 20_000, ["Show a reply of {:,} characters in `loopl chat`"]),
]


def report(gguf, scale=1.0):
    starts = []
    for _ in range(2):  # The first may find that a virtual machine has given its idle memory away.
        with Agent(LocalModel(gguf)) as agent:
            starts.append(first_token(agent))
            warm = first_token(agent)
    rows = [
        ["`loopl --help`", f"{loopl('--help'):.3f}", ""],
        ["First token, with the model still to load", f"{starts[0]:.3f}", ""],
        ["The same again, in memory that was just in use", f"{starts[1]:.3f}", ""],
        ["First token, once it is loaded", f"{warm:.3f}", ""],
    ]
    for measure, usual, names in SIZED:
        size = max(round(usual * scale), 1)
        for name, *seconds in zip(names, measure(size), measure(10 * size), strict=True):
            rows.append([name.format(size), *(f"{each:.3f}" for each in seconds)])
    return table(["Seconds to", "Usual size", "Ten times that"], rows)
