"""One MCP server, reconnected when it has died or hangs. All of this runs on one event loop."""

import asyncio
import base64
import contextlib
import logging
import math
import os
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TextIO

import anyio
from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost

from loopl_actors.log import log
from loopl_actors.protocol.content import ToolResult
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.image import Image
from loopl_actors.tools.mcp import transport
from loopl_actors.tools.mcp.config import ServerConfig
from loopl_actors.tools.mcp.repair import lenient
from loopl_actors.tools.redaction import masked

WATCHDOG = Path(__file__).with_name("watchdog.py")
# How long a server has to show that it is alive: after lying idle, and after a cancelled call.
IDLE_PROBE_S, CANCELLED_PROBE_S = 10, 2
# How often an exclusive call looks whether it has been abandoned.
POLL_S = 0.2
# How long a call's result waits for a list that has changed, and the pause before listening again.
RELIST_S = 2

OnTools = Callable[[list[types.Tool]], None]
OnProgress = Callable[[str, float | None], None]

# With no handler, the SDK prints a traceback for each banner that a server writes to stdout.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Server:
    """`tools` is what it listed last. `on_change` is called when a later list differs."""

    def __init__(self, name: str, config: ServerConfig, timeout: float) -> None:
        self.tools: list[types.Tool] = []
        self.on_change: Callable[[], None] = lambda: None
        self._name, self._config, self._timeout = name, config, timeout
        self._connection = _Connection(config, timeout, self._listed)
        self._former: list[_Connection] = []
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(each.close() for each in (*self._former, self._connection)))

    async def start(self) -> None:
        """Raises `ConnectionError` with the cause if the server did not start."""
        await self._connection.session()

    def _listed(self, tools: list[types.Tool]) -> None:
        if tools != self.tools:
            self.tools = tools
            self.on_change()

    async def call_exclusive(
        self,
        name: str,
        arguments: dict[str, Any],
        on_progress: OnProgress,
        abandoned: threading.Event,
    ) -> ToolResult:
        """A call that overlaps no other of the same tool. It returns only when the server is done.

        It is never cancelled, since a server does not say when a cancelled call has stopped.
        """
        async with self._locks[name]:
            return await self.call(name, arguments, on_progress, abandoned)

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        on_progress: OnProgress,
        abandoned: threading.Event | None = None,
    ) -> ToolResult:
        """Send a call at most once. Every failure is an error result."""
        await self._connection.check()
        if self._connection.retired and not self._closed:
            log.warning("mcp_reconnecting", server=self._name)
            self._former = [
                each for each in (*self._former, self._connection) if not each.task.done()
            ]
            self._connection = _Connection(self._config, self._timeout, self._listed)
        try:
            result = await self._connection.call(name, arguments, on_progress, abandoned)
        except (ConnectionError, MCPError) as error:
            why = self._explain(error)
        except (RuntimeError, ValueError) as error:
            why = f"The call may have run, but its result cannot be used ({describe(error)})."
        else:
            await self._connection.relisted()
            # Scaling an image down would hold up every other call on this loop.
            has_images = len(result.content) > 1
            return await asyncio.to_thread(_converted, result) if has_images else _converted(result)
        return ToolResult("", masked(why), "error")

    def _explain(self, error: ConnectionError | MCPError) -> str:
        """The error as the model reads it, which says whether the call ran."""
        server = f"the MCP server {self._name}"
        status = transport.status_of(error if isinstance(error, MCPError) else error.__cause__)
        if status in transport.UNAUTHORISED:
            log.warning("mcp_not_authorised", server=self._name, status=status)
            return f"Not run: not authorised by {server} (HTTP {status})."
        if isinstance(error, ConnectionError) or status == 0:
            # What a server wrote to stderr may hold its secrets, so the model is not shown it.
            log.warning("mcp_unreachable", server=self._name, cause=str(error))
            return f"Not run: {server} cannot be reached."
        if status and status < 500:
            return f"Not run: {server} refused the request (HTTP {status})."
        if status or error.code == types.CONNECTION_CLOSED:
            fate = "failed" if status else "was lost"
            return (
                f"No result: {server} {fate} ({error.message}). The call may or may not have run."
            )
        return f"The MCP server {self._name} answered with an error: {error.message}"


