"""The transport to an MCP server over HTTP."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from mcp import MCPError
from mcp.client.streamable_http import streamable_http_client

from loopl_actors.protocol.errors import describe
from loopl_actors.tools.mcp.config import ServerConfig
from loopl_actors.tools.mcp.watchdog import readable

MAX_MESSAGE_BYTES = 64 << 20
CLOSE_TIMEOUT_S = 2
# Our JSON-RPC code for a failure of HTTP. Its data is the status, or 0 if nothing was sent.
HTTP_FAILED = -39_000
UNAUTHORISED = (401, 403)


@contextlib.asynccontextmanager
async def connect(config: ServerConfig, timeout: float) -> AsyncIterator[Any]:
    # Reading has no timeout here, since each call has its tool's.
    limits = httpx2.Timeout(timeout, read=None)
    async with (
        _Client(headers=config.headers, timeout=limits) as http,
        streamable_http_client(
            config.url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES
        ) as streams,
    ):
        try:
            yield streams
        finally:
            http.timeout = httpx2.Timeout(CLOSE_TIMEOUT_S)


def status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, 0 if no connection was made, or `None` for any other."""
    if isinstance(error, MCPError) and error.code == HTTP_FAILED:
        return int(error.data)
    return None


class _Client(httpx2.AsyncClient):
    """Turns a failed request into an error of that request alone, which keeps its status.

    The SDK would drop the status, or else end every call that is under way.
    """

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        try:
            response = await super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            return _failure(request, 0, describe(error))
        status = response.status_code
        if response.is_success:
            headers = [h for h in response.headers.multi_items() if h[0] != "content-encoding"]
            return httpx2.Response(
                status, headers=headers, stream=_Readable(response), request=request
            )
        if response.is_error:
            async with contextlib.aclosing(_Readable(response)) as lines:
                body = b"".join([line async for line in lines])
            if status in UNAUTHORISED:
                return _failure(request, status, f'HTTP {status}; check its "headers"')
            if b'"jsonrpc"' not in body:
                return _failure(request, status, f"HTTP {status}")
            kind = {"content-type": "application/json"}
            return httpx2.Response(status, headers=kind, content=body, request=request)
        return response


def _failure(request: httpx2.Request, status: int, words: str) -> httpx2.Response:
    error = {"code": HTTP_FAILED, "message": words, "data": status}
    body = {"jsonrpc": "2.0", "id": None, "error": error}
    return httpx2.Response(status or 503, json=body, request=request)


class _Readable(httpx2.AsyncByteStream):
    """A response's body with its broken characters replaced, which is done by whole lines."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for data in self._response.aiter_bytes():
            if end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
                yield readable(bytes(held) + data[:end])
                held.clear()
            held += data[end:]
            if len(held) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError(f"a message has over {MAX_MESSAGE_BYTES:,} bytes")
        yield readable(bytes(held))

    async def aclose(self) -> None:
        await self._response.aclose()
