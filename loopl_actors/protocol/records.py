"""What the store keeps of a conversation, and the writes that change it.

These structs are the store's format: a change that old rows cannot decode into needs a migration.
"""

import enum
import math
from typing import Any, Literal

import msgspec

from loopl_actors.protocol.answers import Decision
from loopl_actors.protocol.commands import IfBusy
from loopl_actors.protocol.config import RunOptions
from loopl_actors.protocol.content import Message, ToolResult, ToolUse, new_id
from loopl_actors.protocol.events import ApprovalNeeded, ResultNeeded, RunRef
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import DEFAULT_MODEL
from loopl_actors.protocol.result import AgentResult, Metrics
from loopl_actors.protocol.stream import Usage
from loopl_actors.protocol.timing import Missed, Timing


class Lineage(msgspec.Struct, frozen=True):
    """Where a sub-agent's run comes from: the tools that led to it, and those it may not use."""

    parent: RunRef
    path: tuple[str, ...]
    denied: tuple[str, ...]


class RunSpec(RunOptions, frozen=True, omit_defaults=True):
    """A prompt as it is stored: all that it takes to run it again after a restart."""

    run_id: str
    text: str | None = None
    output_schema: dict[str, Any] | None = None
    lineage: Lineage | None = None

    @property
    def model_name(self) -> str:
        return DEFAULT_MODEL if self.model is None else self.model

    @property
    def parent(self) -> RunRef | None:
        return self.lineage.parent if self.lineage else None

    @property
    def sub_agent(self) -> str | None:
        return self.lineage.path[-1] if self.lineage else None


class Progress(msgspec.Struct, omit_defaults=True):
    """How far a run has come. `host` is the run that a steering prompt joined.

    `ending` is set once the end is decided, while hooks may still have to run. `withheld` names
    the tools that hooks took out of the latest request, and any others that its reply calls but it
    did not offer. `unannounced` counts the newest messages whose `MessageAddedEvent` is still owed.
    """

    started: bool = False
    host: str | None = None
    ending: AgentResult | None = None
    withheld: tuple[str, ...] = ()
    unannounced: int = 0
    cycles: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    unreported_tokens: int = 0
    timed_tokens: int = 0
    timed_s: float = 0
    model_s: float = 0
    tool_s: float = 0
    wall_s: float = 0
    usage: tuple[Usage, ...] = ()

    @property
    def generated_tokens(self) -> int:
        return self.output_tokens + self.unreported_tokens

    def charge(self, spent: Metrics) -> None:
        """Count what a sub-agent or a conversation manager has used for this run."""
        self.tool_calls += spent.tool_calls
        self.input_tokens += spent.input_tokens
        self.cached_tokens += spent.cached_tokens
        self.output_tokens += spent.output_tokens
        by_model = {each.model: each for each in self.usage}
        for more in spent.usage:
            so_far = by_model.get(more.model, Usage())
            by_model[more.model] = Usage(
                so_far.input_tokens + more.input_tokens,
                so_far.output_tokens + more.output_tokens,
                so_far.cached_tokens + more.cached_tokens,
                more.model,
            )
        self.usage = tuple(by_model.values())

    def count(self, usage: Usage | None, estimate: float) -> None:
        """Count one reply's tokens, or an estimate of its output if the model reported none."""
        if usage is None:
            self.unreported_tokens += round(estimate)
        else:
            tokens = usage.input_tokens, usage.cached_tokens, usage.output_tokens
            self.charge(Metrics(0, 0, *tokens, usage=(usage,)))

    def metrics(self) -> Metrics:
        return Metrics(
            self.cycles,
            self.tool_calls,
            self.input_tokens,
            self.cached_tokens,
            self.output_tokens,
            self.timed_tokens / self.timed_s if self.timed_s else None,
            self.model_s,
            self.tool_s,
            self.wall_s,
            self.usage,
        )


class QueuedRun(msgspec.Struct, frozen=True):
    """An accepted prompt that is not the one under way.

    `steers` is whether it waits to join the current run. One that is `closing` was stopped while
    suspended, and is resumed only to run its hooks and stop its sub-agents.
    """

    spec: RunSpec
    progress: Progress = msgspec.field(default_factory=Progress)
    steers: bool = False
    closing: bool = False


class Stage(enum.StrEnum):
    """Where a tool call stands. `cycle/call_table.py` says which stage follows which."""

    WAITING = enum.auto()
    BEFORE = enum.auto()
    ASKING = enum.auto()
    RUNNING = enum.auto()
    DEFERRED = enum.auto()
    REFUSED = enum.auto()
    STOPPING = enum.auto()
    AFTER = enum.auto()
    DONE = enum.auto()


class StateChange(msgspec.Struct, frozen=True, omit_defaults=True):
    """A call set `key` of its conversation's state to `value`, where UNSET stands for no value.

    If it had `read` the key first, `seen` is what it found there.
    """

    key: str
    value: Any = msgspec.UNSET
    read: bool = False
    seen: Any = msgspec.UNSET


