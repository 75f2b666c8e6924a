"""The messages that `step` takes, besides the commands that `Input` names."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from loopl_actors.protocol.commands import Command, Decide, Deliver, IfBusy, ReplaceMessages, Stop
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.hooks import HookEvent
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.records import RunSpec, StateChange, StoredSchedule
from loopl_actors.protocol.result import AgentResult, Metrics

E = TypeVar("E", bound=HookEvent)
T = TypeVar("T")


class Submit(msgspec.Struct, frozen=True):
    """A prompt that has not been seen before. A schedule's tick has no sender to send it again."""

    spec: RunSpec
    if_busy: IfBusy = "queue"
    is_tick: bool = False


class Wake(msgspec.Struct, frozen=True):
    """Pick up the suspended runs."""


class ScheduleChange(msgspec.Struct, frozen=True):
    """Store the schedule `new`, with the prompt of the tick `run_id`, and answer `command` with it.

    `old` is what the store had. One that `is_new` comes from a `Schedule`. `skipped` is a tick that
    is passed over.
    """

    old: StoredSchedule | None
    new: StoredSchedule
    run_id: str | None = None
    is_new: bool = False
    skipped: str | None = None
    command: Command = Command()

    @property
    def starts_a_move(self) -> bool:
        """Whether this only makes sure that the target exists, and leaves the schedule alone."""
        return self.old is not None and self.new.revision == 1 and self.is_new

    @property
    def prompt(self) -> Submit:
        spec = replace(self.new.spec, run_id=self.run_id or "")
        return Submit(spec, self.new.if_busy, is_tick=True)


class Reply(msgspec.Struct, frozen=True):
    """The answer to the effect with this `job` id."""

    job: str


class Streamed(Reply, Generic[T], frozen=True):
    """What the model, or a tool that reports its progress, has sent since the last of these."""

    events: Sequence[T]


class ToolsChosen(Reply, frozen=True):
    request: ModelRequest | None
    error: BaseException | None = None


class ModelEnded(Reply, frozen=True):
    error: BaseException | None = None


class BackoffOver(Reply, frozen=True):
    pass


class OutOfTime(Reply, frozen=True):
    pass


class ApprovalExpired(Reply, frozen=True):
    pass


class ResultOverdue(Reply, frozen=True):
    pass


class Reduced(Reply, frozen=True):
    """The conversation manager's window. `refusal` is the ending if a hook refused its request."""

    messages: tuple[Message, ...] = ()
    error: BaseException | None = None
    spent: Metrics = Metrics()
    unreported_tokens: int = 0
    refusal: AgentResult | None = None


class MatchesFound(Reply, frozen=True):
    lines: Sequence[str] = ()


class OutputChecked(Reply, frozen=True):
    output: Any = None
    error: BaseException | None = None


class HooksDone(Reply, Generic[E], frozen=True):
    """The `event` as its hooks left it. They were `skipped` if a stop came before they began."""

    event: E
    error: BaseException | None = None
    skipped: bool = False


class ToolDone(Reply, frozen=True):
    """The result of a tool or a sub-agent. `spent` is what a sub-agent used.

    If the tool deferred its result, `deferred_s` is how long that may take.
    """

    content: str
    failed: bool = False
    error: BaseException | None = None
    spent: Metrics | None = None
    images: tuple[Image, ...] = ()
    changes: tuple[StateChange, ...] = ()
    deferred_s: float | None = None


Input = Submit | Wake | ScheduleChange | Stop | Decide | Deliver | ReplaceMessages | Reply

# The rest are sent within a step, to the run's phase or to its calls.


class Interrupt:
    """The run has been given its ending from outside, and should stop waiting."""


class Restart:
    """The run is being resumed. Whatever job the call had before is gone."""


class Begin:
    """It is the call's turn."""


class Refuse(msgspec.Struct, frozen=True):
    """The call will not get its turn. `why` is what the model reads as its result."""

    why: str
