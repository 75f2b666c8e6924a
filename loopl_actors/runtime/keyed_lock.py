"""Taking turns without holding a thread."""

import threading
from collections.abc import Callable

from loopl_actors.runtime.job import Job


class Lanes:
    """Lets the jobs of one key through one at a time, in the order that they came."""

    def __init__(self) -> None:
        self._waiting: dict[str, dict[Job, Callable[[], None]]] = {}
        self._holders: dict[str, Job] = {}
        self._lock = threading.Lock()

    def enter(self, key: str, job: Job, start: Callable[[], None]) -> None:
        """Call `start` when it is this job's turn. Whatever it starts must `leave`."""
        with self._lock:
            free = self._holders.setdefault(key, job) is job
            if not free:
                self._waiting.setdefault(key, {})[job] = start
        if free:
            start()
        else:
            job.when_over(lambda: self._withdraw(key, job))

    def borrow(self, key: str, job: Job, start: Callable[[], None]) -> None:
        """As `enter`, but the lane is left when the job is over, even if its code runs on."""

        def begin() -> None:
            job.when_over(lambda: self.leave(key))
            start()

        self.enter(key, job, begin)

    def holder(self, key: str) -> Job | None:
        return self._holders.get(key)

    def _withdraw(self, key: str, job: Job) -> None:
        with self._lock:
            self._waiting.get(key, {}).pop(job, None)

    def leave(self, key: str) -> None:
        with self._lock:
            if not (waiting := self._waiting.get(key)):
                self._waiting.pop(key, None)
                del self._holders[key]
                return
            self._holders[key] = job = next(iter(waiting))
            start = waiting.pop(job)
        start()
