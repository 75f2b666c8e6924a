"""The runs that a crash, a shutdown or an outage left suspended, and what to do with them."""

from collections.abc import Sequence

from loopl_actors.agent import Agent
from loopl_actors.cli import formatting
from loopl_actors.cli.options import IfSuspended
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import UsageError, can_ask
from loopl_actors.protocol.answers import RunInfo

MOST_NAMED = 10


def show_runs(agent: Agent, conversation: str, screen: Screen) -> Sequence[RunInfo]:
    found = agent.runs(conversation) if agent.status().dormant else []
    runs = [run for run in found if run.state == "suspended"]
    if runs:
        screen.say(f"Suspended in {conversation}:", "yellow")
    for run in runs[:MOST_NAMED]:
        screen.say(f"  {formatting.prompt_of(run)}", "yellow")
    if len(runs) > MOST_NAMED:
        screen.say(f"  and {len(runs) - MOST_NAMED} more", "yellow")
    return runs


async def choose(screen: Screen, given: IfSuspended) -> IfSuspended:
    """Raises `KeyboardInterrupt` or `EOFError` if the user cancels the question."""
    if given is not IfSuspended.ASK:
        return given
    if not can_ask(screen.stream):
        raise UsageError(
            "the conversation has suspended runs; pass --suspended resume to finish them first, "
            "or --suspended discard"
        )
    from loopl_actors.cli.approval import question

    while True:
        typed = (await question(screen, "Resume them first, or discard them? [r/d] ")).lower()
        for choice in (IfSuspended.RESUME, IfSuspended.DISCARD):
            if typed in (choice[0], choice):
                return choice
