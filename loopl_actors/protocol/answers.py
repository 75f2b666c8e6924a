"""What a command's `reply_to` gets: its answer, or `Refused`."""

from typing import Any, Literal

import msgspec

from loopl_actors.protocol.commands import Command, RunState
from loopl_actors.protocol.content import Message, ToolUse
from loopl_actors.protocol.errors import LooplError
from loopl_actors.protocol.events import ApprovalNeeded, ResultNeeded, RunRef
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.timing import Missed


class Done(msgspec.Struct, frozen=True):
    command: Command


class Refused(msgspec.Struct, frozen=True):
    command: Command
    error: LooplError


class Decided(msgspec.Struct, frozen=True):
    """The answer to `Decide`. An approval is `expired` once timed out, stopped or decided."""

    approval_id: str
    status: Literal["applied", "expired", "unknown"]


class Delivered(msgspec.Struct, frozen=True):
    """The answer to `Deliver`. A call is `expired` once timed out, stopped or given a result."""

    tool_use_id: str
    status: Literal["applied", "expired", "unknown"]


class Pending(msgspec.Struct, frozen=True):
    calls: tuple[ResultNeeded, ...]


class Decision(msgspec.Struct, frozen=True):
    """A `Decide` that was applied at `time`. `tool_use` is the call as it was put up."""

    approval_id: str
    conversation: str
    run_id: str
    tool_use: ToolUse
    allow: bool
    reason: str
    by: str | None
    arguments: dict[str, Any] | None
    time: float


class Decisions(msgspec.Struct, frozen=True):
    decisions: tuple[Decision, ...]


class Messages(msgspec.Struct, frozen=True):
    conversation: str
    messages: tuple[Message, ...]


class ToolState(msgspec.Struct, frozen=True):
    conversation: str
    state: dict[str, Any]


class RunInfo(msgspec.Struct, frozen=True):
    """A finished run has its `result`, without the `messages`. A sub-agent's has a `parent`.

    It was accepted at `created` and finished at `ended`, in seconds since the epoch. Pass `cursor`
    as `GetRuns.before` to list the runs before it.
    """

    conversation: str
    run_id: str
    state: RunState
    text: str | None
    context: Any
    result: AgentResult | None
    parent: RunRef | None = None
    created: float | None = None
    ended: float | None = None
    cursor: str = ""


class Runs(msgspec.Struct, frozen=True):
    runs: tuple[RunInfo, ...]


class ScheduleInfo(msgspec.Struct, frozen=True):
    """Times are in seconds since the epoch. One that is `dormant` waits for `Resume`."""

    schedule_id: str
    conversation: str
    text: str
    context: Any
    at: float | None
    every: float | None
    cron: str | None
    timezone: str | None
    missed: Missed
    next_tick: float
    last_run_id: str | None
    dormant: bool


class Schedules(msgspec.Struct, frozen=True):
    schedules: tuple[ScheduleInfo, ...]


class Approvals(msgspec.Struct, frozen=True):
    approvals: tuple[ApprovalNeeded, ...]


class ConversationInfo(msgspec.Struct, frozen=True):
    """`updated` is the last change in its family, in seconds since the epoch."""

    conversation: str
    messages: int
    unfinished_runs: int
    updated: float
    parent: str | None = None


class Conversations(msgspec.Struct, frozen=True):
    conversations: tuple[ConversationInfo, ...]


class Status(msgspec.Struct, frozen=True):
    """`states` counts the conversations in memory by state, `restarts` the deaths by child.

    `dormant` counts the suspended runs and the stored schedules that `Resume` would pick up.
    """

    accepting: bool
    running: int
    queued: int
    states: dict[str, int]
    restarts: dict[str, int]
    abandoned_threads: int
    store_error: str | None
    dormant: int