class _Connection:
    """One connection. It has a task of its own, since the SDK must close it where it opened it."""

    def __init__(self, config: ServerConfig, timeout: float, on_tools: OnTools) -> None:
        self.retired, self._on_tools = False, on_tools
        # The tools are `_stale` from a notice until they are asked for, and `_fresh` once known.
        self._stale, self._fresh = asyncio.Event(), asyncio.Event()
        self._fresh.set()
        self._session: ClientSession | None = None
        self._fault = "it was closed"
        self._error: BaseException | None = None
        self._is_process = not config.url
        self._calls: set[asyncio.Task[Any]] = set()
        self._settled, self._unused = asyncio.Event(), asyncio.Event()
        self._probe: asyncio.Task[None] | None = None
        # Unlike a cancelled task, a scope lets the SDK finish ending the process.
        self._connecting = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self.task = asyncio.create_task(self._run(config, timeout))

    async def close(self) -> None:
        self.retired = True
        self._unused.set()
        if not self._session:
            self._connecting.cancel()
        await self.task

    async def _run(self, config: ServerConfig, timeout: float) -> None:
        try:
            with tempfile.TemporaryFile("w+", errors="replace") as stderr:
                try:
                    await self._connect(config, timeout, stderr)
                except Exception as error:
                    stderr.seek(0)
                    self._error = _first(error)
                    self._fault = _cause(self._error, timeout, " ".join(stderr.read().split()))
        finally:
            self.retired, self._session = True, None
            self._settled.set()

    async def _connect(self, config: ServerConfig, timeout: float, stderr: TextIO) -> None:
        channel = transport.connect(config, timeout) if config.url else _stdio(config, stderr)
        with self._connecting:
            async with Client(lenient(channel), cache=None, message_handler=self._notice) as client:
                self._on_tools(await _list_tools(client))
                self._connecting.deadline = math.inf
                self._session = client.session
                self._settled.set()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._listen, client)
                    tasks.start_soon(self._relist, client, timeout)
                    await self._unused.wait()
                    tasks.cancel_scope.cancel()
        if self._connecting.cancelled_caught:
            raise TimeoutError

    async def _notice(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._note_change()

    def _note_change(self) -> None:
        self._fresh.clear()
        self._stale.set()

    async def _listen(self, client: Client) -> None:
        """In newer revisions of the protocol, a server sends notices only to those who ask."""
        offers = client.server_capabilities.tools
        with contextlib.suppress(ListenNotSupportedError, MCPError):
            while offers and offers.list_changed:
                with contextlib.suppress(SubscriptionLost):
                    async with client.listen(tools_list_changed=True) as notices:
                        self._note_change()  # What changed before now was not announced.
                        async for _ in notices:
                            self._note_change()
                await asyncio.sleep(RELIST_S)

    async def _relist(self, client: Client, timeout: float) -> None:
        """List the tools after each notice, and once for all that come meanwhile."""
        while await self._stale.wait():
            self._stale.clear()
            try:
                listed = await asyncio.wait_for(_list_tools(client), timeout)
                if not self.retired:
                    self._on_tools(listed)
            except Exception as error:
                log.warning("mcp_list_failed", error=type(error).__name__)
            if not self._stale.is_set():
                self._fresh.set()
            await asyncio.sleep(POLL_S)

    async def relisted(self) -> None:
        """Wait a little, so that the tools that a call has brought are in the next request."""
        with anyio.move_on_after(RELIST_S):
            await self._fresh.wait()

    async def session(self) -> ClientSession:
        await self._settled.wait()
        if self._session is None:
            raise ConnectionError(self._fault) from self._error
        return self._session

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        on_progress: OnProgress,
        abandoned: threading.Event | None,
    ) -> types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            fraction = progress / total if total else None
            on_progress(message or ("" if total else f"{progress:g}"), fraction)

        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        try:
            session = await self.session()
            if abandoned and abandoned.is_set():
                raise ConnectionError("the call was given up before it could be sent")
            # `Client.call_tool` would send the call again after some answers.
            request = session.call_tool(name, arguments, progress_callback=report)
            if not (abandoned and self._is_process):
                return await request
            answer = asyncio.ensure_future(request)
            while not (answer.done() or abandoned.is_set()):
                await asyncio.wait([answer], timeout=POLL_S)
        except asyncio.CancelledError:
            self._start_probe(CANCELLED_PROBE_S)
            raise
        finally:
            self._calls.remove(task)
            self._close_if_unused()
        # An abandoned call is no longer counted, so a process that hangs in it can be ended.
        if not answer.done():
            self._start_probe(CANCELLED_PROBE_S)
        try:
            return await answer
        except MCPError:
            if self._unused.is_set():
                await asyncio.shield(self.task)
            raise

    async def check(self) -> None:
        """Retire a dead connection before a call is sent, as afterwards it cannot be sent again.

        A busy server is not probed, since it may answer one request at a time.
        """
        if not self._calls:
            self._start_probe(IDLE_PROBE_S)
        elif any(call.cancelling() for call in self._calls):
            # That call would start a probe as it ends, which is too late for this one.
            self._start_probe(CANCELLED_PROBE_S)
        if self._probe:
            await asyncio.shield(self._probe)

    def _start_probe(self, timeout: float) -> None:
        if self._session and not (self._probe or self.retired):
            self._probe = asyncio.create_task(self._ping(self._session, timeout))

    async def _ping(self, session: ClientSession, timeout: float) -> None:
        try:
            # Newer revisions of the protocol have no ping, but every server lists its tools.
            await asyncio.wait_for(session.list_tools(), timeout)
        except Exception:
            self.retired = True
            self._close_if_unused()
        finally:
            self._probe = None

    def _close_if_unused(self) -> None:
        if self.retired and not self._calls:
            self._unused.set()


def _converted(result: types.CallToolResult) -> ToolResult:
    """An image that cannot be used becomes a note, so that the rest of the result is not lost."""
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    images = []
    for block in (block for block in result.content if isinstance(block, types.ImageContent)):
        try:
            images.append(Image(base64.b64decode(block.data)))
        except ValueError as error:
            texts.append(f"[{block.mime_type} cannot be shown: {error}]")
    status: Literal["success", "error"] = "error" if result.is_error else "success"
    return ToolResult("", "\n".join(filter(None, texts)), status, images)


def _stdio(config: ServerConfig, stderr: TextIO) -> Any:
    command = [os.path.expanduser(config.command), *config.args]
    parameters = StdioServerParameters(
        command=sys.executable,
        args=["-I", "-S", str(WATCHDOG), str(os.getpid()), *command],
        env=config.env,
        cwd=os.path.expanduser(config.cwd) or None,
        encoding_error_handler="replace",
    )
    return stdio_client(parameters, stderr)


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


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _cause(error: BaseException, timeout: float, stderr: str) -> str:
    if isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED and stderr:
        return stderr
    cause = describe(error)
    if isinstance(error, TimeoutError):
        cause = f"it did not answer within {timeout:g} s"
    return f"{cause}; {stderr}" if stderr else cause
