"""Time and timers, as the actors see them."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from typing import Protocol

from loopl_actors.log import log

# How often the timers are looked at, so that a deadline that passed in sleep is soon noticed.
RECHECK_S = 1


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since the epoch."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Run a callback that does not block. Returns a function that cancels it."""

    def call_at(self, time: float, callback: Callable[[], None]) -> Callable[[], None]:
        """As `call_later`, at a time of `now`, which goes on while the machine sleeps."""

    def on_set_back(self, callback: Callable[[], None]) -> None:
        """Run this callback, which does not block, whenever `now` is found to have gone back."""

    def close(self) -> None:
        """The supervisor has ended, and has cancelled its timers."""


class TimerQueue:
    """Callbacks by time, then by rank, then in the order that they came. Guarded by `lock`."""

    def __init__(self, lock: threading.Condition) -> None:
        self._lock = lock
        self._heap: list[tuple[float, int, int]] = []
        self._numbers = itertools.count()
        self.callbacks: dict[int, Callable[[], None]] = {}

    def add(self, due: float, callback: Callable[[], None], rank: int = 0) -> Callable[[], None]:
        """Returns a function that cancels the timer, from any thread."""
        self.callbacks[number := next(self._numbers)] = callback
        heapq.heappush(self._heap, (due, rank, number))

        def cancel() -> None:
            with self._lock:
                self.callbacks.pop(number, None)
                if len(self._heap) > 2 * len(self.callbacks) + 1000:
                    self._heap = sorted(each for each in self._heap if each[2] in self.callbacks)

        return cancel

    def first(self) -> float | None:
        """When the next timer is due, if there is one."""
        while self._heap and self._heap[0][2] not in self.callbacks:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop(self, until: float) -> Callable[[], None] | None:
        """Take out the next timer, if it is due by then."""
        if (first := self.first()) is None or first > until:
            return None
        return self.callbacks.pop(heapq.heappop(self._heap)[2])


class SystemClock:
    """Real time. All timers share one thread, and delays ignore changes to the system's time."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._delays, self._deadlines = TimerQueue(self._changed), TimerQueue(self._changed)
        self._closed = False
        self._set_back: Callable[[], None] = lambda: None
        self._last_seen = self.now()
        self._thread = threading.Thread(target=self._run, name="loopl-timers", daemon=True)
        self._thread.start()

    def now(self) -> float:
        return time.time()

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        with self._changed:
            if delay < RECHECK_S:
                self._changed.notify()
            return self._delays.add(time.monotonic() + delay, callback)

    def call_at(self, time: float, callback: Callable[[], None]) -> Callable[[], None]:
        with self._changed:
            self._changed.notify()
            return self._deadlines.add(time, callback)

    def on_set_back(self, callback: Callable[[], None]) -> None:
        self._set_back = callback

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while callback := self._next():
            try:
                callback()
            except Exception as error:
                log.error("timer_failed", exc_info=error)

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            while not self._closed:
                before, self._last_seen = self._last_seen, self.now()
                if self._last_seen < before:
                    return self._set_back
                waits: list[float] = [RECHECK_S]
                for timers, now in (self._delays, time.monotonic()), (self._deadlines, self.now()):
                    if callback := timers.pop(now):
                        return callback
                    if (first := timers.first()) is not None:
                        waits.append(first - now)
                self._changed.wait(min(waits))
        return None
