"""An MCP server on the official SDK: `sdk_mcp_server.py JOURNAL [LISTENING_SOCKET_FD]`."""

import asyncio
import json
import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from starlette.responses import Response

server = MCPServer("mock", log_level="CRITICAL")


def note(method):
    with open(sys.argv[1], "a") as journal:
        journal.write(json.dumps({"pid": os.getpid(), "method": method}) + "\n")


@server.tool()
def repeat(text: str, times: int) -> str:
    """Say it again."""
    return text * times


@server.tool()
async def wait() -> None:
    note("tools/call")
    try:
        await asyncio.Event().wait()
    finally:
        note("notifications/cancelled")


@server.tool()
async def count(ctx: Context) -> str:
    await ctx.report_progress(1, 4, "one")
    await ctx.report_progress(2)
    return "counted"


@server.tool()
def show(path: str) -> list:
    return ["Here it is.", Image(path)]


@server.tool()
async def grow(ctx: Context) -> None:
    server.add_tool(lambda: "new", name="grown")
    await ctx.notify_tools_changed()


@server.tool()
def die() -> None:
    note("tools/call")
    os._exit(1)


def guarded(app):
    async def guard(scope, receive, send):
        known = scope["type"] != "http" or (b"authorization", b"Bearer sesame") in scope["headers"]
        await (app if known else Response(status_code=401))(scope, receive, send)

    return guard


if len(sys.argv) > 2:
    config = uvicorn.Config(guarded(server.streamable_http_app()), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
else:
    server.run()
