"""Watches the other replicas: takes over from the dead, and lets go of what was taken from us."""

import contextvars
from collections.abc import Callable

from msgspec.structs import replace

from loopl_actors.actors.conversation.router import Router
from loopl_actors.actors.conversation.scheduler import Scheduler
from loopl_actors.actors.replicas.messages import CheckOwner, TakeOver
from loopl_actors.actors.replicas.replica import Replica, Replies
from loopl_actors.actors.store import StoreActor
from loopl_actors.log import log
from loopl_actors.protocol import ownership
from loopl_actors.protocol.answers import Status
from loopl_actors.protocol.commands import GetStatus
from loopl_actors.protocol.ownership import NOBODY, Membership
from loopl_actors.protocol.records import StoredSchedule
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import JobFailed
from loopl_actors.runtime.subscribers import answer

POLL_S = 0.5
# How many conversations are taken over at a time.
PAGE = 100
# How long `GetStatus` waits for the store to count what is dormant.
STATUS_S = 0.25


class Failover:
    """Polls the store. It takes over only once it has the `scope` of a `Resume`."""

    def __init__(
        self, replica: Replica, children: ChildSupervisor, router: Router, scheduler: Scheduler
    ) -> None:
        self._replica, self._children = replica, children
        self._router, self._scheduler = router, scheduler
        self._scope: contextvars.Context | None = None
        self._known = Membership()
        # Whether parked runs, the others, or both are being taken over.
        self._taking: set[bool] = set()
        self._must_check = False
        self._dormant = 0
        self._awaiting_count: list[Callable[[], None]] = []
        self._counting = False
        replica.forwarder.route, scheduler.ticks_elsewhere = router.route, self._ticks_elsewhere

    def take_over(self, scope: contextvars.Context | None) -> None:
        """From now on or, with None, no longer. The others are told at once."""
        self._scope = scope
        self._children.query(StoreActor, self._poll_query(), self._note)

    def on_replicas_changed(self) -> None:
        """One that has shut down has handed over its runs."""
        self._take_from(frozenset({NOBODY}))

    def _ticks_elsewhere(self, schedule: StoredSchedule) -> bool:
        return schedule.armed_by in self._known.live or any(self._known.live.values())

    # Polling

    def poll(self) -> None:
        if not self._children.closing:
            self._children.query(StoreActor, self._poll_query(), self._on_polled)

    def _poll_query(self) -> ownership.Poll:
        return ownership.Poll(self._replica.address, self._scope is not None)

    def _note(self, found: Membership | JobFailed) -> None:
        if isinstance(found, JobFailed):
            log.warning("poll_failed", exc_info=found.error)
            self._must_check = True
        else:
            self._known, self._must_check = found, self._must_check or found.rejoined

    def _on_polled(self, found: Membership | JobFailed) -> None:
        self._replica.call_later(POLL_S, self.poll)
        before = self._known
        self._note(found)
        if not (isinstance(found, JobFailed) or self._children.closing):
            if self._must_check:
                self._check_owners()
            for name, hand_over in list(self._replica.unreleased.items()):
                if name not in self._router.parked:
                    self._replica.release(name, hand_over)
            if self._scope is not None:
                self._scheduler.expect(found.next_tick)
            # An owner whose connection was only cut is back by the next poll.
            self._take_from(found.dead & (before.dead | {NOBODY}))

    def _take_from(self, dead: frozenset[str]) -> None:
        """Parked runs can be very many, so those that were at work must not wait behind them."""
        for parked in {False, True} - self._taking if dead and self._scope is not None else ():
            self._take_page(ownership.FindAbandoned(dead, parked, "", PAGE))

    def _take_page(self, page: ownership.FindAbandoned) -> None:
        def found(names: tuple[str, ...] | JobFailed) -> None:
            scope = None if self._children.closing else self._scope
            if isinstance(names, JobFailed) or not names or scope is None:
                self._taking.remove(page.parked)
                return
            replies = Replies(len(names), lambda _: self._take_page(replace(page, after=names[-1])))
            for name in names:
                self._router.route(name, TakeOver(scope, replies))

        self._taking.add(page.parked)
        self._children.query(StoreActor, page, found)

    def _check_owners(self) -> None:
        """A conversation learns of its loss at its next commit, but none may come."""

        def found(lost: tuple[str, ...] | JobFailed) -> None:
            if isinstance(lost, JobFailed):
                self._must_check = True
                return
            for name in lost:
                if not self._router.drop_if_unheard(name):
                    self._router.route(name, CheckOwner())

        self._must_check = False
        if names := tuple(self._router.parked.names()):
            lost = ownership.FindLost(names, self._replica.address)
            self._children.query(StoreActor, lost, found)

    # Status

    def answer_status(self, command: GetStatus, status: Status) -> None:
        """Add the count of what is dormant. If the store is slow, the last count has to do."""

        def give() -> None:
            if not given:
                given.append(True)
                answer(command, replace(status, dormant=self._dormant))

        given: list[bool] = []
        self._replica.call_later(STATUS_S, give)
        self._awaiting_count.append(give)
        self._count()

    def _count(self) -> None:
        """One count at a time, for all who have asked before it began."""

        def counted(dormant: int | JobFailed) -> None:
            self._counting = False
            if not isinstance(dormant, JobFailed):
                self._dormant = dormant
            for give in waiting:
                give()
            self._count()

        if self._awaiting_count and not self._counting:
            waiting, self._awaiting_count, self._counting = self._awaiting_count, [], True
            count = ownership.CountDormant(self._replica.address, self._scope is not None)
            self._children.query(StoreActor, count, counted)
