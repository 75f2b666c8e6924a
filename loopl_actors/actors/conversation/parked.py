"""What stays in memory of the conversations that are parked in the store while they wait."""

import contextvars
import math
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from loopl_actors.cycle.agent_spec import AgentSpec
from loopl_actors.protocol.commands import RunState
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.job import Job, within


class Parked(msgspec.Struct, frozen=True):
    """What the store cannot keep of one conversation.

    `runs` has the fields of each `LiveRun` that are not empty, and is empty itself for a lone run
    that has only its `scope`. `queued` are the ids in the queue, with the state that each shows.
    `deadline` is the earliest, for the sake of listeners while the store cannot be read.
    """

    agent: AgentSpec
    scope: contextvars.Context | None = None
    runs: tuple[dict[str, Any], ...] = ()
    queued: tuple[tuple[str, RunState], ...] = ()
    substitutes: Mapping[int, Tool | None] | None = None
    sub_agents: tuple[Job[Any], ...] = ()
    parent: str | None = None
    deadline: float = math.inf

    def state_of(self, run_id: str) -> RunState:
        return dict(self.queued).get(run_id, "running")

    @property
    def has_listeners(self) -> bool:
        return any("listeners" in run for run in self.runs)


def same_variables(one: contextvars.Context | None, other: contextvars.Context | None) -> bool:
    """By identity, since comparing the values would run user code. Jobs that are over are gone."""

    def identities(scope: contextvars.Context) -> set[tuple[int, int]]:
        jobs = {(0, id(job)) for job in scope.get(within, ()) if not job.over}
        return jobs | {(id(name), id(value)) for name, value in scope.items() if name is not within}

    return one is other if one is None or other is None else identities(one) == identities(other)


class ParkedNames:
    """The names that were parked at one moment, for any thread. Only later changes are copied."""

    def __init__(self, by_name: Mapping[str, Parked | None]) -> None:
        self._by_name = by_name
        self.changed: dict[str, Parked | None] = {}

    def __contains__(self, name: object) -> bool:
        # The current record is read first, since a change is noted before it is made.
        return self.changed.get(str(name), self._by_name.get(str(name))) is not None


class ParkedConversations:
    """Conversations whose records say the same share one, and so cost little but their names."""

    def __init__(self) -> None:
        # One that is not parked has None, which keeps its place in the order of `names`.
        self._by_name: dict[str, Parked | None] = {}
        self._shared: deque[Parked] = deque(maxlen=4)
        self._snapshots: weakref.WeakSet[ParkedNames] = weakref.WeakSet()
        self.running = self.queued = 0

    def __contains__(self, name: str) -> bool:
        """Whether it is parked or in memory."""
        return name in self._by_name

    def get(self, name: str) -> Parked | None:
        return self._by_name.get(name)

    def names(self) -> Iterator[str]:
        """The conversations that are parked or in memory, in the order that they came."""
        return iter(list(self._by_name))

    def snapshot(self) -> ParkedNames:
        self._snapshots.add(names := ParkedNames(self._by_name))
        return names

    def put(self, name: str, parked: Parked | None) -> None:
        if name in self._by_name and self._by_name[name] is parked:
            return
        for names in self._snapshots:
            names.changed.setdefault(name, self.get(name))
        if parked and not (parked.runs or parked.substitutes or parked.sub_agents):
            parked = self._share(parked)
        for record, sign in (self.get(name), -1), (parked, 1):
            if record:
                self.running += sign
                self.queued += sign * len(record.queued)
        self._by_name[name] = parked
        if not self.running:
            self._shared.clear()

    def remove(self, name: str) -> None:
        self.put(name, None)
        del self._by_name[name]

    def _share(self, parked: Parked) -> Parked:
        for other in self._shared:
            if same_variables(parked.scope, other.scope) and parked.agent == other.agent:
                return other
        self._shared.appendleft(parked)
        return parked
