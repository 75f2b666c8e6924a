"""Takes one conversation out of memory while its run only waits, and brings it back."""

import math
from collections.abc import Callable
from functools import partial

from loopl_actors.actors.conversation.commits import Commits
from loopl_actors.actors.conversation.jobs import JobReply, RunJobs
from loopl_actors.actors.conversation.live_runs import LiveRuns
from loopl_actors.actors.conversation.parked import Parked
from loopl_actors.cycle import parking
from loopl_actors.cycle.state import Conversation
from loopl_actors.protocol.records import SetParked, Wait
from loopl_actors.protocol.times import TOLERANCE_S
from loopl_actors.runtime.job import JobFailed


class Packer:
    """The state is packed into the store first. Then `park` gives what the router has to keep."""

    def __init__(
        self, runs: LiveRuns, jobs: RunJobs, commits: Commits, is_parked: Callable[[str], bool]
    ) -> None:
        self._runs, self._jobs, self._commits, self._is_parked = runs, jobs, commits, is_parked
        # The state that the store has packed, if any, and the last that it could not take.
        self.packed: Conversation | None = None
        self._not_packed: Conversation | None = None
        self.packing = False

    def waits(self, state: Conversation, now: float) -> list[Wait]:
        """What the run waits for, if that is all that it does and no deadline has come."""
        jobs = self._jobs
        if self._commits.under_way or not parking.can_pack(state) or state is self._not_packed:
            return []
        if jobs.can_progress(math.inf):
            return []
        if not all(self._is_parked(call.child.conversation) for call in jobs.sub_agents()):
            return []
        waits = [wait for wait, _ in parking.timers(state)] + jobs.sub_agent_waits()
        idle = len(waits) == len(jobs.by_id)
        return waits if idle and all(wait.deadline > now + TOLERANCE_S for wait in waits) else []

    def pack(self, state: Conversation, waits: list[Wait], then: Callable[[], None]) -> None:
        """Store a run that only waits. If that fails, it stays in memory and comes to no harm."""

        def committed(failure: JobFailed | None) -> None:
            self.packing = False
            if failure:
                self._not_packed = state
            else:
                self.packed = state
            then()

        self.packing = True
        timed = [wait for wait in waits if wait.deadline < math.inf]
        self._commits.send([SetParked(parking.pack(state)), *timed], committed)

    def outdate(self) -> list[SetParked]:
        """The write with which a commit drops what the store has packed, if it has anything."""
        packed, self.packed = self.packed, None
        return [SetParked(None)] if packed else []

    def park(self, state: Conversation, waits: list[Wait]) -> Parked:
        assert state.run is not None
        runs, parent = self._runs.park(state), state.run.spec.parent
        alone = len(runs) == 1 and not (parent or self._jobs.sub_agents())
        plain = alone and runs[0].keys() <= {"spec", "scope"}
        return Parked(
            state.run.config.agent,
            runs[0].get("scope"),
            () if plain else runs,
            tuple((q.spec.run_id, "running" if q.progress.host else "queued") for q in state.queue),
            parking.substitutes(state.run, state.calls) or None,
            self._jobs.park(),
            parent.conversation if parent else None,
            min(wait.deadline for wait in waits),
        )

    def unpark(
        self, parked: Parked, state: Conversation | None, on_reply: Callable[[str, JobReply], None]
    ) -> None:
        """Bring back the listeners and the sub-agents' jobs, even if there is no `state`."""
        self._runs.unpark(parked, state)
        for job in parked.sub_agents:
            job.on_reply = partial(on_reply, job.message.job)
            self._jobs.attach(job, next(iter(self._runs.by_id.values())))
