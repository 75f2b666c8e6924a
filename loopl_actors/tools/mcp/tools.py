"""The tools of MCP servers, as plain tools."""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

from loopl_actors.extras import require
from loopl_actors.protocol.config import Limits, require_positive
from loopl_actors.protocol.errors import LooplError
from loopl_actors.protocol.tool import (
    CONTEXT_KEYWORD,
    MAX_PORTABLE_NAME_CHARS,
    Tool,
    ToolContext,
    ToolSource,
    portable_name,
)
from loopl_actors.runtime.threads import LoopThread
from loopl_actors.tools.arguments.type_adapter import TypeAdapter
from loopl_actors.tools.mcp.config import Config, load

if TYPE_CHECKING:
    from mcp import types

    from loopl_actors.tools.mcp.server import Server


class MCPServerError(LooplError):
    """An MCP server could not be started or reached."""


class _ServerTool(NamedTuple):
    server: str
    tool: types.Tool

    @property
    def key(self) -> tuple[str, str]:
        return self.server, self.tool.name

    def matches(self, patterns: Iterable[str]) -> bool:
        names = (self.tool.name, f"{self.server}/{self.tool.name}")
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


class MCPTools:
    """Connects to the servers of `mcpServers` files or mappings, and gives their tools.

    Use it with `with` or `async with`. The tools work from any thread and event loop until it is
    left. `include`, `exclude` and `needs_approval` take shell patterns for `tool` or `server/tool`;
    `needs_approval` may instead be a flag or a test for all of them. A name that two servers have,
    or that is in `taken`, becomes `server_tool`. An agent follows changes to the servers' lists.

    A bad configuration raises `ValueError` or `OSError` at once. Entering raises `MCPServerError`
    if a server is not ready within `connect_timeout` seconds, and `ValueError` for a pattern that
    matches nothing.
    """

    def __init__(
        self,
        *configs: Config,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        taken: Collection[str] = (),
        timeout: float | None = None,
        exclusive: bool = False,
        needs_approval: bool | Collection[str] | Callable[[dict[str, Any], Any], Any] = False,
        connect_timeout: float = 60,
    ) -> None:
        if any(isinstance(names, str) for names in (include, exclude, taken, needs_approval)):
            raise TypeError("include, exclude, taken and needs_approval take a list, not a string")
        self.timeout, self.connect_timeout = timeout, connect_timeout
        require_positive(self, "timeout", "connect_timeout")
        self._configs = load(configs)
        self._include, self._exclude, self._taken = include, exclude, taken
        self._exclusive, self._needs_approval = exclusive, needs_approval
        self._loop: _Loop | None = None
        if self._configs:
            require("mcp", "MCP", "Client")

    def __enter__(self) -> list[Tool]:
        connected = self._open()
        try:
            return connected.result()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *raised: object) -> None:
        """Ends the servers, and waits until they are gone."""
        loop, self._loop = self._loop, None
        if loop:
            loop.close()

    async def __aenter__(self) -> list[Tool]:
        connected = self._open()
        try:
            return await asyncio.wrap_future(connected)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *raised: object) -> None:
        await asyncio.to_thread(self.__exit__)

    def _open(self) -> concurrent.futures.Future[list[Tool]]:
        if self._loop:
            raise RuntimeError("these MCPTools are open already; share the tools that they gave")
        self._loop = loop = _Loop()
        return loop.submit(self._connect, loop)

    async def _connect(self, loop: _Loop) -> list[Tool]:
        if not self._configs:
            return []
        from loopl_actors.tools.mcp.server import Server

        servers = {n: Server(n, c, self.connect_timeout) for n, c in self._configs.items()}
        loop.servers += servers.values()
        for name, server in servers.items():
            try:
                await server.start()
            except ConnectionError as error:
                raise MCPServerError(
                    f'the MCP server {name!r} is not ready ({error}); fix it or mark it "disabled"'
                ) from None
        self._check_patterns(_listed_tools(servers))
        source = ToolSource()
        # By server and tool: its name here, which it keeps for good, and its latest form.
        names: dict[tuple[str, str], str] = {}
        made: dict[str, tuple[_ServerTool, Tool]] = {}

        def update() -> None:
            listed = [entry for entry in _listed_tools(servers) if self._wanted(entry)]
            new = [entry for entry in listed if entry.key not in names]
            chosen = _names(new, [*self._taken, *names.values()])
            names.update(zip((entry.key for entry in new), chosen, strict=True))
            for entry in listed:
                if (name := names[entry.key]) not in made or made[name][0] != entry:
                    caller = _Caller(loop, servers[entry.server], entry.tool.name)
                    made[name] = entry, self._tool(name, entry, caller, source)
            source.tools = {names[entry.key]: made[names[entry.key]][1] for entry in listed}

        update()
        source.first = source.tools
        for server in servers.values():
            server.on_change = update
        return list(source.first.values())

    def _check_patterns(self, listed: list[_ServerTool]) -> None:
        gated = self._needs_approval if isinstance(self._needs_approval, Collection) else ()
        _require_matches([*(self._include or ()), *self._exclude, *gated], listed)
        for name, config in self._configs.items():
            own = [entry for entry in listed if entry.server == name]
            _require_matches([*(config.include_tools or ()), *config.exclude_tools], own)

    def _wanted(self, entry: _ServerTool) -> bool:
        config = self._configs[entry.server]
        includes = (each for each in (self._include, config.include_tools) if each is not None)
        excluded = entry.matches([*self._exclude, *config.exclude_tools])
        return not excluded and all(map(entry.matches, includes))

    def _tool(self, name: str, entry: _ServerTool, caller: _Caller, source: ToolSource) -> Tool:
        gate, schema = self._needs_approval, entry.tool.input_schema
        return _MCPTool(
            name,
            entry.tool.description or "",
            {key: value for key, value in schema.items() if key != "$schema"},
            caller.call,
            timeout=self.timeout,
            exclusive=self._exclusive,
            needs_approval=entry.matches(gate) if isinstance(gate, Collection) else gate,
            bind=_binder(schema),
            origin=(source, name),
        )


