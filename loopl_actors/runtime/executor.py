"""Runs user code for jobs: sync or async, with a timeout, and whatever that code does."""

import asyncio
import contextlib
import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from loopl_actors.protocol.config import Limits
from loopl_actors.protocol.errors import LooplError
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.threads import DaemonThreadPool, LoopThread


class TimedOutError(LooplError, TimeoutError):
    pass


class UserCodeExecutor:
    """A pool of threads for sync code, an event loop for async code, and their usual `timeout`.

    A thread cannot be stopped, so sync code that is no longer wanted is `abandoned` until it ends.
    """

    def __init__(
        self, name: str, limits: Limits, clock: Clock, loop: LoopThread, timeout: float | None
    ) -> None:
        self.limits, self.clock, self.loop, self.timeout = limits, clock, loop, timeout
        self.threads = DaemonThreadPool(name, limits.threads)
        self.abandoned: set[Invocation] = set()

    def submit(self, invocation: "Invocation") -> None:
        invocation._start(self)

    def check_abandoned(self, conversation: str) -> None:
        """Raise if too many calls hang. Another conversation's count for half the limit at most."""
        limit = self.limits.max_abandoned_threads
        if len(self.abandoned) < limit:
            return
        hung = Counter(each.job.owner.conversation for each in self.abandoned.copy())
        own, half = hung.pop(conversation, 0), max(limit // 2, 1)
        if own + sum(min(count, half) for count in hung.values()) >= limit:
            raise LooplError(
                f"Not run: {own + hung.total()} earlier calls hang and hold their threads; "
                "fix what they wait for, or raise max_abandoned_threads"
            )


def _nothing() -> None:
    pass


@dataclass(eq=False)
class Invocation:
    """One call of user code, which is cancelled when its job is over or its timeout passes.

    `done` gets its value or its error, once, unless the job is over first. `cancelled` is called
    when the code is no longer wanted, and `exited` when it has really returned, or will never
    start. `scope` has the context variables as the code left them.
    """

    job: Job[object]
    function: Callable[[], Any]
    done: Callable[[Any, BaseException | None], None]
    timeout: float | None = None
    is_async: bool = False
    exited: Callable[[], None] = _nothing
    cancelled: Callable[[], None] = _nothing

    def _start(self, executor: UserCodeExecutor) -> None:
        self._executor, self.scope = executor, self.job.scope.copy()
        self._lock = threading.Lock()
        self._settled = self._on_thread = False
        self._cancel_timer: Callable[[], None] = _nothing
        self._task: asyncio.Task[None] | None = None
        self.job.when_over(self._abandon)
        if self.is_async:
            self._start_timer()
            self._to_loop(self.function)
        else:
            executor.threads.submit(self._run_on_thread, self._refuse)

    def _refuse(self, error: Exception) -> None:
        # Not from here, where the caller may hold a lock or be one of a long chain of refusals.
        self._executor.clock.call_later(0, lambda: self._return(None, error))

    def _start_timer(self) -> None:
        with self._lock:
            if self.timeout is not None and not self._settled:
                self._cancel_timer = self._executor.clock.call_later(self.timeout, self._time_out)

    def _run_on_thread(self) -> None:
        executor, value, error = self._executor, None, None
        with self._lock:
            self._on_thread = not self._settled
        if self._on_thread:
            self._start_timer()
            try:
                executor.check_abandoned(self.job.owner.conversation)
                value = self.scope.run(self.function)
            except BaseException as raised:
                error = raised
        with self._lock:
            self._on_thread = False
            if self in executor.abandoned:
                executor.abandoned.remove(self)
                executor.threads.mark_blocked(-1)
        if inspect.isawaitable(value):
            self._to_loop(lambda: value)
        else:
            self._return(value, error)

    def _to_loop(self, function: Callable[[], Awaitable[Any]]) -> None:
        try:
            self._executor.loop.get().call_soon_threadsafe(self._create_task, function)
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
        self._task = None
        if self._settle():
            self._report(value, error)
        self.exited()

    def _time_out(self) -> None:
        if self._abandon():
            self._report(None, TimedOutError(f"it timed out after {self.timeout:g} s"))

    def _report(self, value: Any, error: BaseException | None) -> None:
        try:
            self.done(value, error)
        except BaseException as fault:
            self.job.finish(JobFailed(fault))

    def _settle(self) -> bool:
        """True for the first of the return, the timeout and the job's end."""
        with self._lock:
            first, self._settled = not self._settled, True
        self._cancel_timer()
        return first

    def _abandon(self) -> Any:
        """Cancel the code if it is async, and abandon its thread if it is not."""
        if not self._settle():
            return False
        self.cancelled()
        with self._lock:
            if self._on_thread:
                self._executor.abandoned.add(self)
                self._executor.threads.mark_blocked(1)
        if task := self._task:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)
        return True
