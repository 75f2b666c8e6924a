"""The state of one conversation. `step` changes only its own copy."""

import enum
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from loopl_actors.cycle.agent_spec import AgentSpec, RunConfig
from loopl_actors.cycle.assembler import PartialMessage
from loopl_actors.cycle.linked_list import Link
from loopl_actors.cycle.loop_detector import Streaks
from loopl_actors.cycle.tokens import image_tokens, size_of
from loopl_actors.protocol.content import Message, ToolSpec
from loopl_actors.protocol.hooks import ModelStopResponse
from loopl_actors.protocol.model import DEFAULT_MODEL, ModelRequest
from loopl_actors.protocol.records import (
    Call,
    Progress,
    QueuedRun,
    RunSpec,
    Snapshot,
    TokenEstimate,
)
from loopl_actors.protocol.stream import StopReason
from loopl_actors.protocol.tool import Tool


class State(enum.StrEnum):
    """What `StateChanged` and `Status` say of a conversation. Several phases share one."""

    IDLE = "Idle"
    SUSPENDED = "Suspended"
    RUNNING_HOOKS = "RunningHooks"
    CHOOSING_TOOLS = "ChoosingTools"
    CALLING_MODEL = "CallingModel"
    BACKING_OFF = "BackingOff"
    REDUCING_CONTEXT = "ReducingContext"
    SEARCHING = "Searching"
    RUNNING_TOOLS = "RunningTools"
    CHECKING_OUTPUT = "CheckingOutput"
    CANCELLING = "Cancelling"


class Phase(enum.StrEnum):
    """Where a run stands. `run_table.py` says what each does, and which follows which."""

    OPENING = enum.auto()
    STEERING = enum.auto()
    ANNOUNCING_INPUT = enum.auto()
    PREPARING = enum.auto()
    REDUCING = enum.auto()
    OFFERING = enum.auto()
    BEFORE_MODEL = enum.auto()
    CHOOSING_TOOLS = enum.auto()
    CALLING_MODEL = enum.auto()
    AFTER_MODEL = enum.auto()
    BACKING_OFF = enum.auto()
    ANNOUNCING_REPLY = enum.auto()
    CHECKING_OUTPUT = enum.auto()
    BEFORE_TOOLS = enum.auto()
    RUNNING_TOOLS = enum.auto()
    SKIPPING_TOOLS = enum.auto()
    ANNOUNCING_RESULTS = enum.auto()
    AFTER_TOOLS = enum.auto()
    CLOSING = enum.auto()
    ENDED = enum.auto()


# How a phase came out. "ending" means that the run has its ending, which may be an answer.
Outcome = (
    Literal["done", "next", "ending", "interrupted", "steered", "too large", "throttled", "calls"]
    | Literal["ask again", "replied", "resumed at a reply", "typed answer", "may have matches"]
)


class Run(msgspec.Struct):
    """The prompt under way. Of all this, the store keeps only `spec` and `progress`."""

    spec: RunSpec
    config: RunConfig
    progress: Progress
    began: float
    # The window and its pinned indexes before this run, to go back to if the prompt never fits.
    origin: tuple[tuple[Message, ...], tuple[int, ...]]
    # One less than `progress.cycles` while a cycle has no reply yet.
    finished_cycles: int

    # The phase, the job that it waits for and since when, and the timer of `max_wall_time`.
    phase: Phase = Phase.OPENING
    job: str | None = None
    since: float = 0
    timer: str | None = None

    # The run's messages, and those that MessageAdded hooks have yet to see, with their senders.
    added: Link[Message] | None = None
    unannounced: tuple[tuple[Message, RunSpec], ...] = ()
    # The prompts that are owed an AfterInvocationEvent: this one, then those that steered it.
    opened: tuple[RunSpec, ...] = ()
    # The window as the conversation manager last left it, which is not cut a second time.
    reduced: tuple[Message, ...] | None = None
    # What `added` was after the last search for matches, which is not made a second time.
    searched: Link[Message] | None = None

    # The latest model call: what was asked, what has come, and how it ended.
    request: ModelRequest = ModelRequest("", ())
    # The tools that hooks left in the request, before any were chosen from them.
    allowed: tuple[ToolSpec, ...] = ()
    # The bytes of the latest request without its window, if its tools were chosen from many.
    chosen_size: int | None = None
    partial: PartialMessage = PartialMessage()
    response: ModelStopResponse | None = None
    error: BaseException | None = None
    # Backoffs in this cycle; model calls and empty replies since a reply was last kept.
    throttles: int = 0
    tries: int = 0
    empty_replies: int = 0

    # The tool of each call that has passed its Before hooks, by index, and the loop detector.
    selected: Mapping[int, Tool | None] = {}
    streaks: Streaks = Streaks()

    # What goes into the result, and how often the model was asked to correct its output.
    text: str = ""
    stop_reason: StopReason | None = None
    output: Any = None
    cause: BaseException | None = None
    corrections: int = 0

    @property
    def fixed_size(self) -> int:
        """The bytes of a request without its window."""
        return self.chosen_size or self.config.size


