"""Time that passes only when a test says so."""

import asyncio
import heapq
import itertools
import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

from loopl_actors.runtime.job import Job, within
from loopl_actors.runtime.threads import blocking


class Agenda:
    """Callbacks by time, then by rank, then in the order that they were added."""

    def __init__(self) -> None:
        self._due: list[tuple[float, int, int]] = []
        self._numbers = itertools.count()
        self.callbacks: dict[int, Callable[[], None]] = {}

    def add(self, time: float, rank: int, callback: Callable[[], None]) -> int:
        self.callbacks[number := next(self._numbers)] = callback
        # Rounded, so that 0.1 and 0.2 seconds end at the same moment as 0.3.
        heapq.heappush(self._due, (round(time, 6), rank, number))
        return number

    def first(self) -> float | None:
        while self._due and self._due[0][2] not in self.callbacks:
            heapq.heappop(self._due)
        return self._due[0][0] if self._due else None

    def pop(self, until: float) -> Callable[[], None] | None:
        if (first := self.first()) is None or first > until:
            return None
        return self.callbacks.pop(heapq.heappop(self._due)[2])


class VirtualClock:
    """A `clock=` for a supervisor, whose timers fire in the thread that advances it."""

    def __init__(self, start: float = 0) -> None:
        self._now = start
        self._timers = Agenda()
        self.changed = threading.Condition()

    def now(self) -> float:
        return self._now

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        with self.changed:
            number = self._timers.add(self._now + max(delay, 0), 0, callback)
            self.changed.notify_all()

        def call_off() -> None:
            with self.changed:
                self._timers.callbacks.pop(number, None)

        return call_off

    def call_at(self, time: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self.call_later(time - self._now, callback)

    def track(self, job: Job) -> None:
        pass

    def close(self) -> None:
        pass

    def wait_for_timer(self, timeout: float = 10) -> float:
        """Wait, in real seconds, until a timer is set. Returns how far off the next one is."""
        with self.changed:
            if not self.changed.wait_for(lambda: self._timers.callbacks, timeout):
                raise TimeoutError(f"no timer was set in {timeout:g} s")
            return (self._timers.first() or 0) - self._now

    def advance(self, seconds: float) -> None:
        """Fire, in order, the timers that are set by now and fall within `seconds`."""
        end = round(self._now + seconds, 6)
        while True:
            with self.changed:
                first, callback = self._timers.first(), self._timers.pop(end)
                if first is None or callback is None:
                    self._now = end
                    return
                self._now = first
            callback()


class Director(VirtualClock):
    """Lets a supervisor's threads move one thing at a time, always in the same order.

    Every reply is held, and scripted code waits here to start and to let time pass. The driver
    waits until no thread is at work, and then lets one thing go.
    """

    def __init__(self) -> None:
        super().__init__()
        self._starting, self._replies, self._sleeping = Agenda(), Agenda(), Agenda()
        self._ranks: WeakKeyDictionary[Job, int] = WeakKeyDictionary()
        self._numbers = itertools.count()
        self._working: set[object] = set()
        self._askers = 0

    def track(self, job: Job) -> None:
        rank = self._ranks[job] = next(self._numbers)
        notify = job.notify

        def hold(job: Job) -> None:
            with self.changed:
                self._replies.add(0, rank, lambda: notify(job))

        job.notify, job.busy = hold, self.busy
        self.busy(job, True)

    def busy(self, worker: object, busy: bool) -> None:
        with self.changed:
            (self._working.add if busy else self._working.discard)(worker)
            self._wake_driver()

    def is_busy(self, worker: object) -> bool:
        return worker in self._working

    def asking(self, change: int) -> None:
        """One more, or one fewer, of those at work waits for the supervisor's answer."""
        with self.changed:
            self._askers += change
            self._wake_driver()

    def _at_rest(self) -> bool:
        waiting = len(self._starting.callbacks) + len(self._sleeping.callbacks) + self._askers
        return len(self._working) <= waiting

    def _wake_driver(self) -> None:
        if self._at_rest():
            self.changed.notify_all()

    def settle(self, timeout: float) -> bool:
        """Wait, in real seconds, until every thread waits for the driver."""
        with self.changed:
            return self.changed.wait_for(self._at_rest, timeout)

    def start_one(self) -> bool:
        return self._release(self._starting)

    def release_one(self) -> bool:
        """A timeout wins over a tool that ends at the same moment."""
        return any(map(self._release, (self._timers, self._replies, self._sleeping)))

    def _release(self, agenda: Agenda) -> bool:
        with self.changed:
            callback = agenda.pop(self._now)
        if callback:
            callback()
        return callback is not None

    def jump(self, latest: float | None) -> bool:
        """Move to the next moment that anything waits for, if there is one."""
        with self.changed:
            moments = {latest, self._timers.first(), self._sleeping.first()}
            soonest = min((moment for moment in moments if moment is not None), default=None)
            self._now = self._now if soonest is None else soonest
            return soonest is not None

    def _wait(self, seconds: float | None, wake: Callable[[], None]) -> Callable[[], None]:
        agenda, job = self._starting if seconds is None else self._sleeping, within.get()[-1]
        with self.changed:
            number = agenda.add(self._now + (seconds or 0), self._ranks[job], wake)
            self._wake_driver()

        def withdraw() -> None:
            with self.changed:
                agenda.callbacks.pop(number, None)

        return withdraw

    def pause(self, seconds: float | None = None) -> None:
        """In a job's thread: wait for some time or, with `None`, for the turn to start."""
        woken, closings = threading.Event(), self._sleeping
        with blocking():
            self._wait(seconds, woken.set)
            woken.wait()
        if self._sleeping is not closings:
            raise asyncio.CancelledError

    async def pause_async(self, seconds: float | None = None) -> None:
        """As `pause`, for code that is cancelled when its job is over."""
        woken, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            loop.call_soon_threadsafe(woken.set)

        with self.changed:
            within.get()[-1].when_over(withdraw := self._wait(seconds, wake))
        try:
            await woken.wait()
        finally:
            # The task may end before its job's callbacks have all run.
            withdraw()

    def close(self) -> None:
        """Free the threads of abandoned tools and hooks, which go no further."""
        with self.changed:
            waiting = [*self._starting.callbacks.values(), *self._sleeping.callbacks.values()]
            self._starting, self._replies, self._sleeping = Agenda(), Agenda(), Agenda()
            self._timers = Agenda()
        for wake in waiting:
            wake()