def _listed_tools(servers: dict[str, Server]) -> list[_ServerTool]:
    return [_ServerTool(name, tool) for name, server in servers.items() for tool in server.tools]


def _require_matches(patterns: list[str], listed: list[_ServerTool]) -> None:
    """A misspelled pattern would leave a tool exposed or unguarded."""
    for pattern in patterns:
        if not any(entry.matches([pattern]) for entry in listed):
            names = ", ".join(f"{entry.server}/{entry.tool.name}" for entry in listed)
            raise ValueError(f"{pattern!r} matches no MCP tool; the tools are: {names}")


def _binder(schema: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    adapter = TypeAdapter(schema)

    def bind(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(adapter.convert(arguments))
        except ValueError:
            raise
        except Exception:
            # The schema is at fault, as with a pattern that does not compile. The user
            # cannot mend that, and the server checks its arguments too.
            return dict(arguments)

    return bind


def _names(listed: list[_ServerTool], taken: Collection[str]) -> list[str]:
    """A name for each tool. One that clashes gets its server's name, and then a number."""
    claims = Counter([*taken, *(portable_name(entry.tool.name) for entry in listed)])
    names: list[str] = []
    for entry in listed:
        name = portable_name(entry.tool.name)
        if claims[name] > 1:
            name = stem = portable_name(f"{entry.server}_{name}")
            suffixes = (f"_{number}" for number in itertools.count(2))
            while name in claims or name in names:
                suffix = next(suffixes)
                name = stem[: MAX_PORTABLE_NAME_CHARS - len(suffix)] + suffix
        names.append(name)
    return names


class _Caller(NamedTuple):
    """The two handlers that a server's tool may have."""

    loop: _Loop
    server: Server
    name: str

    async def call(self, /, **arguments: Any) -> Any:
        context = _take_context(arguments)
        call = self.loop.submit(self.server.call, self.name, arguments, context.progress)
        return await asyncio.wrap_future(call)

    def call_exclusive(self, /, **arguments: Any) -> Any:
        """Sync, so that after a timeout the tool's lock stays held until the server answers."""
        context = _take_context(arguments)
        return self.loop.submit(
            self.server.call_exclusive, self.name, arguments, context.progress, context.cancelled
        ).result()


def _take_context(arguments: dict[str, Any]) -> ToolContext:
    """A tool that is called directly is given none."""
    return arguments.pop(CONTEXT_KEYWORD, None) or ToolContext("", "", "")


class _MCPTool(Tool):
    """Has the handler that suits `exclusive`, also after `dataclasses.replace` has changed that."""

    def __post_init__(self) -> None:
        if isinstance(caller := getattr(self.handler, "__self__", None), _Caller):
            alone = self.exclusive
            object.__setattr__(self, "handler", caller.call_exclusive if alone else caller.call)
            object.__setattr__(self, "context_parameter", CONTEXT_KEYWORD)
        super().__post_init__()


class _Loop:
    """The servers' own event loop, so that callers on any other can share them."""

    def __init__(self) -> None:
        self.servers: list[Server] = []
        self._thread = LoopThread("loopl-mcp", Limits().threads)
        self._closed, self._lock, self._process = False, threading.Lock(), os.getpid()

    def submit(self, function: Callable[..., Any], *args: Any) -> concurrent.futures.Future[Any]:
        if self._process != os.getpid():
            raise MCPServerError("Not run: MCPTools was opened before fork(); open it after.")
        with self._lock:
            if self._closed:
                raise MCPServerError("Not run: the MCP servers have been closed.")
            return asyncio.run_coroutine_threadsafe(function(*args), self._thread.get())

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._process == os.getpid():
            asyncio.run_coroutine_threadsafe(self._close_servers(), self._thread.get()).result()
            self._thread.close()

    async def _close_servers(self) -> None:
        await asyncio.gather(*(server.close() for server in self.servers))
