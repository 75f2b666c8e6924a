"""A client's command, from when it is given to its last reply, however often it is sent."""

import dataclasses
import time
from collections import deque
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.conversation.resuming import FORGOTTEN, wake
from loopl_actors.actors.messages import Envelope, StartOrAttach
from loopl_actors.actors.remoting.replies import Owed, follows_events, innermost, recipient_of
from loopl_actors.actors.repeats import Receipt, RepeatableStop, TakesReceipt, receipt_of
from loopl_actors.actors.stopping import SHUTTING_DOWN
from loopl_actors.cycle import results
from loopl_actors.log import log
from loopl_actors.protocol import answers, events
from loopl_actors.protocol.commands import (
    Forget,
    ForgetNotes,
    Recipient,
    Schedule,
    Stop,
    Unschedule,
)
from loopl_actors.protocol.errors import NoDaemonError
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.subscribers import Waiter, deliver
from loopl_actors.storage.channel import Address

# A command that is lost this often within so many seconds may itself be the cause.
MAX_LOSSES, LOSSES_WITHIN_S = 10, 30
UNSURE = "contact with the daemon was lost, so the command may or may not have been carried out"
# These leave nothing by which a daemon could know a repeat, which might undo what came since.
SENT_ONCE = Forget, ForgetNotes, Schedule, Unschedule


class Call(Waiter):
    """Stands in for the command's recipient, who is told nothing twice and gets one last reply.

    `command` is what to send. The last reply is kept back until `finish`. For a command that has
    no recipient, a `waiter` is told `Done` or `Refused`.
    """

    needs = events.Accepted, events.Terminal

    def __init__(self, command: Any, waiter: Recipient | None = None) -> None:
        self._original = innermost(command)
        self.recipient = recipient_of(command) if waiter is None else waiter
        self.follows_events = follows_events(self.recipient)
        self.receipt = receipt_of(command) or (
            Receipt() if isinstance(command, TakesReceipt) else None
        )
        self._given = time.time()
        self.command = _with_recipient(command, self)
        self.run: events.RunRef | None = None
        if isinstance(command, StartOrAttach):
            self.run = events.RunRef(command.conversation, command.spec.run_id)
        self.turned_away_by: set[Address] = set()
        # Whether its sender has left, and whether a `Stop` has been sent for its run.
        self.left = self.stopped = False
        self._owed = Owed(command)
        self._last: Any = None
        self._losses: deque[float] = deque(maxlen=MAX_LOSSES)
        self._told: set[object] = set()

    def on_sent(self) -> None:
        """If a `Stop` has to be sent again, it spares the prompts that were accepted after it."""
        if isinstance(self.command, RepeatableStop):
            self.command = self.command.only((), self._given)

    def tell(self, message: Any) -> None:
        if self.run and isinstance(message, events.Accepted):
            # If it is sent again and its run has been erased, it must not run a second time.
            self.command = dataclasses.replace(self.command, refusal=FORGOTTEN)
        if self._owed.is_last(message):
            self._last = message
        elif (key := _told_again_as(message)) not in self._told:
            self._told |= {key} if key else set()
            deliver(self.recipient, message)

    @property
    def is_turned_away(self) -> bool:
        """Whether the last reply only says that its daemon is shutting down."""
        match self._original, self._last:
            case StartOrAttach(), events.Terminal(result):
                return result.reason == "shutdown"
            case _, answers.Refused(_, error):
                return SHUTTING_DOWN in str(error)
        return False

    def after_loss(self) -> list["Call"]:
        """What to send now that its daemon is lost. If that is nothing, it has ended."""
        self._losses.append(now := time.monotonic())
        self._last = None
        if self.left:
            self.disconnect()
        elif isinstance(self._original, SENT_ONCE):
            self.fail("look whether it was, and if not send it again")
        elif len(self._losses) == MAX_LOSSES and self._losses[0] > now - LOSSES_WITHIN_S:
            self.fail(f"that happened {MAX_LOSSES} times, so see the daemon's log")
        elif self._owed.runs:
            return [Call(wake(run, self.recipient, self.command.scope)) for run in self._owed.runs]
        else:
            return [self]
        return []

    # The three ways to end

    def finish(self) -> None:
        """Pass on the last reply."""
        last = self._last
        if last is None and not self.run:
            last = answers.Done(self._original)
        if isinstance(last, answers.Done | answers.Refused):
            last = replace(last, command=self._original)
        if last is not None:
            deliver(self.recipient, last)

    def fail(self, why: str) -> None:
        """There is no daemon to send it to, but for any that have turned it away."""
        if isinstance(self._last, events.Terminal):
            self.finish()
            return
        why = str(self._last.error) if self._last else why
        why = f"{UNSURE}: {why}" if self._losses else why
        log.warning("no_daemon", command=type(self._original).__name__)
        self._give_up(NoDaemonError(why), results.no_daemon(why))

    def disconnect(self) -> None:
        """The client itself is going."""
        why = "this agent was disconnected, and the command may or may not have been carried out"
        self._give_up(NoDaemonError(why), results.DISCONNECTED)

    def _give_up(self, error: NoDaemonError, ending: AgentResult) -> None:
        runs = [self.run] if self.run else list(self._owed.runs)
        for run in runs:
            deliver(self.recipient, events.terminal(ending, run, cause=error))
        if not runs:
            deliver(self.recipient, answers.Refused(self._original, error))


def _with_recipient(command: Any, recipient: Call) -> Any:
    if isinstance(command, StartOrAttach):
        return dataclasses.replace(command, listener=recipient)
    if isinstance(command, Stop):
        command = RepeatableStop.of(command)
    if isinstance(command, Envelope) and command.command.reply_to is not None:
        return command._replace(command=_with_recipient(command.command, recipient))
    return replace(command, reply_to=recipient) if hasattr(command, "reply_to") else command


def _told_again_as(message: object) -> object:
    """What identifies an event that a daemon repeats for a sender who joins a run."""
    match message:
        case events.Accepted():
            return events.RunRef(message.conversation, message.run_id)
        case events.ApprovalNeeded(approval_id):
            return approval_id
        case events.ResultNeeded():
            return message.tool_use_id, message.deadline
    return None
