"""Runs an MCP server, and sees to it that neither the server nor its children outlive the host.

Started as `mcp_guard.py HOST_PID COMMAND...`, as the leader of a new process group. The server
shares its stdin and stdout. Its stderr gets the end of the server's, and how the server ended.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque

POLL_S = 0.2
GRACE_S = 2


def watch(host: int) -> None:
    # A pipe would not do: a fork of the host would hold it open.
    while os.getppid() == host:
        time.sleep(POLL_S)
    os.killpg(0, signal.SIGTERM)
    time.sleep(GRACE_S)
    os.killpg(0, signal.SIGKILL)


def run(command: list[str]) -> str:
    try:
        server = subprocess.Popen(command, stderr=subprocess.PIPE)
    except OSError as error:
        return f"cannot run {command[0]!r}: {error.strerror}"
    stderr = server.stderr
    assert stderr is not None
    tail: deque[bytes] = deque(maxlen=10)
    lines = iter(lambda: stderr.readline(300), b"")
    reader = threading.Thread(target=tail.extend, args=[lines], daemon=True)
    reader.start()
    status = server.wait()
    # What the server left behind would hold its pipes open, and so hide its death.
    os.killpg(0, signal.SIGTERM)
    reader.join(POLL_S)
    words = b"".join(tail.copy()).decode(errors="replace").strip()
    return f"it exited with status {status}" + (f" after writing: {words}" if words else "")


def main() -> None:
    # Unlike an ignored signal, a handler is not passed on to the server.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    threading.Thread(target=watch, args=[int(sys.argv[1])], daemon=True).start()
    try:
        os.write(2, run(sys.argv[2:]).encode(errors="replace"))
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
