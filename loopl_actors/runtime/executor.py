"""Runs user code for jobs: sync or async, with a timeout, and whatever it does."""

import asyncio
import contextlib
import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from loopl_actors.protocol.config import Limits
from loopl_actors.protocol.errors import LooplError
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Broken, Job
from loopl_actors.runtime.keyed_lock import Lanes
from loopl_actors.runtime.threads import Threads


class TimedOutError(LooplError, TimeoutError):
    pass


class Runner:
    """One pool of threads, the loop that async code goes to, and the usual timeout."""

    def __init__(
        self,
        name: str,
        limits: Limits,
        clock: Clock,
        loop: Callable[[], asyncio.AbstractEventLoop],
        timeout: float | None,
    ) -> None:
        self.timeout, self.lanes = timeout, Lanes()
        self.size, self.threads = limits.threads, Threads(name, limits.threads)
        self.clock, self.loop, self.max_abandoned = clock, loop, limits.max_abandoned_threads
        self.abandoned: set[Work] = set()

    def check_abandoned(self, conversation: str) -> None:
        """For the others, one conversation counts for half the limit at most."""
        if len(self.abandoned) < self.max_abandoned:
            return
        hung = Counter(work.job.owner.conversation for work in self.abandoned.copy())
        own, half = hung.pop(conversation, 0), max(self.max_abandoned // 2, 1)
        if own + sum(min(count, half) for count in hung.values()) >= self.max_abandoned:
            raise LooplError(
                f"Not run: {own + hung.total()} earlier calls hang and hold their threads; "
                "fix what they wait for, or raise max_abandoned_threads"
            )


def _nothing() -> None:
    pass


@dataclass(eq=False)
class Work:
    """One call of user code.

    `done` gets its value or its error, once, unless the job is over first. `gone` is called when
    the code has really returned, or will never start. The timeout runs from its start.
    """

    runner: Runner
    job: Job
    function: Callable[[], Any]
    done: Callable[[Any, BaseException | None], None]
    timeout: float | None = None
    is_async: bool = False
    gone: Callable[[], None] = _nothing
    cancelled: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.scope = self.job.scope.copy()
        self._lock = threading.Lock()
        self._settled = self._on_thread = False
        self._call_off: Callable[[], None] = _nothing
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self.job.busy(self, True)
        self.job.when_over(self._give_up)
        if self.is_async:
            self._arm()
            self._to_loop(self.function)
        else:
            self.runner.threads.submit(self._run_on_thread, self._refuse)

    def _refuse(self, error: Exception) -> None:
        # Not from here, where the caller may hold a lock or be one of a long chain of refusals.
        self.runner.clock.call_later(0, lambda: self._return(None, error))

    def _arm(self) -> None:
        with self._lock:
            if self.timeout is not None and not self._settled:
                self._call_off = self.runner.clock.call_later(self.timeout, self._time_out)

    def _run_on_thread(self) -> None:
        runner, value, error = self.runner, None, None
        with self._lock:
            self._on_thread = not self._settled
        if self._on_thread:
            self._arm()
            try:
                runner.check_abandoned(self.job.owner.conversation)
                value = self.scope.run(self.function)
            except BaseException as raised:
                error = raised
        with self._lock:
            self._on_thread = False
            if self in runner.abandoned:
                runner.abandoned.remove(self)
                runner.threads.excuse(-1)
        if inspect.isawaitable(value):
            self._to_loop(lambda: value)
        else:
            self._return(value, error)

    def _to_loop(self, function: Callable[[], Awaitable[Any]]) -> None:
        try:
            self.runner.loop().call_soon_threadsafe(self._create_task, function)
        except (RuntimeError, OSError, LooplError) as no_loop:
            self._refuse(no_loop)

    def _create_task(self, function: Callable[[], Awaitable[Any]]) -> None:
        outcome: list[Any] = [None, asyncio.CancelledError()]

        async def call() -> None:
            try:
                if not self._settled:
                    outcome[:] = await function(), None
            except BaseException as error:
                outcome[1] = error

        self._task = asyncio.create_task(call(), context=self.scope)
        self._task.add_done_callback(lambda task: self._return(*outcome))

    def _return(self, value: Any, error: BaseException | None) -> None:
        settles = self._settle()
        self._task = None
        self.gone()
        if settles:
            self._report(value, error)
        self.job.busy(self, False)

    def _time_out(self) -> None:
        if self._give_up():
            self._report(None, TimedOutError(f"it timed out after {self.timeout:g} s"))

    def _report(self, value: Any, error: BaseException | None) -> None:
        try:
            self.done(value, error)
        except BaseException as fault:
            self.job.finish(Broken(fault))

    def _settle(self) -> bool:
        with self._lock:
            first, self._settled = not self._settled, True
        self._call_off()
        return first

    def _give_up(self) -> Any:
        """Cancel the code if it is async, and abandon its thread if it is not."""
        if not self._settle():
            return False
        self.cancelled.set()
        with self._lock:
            if self._on_thread:
                self.runner.abandoned.add(self)
                self.runner.threads.excuse(1)
        if task := self._task:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)
        return True
