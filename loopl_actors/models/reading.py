"""Reading a model's stream, sync or async, and closing it however that ends."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any


def read(
    stream: Iterable[Any] | AsyncIterator[Any],
    take: Callable[[Any], bool],
    backlogged: Callable[[], bool] = lambda: False,
) -> Awaitable[None] | None:
    """Pass each event to `take` until it returns false.

    A sync stream is read here and now. An async one is read by awaiting the result, which pauses
    while `backlogged`.
    """
    if isinstance(stream, AsyncIterator):
        return _read_async(stream, take, backlogged)
    with contextlib.ExitStack() as stack:
        if hasattr(stream, "close"):
            stack.callback(stream.close)
        for event in stream:
            if not take(event):
                break
    return None


async def _read_async(
    stream: AsyncIterator[Any], take: Callable[[Any], bool], backlogged: Callable[[], bool]
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(stream, "aclose"):
            stack.push_async_callback(stream.aclose)
        async for event in stream:
            if not take(event):
                break
            while backlogged():
                await asyncio.sleep(0.001)
