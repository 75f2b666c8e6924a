"""One MCP server, reconnected when it has died or hangs. All of this runs on one event loop."""

import asyncio
import contextlib
import logging
import math
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, TextIO

import anyio
import httpx2
import msgspec
from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from loopl_actors.log import log
from loopl_actors.protocol.content import ToolResult
from loopl_actors.protocol.errors import describe
from loopl_actors.tools.mcp_config import ServerConfig

GUARD = Path(__file__).with_name("mcp_guard.py")
# How long a server has to show that it is alive: after lying idle, and after a cancelled call.
IDLE_PROBE_S, CANCELLED_PROBE_S = 10, 2
MAX_EVENT_BYTES = 64 << 20

# With no handler, the SDK prints a traceback for each banner that a server writes to stdout.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Server:
    def __init__(self, name: str, config: ServerConfig, timeout: float) -> None:
        self._name, self._config, self._timeout = name, config, timeout
        self._link = _Link(config, timeout)
        self._former: list[_Link] = []
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(link.close() for link in (*self._former, self._link)))

    async def tools(self) -> list[types.Tool]:
        """Raises `ConnectionError` with the cause if the server did not start."""
        await self._link.session()
        return self._link.tools

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Send a call at most once. Every failure is an error result."""
        await self._link.check()
        if self._link.retired and not self._closed:
            log.warning("mcp_reconnecting", server=self._name)
            self._former = [link for link in (*self._former, self._link) if not link.task.done()]
            self._link = _Link(self._config, self._timeout)
        try:
            result = await self._link.call(name, arguments)
        except ConnectionError as error:
            # What a server wrote to stderr may hold its secrets, so the model is not shown it.
            log.warning("mcp_unreachable", server=self._name, cause=str(error))
            why = f"Not run: the MCP server {self._name} cannot be reached."
        except MCPError as error:
            why = f"The MCP server {self._name} answered with an error: {error.message}"
            if error.code == types.CONNECTION_CLOSED:
                why = (
                    f"No result: the MCP server {self._name} was lost ({error.message}). "
                    "The call may or may not have run."
                )
        except (RuntimeError, ValueError) as error:
            why = f"The call may have run, but its result cannot be used ({describe(error)})."
        else:
            return ToolResult("", _text(result), "error" if result.is_error else "success")
        return ToolResult("", why, "error")


class _Link:
    """One connection. It has a task of its own, since the SDK must close it where it opened it."""

    def __init__(self, config: ServerConfig, timeout: float) -> None:
        self.tools: list[types.Tool] = []
        self.retired = False
        self._session: ClientSession | None = None
        self._fault = "it was closed"
        self._calls = 0
        self._settled, self._unused = asyncio.Event(), asyncio.Event()
        self._probe: asyncio.Task[None] | None = None
        # Unlike a cancelled task, a scope lets the SDK finish ending the process.
        self._connecting = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self.task = asyncio.create_task(self._hold(config, timeout))

    async def close(self) -> None:
        self.retired = True
        self._unused.set()
        if not self._session:
            self._connecting.cancel()
        await self.task

    async def _hold(self, config: ServerConfig, timeout: float) -> None:
        try:
            with tempfile.TemporaryFile("w+", errors="replace") as stderr:
                try:
                    await self._connect(config, timeout, stderr)
                except Exception as error:
                    stderr.seek(0)
                    self._fault = _cause(error, timeout, " ".join(stderr.read().split()))
        finally:
            self.retired, self._session = True, None
            self._settled.set()

    async def _connect(self, config: ServerConfig, timeout: float, stderr: TextIO) -> None:
        transport = _http(config, timeout) if config.url else _stdio(config, stderr)
        with self._connecting:
            async with Client(transport, cache=None) as client:
                self.tools = await _list_tools(client)
                self._connecting.deadline = math.inf
                self._session = client.session
                self._settled.set()
                await self._unused.wait()
        if self._connecting.cancelled_caught:
            raise TimeoutError

    async def session(self) -> ClientSession:
        await self._settled.wait()
        if self._session is None:
            raise ConnectionError(self._fault)
        return self._session

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        self._calls += 1
        try:
            # `Client.call_tool` would send the call again after some answers.
            return await (await self.session()).call_tool(name, arguments)
        except asyncio.CancelledError:
            self._start_probe(CANCELLED_PROBE_S)
            raise
        finally:
            self._calls -= 1
            self._close_if_unused()

    async def check(self) -> None:
        """Retire a dead connection before a call is sent, as afterwards it cannot be sent again.

        A server at work is not asked, since it may answer one request at a time.
        """
        if not self._calls:
            self._start_probe(IDLE_PROBE_S)
        if self._probe:
            await asyncio.shield(self._probe)

    def _start_probe(self, patience: float) -> None:
        if self._session and not (self._probe or self.retired):
            self._probe = asyncio.create_task(self._ask(self._session, patience))

    async def _ask(self, session: ClientSession, patience: float) -> None:
        try:
            # Newer revisions of the protocol have no ping, but every server lists its tools.
            await asyncio.wait_for(session.list_tools(), patience)
        except Exception:
            self.retired = True
            self._close_if_unused()
        finally:
            self._probe = None

    def _close_if_unused(self) -> None:
        if self.retired and not self._calls:
            self._unused.set()


def _stdio(config: ServerConfig, stderr: TextIO) -> Any:
    command = [os.path.expanduser(config.command), *config.args]
    parameters = StdioServerParameters(
        command=sys.executable,
        args=["-I", "-S", str(GUARD), str(os.getpid()), *command],
        env=config.env,
        cwd=os.path.expanduser(config.cwd) or None,
        encoding_error_handler="replace",
    )
    return stdio_client(parameters, stderr)


@contextlib.asynccontextmanager
async def _http(config: ServerConfig, timeout: float) -> AsyncIterator[Any]:
    async def refuse_strangers(response: httpx2.Response) -> None:
        # The SDK would report these as an error with no status.
        if response.status_code in (401, 403) and response.request.method == "POST":
            raise PermissionError(f'HTTP {response.status_code}; check its "headers"')

    # A call is bounded by its tool's timeout, so reading is not.
    limits = httpx2.Timeout(timeout, read=None)
    hooks = {"response": [refuse_strangers]}
    async with (
        httpx2.AsyncClient(headers=config.headers, timeout=limits, event_hooks=hooks) as http,
        streamable_http_client(
            config.url, http_client=http, max_sse_event_size=MAX_EVENT_BYTES
        ) as streams,
    ):
        try:
            yield streams
        finally:
            http.timeout = httpx2.Timeout(CANCELLED_PROBE_S)  # For the goodbye to a hung server.


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    seen: set[str | None] = set()
    cursor = None
    while client.server_capabilities.tools is not None and cursor not in seen:
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        cursor = page.next_cursor or None
    return list(tools.values())


def _cause(error: BaseException, timeout: float, last_words: str) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED and last_words:
        return last_words
    cause = describe(error)
    if isinstance(error, TimeoutError):
        cause = f"it did not answer within {timeout:g} s"
    return f"{cause}; {last_words}" if last_words else cause


def _text(result: types.CallToolResult) -> str:
    parts = [_block_text(block) for block in result.content]
    # Servers should repeat structured content as text, and most do.
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(msgspec.json.encode(result.structured_content).decode())
    return "\n".join(parts)


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return " ".join(filter(None, [f"[{block.name}: {block.uri}]", block.description]))
    if not isinstance(block, types.EmbeddedResource):
        return _unshown(block.mime_type, block.data)
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[{resource.uri}]\n{resource.text}"
    return _unshown(f"{resource.uri}, {resource.mime_type or 'binary'}", resource.blob)


def _unshown(label: str, base64: str) -> str:
    return f"[{label}, {len(base64.rstrip('=')) * 3 // 4} bytes: only text can be shown]"
