"""The messages that the StoreActor takes: a `Batch` of writes, queries, and requests to erase.

A query's base class names the type of its reply. `storage/reads.py` has the SQL for each.
"""

import math
from collections.abc import Container
from typing import Any, Generic, Self, TypeVar

import msgspec

from loopl_actors.protocol.answers import ConversationInfo, Decision, RunInfo
from loopl_actors.protocol.commands import GetRuns, RunState
from loopl_actors.protocol.content import Message, StoredMessage
from loopl_actors.protocol.events import ApprovalNeeded, ResultNeeded, RunRef
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.records import Batch, Snapshot, StoredSchedule, Wait
from loopl_actors.protocol.result import AgentResult

Reply = TypeVar("Reply", covariant=True)


class Query(msgspec.Struct, Generic[Reply], frozen=True):
    """A read that sees every commit that has been acknowledged."""


class SlowQuery(Query[Reply], frozen=True):
    """A read that may be long. It sees the commits sent before it, and holds up none after it."""


class Barrier(SlowQuery[None], frozen=True):
    """Reads nothing. Its reply comes after those to the loads and commits sent before it."""


class Load(Query[tuple[Snapshot | None, AgentResult | None]], frozen=True):
    """A conversation's snapshot, if that is wanted, and the result of `run_id`, if it has one."""

    conversation: str
    run_id: str | None = None
    with_snapshot: bool = True


class ReadHistory(SlowQuery[tuple[Message, ...]], frozen=True):
    """The messages at positions from `start` up to `end`, or only those that one run added."""

    conversation: str
    start: int = 0
    end: int | None = None
    run_id: str | None = None


class ReadStoredMessages(SlowQuery[tuple[StoredMessage, ...]], frozen=True):
    """The messages at positions from `start` up to `end`, with their times."""

    conversation: str
    start: int = 0
    end: int | None = None


class ReadWindow(SlowQuery[tuple[Message, ...]], frozen=True):
    """The messages that the model would see next."""

    conversation: str


class ReadToolState(SlowQuery[dict[str, Any]], frozen=True):
    """What a conversation's tools keep in `ToolContext.state`."""

    conversation: str


class ReadImages(SlowQuery[tuple[Image, ...]], frozen=True):
    """The images with these ids, with their bytes. One that has been erased is left out."""

    ids: tuple[str, ...]


class FindRuns(SlowQuery[tuple[RunInfo, ...]], frozen=True):
    """As `GetRuns`. A run is suspended unless it is `live`, or in a `parked` conversation.

    For a `replica`, the conversations of the others count as parked.
    """

    conversation: str | None = None
    run_id: str | None = None
    limit: int | None = None
    state: RunState | None = None
    since: float | None = None
    until: float | None = None
    before: str | None = None
    live: dict[RunRef, RunState] = {}
    parked: Container[str] = ()
    replica: str | None = None

    @classmethod
    def of(cls, command: GetRuns, live: dict[RunRef, RunState], replica: str | None) -> Self:
        names = (name for name in cls.__struct_fields__ if hasattr(command, name))
        return cls(**{name: getattr(command, name) for name in names}, live=live, replica=replica)


class FindUnfinished(Query[tuple[RunInfo, ...]], frozen=True):
    """The runs to resume, for one conversation and its ancestors or for all, oldest first.

    Sub-agents' runs are left out, since their parents pick them up. `after` is a run's cursor.
    For a `replica`, so are the runs that another has.
    """

    conversation: str | None = None
    after: str | None = None
    limit: int | None = None
    replica: str | None = None


class CountUnfinished(Query[int], frozen=True):
    """How many runs `FindUnfinished` would find in all."""


class FindOrphans(Query[tuple[str, ...]], frozen=True):
    """The conversations of unfinished sub-agents that no call waits for."""


class FindConversations(SlowQuery[tuple[ConversationInfo, ...]], frozen=True):
    """The conversations whose family has not changed after a time, oldest first."""

    unchanged_since: float = math.inf


class FindApprovals(SlowQuery[tuple[ApprovalNeeded, ...]], frozen=True):
    """The approvals that can still be decided at `now`, the most urgent first."""

    now: float


class FindPending(SlowQuery[tuple[ResultNeeded, ...]], frozen=True):
    """The calls that can still be given a result at `now`, the most urgent first."""

    now: float
    conversation: str | None = None


class FindDecisions(SlowQuery[tuple[Decision, ...]], frozen=True):
    conversation: str | None = None
    approval_id: str | None = None


class LocateWait(Query[str | None], frozen=True):
    """The conversation of a wait, even of an approval or a deferred call that is over."""

    id: str


class FindWaits(Query[tuple[Wait, ...]], frozen=True):
    """Up to `limit` waits that have a deadline, in the order of deadline and id, from `first`."""

    first: tuple[float, str]
    limit: int


class ReadSchedule(Query[StoredSchedule | None], frozen=True):
    schedule_id: str


class FindSchedules(SlowQuery[tuple[StoredSchedule, ...]], frozen=True):
    """The schedules of one conversation or of all, the next one first."""

    conversation: str | None = None


class FindSchedulesAhead(SlowQuery[tuple[Wait, ...]], frozen=True):
    """The waits of the schedules that were planned later than `now`."""

    now: float


class CountSchedules(Query[int], frozen=True):
    """How many schedules there are, leaving out those that one supervisor has armed."""

    not_armed_by: str = ""


class FindErasable(SlowQuery[tuple[str, ...]], frozen=True):
    """Those of `conversations` whose family has no unfinished run, each before its descendants."""

    conversations: tuple[str, ...]


class Update(Query[None], frozen=True):
    """A change apart from any commit, which is made in short steps and is safe to repeat."""


class Erase(msgspec.Struct, frozen=True):
    """Delete the conversations that `FindErasable` gave. The reply is None."""

    conversations: tuple[str, ...]


class Scrub(msgspec.Struct, frozen=True):
    """Overwrite what deleted rows have left on the disk. The reply is None."""


StoreMessage = Batch | Query[object] | Erase | Scrub
