"""What stands in a conversation's line of commands, and when a `Stop` may go ahead of it."""

from collections.abc import Generator, Sequence
from typing import TypeVar

from loopl_actors.actors.eraser import Erasure
from loopl_actors.actors.messages import Leave, Lookup, StartOrAttach, Unpark
from loopl_actors.actors.repeats import is_limited
from loopl_actors.cycle.state import Conversation
from loopl_actors.protocol.commands import Command, Decide, Deliver, ReplaceMessages, Stop

Reply = TypeVar("Reply")
# A generator that yields for as long as it has to wait, and then returns a reply.
Waiting = Generator[None, None, Reply]
# What can stand in a conversation's line. The last two hold back the commands behind them.
Pending = StartOrAttach | Command | Unpark | Lookup | Erasure


class RequestFailedError(Exception):
    """A child could not answer for the first command in line. The runs are not affected."""


def may_overtake(stop: Stop, ahead: Sequence[Pending], state: Conversation | None) -> bool:
    """Whether it may cut the run short before its turn, which must change no earlier answer."""
    if isinstance(stop, Leave) or is_limited(stop):
        return False
    if not (ahead and state and state.run) or state.dormant:
        return False
    asked = open_wait_ids(state)
    return not any(_depends_on_run(command, asked) for command in ahead)


def open_wait_ids(state: Conversation) -> set[str]:
    """The ids by which a `Decide` or a `Deliver` could name one of the open calls."""
    approvals = {call.approval.approval_id for call in state.calls if call.approval}
    return approvals | {call.use.id for call in state.calls}


def _depends_on_run(command: Pending, wait_ids: set[str]) -> bool:
    """Whether a command would be answered otherwise if the conversation's run had ended."""
    match command:
        case Decide(wait_id) | Deliver(wait_id):
            return wait_id in wait_ids
        case Lookup(done=False) | StartOrAttach(if_busy="reject") | ReplaceMessages() | Erasure():
            return True
    return False
