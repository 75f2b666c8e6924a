"""Whom a command's replies are for, and which of them is the last."""

from typing import Any

from loopl_actors.actors.messages import StartOrAttach
from loopl_actors.cycle import results
from loopl_actors.protocol import answers, events
from loopl_actors.protocol.commands import Recipient, Resume, Subscribe
from loopl_actors.protocol.errors import LooplError
from loopl_actors.runtime.subscribers import Waiter


def innermost(command: Any) -> Any:
    """The command itself, or the one that it wraps, as an `Envelope` does."""
    return innermost(command.command) if hasattr(command, "command") else command


def recipient_of(command: Any) -> Recipient | None:
    command = innermost(command)
    return getattr(command, "listener", getattr(command, "reply_to", None))


def follows_events(recipient: Recipient | None) -> bool:
    return recipient.follows_events if isinstance(recipient, Waiter) else recipient is not None


def refusal(command: Any, error: LooplError) -> events.Terminal | answers.Refused:
    """The last reply to a command that has failed: for a prompt, that is a terminal event."""
    if isinstance(command := innermost(command), StartOrAttach):
        run = events.RunRef(command.conversation, command.spec.run_id)
        return events.terminal(results.broken(error), run, cause=error)
    return answers.Refused(command, error)


class Owed:
    """What a command's recipient still waits for. After a `Resume`'s answer, that is its `runs`."""

    def __init__(self, command: Any) -> None:
        self.command = innermost(command)
        self.runs: dict[events.RunRef, None] = {}

    def is_last(self, reply: object) -> bool:
        """Count a reply as given, and say whether any more can come."""
        match self.command, reply:
            case Subscribe(), events.Event():
                return False
            case Resume(), answers.Runs(runs):
                self.runs = {events.RunRef(run.conversation, run.run_id): None for run in runs}
                return not self.runs
            case Resume(), events.Terminal(conversation=name, run_id=run_id):
                self.runs.pop(events.RunRef(name, run_id), None)
                return not self.runs
        return isinstance(reply, events.Terminal) or not isinstance(reply, events.Event)
