"""Runs an MCP server, and makes sure that neither it nor its children outlive the host.

Started as `watchdog.py HOST_PID COMMAND...`, as the leader of a new process group. The server
shares its stdin. Its stdout gets the server's, with broken text mended. Its stderr gets the end of
the server's, and how the server ended. It imports the standard library alone.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from typing import IO

POLL_S = 0.2
GRACE_S = 2
# An escaped backslash, a pair of surrogates, or (in the group) half of a pair.
ESCAPES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


def readable(json: bytes) -> bytes:
    """JSON with U+FFFD for each broken character, for which the SDK would drop the message."""
    json = json.decode(errors="replace").encode()
    return ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], json)


def relay(lines: IO[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), lines, open(1, "wb", closefd=False) as host:
        for line in lines:
            host.write(readable(line))
            host.flush()


def watch(host: int) -> None:
    # A pipe would not do: a fork of the host would hold it open.
    while os.getppid() == host:
        time.sleep(POLL_S)
    os.killpg(0, signal.SIGTERM)
    time.sleep(GRACE_S)
    os.killpg(0, signal.SIGKILL)


def run(command: list[str]) -> str:
    try:
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        return f"cannot run {command[0]!r}: {error.strerror}"
    stderr = server.stderr
    assert stderr is not None
    tail: deque[bytes] = deque(maxlen=10)
    lines = iter(lambda: stderr.readline(300), b"")
    reader = threading.Thread(target=tail.extend, args=[lines], daemon=True)
    reader.start()
    relayer = threading.Thread(target=relay, args=[server.stdout], daemon=True)
    relayer.start()
    status = server.wait()
    # Children of the server would hold its pipes open, and the host would not see that it died.
    os.killpg(0, signal.SIGTERM)
    relayer.join(GRACE_S)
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
