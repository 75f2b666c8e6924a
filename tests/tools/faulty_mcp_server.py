"""A stdio MCP server that does one thing at a time, and misbehaves on request.

Run as `faulty_mcp_server.py JOURNAL [MODE...]`. It notes in the journal each message that it gets.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time

JOURNAL, *MODES = sys.argv[1:]
NAMES = os.environ.get("TOOLS", "echo,die,hang,ignore,fail,refuse,media,data,env").split(",")
ECHO = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
SCHEMAS = {
    "echo": {"$schema": "http://json-schema.org/draft-07/schema#", **ECHO},
    "letters": {"type": "object", "properties": {"text": {"pattern": r"^\p{L}+$"}}},
    "lisp": {"type": "object", "properties": {"text": {"pattern": "(("}}},
    "either": {"anyOf": [{"required": ["text"]}, {"required": ["id"]}]},
    "anything": {},
    "sloppy": {"type": "object", "properties": {"a": "string"}, "required": True},
    "absent": None,
    "page": {
        "type": "object",
        "properties": {"limit": {"type": "integer"}, "text": {"type": "string"}},
    },
}
MEDIA = [
    {"type": "image", "mimeType": "image/png", "data": "AAAAAA=="},
    {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"},
    {"type": "resource_link", "name": "notes", "uri": "file:///notes.txt"},
    {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "inside"}},
    {"type": "resource", "resource": {"uri": "file:///a.bin", "blob": "AAA="}},
]


def note(**fields):
    with open(JOURNAL, "a") as journal:
        journal.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def call(name, arguments):
    match name:
        case "die":
            os._exit(1)
        case "hang":
            time.sleep(600)
        case "ignore":
            return None
        case "change":
            NAMES[:], SCHEMAS["page"] = arguments["names"], ECHO
            for _ in range(100):
                print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
        case "page":
            return {"result": text(json.dumps(arguments))}
        case "reply":
            return {"result": json.loads(arguments["result"])}
        case "refuse":
            return {"error": {"code": -32602, "message": "no such thing"}}
    results = {
        "fail": text("disk full") | {"isError": True},
        "media": {"content": MEDIA},
        "data": {"content": [], "structuredContent": {"n": 1}},
        "env": text(json.dumps({"cwd": os.getcwd(), "argv": MODES, **os.environ})),
    }
    return {"result": results.get(name) or text(arguments.get("text", name))}


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "mock", "version": "1"}}
        return {"result": {"protocolVersion": "2025-06-18", **about}}
    if method == "tools/list":
        start = int(params.get("cursor", 0))
        tools = [{"name": n, "inputSchema": SCHEMAS.get(n, {"type": "object"})} for n in NAMES]
        if "odd" in MODES:
            odd = {"description": 5, "annotations": "none", "outputSchema": {"required": ["x"]}}
            tools = [tool | odd for tool in tools]
            return {"result": {"tools": [*tools, {"description": "No name."}, None]}}
        more = {"nextCursor": str(start + 2)} if start + 2 < len(tools) else {}
        if "circular" in MODES:
            more = {"nextCursor": "0"}
        return {"result": {"tools": tools[start : start + 2], **more}}
    if method == "tools/call":
        return call(params["name"], params.get("arguments") or {})
    return {"error": {"code": -32601, "message": "Method not found"}}


if "stubborn" in MODES:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "parent" in MODES:
    note(pid=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
if "noisy" in MODES:
    os.write(1, b"Welcome \xff\n")
    sys.stderr.write("chatter\n" * 100_000)
if "broken" in MODES or os.path.exists(f"{JOURNAL}.broken"):
    sys.exit("TOKEN is not set")


def respond(message):
    asked = "id" in message and "mute" not in MODES
    if asked and (reply := answer(message["method"], message.get("params") or {})):
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)


def work(message):
    """A call that goes on beside others, heedless of cancellation, until a file appears."""
    while not os.path.exists(f"{JOURNAL}.finish"):
        time.sleep(0.01)
    respond(message)


note()
for line in sys.stdin:
    message = json.loads(line)
    note(**message)
    if message.get("params", {}).get("name") == "work":
        threading.Thread(target=work, args=[message], daemon=True).start()
    else:
        respond(message)
if "stubborn" in MODES:
    time.sleep(600)
