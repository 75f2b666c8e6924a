"""Jobs: the requests that the supervisor has under way, and a lock by which they take turns."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from loopl_actors.log import log

# A model that streams faster than the supervisor reads must wait, or it would bury a Stop.
BACKLOG = 64

Message = TypeVar("Message", covariant=True)

# The jobs on whose behalf the current code runs, outermost first.
within: contextvars.ContextVar[tuple[Job[Any], ...]] = contextvars.ContextVar("within", default=())


class Owner(NamedTuple):
    """The supervisor, by its inbox, and the conversation that a job is for, if any."""

    supervisor: object
    conversation: str


class JobFailed(NamedTuple):
    """The reply to a job that failed in our own code or in the store."""

    error: BaseException


class PartialReply(NamedTuple):
    """What a job has streamed since the supervisor last looked."""

    events: list[Any]


class Job(Generic[Message]):
    """Carries a message to a child and the replies back. Every method is safe from any thread.

    `notify` puts the job in the supervisor's inbox, and the supervisor passes its replies to
    `on_reply`. A job is `over` once it is finished or cancelled, and later replies are dropped.
    """

    def __init__(
        self,
        message: Message,
        notify: Callable[[Job[object]], None],
        on_reply: Callable[[Any], None],
        owner: Owner,
        scope: contextvars.Context | None = None,
    ) -> None:
        self.message, self.notify, self.on_reply, self.owner = message, notify, on_reply, owner
        self.over: bool = False
        # The context variables of whoever sent the prompt, for the user code that this job runs.
        self.scope = scope.copy() if scope else contextvars.Context()
        outer = (job for job in self.scope.get(within, ()) if not job.over)
        self.scope.run(within.set, (*outer, self))
        self._claimed = False
        self._streamed: list[object] = []
        self._replies: list[object] = []
        self._when_over: list[Callable[[], None]] = []
        self._room: threading.Event | None = None
        self._lock = threading.Lock()

    def claim(self) -> bool:
        """True once, so that a job that is sent again after a restart is not done again."""
        with self._lock:
            first, self._claimed = not (self._claimed or self.over), True
            return first

    def stream(self, event: object) -> None:
        """Add to the next `PartialReply`."""
        with self._lock:
            if self.over:
                return
            self._streamed.append(event)
            wake = len(self._streamed) == 1
        if wake:
            self.notify(self)

    def finish(self, reply: object) -> None:
        with self._lock:
            if self.over:
                return
            self.over, self._replies, wake = True, [reply], not self._streamed
        self._end()
        if wake:
            self.notify(self)

    def take(self) -> tuple[list[object], bool]:
        """The replies so far, and whether they are the last."""
        with self._lock:
            streamed, replies, over = self._streamed, self._replies, self.over
            self._clear()
        return [PartialReply(streamed), *replies] if streamed else replies, over

    @property
    def backlogged(self) -> bool:
        return len(self._streamed) >= BACKLOG

    def wait_for_room(self) -> None:
        """Block while the job is `backlogged`."""
        with self._lock:
            room = self._room = threading.Event() if self.backlogged else None
        if room:
            room.wait()

    def cancel(self) -> None:
        with self._lock:
            self.over = True
            self._clear()
        self._end()

    def when_over(self, callback: Callable[[], None]) -> None:
        """Call back in the thread that ends the job, or now if it has ended."""
        with self._lock:
            if not self.over:
                self._when_over.append(callback)
                return
        callback()

    def _clear(self) -> None:
        self._streamed, self._replies = [], []
        if self._room:
            self._room.set()

    def _end(self) -> None:
        with self._lock:
            callbacks, self._when_over = self._when_over, []
        for callback in callbacks:
            try:
                callback()
            except Exception as error:
                log.error("job_callback_failed", exc_info=error)
        # The scope refers to this job, and a cycle would keep both until the next collection.
        self.scope = contextvars.Context()


class KeyedLock:
    """A lock for each key, which jobs get in the order that they ask. Waiting holds no thread."""

    def __init__(self) -> None:
        self._waiting: dict[str, dict[Job[object], Callable[[], None]]] = {}
        self.holders: dict[str, Job[object]] = {}
        self._lock = threading.Lock()

    def acquire(self, key: str, job: Job[object], start: Callable[[], None]) -> None:
        """Call `start` when the job has the lock. Whatever it starts must `release` it."""
        with self._lock:
            free = self.holders.setdefault(key, job) is job
            if not free:
                self._waiting.setdefault(key, {})[job] = start
        if free:
            start()
        else:
            job.when_over(lambda: self._withdraw(key, job))

    def acquire_until_over(self, key: str, job: Job[object], start: Callable[[], None]) -> None:
        """As `acquire`, but the lock is released when the job is over, even if its code runs on."""

        def begin() -> None:
            job.when_over(lambda: self.release(key))
            start()

        self.acquire(key, job, begin)

    def release(self, key: str) -> None:
        with self._lock:
            if not (waiting := self._waiting.get(key)):
                self._waiting.pop(key, None)
                del self.holders[key]
                return
            self.holders[key] = job = next(iter(waiting))
            start = waiting.pop(job)
        start()

    def _withdraw(self, key: str, job: Job[object]) -> None:
        with self._lock:
            self._waiting.get(key, {}).pop(job, None)
