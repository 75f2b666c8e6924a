"""Time that passes only when a test says so."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from loopl_actors.runtime.clock import TimerQueue
from loopl_actors.runtime.job import Job, within
from loopl_actors.runtime.threads import blocking


class VirtualClock:
    """A `clock=` for a supervisor, whose timers fire in the thread that advances it."""

    def __init__(self, start: float = 0) -> None:
        # Timers go by `_now`, which only grows. `set_time` changes how far `now` is from that.
        self._now, self._offset = start, 0.0
        self._set_back: Callable[[], None] = lambda: None
        self.changed = threading.Condition()
        self._timers = TimerQueue(self.changed)
        # The timers of `call_at`, each with its time and the function that cancels it.
        self._deadlines: dict[Callable[[], None], tuple[float, Callable[[], None]]] = {}

    def now(self) -> float:
        return round(self._now + self._offset, 6) if self._offset else self._now

    def _after(self, seconds: float) -> float:
        """Rounded, so that 0.1 and 0.2 seconds end at the same moment as 0.3."""
        return round(self._now + seconds, 6)

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        with self.changed:
            self.changed.notify_all()
            return self._timers.add(self._after(max(delay, 0)), callback)

    def call_at(self, time: float, callback: Callable[[], None]) -> Callable[[], None]:
        """A time that has come fires at once, since the test may have advanced past it already."""
        with self.changed:
            if round(time, 6) > self.now():
                return self._add_deadline(time, callback)
        callback()
        return lambda: None

    def _add_deadline(self, time: float, callback: Callable[[], None]) -> Callable[[], None]:
        def fire() -> None:
            if cancel():
                callback()

        def cancel() -> Any:
            with self.changed:
                if timer := self._deadlines.pop(fire, None):
                    timer[1]()
                return timer

        with self.changed:
            self._deadlines[fire] = time, self.call_later(time - self.now(), fire)
        return cancel

    def on_set_back(self, callback: Callable[[], None]) -> None:
        self._set_back = callback

    def set_time(self, time: float) -> None:
        """Change `now` while no delay runs down, as a correction or a machine's sleep does."""
        self._shift(time)
        self.advance(0)

    def _shift(self, time: float) -> None:
        with self.changed:
            went_back, self._offset = time < self.now(), time - self._now
            for fire, (due, cancel) in self._deadlines.items():
                cancel()
                self._deadlines[fire] = due, self.call_later(due - self.now(), fire)
        if went_back:
            self._set_back()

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
        end = self._after(seconds)
        while True:
            with self.changed:
                first, callback = self._timers.first(), self._timers.pop(end)
                if first is None or callback is None:
                    self._now = end
                    return
                self._now = first
            callback()


class DeterministicScheduler(VirtualClock):
    """Lets a supervisor's threads move one thing at a time, always in the same order.

    Every reply is held, and scripted code waits here to start and to let time pass. The driver
    waits until no thread is at work, and then lets one thing go.
    """

    def __init__(self) -> None:
        super().__init__()
        self._clear()
        self._ranks: WeakKeyDictionary[Job[object], int] = WeakKeyDictionary()
        self._numbers = itertools.count()
        self._working: set[object] = set()
        self._askers = 0

    def _clear(self) -> None:
        self._deadlines = {}
        queues = (TimerQueue(self.changed) for _ in range(4))
        self._timers, self._starting, self._replies, self._sleeping = queues

    def call_at(self, time: float, callback: Callable[[], None]) -> Callable[[], None]:
        return self._add_deadline(time, callback)

    def set_time(self, time: float) -> None:
        self._shift(time)

    def elapsed(self) -> float:
        """The time since the start, which `set_time` does not change."""
        return self._now

    def hold_replies(self, job: Job[object]) -> None:
        """Keep a job's replies for their turn. A job that is `busy` is so until it replies."""
        if job in self._ranks:
            return
        rank = self._ranks[job] = next(self._numbers)
        notify = job.notify

        def hold(job: Job[object]) -> None:
            with self.changed:
                self._replies.add(0, lambda: notify(job), rank)
                self.busy(job, False)

        job.notify = hold

    def busy(self, worker: object, busy: bool) -> None:
        """Note that something has begun, or has ended, work that the driver must wait for."""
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

    def _is_idle(self) -> bool:
        waiting = len(self._starting.callbacks) + len(self._sleeping.callbacks) + self._askers
        return len(self._working) <= waiting

    def _wake_driver(self) -> None:
        if self._is_idle():
            self.changed.notify_all()

    def settle(self, timeout: float) -> bool:
        """Wait, in real seconds, until every thread waits for the driver."""
        with self.changed:
            return self.changed.wait_for(self._is_idle, timeout)

    def start_one(self) -> bool:
        """Let the next scripted model, tool or hook begin. False if none waits to."""
        return self._release(self._starting)

    def release_one(self) -> bool:
        """Let the next timer, reply or sleeper go. So a timeout wins over a tool that ties."""
        return any(map(self._release, (self._timers, self._replies, self._sleeping)))

    def _release(self, queue: TimerQueue) -> bool:
        with self.changed:
            callback = queue.pop(self._now)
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
        queue, job = self._starting if seconds is None else self._sleeping, within.get()[-1]
        with self.changed:
            withdraw = queue.add(self._after(seconds or 0), wake, self._ranks[job])
            self._wake_driver()
        return withdraw

    def pause(self, seconds: float | None = None) -> None:
        """In a job's thread: wait for some time or, with `None`, for the turn to start."""
        woken, before_closing = threading.Event(), self._sleeping
        with blocking():
            self._wait(seconds, woken.set)
            woken.wait()
        if self._sleeping is not before_closing:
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
        """Forget the cancelled jobs, and free the threads of abandoned tools and hooks."""
        with self.changed:
            waiting = [*self._starting.callbacks.values(), *self._sleeping.callbacks.values()]
            self._working = {each for each in self._working if not isinstance(each, Job)}
            self._clear()
        for wake in waiting:
            wake()
