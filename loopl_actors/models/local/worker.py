"""The host's client for one worker process: sends commands, and routes the answers."""

from __future__ import annotations

import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from loopl_actors.log import log
from loopl_actors.models.local.process import WorkerProcess
from loopl_actors.protocol import wire
from loopl_actors.protocol.errors import ModelCrashedError
from loopl_actors.protocol.stream import Loading, Metadata

Answer = Loading | wire.Events | wire.Pulled | wire.Inspection | wire.Done | wire.Failed
Listener = Callable[[Answer], object]

_QUIT_S = 5.0
_TICK_S = 0.25
# Before the model has loaded, these come of the file or the build, and would come again.
_OWN_FAULTS = {-signal.SIGABRT, -signal.SIGILL, -signal.SIGFPE, -signal.SIGBUS}


class Worker:
    """A process, a thread that writes to it and a thread that reads from it.

    Methods are safe from any thread. Each listener gets exactly one last answer unless it is
    cancelled, however the process ends. Listeners must not block or raise.
    """

    def __init__(
        self,
        settings: wire.Settings,
        *,
        after: Worker | None = None,
        on_ready: Callable[[wire.Ready], None] = lambda ready: None,
        on_crash: Callable[[], None] = lambda: None,
    ) -> None:
        """Start the process. It is sent nothing until the worker it comes `after` has gone."""
        self.stats = wire.Stats()
        self._settings = settings
        self._on_ready, self._on_crash = on_ready, on_crash
        self._after = after
        self._lock = threading.Lock()
        self._listeners: dict[int, Listener] = {}
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._progress: Loading | None = None
        self._ready = self._asked = self._leaving = False
        self._heard_at = self._used_at = time.monotonic()
        self._process = WorkerProcess()
        self.pid = self._process.pid
        self._writer = threading.Thread(target=self._write, name="loopl-worker-in", daemon=True)
        self._reader = threading.Thread(target=self._read, name="loopl-worker-out", daemon=True)
        try:
            self._writer.start()
            self._reader.start()
        except RuntimeError as error:
            self._outbox.put(None)
            self._process.end(0)
            self._process.close()
            raise ModelCrashedError(f"cannot start the model worker: {error}") from error

    @property
    def serving(self) -> bool:
        """Whether it still takes requests."""
        return not self._leaving

    def ask(self, id: int, frame: bytes, listener: Listener) -> bool:
        """Send a command whose answers bear `id`. False if this worker takes no more."""
        with self._lock:
            if self._leaving:
                return False
            if self._ready and not self._listeners:
                self._heard_at = time.monotonic()
            self._asked = True
            self._listeners[id] = listener
            self._outbox.put(frame)
            if self._progress:
                listener(self._progress)
        return True

    def tell(self, frame: bytes) -> None:
        self._used_at = time.monotonic()
        self._outbox.put(frame)

    def cancel(self, id: int) -> None:
        """Abandon a request. Safe to repeat, and after its end."""
        with self._lock:
            if self._listeners.pop(id, None):
                self.tell(wire.encode(wire.Cancel(id)))

    def forget(self, command: wire.Forget) -> None:
        """Return once neither this worker nor an earlier one will write the conversation."""
        answered = threading.Event()
        if after := self._after:
            after.close()
        if not self._ready and not self._leaving:
            self.tell(wire.encode(command))  # It holds nothing yet, and loading can take minutes.
        elif self.ask(command.id, wire.encode(command), lambda answer: answered.set()):
            answered.wait()
        else:
            self.close()

    def close(self) -> None:
        """End the process, giving it a few seconds to save state, and release everything."""
        with self._lock:
            self._quit()
        if after := self._after:
            after.close()
        self._reader.join(_QUIT_S)
        self._process.kill()
        self._reader.join(_QUIT_S)

    def _quit(self) -> None:
        if not self._leaving:
            self._leaving = True
            self._heard_at = time.monotonic()
            self._outbox.put(wire.encode(wire.Quit()))
            if not self._ready:
                self._process.kill()

    def _write(self) -> None:
        if self._after:
            self._after.close()
            self._after = None
        with suppress(OSError):  # The reader sees the same end, and reports it.
            while (frame := self._outbox.get()) is not None:
                self._process.socket.sendall(frame, getattr(socket, "MSG_NOSIGNAL", 0))

    def _read(self) -> None:
        try:
            failure = self._listen()
        except (ValueError, RecursionError):  # msgspec's errors, and bytes that are not UTF-8.
            failure = _crash("sent a garbled frame")
        except OSError:
            failure = None
        with self._lock:
            expected, self._leaving = self._leaving, True
        how = self._process.end(0 if failure else _QUIT_S)
        failure = _crash("was closed") if expected else failure or self._explain(how)
        if not expected:
            log.warning("worker_failed", pid=self.pid, kind=failure.kind, cause=failure.message)
        # Only a worker that loaded and had a request is replaced now, so restarts cannot loop.
        if not expected and self._ready and self._asked:
            self._on_crash()
        with self._lock:
            while self._listeners:
                self._listeners.popitem()[1](failure)
        self._outbox.put(None)
        with suppress(OSError):
            self._process.socket.shutdown(socket.SHUT_RDWR)
        self._writer.join()
        self._process.close()

    def _explain(self, how: str) -> wire.Failed:
        status = self._process.status or 0
        if self._ready or not (status > 0 or status in _OWN_FAULTS):
            return _crash(how)
        advice = "check the model file and the installation of llama-cpp-python"
        return wire.Failed(None, "unavailable", f"while loading, the model worker {how}; {advice}")

    def _listen(self) -> wire.Failed | None:
        """Pass reports on until the process ends, or until there is a reason to end it."""
        rest = b""
        with selectors.PollSelector() as selector:
            selector.register(self._process.socket, selectors.EVENT_READ)
            while self._process.status is None or selector.select(0):
                if selector.select(_TICK_S):
                    data = self._process.socket.recv(2**16)
                    if not data:
                        break
                    *lines, rest = (rest + data).split(b"\n")
                    for report in map(wire.decode_report, lines):
                        if isinstance(report, wire.Failed) and report.id is None:
                            return report
                        self._deliver(report)
                elif self._overdue():
                    seconds = self._settings.silence_timeout
                    return _crash(f"was silent for {seconds:g} s (the silence_timeout)")
        return None

    def _overdue(self) -> bool:
        """Whether it owes an answer and has been silent too long. Unloads one that is idle."""
        now, idle_timeout = time.monotonic(), self._settings.idle_timeout
        with self._lock:
            if self._listeners or self._leaving or not self._ready:
                return now - self._heard_at > self._settings.silence_timeout
            if idle_timeout is not None and now - self._used_at > idle_timeout:
                self._quit()
                log.info("worker_unloaded", pid=self.pid)
        return False

    def _deliver(self, report: wire.Report) -> None:
        with self._lock:
            self._heard_at = self._used_at = time.monotonic()
            match report:
                case wire.Ready():
                    self._ready, self._progress = True, None
                    self._on_ready(report)
                case Loading():
                    self._progress = report
                    if report.warning:
                        log.warning("model_warning", pid=self.pid, warning=report.warning)
                    for listener in self._listeners.values():
                        listener(report)
                case wire.Stats():
                    self.stats = report
                case wire.Alive():
                    pass
                case _ if report.id in self._listeners:
                    self._listeners[report.id](report)
                    if is_last(report):
                        del self._listeners[report.id]


def is_last(answer: Answer) -> bool:
    if isinstance(answer, wire.Events):
        return any(isinstance(event, Metadata) for event in answer.events)
    return not isinstance(answer, Loading)


def _crash(what: str) -> wire.Failed:
    return wire.Failed(None, "crashed", f"the model worker {what}")
