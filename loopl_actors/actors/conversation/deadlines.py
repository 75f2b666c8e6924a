"""One timer for all the waits in the store, set for the earliest of their deadlines."""

import math
from collections.abc import Callable

from loopl_actors.actors.store import StoreActor
from loopl_actors.log import log
from loopl_actors.protocol.queries import FindWaits
from loopl_actors.protocol.records import Wait, WaitKind
from loopl_actors.protocol.times import TOLERANCE_S
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import JobFailed

# How many waits are read at a time, and how soon a read that failed is tried again.
PAGE, RETRY_S = 50, 5
NEVER = (math.inf, "")


class DeadlineTimer:
    """Goes through the stored waits by deadline, and gives each to `on_due[kind]` when it is due.

    It starts only at a deadline that it was told to `expect`, so nothing that an earlier
    supervisor stored happens by itself. A handler must ignore a wait that it does not want, or that
    it is given again. All of this runs in the supervisor's thread.
    """

    def __init__(self, children: ChildSupervisor) -> None:
        self._children = children
        self.on_due: dict[WaitKind, Callable[[Wait], None]] = {}
        self.on_failure: Callable[[float], None] = lambda now: None
        # The deadline and id from which the next read starts.
        self._next = NEVER
        self._reading = False
        self._call_off: Callable[[], None] = lambda: None

    def expect(self, deadline: float) -> None:
        """A wait with this deadline has been committed. With 0, go through all the stored ones."""
        if (deadline, "") < self._next:
            self._next = (deadline, "")
            self._set(deadline)

    def ignore(self, *kinds: WaitKind) -> None:
        """No wait of these kinds is wanted any more. With no kind left, the timer stops."""
        for kind in kinds:
            self.on_due.pop(kind, None)
        if not self.on_due:
            self._set(math.inf)

    def _set(self, time: float) -> None:
        self._call_off()
        if not self.on_due:
            # A place with no timer set for it would make `expect` pass over later deadlines.
            self._next = NEVER
        elif time < math.inf and not (self._reading or self._children.closing):
            self._call_off = self._children.call_at(time, self._read)

    def _read(self) -> None:
        if self._reading or self._children.closing:
            return
        first, self._next, self._reading = self._next, NEVER, True

        def found(waits: tuple[Wait, ...] | JobFailed) -> None:
            now, self._reading = self._children.clock.now(), False
            if isinstance(waits, JobFailed):
                log.error("deadlines_not_read", exc_info=waits.error)
                self._next = min(self._next, first)
                self.on_failure(now)
                self._set(now + RETRY_S)
                return
            due = [wait for wait in waits[:PAGE] if wait.deadline <= now + TOLERANCE_S]
            self._next = min([self._next, *((w.deadline, w.id) for w in waits[len(due) :])])
            for wait in () if self._children.closing else due:
                if handler := self.on_due.get(wait.kind):
                    handler(wait)
            self._set(self._next[0])

        self._children.query(StoreActor, FindWaits(first, PAGE + 1), found)
