"""One piece of work that the supervisor waits for."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from loopl_actors.cycle.inputs import Streamed
from loopl_actors.log import log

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
        self._streamed: list[Any] = []
        self._replies: list[Any] = []
        self._when_over: list[Callable[[], None]] = []
        self._room: threading.Event | None = None
        self._lock = threading.Lock()

    def claim(self) -> bool:
        """True once, so that a job that is sent again after a restart is not done again."""
        with self._lock:
            first, self._claimed = not (self._claimed or self.over), True
            return first

    def stream(self, event: Any) -> None:
        """Pass on an event of a model. Those that the supervisor finds waiting take one step."""
        with self._lock:
            if self.over:
                return
            self._streamed.append(event)
            wake = len(self._streamed) == 1
        if wake:
            self.notify(self)

    def finish(self, reply: Any) -> None:
        with self._lock:
            if self.over:
                return
            self.over, self._replies, wake = True, [reply], not self._streamed
        self._end()
        if wake:
            self.notify(self)

    def take(self) -> tuple[list[Any], bool]:
        """The replies so far, and whether they are the last."""
        with self._lock:
            streamed, replies, over = self._streamed, self._replies, self.over
            self._clear()
        return [Streamed(self.order.job, streamed), *replies] if streamed else replies, over

    @property
    def backlogged(self) -> bool:
        return len(self._streamed) >= BACKLOG

    def wait_for_room(self) -> None:
        with self._lock:
            room = self._room = threading.Event() if self.backlogged else None
        if room:
            room.wait()

    def cancel(self) -> None:
        with self._lock:
            self.over = True
            self._clear()
        self._end()

    def _clear(self) -> None:
        self._streamed, self._replies = [], []
        if self._room:
            self._room.set()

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
            try:
                callback()
            except Exception:
                log.exception("job_callback_failed")
        # The scope refers to this job, and a cycle would keep both until the next collection.
        self.scope = contextvars.Context()
