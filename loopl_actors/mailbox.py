"""Where `Agent` collects the replies to one command. It looks like an `ActorRef`."""

import asyncio
import contextlib
import threading
from collections import deque
from typing import Any

from msgspec.structs import replace

from loopl_actors.protocol.commands import Recipient
from loopl_actors.protocol.events import Delta, Event, Terminal, ToolProgress
from loopl_actors.runtime.subscribers import Waiter, deliver
from loopl_actors.runtime.threads import blocking

# A reader that is this many messages behind misses reports of progress, which would be stale.
MAX_LAG = 1000


class Mailbox(Waiter):
    """One reader, blocking or async. While it lags, adjacent deltas of a block become one.

    Unless it is `streaming`, the reader is woken only by answers and terminal events.
    """

    def __init__(self, streaming: bool = True, also: Recipient | None = None) -> None:
        self._streaming, self._also = streaming, also
        self.follows_events = streaming or also is not None
        self._closed = False
        # The terminal event, once the reader has taken it.
        self.ended: Terminal | None = None
        self._items: deque[tuple[Any, list[str]]] = deque()
        self._arrived = threading.Condition()
        self._waiter: asyncio.Future[None] | None = None

    def tell(self, message: Any) -> None:
        if self._also is not None:
            deliver(self._also, message)
        if self._closed:
            return
        if not self._streaming and isinstance(message, Event) and not isinstance(message, Terminal):
            return
        if isinstance(message, ToolProgress) and len(self._items) >= MAX_LAG:
            return
        pieces = []
        if isinstance(message, Delta):
            pieces, message = [message.delta], replace(message, delta="")
        with self._arrived:
            if pieces and self._items and self._items[-1][0] == message:
                self._items[-1][1].extend(pieces)
            else:
                self._items.append((message, pieces))
            self._arrived.notify()
            waiter, self._waiter = self._waiter, None
        if waiter:
            with contextlib.suppress(RuntimeError):  # The reader's loop has closed.
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def close(self) -> None:
        """The reader has left, so keep nothing more for it."""
        self._closed = True

    def _pop(self) -> Any:
        message, pieces = self._items.popleft()
        if isinstance(message, Terminal):
            self.ended = message
        return replace(message, delta="".join(pieces)) if pieces else message

    def get(self) -> Any:
        with blocking(), self._arrived:
            self._arrived.wait_for(lambda: self._items)
            return self._pop()

    async def get_async(self) -> Any:
        while True:
            with self._arrived:
                if self._items:
                    return self._pop()
                waiter = self._waiter = asyncio.get_running_loop().create_future()
            await waiter


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
