"""The channel of a store file: a Unix socket beside it, on which its one daemon listens.

Rows in the file would need its write lock, and a client that froze with that would stop every run.
Each connection has an address of its own. A frame is a length and a letter, and an empty one is
the daemon's heartbeat.
"""

import abc
import contextlib
import os
import selectors
import socket
import struct
import sys
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from loopl_actors.log import log
from loopl_actors.protocol.content import new_id
from loopl_actors.protocol.errors import NoDaemonError, StoreError, describe
from loopl_actors.storage import channel
from loopl_actors.storage.channel import Address, Channel, Daemons, Letter, Lost
from loopl_actors.storage.sqlite.file import has_writer

LENGTH = struct.Struct("!I")
# A socket's path has 103 bytes at most, and a draft's name takes some of them.
SHORT_PATH_BYTES = 80
# Where Linux keeps a file's access control list. With one, the group's bits are only its mask.
ACL = "system.posix_acl_access"

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class _Connection:
    """Frames over a socket that never blocks. `heard` is when the other end last sent any."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket, self.address = sock, new_id()
        self.opened = time.monotonic()
        self.heard: float | None = None
        self.unsent: deque[tuple[float, memoryview]] = deque()
        self._unread = bytearray()

    def queue(self, body: bytes) -> None:
        self.unsent.append((time.monotonic(), memoryview(LENGTH.pack(len(body)) + body)))

    def write(self) -> None:
        try:
            while self.unsent:
                queued, frame = self.unsent[0]
                if (sent := self.socket.send(frame)) < len(frame):
                    self.unsent[0] = queued, frame[sent:]
                    return
                self.unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # The other end has closed, and its last letters are still to be read.
            self.unsent.clear()

    def read(self) -> tuple[list[bytes], bool]:
        """The letters that have come, and whether the connection has ended."""
        unread, ended = self._unread, True
        bodies: list[bytes] = []
        try:
            while chunk := self.socket.recv(2**16):
                unread += chunk
                self.heard = time.monotonic()
        except OSError as error:
            ended = not isinstance(error, BlockingIOError)
        while len(unread) >= LENGTH.size:
            end = LENGTH.size + (length := LENGTH.unpack_from(unread)[0])
            if length > channel.MAX_LETTER_BYTES:
                return bodies, True
            if len(unread) < end:
                break
            bodies += [bytes(unread[LENGTH.size : end])] if length else []
            del unread[:end]
        return bodies, ended


class _SocketChannel(Channel):
    """What the daemon's end and a client's have in common."""

    def __init__(self, store: Path) -> None:
        super().__init__()
        self._store, self._path = store, Path(f"{store}-socket")
        self._connections: dict[Address, _Connection] = {}
        self._selector = selectors.PollSelector()

    def _run(self) -> None:
        self._selector.register(self._wake_reader, selectors.EVENT_READ, self._clear_wake)
        beat = time.monotonic()
        while not self._closing:
            try:
                if self._take_question() or time.monotonic() >= beat:
                    beat = (now := time.monotonic()) + channel.HEARTBEAT_S
                    self._turn(0)
                    self._heartbeat(now)
                else:
                    self._turn(beat - time.monotonic())
            except BaseException as error:  # If this thread ended, all would wait for ever.
                log.error("channel_lost", exc_info=error)
                for connection in list(self._connections.values()):
                    self._drop(connection)
                self._report_none(f"{self._path} could not be used ({describe(error)})")
        deadline = time.monotonic() + channel.FLUSH_S
        self._send_all()
        while any(each.unsent for each in self._connections.values()):
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._turn(left)

    def _turn(self, timeout: float) -> None:
        for key, events in self._selector.select(timeout):
            if not isinstance(connection := key.data, _Connection):
                key.data()
            elif events & selectors.EVENT_READ:
                self._read(connection)
        self._send_all()

    def _read(self, connection: _Connection) -> None:
        bodies, ended = connection.read()
        for body in bodies:
            self._post(Letter(connection.address, body, orphaned=ended))
        if ended:
            self._drop(connection)

    def _send_all(self) -> None:
        for _ in range(len(self._outgoing)):
            address, body = self._outgoing.popleft()
            if connection := self._connections.get(address):
                connection.queue(body)
            else:
                self._post(Lost(address))
        for connection in self._connections.values():
            connection.write()
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0)
            self._selector.modify(connection.socket, events, connection)

    def _add(self, sock: socket.socket) -> _Connection:
        sock.setblocking(False)
        _sockets.add(sock)
        connection = _Connection(sock)
        self._connections[connection.address] = connection
        self._selector.register(sock, selectors.EVENT_READ, connection)
        return connection

    def _drop(self, connection: _Connection) -> None:
        del self._connections[connection.address]
        self._selector.unregister(connection.socket)
        connection.socket.close()
        self._post(Lost(connection.address))

    def _release(self) -> None:
        for connection in self._connections.values():
            connection.socket.close()

    @abc.abstractmethod
    def _heartbeat(self, now: float) -> None:
        """Look after the connections. All that had come by `now` has been read."""


class DaemonChannel(_SocketChannel):
    """The end of the store's one writer, which goes on without clients if it cannot listen."""

    def __init__(self, store: Path) -> None:
        super().__init__(store)
        self._listener: socket.socket | None = None
        self._failed = False
        self._keep_listening()

    def _heartbeat(self, now: float) -> None:
        self._keep_listening()
        for connection in list(self._connections.values()):
            if not connection.unsent:
                connection.queue(b"")
            elif connection.unsent[0][0] < now - channel.MAX_LAG_S:
                log.warning("client_cut_off", seconds_behind=channel.MAX_LAG_S)
                self._drop(connection)
        self._send_all()

    def _keep_listening(self) -> None:
        """Make the socket, also if it was deleted, and keep its permissions like the store's."""
        try:
            store = self._store.stat()
            if not (self._listener and os.path.lexists(self._path)):
                self._stop_listening()
                self._listen(store)
            elif self._in_place() and self._copied != self._permissions(store):
                self._permit(self._path, store)
        except OSError as error:
            if not self._failed:
                log.warning("cannot_listen", socket=str(self._path), error=describe(error))
            self._failed = True

    def _listen(self, store: os.stat_result) -> None:
        """It is made under a short name, and nobody can connect until it has its permissions."""
        draft = self._path.with_name(f".loopl-{new_id()[:8]}")
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            with _shortened(draft.parent) as folder:
                listener.bind(str(folder / draft.name))
            undo.callback(draft.unlink, missing_ok=True)
            self._permit(draft, store)
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)
            self._identity = draft.lstat()
            draft.replace(self._path)
            undo.pop_all()
        _sockets.add(listener)
        self._listener, self._failed = listener, False
        self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def _permit(self, path: Path, store: os.stat_result) -> None:
        """Those may connect who may both read and write the store."""
        writers = store.st_mode & store.st_mode >> 1 & 0o222
        *_, acl = permissions = self._permissions(store)
        try:
            os.chown(path, store.st_uid if os.geteuid() == 0 else -1, store.st_gid)
        except OSError:  # We are not in the store's group, and ours must not stand in for it.
            writers, acl = writers & 0o200, b""
        if sys.platform == "linux" and acl != _acl(path):
            os.setxattr(path, ACL, acl)
        path.chmod(writers | writers << 1)
        self._copied = permissions

    def _permissions(self, store: os.stat_result) -> tuple[int, int, int, bytes]:
        return store.st_mode, store.st_uid, store.st_gid, _acl(self._store)

    def _accept(self) -> None:
        assert self._listener
        try:
            self._add(self._listener.accept()[0]).queue(b"")
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:  # We are out of descriptors. The next heartbeat tries again.
            log.warning("cannot_listen", socket=str(self._path), error=describe(error))
            self._stop_listening()

    def _in_place(self) -> bool:
        return os.path.samestat(self._identity, self._path.lstat())

    def _stop_listening(self) -> None:
        if self._listener:
            with contextlib.suppress(OSError):
                if self._in_place():
                    self._path.unlink()
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None

    def _release(self) -> None:
        self._stop_listening()
        super()._release()


