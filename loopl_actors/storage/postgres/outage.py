"""How long a store waits for a server that cannot be reached."""

import math
import time

from loopl_actors.log import log
from loopl_actors.storage.interface import UnreachableError

# The longest wait, and how much of it is left once a shutdown has drained.
WAIT_S, SHUTDOWN_WAIT_S = 300, 3
RETRY_S = 0.2
# A server that is silent for this long is reported, or given up if the time to wait is over.
SILENCE_S = 3


class Outage:
    """Shared by a store's threads. `problem` is None while the server answers."""

    def __init__(self, store: str) -> None:
        self._store = store
        self.problem: str | None = None
        self._since = self._stop_at = math.inf

    def stop_waiting(self, after: float) -> None:
        self._stop_at = min(self._stop_at, time.monotonic() + after + SHUTDOWN_WAIT_S)

    def refuse_if_stopped(self) -> None:
        """Without this, each piece of a shutdown's work would wait for a connection of its own."""
        if (problem := self.problem) and time.monotonic() > self._stop_at:
            raise UnreachableError(problem)

    def on_silence(self, seconds: float) -> None:
        if seconds > SILENCE_S:
            self._note(f"the store {self._store} does not answer; check the server and its locks")
            self.refuse_if_stopped()

    def wait(self, error: UnreachableError, started: float) -> None:
        """Pause before the next attempt at work that `started` then, or raise the error."""
        self._note(str(error))
        if time.monotonic() > min(self._since + WAIT_S, started + WAIT_S, self._stop_at):
            raise error
        time.sleep(RETRY_S)

    def end(self) -> None:
        if self.problem:
            self.problem, self._since = None, math.inf
            log.info("store_reachable", store=self._store)

    def _note(self, problem: str) -> None:
        if not self.problem:
            self._since = time.monotonic()
            log.warning("store_unreachable", error=problem)
        self.problem = problem
