"""What replicas send each other, and what one puts in the lines of its own conversations."""

import contextvars
import math
from typing import Any

import msgspec
from msgspec.structs import replace

from loopl_actors.actors.messages import ChangeSchedule
from loopl_actors.actors.remoting.encoding import crosses
from loopl_actors.cycle.inputs import ScheduleChange
from loopl_actors.protocol.answers import Refused
from loopl_actors.protocol.commands import Command, Recipient
from loopl_actors.protocol.errors import ConflictError, StoreError
from loopl_actors.protocol.records import StoredSchedule
from loopl_actors.runtime.subscribers import answer


@crosses
class Forwarded(Command, frozen=True):
    """A command for the conversation's owner. Any other refuses it with a `ConflictError`."""

    conversation: str
    command: Any

    def in_local_form(self) -> Any:
        """The command as the owner's runner takes it."""
        if isinstance(command := self.command, PlannedChange):
            return ChangeSchedule(command.new.schedule_id, command.plan, command)
        return command


def not_ours() -> ConflictError:
    return ConflictError("another replica has the conversation")


def unanswered(who: str) -> StoreError:
    return StoreError(f"{who} could not be reached; see the replicas' logs, and send it again")


class RepeatedChange:
    """A `ChangeSchedule` whose `change` may have been stored. `command` is what to carry out.

    If the schedule has since been replaced or removed, that was this change or one that overrules
    it, so the change is the answer.
    """

    def __init__(self, original: ChangeSchedule, change: ScheduleChange) -> None:
        self._original, self._change = original, change
        self._made: ScheduleChange | None = None
        self.command = ChangeSchedule(original.schedule_id, self._plan, self)

    def _plan(self, stored: StoredSchedule | None) -> ScheduleChange | None:
        # A schedule also goes with its last tick, which must not pass for its replacement.
        unchanged = _without_ticks(stored) == _without_ticks(self._change.old)
        if unchanged or self._change.starts_a_move or (self._change.is_new and stored is None):
            return self._original.plan(stored)
        self._made = self._change
        return None

    def tell(self, outcome: object) -> None:
        answer(self._original, outcome or self._made)


def _without_ticks(schedule: StoredSchedule | None) -> StoredSchedule | None:
    return schedule and replace(schedule, due=0, planned=0, revision=0, last_run_id=None)


@crosses
class PlannedChange(Command, frozen=True):
    """A `ScheduleChange`, to make if the schedule is still `old`. Answer: `ChangeMade`.

    JSON has no infinity, so `ends` stands for a `due` that never comes.
    """

    old: StoredSchedule | None
    new: StoredSchedule
    ends: bool
    is_new: bool
    run_id: str | None = None
    reply_to: Recipient | None = None

    @classmethod
    def of(cls, change: ScheduleChange) -> "PlannedChange":
        ends = change.new.due == math.inf
        new = replace(change.new, due=0) if ends else change.new
        return cls(change.old, new, ends, change.is_new, change.run_id)

    def plan(self, stored: StoredSchedule | None) -> ScheduleChange | None:
        new = replace(self.new, due=math.inf) if self.ends else self.new
        return ScheduleChange(stored, new, self.run_id, self.is_new) if stored == self.old else None

    def tell(self, outcome: object) -> None:
        """Answer with the outcome of the `ChangeSchedule` that this became."""
        if isinstance(outcome, ScheduleChange):
            outcome = ChangeMade(outcome.skipped)
        answer(self, outcome or Refused(self, not_ours()))


@crosses
class ChangeMade(msgspec.Struct, frozen=True):
    """`skipped` is the tick that was passed over, if one was."""

    skipped: str | None


@crosses
class ForgetCached(Command, frozen=True):
    """Have a replica's models erase what they keep of these conversations. Answer: `Done`."""

    conversations: tuple[str, ...]
    reply_to: Recipient | None = None


class TakeOver(Command, frozen=True):
    """Wake the runs of a conversation whose owner is gone, in `scope`. Answer: `Done`."""

    scope: contextvars.Context
    reply_to: Recipient


class CheckOwner(Command, frozen=True):
    """Find out whether another replica has taken the conversation, and if so let go of it."""
