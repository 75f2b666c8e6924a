"""A tools file, as a user would write one."""

import subprocess
from pathlib import Path

from loopl_actors import ToolContext, sub_agent, tool
from loopl_actors.hooks import AfterToolCallEvent, hook


@tool
def echo(text: str) -> str:
    """Say it back."""
    print("printed by a tool\n", end="")  # One write, so that no other line can land within it.
    subprocess.run(["echo", "printed by a child"], check=True)
    return text


@tool
def linger(context: ToolContext) -> str:
    """Wait until the run is stopped."""
    context.cancelled.wait()
    return "stopped"


@tool(needs_approval=True)
def send(text: str) -> str:
    """Send a letter."""
    with Path("outbox").open("a", encoding="utf-8") as outbox:
        outbox.write(f"{text}\n")
    return "sent"


clerk = sub_agent("clerk", "Sends letters.", tools=[send])


@hook(AfterToolCallEvent)
def note(event):
    Path("hooked").touch()
