"""What the model is told when HTTP, and not the tool, fails a call."""

import gzip
import http.server
import json
import threading

import pytest

from loopl_actors.tools.mcp.tools import MCPTools
from tests.tools.test_mcp import use

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "web", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "pay", "inputSchema": {}}]},
    "tools/call": {"content": [{"type": "text", "text": "paid \ud83d ?"}]},
}


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers a method with the status in the server's `refusals`, or else with broken text."""

    def log_message(self, *args):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        method, reply = request["method"], {"error": {"code": -32601, "message": "Unknown"}}
        reply = {"result": RESULTS[method]} if method in RESULTS else reply
        body = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **reply}).encode()
        body = body.replace(b"?", b"\xff")
        if self.server.kind == "text/event-stream":
            body = b"event: message\r\ndata: %b\r\n\r\n" % body
        status = self.server.refusals.get(method, 200 if "id" in request else 202)
        self.send_response(status)
        self.send_header("content-type", self.server.kind)
        self.send_header("content-encoding", "gzip")
        self.end_headers()
        self.wfile.write(gzip.compress(body if status == 200 else b""))


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refusals, server.kind = {}, "application/json"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def tools(server):
    url = f"http://127.0.0.1:{server.server_port}/mcp"
    with MCPTools({"mcpServers": {"web": {"url": url}}}, timeout=30) as tools:
        yield tools


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
def test_the_readable_part_of_broken_text_arrives(server, tools, kind):
    server.kind = kind
    assert use(tools, "pay") == ("success", "paid \ufffd \ufffd")


@pytest.mark.parametrize(
    ("methods", "status", "words"),
    [
        (["tools/call"], 401, "Not run: not authorised by the MCP server web (HTTP 401)."),
        (["tools/call"], 403, "Not run: not authorised by the MCP server web (HTTP 403)."),
        (list(RESULTS), 401, "Not run: not authorised by the MCP server web (HTTP 401)."),
        (["tools/call"], 429, "Not run: the MCP server web refused the request (HTTP 429)."),
        (["tools/call"], 504, "(HTTP 504). The call may or may not have run."),
    ],
)
def test_a_refusal_says_whether_the_call_ran(server, tools, methods, status, words):
    server.refusals = dict.fromkeys(methods, status)
    outcome, why = use(tools, "pay")
    assert outcome == "error" and why.endswith(words)
    server.refusals = {}
    assert use(tools, "pay")[0] == "success"


def test_a_server_that_has_gone_did_not_run_the_call(server, tools):
    server.shutdown()
    server.server_close()
    assert use(tools, "pay") == ("error", "Not run: the MCP server web cannot be reached.")
