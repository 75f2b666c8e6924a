"""Turns the commands about schedules, and their waits that are due, into changes to conversations.

A schedule is a row of the store and holds no memory. Each change takes its turn in the line of the
schedule's conversation, which commits a tick's prompt and the time of the next tick together. One
schedule's changes go one at a time.

Only the conversation that has a schedule changes it, even to move it to another. A conversation has
one writer, so no change by another replica can get in between and fail the commit.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.conversation.deadlines import RETRY_S, DeadlineTimer
from loopl_actors.actors.messages import ChangeSchedule
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle import schedules
from loopl_actors.cycle.inputs import ScheduleChange
from loopl_actors.log import log
from loopl_actors.protocol import answers, queries
from loopl_actors.protocol.commands import GetSchedules, Schedule, Unschedule
from loopl_actors.protocol.content import new_id
from loopl_actors.protocol.errors import RefusedError
from loopl_actors.protocol.records import SCHEDULE_WAIT, RunSpec, StoredSchedule, Wait
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import JobFailed
from loopl_actors.runtime.subscribers import answer, refuse

# PostgreSQL cannot index a longer key. This leaves room for the time in a tick's `run_id`.
MAX_KEY_BYTES = 2450


@dataclass(eq=False)
class _Request:
    """A change that is owed to a schedule. `tell` is given its outcome.

    `goes_on_in` is the next conversation to try, if the schedule was not in the last one.
    """

    schedule_id: str
    cause: Schedule | Unschedule | Wait
    on_outcome: Callable[["_Request", Any], None]
    goes_on_in: str | None = None

    def tell(self, message: Any) -> None:
        self.on_outcome(self, message)


class Scheduler:
    """Until `arm`, only the schedules that were given to this scheduler tick.

    `dormant` counts the others. A replica has an `address`. This runs in the supervisor's thread.
    """

    def __init__(
        self,
        children: ChildSupervisor,
        deadlines: DeadlineTimer,
        route: Callable[[str, ChangeSchedule], None],
        accepting: Callable[[], bool],
        dormant: int,
        address: str | None,
    ) -> None:
        self._children, self._deadlines = children, deadlines
        self._route, self._accepting, self.dormant = route, accepting, dormant
        self._id, self._armed = address or new_id(), False
        self._max_key_bytes = MAX_KEY_BYTES if address else math.inf
        self.ticks_elsewhere: Callable[[StoredSchedule], bool] = lambda schedule: False
        self._lines: dict[str, deque[_Request]] = {}
        # The commands that are not answered yet, and each listing with those that it waits for.
        self._open: set[_Request] = set()
        self._listings: list[tuple[GetSchedules, set[_Request]]] = []
        self._retry_from = math.inf
        children.clock.on_set_back(partial(self._soon, self._replan))

    # What the supervisor asks

    def take(self, command: Schedule | Unschedule | GetSchedules) -> None:
        if isinstance(command, GetSchedules):
            self._listings.append((command, set(self._open)))
            self._list()
        elif isinstance(command, Schedule) and _key_bytes(command) > self._max_key_bytes:
            why = f"the conversation's name and the schedule_id have over {MAX_KEY_BYTES} bytes"
            refuse(command, RefusedError(f"{why} together; shorten them"))
        else:
            self._open.add(request := _Request(command.schedule_id, command, self._on_outcome))
            self._enqueue(request)

    def arm(self) -> None:
        if not self._armed:
            self._armed = True
            if self.dormant:
                self.expect(0)
                self._replan()
            self.dormant = 0

    def expect(self, deadline: float) -> None:
        """A schedule in the store is due then."""
        self._deadlines.on_due["schedule"] = self._on_due
        self._deadlines.expect(deadline)

    def recount(self) -> None:
        """Conversations have been erased, and their schedules with them."""

        def counted(dormant: int | JobFailed) -> None:
            if not (self._armed or isinstance(dormant, JobFailed)):
                self.dormant = dormant

        if self.dormant:
            self._children.query(StoreActor, queries.CountSchedules(self._id), counted)

    def close(self, error: BaseException) -> None:
        causes = [request.cause for request in self._open] + [each for each, _ in self._listings]
        self._lines, self._open, self._listings = {}, set(), []
        for command in causes:
            assert not isinstance(command, Wait)
            refuse(command, error)

    # One schedule's line

    def _on_due(self, wait: Wait) -> None:
        schedule_id = wait.id.removeprefix(SCHEDULE_WAIT)
        line = self._lines.get(schedule_id)
        if not (line and len(line) > 1 and line[-1].cause == wait):
            self._enqueue(_Request(schedule_id, wait, self._on_outcome))

    def _enqueue(self, request: _Request) -> None:
        line = self._lines.setdefault(request.schedule_id, deque())
        line.append(request)
        if len(line) == 1:
            self._start(request)

    def _start(self, request: _Request) -> None:
        if isinstance(request.cause, Unschedule):
            locate = queries.LocateWait(SCHEDULE_WAIT + request.schedule_id)
            self._children.query(StoreActor, locate, partial(self._send, request))
        else:
            self._send(request, request.cause.conversation)

    def _send(self, request: _Request, name: str | JobFailed | None) -> None:
        if isinstance(name, str):
            plan = partial(self._plan, request, name)
            self._route(name, ChangeSchedule(request.schedule_id, plan, request))
        else:
            request.tell(name)

    def _plan(
        self, request: _Request, name: str, stored: StoredSchedule | None
    ) -> ScheduleChange | None:
        """The change for the conversation `name` to make, now that the schedule is known.

        A move starts as a new schedule in its target. The store leaves that out, since the id is
        taken, but the target then exists and has accepted it.
        """
        cause, now = request.cause, self._children.clock.now()
        old = stored if stored and stored.conversation == name else None
        if not isinstance(cause, Wait):
            wanted = cause.conversation if isinstance(cause, Schedule) else name
            place = stored.conversation if stored else wanted
            request.goes_on_in = None if place == name else place
        if isinstance(cause, Schedule) and (old or name == cause.conversation):
            spec = RunSpec("", cause.text, cause.output, **cause.options())
            how = cause.timing, cause.missed, cause.if_busy
            new = StoredSchedule(cause.schedule_id, cause.conversation, spec, *how, self._id)
            return ScheduleChange(stored, schedules.first(new, old, now), is_new=True)
        if not old:
            return None
        if isinstance(cause, Unschedule):
            return ScheduleChange(old, replace(old, due=math.inf))
        if self._is_dormant(old) or not self._accepting():
            return None
        new, tick = schedules.advance(old, now)
        run_id = None if tick is None else schedules.run_id(old.schedule_id, tick)
        if new is old:
            self.expect(old.due)  # The clock may have gone back since the timer passed it.
            return None
        return ScheduleChange(old, new, run_id)

    def _on_outcome(self, request: _Request, outcome: Any) -> None:
        """The outcome is the change that was committed, None if there was none, or a failure."""
        if not (line := self._lines.get(request.schedule_id)) or line[0] is not request:
            return
        cause, change = request.cause, outcome if isinstance(outcome, ScheduleChange) else None
        if request.goes_on_in and (change or not outcome):
            self._soon(partial(self._send, request, request.goes_on_in))
            return
        if change:
            self.expect(change.new.due)
            self.dormant -= bool(change.old and self._is_dormant(change.old))
        if isinstance(cause, Wait):
            if change and change.skipped:
                log.info("tick_skipped", conversation=cause.conversation, run_id=change.skipped)
            if outcome and not change:
                self._retry(cause.deadline)
        elif outcome and not change:
            refuse(cause, outcome.error)
        else:
            found = change and (change.new if change.is_new else change.old)
            answer(cause, answers.Schedules((self._info(found),) if found else ()))
        self._open.discard(request)
        for _, awaited in self._listings:
            awaited.discard(request)
        self._list()
        line.popleft()
        if line:
            # A conversation is in the middle of a step now, so it must not be sent anything.
            self._soon(partial(self._start, line[0]))
        else:
            del self._lines[request.schedule_id]

    def _soon(self, action: Callable[[], None]) -> None:
        """From any thread, have the supervisor act once it is done with its current message."""
        self._children.new_job(None, lambda _: action()).finish(None)

    def _retry(self, deadline: float) -> None:
        """A tick could not be stored or queued. It is still due, so have it come up again."""

        def again() -> None:
            earliest, self._retry_from = self._retry_from, math.inf
            self._deadlines.expect(earliest)

        if self._retry_from == math.inf:
            log.warning("tick_postponed", seconds=RETRY_S)
            self._children.call_later(RETRY_S, again)
        self._retry_from = min(self._retry_from, deadline)

    def _replan(self) -> None:
        """Go over the schedules that were planned at a time that the clock has not come to."""

        def found(waits: tuple[Wait, ...] | JobFailed) -> None:
            if isinstance(waits, JobFailed):
                self._children.call_later(RETRY_S, self._replan)
            else:
                for wait in waits:
                    self._on_due(wait)

        if self._accepting():
            ahead = queries.FindSchedulesAhead(self._children.clock.now())
            self._children.query(StoreActor, ahead, found)

    # Listing

    def _list(self) -> None:
        def found(command: GetSchedules, reply: tuple[StoredSchedule, ...] | JobFailed) -> None:
            if isinstance(reply, JobFailed):
                refuse(command, reply.error)
            else:
                answer(command, answers.Schedules(tuple(map(self._info, reply))))

        ready = [command for command, awaited in self._listings if not awaited]
        self._listings = [listing for listing in self._listings if listing[1]]
        for command in ready:
            query = queries.FindSchedules(command.conversation)
            self._children.query(StoreActor, query, partial(found, command))

    def _is_dormant(self, schedule: StoredSchedule) -> bool:
        return not self._armed and schedule.armed_by != self._id

    def _info(self, schedule: StoredSchedule) -> answers.ScheduleInfo:
        timing, spec = schedule.timing, schedule.spec
        return answers.ScheduleInfo(
            schedule.schedule_id,
            schedule.conversation,
            spec.text or "",
            spec.context,
            timing.at,
            timing.every,
            timing.cron,
            timing.timezone,
            schedule.missed,
            schedule.due,
            schedule.last_run_id,
            self._is_dormant(schedule) and not self.ticks_elsewhere(schedule),
        )


def _key_bytes(command: Schedule) -> int:
    return len((command.conversation + command.schedule_id).encode())
