"""Passes on a call's progress reports, and thins them out if there are many."""

import threading
from collections.abc import Callable

from loopl_actors.protocol.content import ToolUse, clean, clip
from loopl_actors.protocol.events import ToolProgress
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job

# A call's first reports all pass. After those, only the latest of each interval does.
UNTHROTTLED, INTERVAL_S = 100, 0.1
MAX_MESSAGE_CHARS = 1000


class ProgressReporter:
    """Streams `ToolProgress` to a call's job. It never waits, and holds one report at most."""

    def __init__(self, job: Job[object], use: ToolUse, clock: Clock) -> None:
        self._job, self._use, self._clock = job, use, clock
        self._sent = 0
        self._held: tuple[str, float | None] | None = None
        self._cancel_timer: Callable[[], None] = lambda: None
        self._lock = threading.Lock()

    def report(self, message: str, fraction: float | None) -> None:
        with self._lock:
            if self._job.over:
                return
            if self._sent < UNTHROTTLED:
                self._send(message, fraction)
                return
            if not self._held:
                self._cancel_timer = self._clock.call_later(INTERVAL_S, self.flush)
            self._held = message, fraction

    def flush(self) -> None:
        """Send the report that is held, if there is one."""
        with self._lock:
            held, self._held = self._held, None
            if held:
                self._cancel_timer()
                self._send(*held)

    def _send(self, message: str, fraction: float | None) -> None:
        self._sent += 1
        self._job.stream(ToolProgress(self._use, clean(clip(message, MAX_MESSAGE_CHARS)), fraction))
