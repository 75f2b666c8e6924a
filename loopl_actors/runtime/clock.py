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
    from loopl_actors.runtime.job import Job

# How soon a deadline is noticed to have passed in sleep, or by a change of the system's time.
RECHECK_S = 1


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since the epoch."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Run a callback that does not block. Returns a function that calls it off."""

    def call_at(self, time: float, callback: Callable[[], None]) -> Callable[[], None]:
        """As `call_later`, at a time of `now`, which goes on while the machine sleeps."""

    def track(self, job: Job) -> None:
        """A job is about to go to a child. A test's clock may replace its `notify` and `busy`."""

    def close(self) -> None:
        """The supervisor has ended, and has called off its timers."""


class SystemClock:
    """All timers share one thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # Heaps of (time, number), by the monotonic clock and by the system's.
        self._delays: list[tuple[float, int]] = []
        self._deadlines: list[tuple[float, int]] = []
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._numbers = itertools.count()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="loopl-timers", daemon=True)
        self._thread.start()

    def now(self) -> float:
        return time.time()

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self._add(self._delays, time.monotonic() + delay, callback)

    def call_at(self, time: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self._add(self._deadlines, time, callback)

    def _add(
        self, heap: list[tuple[float, int]], due: float, callback: Callable[[], None]
    ) -> Callable[[], None]:
        with self._changed:
            number = next(self._numbers)
            self._callbacks[number] = callback
            heapq.heappush(heap, (due, number))
            if heap[0][1] == number:
                self._changed.notify()

        def call_off() -> None:
            with self._changed:
                self._callbacks.pop(number, None)
                if len(heap) > 2 * len(self._callbacks) + 1000:
                    heap[:] = sorted(each for each in heap if each[1] in self._callbacks)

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
                clocks = ((self._delays, time.monotonic()), (self._deadlines, self.now()))
                waits = [(heap[0][0] - now, heap) for heap, now in clocks if heap]
                wait, heap = min(waits, key=lambda each: each[0], default=(3600, []))
                if wait > 0:
                    self._changed.wait(min(wait, RECHECK_S if self._deadlines else 3600))
                elif callback := self._callbacks.pop(heapq.heappop(heap)[1], None):
                    return callback
        return None
