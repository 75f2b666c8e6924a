"""Bounds what is read from a server. The SDKs hold a whole event, or a whole error, in memory."""

from collections.abc import AsyncIterator

import httpx2

MAX_EVENT_BYTES = 16 << 20
EVENT_ENDS = (b"\n\n", b"\r\n\r\n", b"\r\r")


async def bound(response: httpx2.Response) -> None:
    """A response hook. Reading the body then raises `ValueError` past the limit."""
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _Bounded(response.stream, is_events=response.is_success)


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, is_events: bool) -> None:
        self._stream, self._is_events = stream, is_events

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = 0
        async for data in self._stream:
            if (held := held + len(data)) > MAX_EVENT_BYTES:
                raise ValueError(f"one event or error has over {MAX_EVENT_BYTES:,} bytes")
            if self._is_events and any(end in data for end in EVENT_ENDS):
                held = 0
            yield data

    async def aclose(self) -> None:
        await self._stream.aclose()
