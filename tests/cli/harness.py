"""The real command in a subprocess, a terminal to run it in, and a model server that obeys."""

import json
import os
import select
import subprocess
import sys
import termios
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyte

LOOPL = str(Path(sys.executable).with_name("loopl"))
PATIENCE_S = 60
# A title, a clipboard write, a clear by both of its codes, a bell, a direction override and markup.
HOSTILE = "\x1b]0;title\x07 \x1b]52;c;aGk=\x07 \x1b[2J \x9b2J \u202e [/red] [blink]x :smile:"
OBEYED = ("\x1b]", "\x1b[2J", "\x9b", "\x07", "\u202e")


def environment(**extra):
    settings = ("LOOPL_MODEL", "LOOPL_API_KEY", "LOOPL_STORE", "LOOPL_CONTEXT")
    theirs = (*settings, "OPENAI_", "ANTHROPIC_", "COLUMNS", "LINES")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return kept | {"TERM": "xterm-256color", "PROMPT_TOOLKIT_NO_CPR": "1"} | extra


def start(*arguments, env=None):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [LOOPL, *map(str, arguments)]
    return subprocess.Popen(command, env=environment(**env or {}), encoding="utf-8", **pipes)


def loopl(*arguments, stdin="", env=None):
    with start(*arguments, env=env) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout=5 * PATIENCE_S)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def exported(store, conversation="default"):
    done = loopl("history", conversation, "--store", store, "--json")
    return [json.loads(line) for line in done.stdout.splitlines()]


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": os.urandom(4).hex(), "type": "function", "function": function}]}


class Server(ThreadingHTTPServer):
    """Speaks Chat Completions on a loopback port, and gives the `replies` in turn.

    A reply is a list of parts: text, a `call`, an event to wait for, `CUT` or `DROP`.
    """

    CUT, DROP = object(), object()

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.flags = ("--model", "openai:mock", "--base-url", self.url)
        self.replies, self.requests, self.keys = [], [], []
        self.gate = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.gate.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that is stopped hangs up in the middle of a reply."""

    def results(self):
        return [m["content"] for m in self.requests[-1]["messages"] if m["role"] == "tool"]

    def offered(self):
        return [tool["function"]["name"] for tool in self.requests[-1].get("tools", [])]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, ending = self.server, "stop"
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.keys.append(self.headers["Authorization"])
        reply = server.replies.pop(0) if server.replies else "no reply is left"
        if isinstance(reply, str):
            self.begin(400, "application/json")
            self.wfile.write(json.dumps({"error": {"message": reply}}).encode())
            return
        self.begin(200, "text/event-stream")
        for part in reply:
            if part is server.DROP:
                self.send(error={"message": "overloaded", "code": 503})
                return
            if part is server.CUT:
                ending = "length"
            elif isinstance(part, threading.Event):
                part.wait()
            else:
                delta = {"content": part} if isinstance(part, str) else part
                self.send(choices=[{"index": 0, "delta": delta}])
        self.send(choices=[{"index": 0, "delta": {}, "finish_reason": ending}])
        # A count that did not grow with the request would pass for a truncated prompt.
        tokens = 800 + len(json.dumps(server.requests[-1]["messages"][1:])) // 3
        self.send(choices=[], usage={"prompt_tokens": tokens, "completion_tokens": 20})
        self.wfile.write(b"data: [DONE]\n\n")

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def send(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass


class Terminal:
    """The command on a pseudo-terminal. `text` is what an emulator shows, scrollback included."""

    # A shell's background job ignores SIGINT, and so would the command.
    ADOPT = (
        "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
        "os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    )

    def __init__(self, *arguments, columns=100, rows=24):
        self.screen = pyte.HistoryScreen(columns, rows, history=100_000)
        self._feed, self._raw = pyte.ByteStream(self.screen).feed, b""
        self._ours, theirs = os.openpty()
        termios.tcsetwinsize(theirs, (rows, columns))
        command = [sys.executable, "-S", "-c", self.ADOPT, LOOPL, *map(str, arguments)]
        self.process = subprocess.Popen(command, stdin=theirs, env=environment())
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        os.close(self._ours)
        self.process.wait()

    @property
    def raw(self):
        return self._raw.decode(errors="replace")

    @property
    def text(self):
        columns = range(self.screen.columns)
        above = ["".join(row[x].data for x in columns) for row in self.screen.history.top]
        return "\n".join(row.rstrip() for row in above + self.screen.display).rstrip()

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def _read(self, deadline):
        ready = select.select([self._ours], [], [], max(deadline - time.monotonic(), 0))[0]
        assert ready and time.monotonic() < deadline, f"still waiting, at:\n{self.text}"
        try:
            data = os.read(self._ours, 65536)
        except OSError:  # Linux reports a closed terminal as an error.
            data = b""
        self._raw += data
        self._feed(data)
        return data

    def skip_to(self, data):
        """Read on until these bytes, without the emulator, which is slower than the command."""
        seen = b""
        while data not in seen:
            seen = seen[-len(data) :] + os.read(self._ours, 65536)

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition(self.text):
            assert self._read(deadline), f"it ended, at:\n{self.text}"

    def expect(self, words, times=1):
        self.until(lambda text: text.count(words) >= times)

    def at_prompt(self, after=""):
        self.until(lambda text: after in text and text.endswith("\n>"))

    def status(self):
        deadline = time.monotonic() + PATIENCE_S
        while self._read(deadline):
            pass
        return self.process.wait(PATIENCE_S)
