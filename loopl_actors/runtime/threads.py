"""A thread pool and an event loop for user code, neither of which delays the exit."""

import asyncio
import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from loopl_actors.log import log
from loopl_actors.protocol.errors import LooplError

# How long closing waits for code that has been cancelled but is still running.
GRACE_S = 0.2
NO_THREAD = "Not run: no thread could be started; raise the limit on processes or on memory"

_local = threading.local()


class DaemonThreadPool:
    """Up to `size` threads at work, started on demand. A thread that is blocked does not count."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._queue: deque[tuple[Callable[[], None], Callable[[Exception], None]]] = deque()
        self._threads: dict[threading.Thread, bool] = {}  # Whether each is busy.
        self._free = self._blocked = 0
        self._closed = False
        self._changed = threading.Condition()

    def submit(self, function: Callable[[], None], refuse: Callable[[Exception], None]) -> None:
        """`refuse` is called instead if no thread can be started and none is about to be free."""
        with self._changed:
            self._queue.append((function, refuse))
            refusals = self._grow()
        for refusal in refusals:
            refusal()

    def mark_blocked(self, change: int) -> None:
        """Note that one more, or one fewer, of the threads is stuck on something."""
        with self._changed:
            self._blocked += change
            refusals = self._grow()
        for refusal in refusals:
            refusal()

    def _grow(self) -> list[Callable[[], None]]:
        """Wake or start a thread for the queue. Returns the refusals to make outside the lock."""
        self._changed.notify()
        working = len(self._threads) - self._blocked
        if len(self._queue) <= self._free or working >= self._size or self._closed:
            return []
        try:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
        except (RuntimeError, MemoryError):
            if working > 0:
                return []
            refused, self._queue = self._queue, deque()
            return [functools.partial(refuse, LooplError(NO_THREAD)) for _, refuse in refused]
        self._threads[thread] = False
        self._free += 1
        return []

    def _work(self) -> None:
        _local.pool = self
        while function := self._next():
            try:
                function()
            except BaseException as error:
                log.error("pool_task_failed", exc_info=error)
            del function

    def _next(self) -> Callable[[], None] | None:
        me = threading.current_thread()
        with self._changed:
            self._free += self._threads[me]
            self._threads[me] = False
            while not self._closed and len(self._threads) - self._blocked <= self._size:
                if self._queue:
                    self._threads[me] = True
                    self._free -= 1
                    return self._queue.popleft()[0]
                self._changed.wait()
            del self._threads[me]
            self._free -= 1
            self._changed.notify()
            return None

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._queue.clear()
            threads = dict(self._threads)
            self._changed.notify_all()
        deadline = time.monotonic() + GRACE_S
        for thread, busy in threads.items():
            thread.join(max(deadline - time.monotonic(), 0) if busy else None)


@contextlib.contextmanager
def blocking() -> Iterator[None]:
    """Mark this thread as blocked while it waits for another run, which may need its pool."""
    pool: DaemonThreadPool | None = getattr(_local, "pool", None)
    if pool:
        pool.mark_blocked(1)
    try:
        yield
    finally:
        if pool:
            pool.mark_blocked(-1)


def on_loop_thread(loop: asyncio.AbstractEventLoop | None) -> bool:
    """Whether the caller is running on this event loop, or on one of ours."""
    try:
        return asyncio.get_running_loop() is loop or hasattr(_local, "loop")
    except RuntimeError:
        return False


class _Executor(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`, which insists on this base class."""

    def __init__(self, threads: DaemonThreadPool) -> None:
        super().__init__()
        self._pool = threads

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        def refuse(error: Exception) -> None:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)

        self._pool.submit(call, refuse)
        return future


class LoopThread:
    """An event loop in a thread of its own, started on first use, unless the host lends its own.

    `size` threads serve its `asyncio.to_thread`. Closing it cancels the tasks that are left.
    """

    def __init__(self, name: str, size: int) -> None:
        self.host_loop: asyncio.AbstractEventLoop | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._name = name
        self._helpers = DaemonThreadPool(name, size)
        self._closed = False
        self._stopped = threading.Event()
        self._lock = threading.Lock()

    def get(self) -> asyncio.AbstractEventLoop:
        if self.host_loop:
            return self.host_loop
        with self._lock:
            if self._closed:
                raise RuntimeError("the event loop has been closed")
            if self._loop is None:
                self._loop = self._start()
            return self._loop

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_Executor(self._helpers))
        self._thread = threading.Thread(target=self._run, args=[loop], name=self._name, daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            loop.close()
            raise LooplError(NO_THREAD) from None
        return loop

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        _local.loop = loop
        while not self._stopped.is_set():
            # A SystemExit in any task leaves the loop, and must not end the other tasks.
            with contextlib.suppress(BaseException):
                loop.run_forever()
        with contextlib.suppress(BaseException):
            loop.run_until_complete(_cancel_tasks())
        loop.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if loop := self._loop:
            loop.call_soon_threadsafe(self._stop, loop)
            self._thread.join(5 * GRACE_S)
        self._helpers.close()

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._stopped.set()
        loop.stop()


async def _cancel_tasks() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks, timeout=GRACE_S)
    await asyncio.get_running_loop().shutdown_asyncgens()