class ClientChannel(_SocketChannel):
    """A client's end. It never opens the store, and a daemon counts once it has been heard."""

    def __init__(self, store: Path) -> None:
        super().__init__(store)
        if not os.path.isfile(store):
            raise NoDaemonError(f"there is no store file at {store}; check the path")
        if not os.access(store, os.R_OK | os.W_OK):
            raise StoreError(f"only a user who may write {store} can connect to its daemon")

    def _heartbeat(self, now: float) -> None:
        for connection in list(self._connections.values()):
            if (connection.heard or connection.opened) < now - channel.SILENCE_S:
                self._drop(connection)
        if not self._connections:
            self._connect()
        elif self._owed:
            self._report()

    def _connect(self) -> None:
        try:
            with contextlib.ExitStack() as undo, _shortened(self._path) as path:
                sock = undo.enter_context(socket.socket(socket.AF_UNIX))
                sock.setblocking(False)
                sock.connect(str(path))
                undo.pop_all()
            self._add(sock)
        except (FileNotFoundError, ConnectionRefusedError):
            why = f"no daemon runs the store {self._store}; start one"
            if has_writer(self._store):
                why = (
                    f"a process has the store open, but does not listen on {self._path}; "
                    "wait if it is starting or stopping, or if it has logged cannot_listen, "
                    "keep the store in a folder that can hold a socket"
                )
            self._report_none(why)
        except OSError as error:
            self._report_none(f"{self._path} cannot be reached ({error}); check its daemon")

    def _read(self, connection: _Connection) -> None:
        is_new = connection.heard is None
        super()._read(connection)
        if is_new:
            self._report()

    def _drop(self, connection: _Connection) -> None:
        super()._drop(connection)
        if connection.heard is None:
            self._report_none(f"the daemon of {self._store} does not answer; wake or restart it")

    def _report(self) -> None:
        if heard := tuple(each.address for each in self._connections.values() if each.heard):
            self._answer(Daemons(heard))


def _acl(path: Path) -> bytes:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(path, ACL)
    return b""


@contextlib.contextmanager
def _shortened(path: Path) -> Iterator[Path]:
    """The path or, if it is too long for a socket's, a link to it."""
    if len(os.fsencode(path)) <= SHORT_PATH_BYTES:
        yield path
        return
    fits = len(os.fsencode(tempfile.gettempdir()) + b"/loopl-12345678/to") <= SHORT_PATH_BYTES
    with tempfile.TemporaryDirectory(prefix="loopl-", dir=None if fits else "/tmp") as folder:
        (link := Path(folder, "to")).symlink_to(path)
        yield link


def _close_in_child() -> None:
    """A child that kept them open would hide its parent's death."""
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)
