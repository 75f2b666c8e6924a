"""Time, as the actors see it."""

from __future__ import annotations

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from loopl_actors.log import log

if TYPE_CHECKING:
    from loopl_actors.actors.job import Job


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since the epoch."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Run a callback that does not block. Returns a function that calls it off."""

    def track(self, job: Job) -> None:
        """A job is about to go to a child. A test's clock may replace its `notify` and `busy`."""

    def close(self) -> None:
        """The supervisor has ended, and has called off its timers."""


class SystemClock:
    """All timers share one thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._due: list[tuple[float, int]] = []
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._numbers = itertools.count()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="loopl-timers", daemon=True)
        self._thread.start()

    def now(self) -> float:
        return time.time()

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        with self._changed:
            number = next(self._numbers)
            self._callbacks[number] = callback
            heapq.heappush(self._due, (time.monotonic() + delay, number))
            if self._due[0][1] == number:
                self._changed.notify()

        def call_off() -> None:
            with self._changed:
                self._callbacks.pop(number, None)
                if len(self._due) > 2 * len(self._callbacks) + 1000:
                    self._due = sorted(due for due in self._due if due[1] in self._callbacks)

        return call_off

    def track(self, job: Job) -> None:
        pass

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while callback := self._next():
            try:
                callback()
            except Exception:
                log.exception("timer_failed")

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._closed:
                wait = self._due[0][0] - time.monotonic() if self._due else threading.TIMEOUT_MAX
                if wait > 0:
                    self._changed.wait(min(wait, 3600))
                elif callback := self._callbacks.pop(heapq.heappop(self._due)[1], None):
                    return callback
        return None
