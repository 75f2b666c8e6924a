"""The worker's end of the socket to the host."""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue

from loopl_actors.protocol import wire

_HEARTBEAT_S = 0.25


class Connection:
    """Reads commands on a thread of its own, and ends the process as soon as the host is gone."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.settimeout(None)
        self._sending = threading.Lock()
        self._commands: SimpleQueue[wire.Command] = SimpleQueue()
        self._beating = False
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._watch, args=[os.getppid()], daemon=True).start()

    def send(self, report: wire.Report) -> None:
        """Safe from any thread."""
        with self._sending:
            self._socket.sendall(wire.encode(report))

    def receive(self, wait_s: float | None) -> wire.Command | None:
        try:
            return self._commands.get(timeout=wait_s)
        except Empty:
            return None

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        """Send heartbeats during slow work that reports nothing and has its own timeouts."""
        self._beating = True
        try:
            yield
        finally:
            self._beating = False

    def _read(self) -> None:
        try:
            for line in self._socket.makefile("rb"):
                self._commands.put(wire.decode_command(line))
        finally:
            os._exit(0)

    def _watch(self, host: int) -> None:
        # A child that the host forked can keep the socket open after the host has died.
        try:
            while os.getppid() == host:
                time.sleep(_HEARTBEAT_S)
                if self._beating:
                    self.send(wire.Alive())
        finally:
            os._exit(0)
