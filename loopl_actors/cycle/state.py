"""The state of one conversation. `step` changes only its own copy."""

import enum
from collections.abc import Mapping
from typing import Any

import msgspec

from loopl_actors.cycle.agent_spec import AgentSpec, RunConfig
from loopl_actors.cycle.assembler import PartialMessage
from loopl_actors.cycle.linked_list import Link
from loopl_actors.cycle.loop_detector import Streaks
from loopl_actors.cycle.tokens import size_of
from loopl_actors.protocol.content import Message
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
    IDLE = "Idle"
    SUSPENDED = "Suspended"
    RUNNING_HOOKS = "RunningHooks"
    CALLING_MODEL = "CallingModel"
    BACKING_OFF = "BackingOff"
    REDUCING_CONTEXT = "ReducingContext"
    RUNNING_TOOLS = "RunningTools"
    CHECKING_OUTPUT = "CheckingOutput"
    CANCELLING = "Cancelling"


class Run(msgspec.Struct):
    """The prompt under way."""

    spec: RunSpec
    config: RunConfig
    progress: Progress
    began: float
    # The window and its task before this run, to go back to if the prompt can never fit.
    origin: tuple[tuple[Message, ...], tuple[int, ...]]
    added: Link[Message] | None = None
    # The prompts that are owed an AfterInvocationEvent: this one, then those that steered it.
    opened: tuple[RunSpec, ...] = ()

    # What the run waits for outside its calls, since when, and the timer of `max_wall_time`.
    job: str | None = None
    since: float = 0
    timer: str | None = None

    # The current cycle. `attempts` counts throttled calls, `tries` all calls since the last
    # reply that was kept, and `sent` is the size of the request.
    in_cycle: bool = False
    fitted: bool = False
    overflowed: bool = False
    attempts: int = 0
    tries: int = 0
    sent: int = 0
    offered: frozenset[str] = frozenset()
    draft: PartialMessage = PartialMessage()
    streamed_text: str = ""
    empty_replies: int = 0
    text: str = ""
    stop_reason: StopReason | None = None

    # The current batch: whether it is open, whether BeforeTools ran, and each call's tool.
    in_tools: bool = False
    tools_hooked: bool = False
    selected: Mapping[int, Tool | None] = {}
    results: Message | None = None
    streaks: Streaks = Streaks()

    unchecked: bool = False
    corrections: int = 0
    output: Any = None
    cause: BaseException | None = None


class Conversation(msgspec.Struct):
    """`nonce` makes this incarnation's job ids unlike those of any other."""

    id: str
    agent: AgentSpec
    nonce: str
    serial: int = 0
    state: State = State.IDLE
    detail: str = ""

    window: tuple[Message, ...] = ()
    size: int = 0
    pinned: tuple[int, ...] = ()
    estimate: TokenEstimate = TokenEstimate()
    # The calls of the window's last message, until their results are appended.
    calls: list[Call] = []
    # Messages that are owed a MessageAddedEvent, each with the prompt that it came from.
    unannounced: tuple[tuple[Message, RunSpec], ...] = ()

    run: Run | None = None
    queue: tuple[QueuedRun, ...] = ()
    # Whether the queue is suspended. It can be so while one of its runs is being closed.
    dormant: bool = False
    # What a suspended run had added before it was suspended.
    added: tuple[Message, ...] = ()

    def active(self) -> list[RunSpec]:
        """The prompts that will end without another command."""
        waiting = [ticket.spec for ticket in self.queue if ticket.closing or not self.dormant]
        return [self.run.spec, *waiting] if self.run else waiting

    def is_steered(self, run_id: str) -> bool:
        """Whether this is the current run, and another prompt has joined it or is about to."""
        if self.run is None or self.run.spec.run_id != run_id:
            return False
        opened = {task.run_id for task in self.run.opened}
        return any(t.steers or t.progress.host or t.spec.run_id in opened for t in self.queue)

    def awaits(self, job: str) -> bool:
        if self.run is None:
            return False
        return job in (self.run.job, self.run.timer) or any(c.job == job for c in self.calls)


def restore(name: str, setup: AgentSpec, snapshot: Snapshot, nonce: str) -> Conversation:
    """A conversation from the store. Runs that it had not finished are suspended."""
    uses = snapshot.window[-1].tool_uses if snapshot.window else ()
    return Conversation(
        name,
        setup,
        nonce,
        state=State.SUSPENDED if snapshot.queue else State.IDLE,
        window=snapshot.window,
        size=sum(map(size_of, snapshot.window)),
        pinned=snapshot.pinned,
        estimate=snapshot.estimate,
        calls=[snapshot.calls.get(index, Call(use)) for index, use in enumerate(uses)],
        queue=snapshot.queue,
        dormant=bool(snapshot.queue),
        added=snapshot.added,
    )
