"""What the soak checks and the daemon tests share."""

import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from loopl_actors import ToolUse, events

ROOT = Path(__file__).parents[2]
# A wait this long is a hang. It is no measure of speed.
PATIENCE_S = 90


class Figure(NamedTuple):
    """A measurement. At full size, one that has a `limit` must stay below it."""

    name: str
    value: float
    limit: float | None = None


class Inbox:
    """A recipient. `seen` is all that it was told, and `take` reads on from where it last did."""

    def __init__(self):
        self.seen = []
        self._unread = queue.SimpleQueue()

    def tell(self, message):
        self.seen.append(message)
        self._unread.put(message)

    def take(self, kind=object, timeout=PATIENCE_S):
        while not isinstance(message := self._unread.get(timeout=timeout), kind):
            pass
        return message

    def result(self):
        return self.take(events.Terminal).result

    def all(self, kind):
        return [message for message in self.seen if isinstance(message, kind)]


class Hang:
    """User code that does not return until it is released, or until the `with` block ends."""

    def __init__(self):
        self._entered = threading.Semaphore(0)
        self.release = (released := threading.Event()).set
        self._released = released

    def __call__(self, *_):
        self._entered.release()
        self._released.wait()

    def reached(self, times=1):
        for _ in range(times):
            assert self._entered.acquire(timeout=PATIENCE_S), "the code was never called"

    def __enter__(self):
        return self

    def __exit__(self, *raised):
        self.release()


def obey(request):
    """A script: "call NAME ARGUMENTS" makes that call, and whatever else it reads is echoed."""
    last = request.messages[-1]
    if last.tool_results:
        return last.tool_results[0].content
    if last.text.startswith("call "):
        _, name, *arguments = last.text.split(" ", 2)
        return ToolUse(name, "".join(arguments))
    return last.text


def first_result(result):
    """The result of a run's first call."""
    return next(message.tool_results[0] for message in result.messages if message.tool_results)


def until(condition):
    """Wait for something that sends no message, such as the end of a process."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)
    return value


def until_parked(agent):
    """Wait until no conversation is in memory, which by design no command can tell."""
    agent.status()
    until(lambda: not agent.supervisor._actor_weakref()._router.runners)
    agent.status()  # The timer for its deadline is set just after the last one has left.


def python(module, *arguments, **options):
    """Start one of these modules as a process whose output is piped."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options)


def _ps(column, pid):
    command = ["ps", "-o", f"{column}=", "-p", str(pid)]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def running(pid):
    """An orphan that has ended is a zombie until something reaps it, which a container may not."""
    return _ps("stat", pid)[:1] not in ("", "Z")


def resident_mb():
    return int(_ps("rss", os.getpid())) * 1024 / 1e6


def descriptors():
    return len(os.listdir("/dev/fd"))