class Conversation(msgspec.Struct):
    """All that `step` knows. A job's id is `nonce`, which is new at each load, and `serial`."""

    id: str
    agent: AgentSpec
    nonce: str
    serial: int = 0
    state: State = State.IDLE
    detail: str = ""

    # What the model sees, its bytes, and the indexes of the prompt messages that no cut may drop.
    window: tuple[Message, ...] = ()
    size: int = 0
    pinned: tuple[int, ...] = ()
    # What the window's images cost a model that sees them, and the estimate of each model.
    image_tokens: int = 0
    estimates: Mapping[str, TokenEstimate] = {}
    # The calls of the window's last message, until their results are appended.
    calls: list[Call] = []
    # What its tools keep in `ToolContext.state`. It is replaced, and never changed in place.
    tool_state: Mapping[str, Any] = {}

    run: Run | None = None
    queue: tuple[QueuedRun, ...] = ()
    # Whether the queue is suspended. It can be so while one of its runs is being closed.
    dormant: bool = False
    # What a suspended run had added before it was suspended.
    added: tuple[Message, ...] = ()

    @property
    def estimate(self) -> TokenEstimate:
        """That of the current run's model."""
        name = self.run.spec.model_name if self.run else DEFAULT_MODEL
        return self.estimates.get(name) or TokenEstimate()

    def active(self) -> list[RunSpec]:
        """The prompts that will end without another command."""
        waiting = [queued.spec for queued in self.queue if queued.closing or not self.dormant]
        return [self.run.spec, *waiting] if self.run else waiting

    def is_steered(self, run_id: str) -> bool:
        """Whether this is the current run, and another prompt has joined it or is about to."""
        if self.run is None or self.run.spec.run_id != run_id:
            return False
        opened = {spec.run_id for spec in self.run.opened}
        return any(q.steers or q.progress.host or q.spec.run_id in opened for q in self.queue)

    def awaits(self, job: str) -> bool:
        """Whether a reply to this job is still wanted."""
        if self.run is None:
            return False
        return job in (self.run.job, self.run.timer) or any(c.job == job for c in self.calls)


def restore(name: str, agent: AgentSpec, snapshot: Snapshot, nonce: str) -> Conversation:
    """A conversation from the store. Runs that it had not finished are suspended."""
    uses = snapshot.window[-1].tool_uses if snapshot.window else ()
    return Conversation(
        name,
        agent,
        nonce,
        state=State.SUSPENDED if snapshot.queue else State.IDLE,
        window=snapshot.window,
        size=sum(map(size_of, snapshot.window)),
        pinned=snapshot.pinned,
        image_tokens=sum(map(image_tokens, snapshot.window)),
        estimates={DEFAULT_MODEL: snapshot.estimate, **snapshot.named_estimates},
        calls=[snapshot.calls.get(index, Call(use)) for index, use in enumerate(uses)],
        tool_state=snapshot.tool_state,
        queue=snapshot.queue,
        dormant=bool(snapshot.queue),
        added=snapshot.added,
    )
