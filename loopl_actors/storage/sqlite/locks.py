"""File locks that last as long as we hold them, whatever else the process does with the file.

An ordinary POSIX lock, which is what SQLite takes, is dropped as soon as the process closes any
descriptor of the file, as a tool that searches a folder does. These are open file description
locks, which belong to one descriptor and conflict with the ordinary ones.
"""

import fcntl
import os
import struct
import sys
from pathlib import Path

_open: set["LockedFile"] = set()


def _set_lock(descriptor: int, kind: int, start: int, length: int) -> None:
    if sys.platform == "darwin":
        # Python names F_OFD_SETLK only if the SDK that it was built with did.
        fcntl.fcntl(descriptor, 90, struct.pack("qqihh", start, length, 0, kind, os.SEEK_SET))
    else:
        request = struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)


class LockedFile:
    """An open file whose locks end with `close` or with the process. No child inherits them."""

    def __init__(self, path: Path, create: bool = False) -> None:
        self.path, self._name = path, os.fsencode(path)
        self.descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
        self._identity = os.fstat(self.descriptor)
        _open.add(self)

    def lock(self, start: int, length: int, exclusive: bool) -> None:
        """Raises `BlockingIOError` or `PermissionError` if someone else has those bytes."""
        _set_lock(self.descriptor, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK, start, length)

    def unlock(self, start: int, length: int) -> None:
        _set_lock(self.descriptor, fcntl.F_UNLCK, start, length)

    @property
    def in_place(self) -> bool:
        """Whether the path still leads to the file that was opened."""
        try:
            return os.path.samestat(self._identity, os.stat(self._name))
        except FileNotFoundError:
            return False

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self.unlock(0, 0)
            os.close(self.descriptor)


def _close_in_child() -> None:
    while _open:
        os.close(_open.pop().descriptor)


os.register_at_fork(after_in_child=_close_in_child)
