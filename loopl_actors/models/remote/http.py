"""Bounds what is read from a server. The SDKs hold a whole event, or a whole error, in memory."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from types import ModuleType
from typing import Any

MAX_EVENT_BYTES = 16 << 20


def bounding(httpx: ModuleType, event_ends: tuple[bytes, ...]) -> Callable[[Any], Awaitable[None]]:
    """A response hook for `httpx` or `httpx2`. Reading past the limit then raises `ValueError`."""
    bounded = type("Bounded", (_Bounded, httpx.AsyncByteStream), {})

    async def bound(response: Any) -> None:
        response.stream = bounded(response.stream, event_ends if response.is_success else ())

    return bound


class _Bounded:
    def __init__(self, stream: Any, event_ends: tuple[bytes, ...]) -> None:
        self._stream, self._event_ends = stream, event_ends

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = 0
        async for data in self._stream:
            if (held := held + len(data)) > MAX_EVENT_BYTES:
                raise ValueError(f"one event or error has over {MAX_EVENT_BYTES:,} bytes")
            if any(end in data for end in self._event_ends):
                held = 0
            yield data

    async def aclose(self) -> None:
        # If httpcore is cancelled as it closes, it counts the response as closed but keeps the
        # connection, and the server goes on generating.
        await asyncio.shield(self._stream.aclose())
