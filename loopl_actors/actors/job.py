"""One piece of work that the supervisor waits for."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

# A model that streams faster than the supervisor reads must wait, or it would bury a Stop.
BACKLOG = 64

# The jobs on whose behalf the current code runs, outermost first.
within: contextvars.ContextVar[tuple[Job, ...]] = contextvars.ContextVar("within", default=())


class Owner(NamedTuple):
    """The supervisor, by its inbox, and the conversation that a job is for."""

    supervisor: object
    conversation: str


class Broken(NamedTuple):
    """The reply to a job that failed in our own code or in the store."""

    error: BaseException


def _unwatched(worker: object, busy: bool) -> None:
    pass


class Job:
    """Carries an order to a child and replies back. Every method is safe from any thread.

    It is over once it is finished or cancelled, and whatever is posted after that is dropped.
    """

    def __init__(
        self,
        order: Any,
        notify: Callable[[Job], None],
        on_reply: Callable[[Any], None],
        owner: Owner,
        scope: contextvars.Context | None = None,
    ) -> None:
        self.order, self.notify, self.on_reply, self.owner = order, notify, on_reply, owner
        self.over: bool = False
        # Told when something starts or stops working on the job, for a test's clock to wait on.
        self.busy: Callable[[object, bool], None] = _unwatched
        # The context variables of whoever sent the prompt, for the user code that this job runs.
        self.scope = scope.copy() if scope else contextvars.Context()
        outer = (job for job in self.scope.get(within, ()) if not job.over)
        self.scope.run(within.set, (*outer, self))
        self._claimed = False
        self._replies: list[Any] = []
        self._when_over: list[Callable[[], None]] = []
        self._lock = threading.Condition(threading.Lock())

    def claim(self) -> bool:
        """True once, so that a job that is sent again after a restart is not done again."""
        with self._lock:
            first, self._claimed = not (self._claimed or self.over), True
            return first

    def post(self, reply: Any, last: bool = False) -> None:
        with self._lock:
            if self.over:
                return
            self._replies.append(reply)
            wake, self.over = len(self._replies) == 1, last
        if last:
            self._end()
        if wake:
            self.notify(self)

    def finish(self, reply: Any) -> None:
        self.post(reply, last=True)

    def take(self) -> tuple[list[Any], bool]:
        """The replies so far, and whether they are the last."""
        with self._lock:
            replies, self._replies = self._replies, []
            self._lock.notify_all()
            return replies, self.over

    @property
    def backlogged(self) -> bool:
        return len(self._replies) >= BACKLOG

    def wait_for_room(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: not self.backlogged)

    def cancel(self) -> None:
        with self._lock:
            self.over, self._replies = True, []
            self._lock.notify_all()
        self._end()

    def when_over(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self.over:
                self._when_over.append(callback)
                return
        callback()

    def _end(self) -> None:
        with self._lock:
            callbacks, self._when_over = self._when_over, []
        for callback in callbacks:
            callback()
        # The scope refers to this job, and a cycle would keep both until the next collection.
        self.scope = contextvars.Context()