class Call(msgspec.Struct, frozen=True, omit_defaults=True):
    """One tool call of the newest reply. `job` is what it waits for.

    `allowed` is the decision on its `approval`, and `denial` the reason why it may not run.
    `child` is its sub-agent's run, `delegated` when that began, and `spent` what it used in all.
    `attempts` counts its starts if its tool is idempotent. `changes` wait for its result's commit.
    `corrected` are the arguments that came with the decision, and `rechecked` is whether its Before
    hooks were given those. `deferral` is set once its tool has deferred the result.
    """

    use: ToolUse
    stage: Stage = Stage.WAITING
    job: str | None = None
    result: ToolResult | None = None
    approval: ApprovalNeeded | None = None
    allowed: bool | None = None
    denial: str = ""
    child: RunRef | None = None
    delegated: float | None = None
    spent: Metrics | None = None
    corrected: dict[str, Any] | None = None
    rechecked: bool = False
    deferral: ResultNeeded | None = None
    delivered: ToolResult | None = None
    attempts: int = 0
    changes: tuple[StateChange, ...] = ()


class TokenEstimate(msgspec.Struct, frozen=True, omit_defaults=True):
    """The last request's `tokens` and `size` in bytes, and the tokens that one more byte costs.

    `image_tokens` is what its images were taken to cost, which `tokens` leaves out.
    """

    tokens: int = 0
    size: int = 0
    rate: float = 0.3
    image_tokens: int = 0


class Snapshot(msgspec.Struct, frozen=True):
    """A conversation as of its last commit. `added` is what its unfinished run had added."""

    revision: int = 0
    window: tuple[Message, ...] = ()
    pinned: tuple[int, ...] = ()
    estimate: TokenEstimate = TokenEstimate()
    queue: tuple[QueuedRun, ...] = ()
    calls: dict[int, Call] = {}
    added: tuple[Message, ...] = ()
    tool_state: dict[str, Any] = {}
    parked: str | None = None
    named_estimates: dict[str, TokenEstimate] = {}


class AddRun(msgspec.Struct, frozen=True):
    spec: RunSpec


class SaveSpec(msgspec.Struct, frozen=True):
    spec: RunSpec


class SaveProgress(msgspec.Struct, frozen=True):
    run_id: str
    progress: Progress


class EndRun(msgspec.Struct, frozen=True):
    run_id: str
    result: AgentResult


class AddMessage(msgspec.Struct, frozen=True):
    """Append to the history and the window, and delete the stored calls of the message before."""

    run_id: str
    message: Message


class KeepMessages(msgspec.Struct, frozen=True):
    """Append to the history those of these messages that it does not hold."""

    messages: tuple[Message, ...]


class KeepImages(msgspec.Struct, frozen=True):
    """Store images that messages will name. With a `run_id`, they replace those of that prompt."""

    images: tuple[Image, ...]
    run_id: str = ""


class SetWindow(msgspec.Struct, frozen=True):
    messages: tuple[Message, ...]


class SaveCall(msgspec.Struct, frozen=True):
    index: int
    call: Call


WaitKind = Literal["approval", "result", "sub-agent", "time limit", "schedule", "receipt"]


class Wait(msgspec.Struct, frozen=True):
    """Something that a conversation waits for, until `deadline` in seconds since the epoch.

    Its `id` is unique in the store. As a write, it replaces the wait that has the same id.
    """

    id: str
    conversation: str
    kind: WaitKind
    deadline: float = math.inf


class SaveToolState(msgspec.Struct, frozen=True):
    state: dict[str, Any]


class SaveResult(msgspec.Struct, frozen=True):
    """Keep the whole of a result of which the history has only the ends."""

    tool_use_id: str
    tool: str
    content: str


class SetParked(msgspec.Struct, frozen=True):
    """Keep a packed `run`, or drop it with None. Either way, its earlier deadlines are dropped."""

    run: str | None


# What comes before a schedule's id in the id of its wait.
SCHEDULE_WAIT = "schedule:"


class StoredSchedule(msgspec.Struct, frozen=True, omit_defaults=True):
    """A schedule whose next tick is `due`, as was worked out at the time `planned`.

    `armed_by` stands for the supervisor that it was sent to. As a write, it replaces the schedule
    of the `revision` before or, if no tick is due ever again, deletes it. Revision 1 is left out if
    the id is taken, as though that other schedule had replaced it at once.
    """

    schedule_id: str
    conversation: str
    spec: RunSpec
    timing: Timing
    missed: Missed
    if_busy: IfBusy
    armed_by: str
    due: float = math.inf
    planned: float = 0
    revision: int = 1
    last_run_id: str | None = None


class SaveWindowState(msgspec.Struct, frozen=True, omit_defaults=True):
    """`estimate` is for the default model, and `named_estimates` are for the others."""

    pinned: tuple[int, ...] = msgspec.field(name="task")
    estimate: TokenEstimate = msgspec.field(name="gauge")
    named_estimates: dict[str, TokenEstimate] = {}


Write = (
    AddRun
    | SaveSpec
    | SaveProgress
    | EndRun
    | AddMessage
    | KeepMessages
    | KeepImages
    | SetWindow
    | SaveCall
    | SaveResult
    | SaveToolState
    | Decision
    | Wait
    | SetParked
    | StoredSchedule
    | SaveWindowState
)


class Batch(msgspec.Struct, frozen=True):
    """Writes that take a conversation to `revision`. Applying them twice is applying them once.

    Among replicas, they are applied only for its `owner`, which may `release` it with them.
    """

    conversation: str
    revision: int
    time: float
    writes: tuple[Write, ...]
    id: str = msgspec.field(default_factory=new_id)
    owner: str | None = None
    release: bool = False
