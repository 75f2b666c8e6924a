"""The one writer's hold on a store file, and its repair when the file is deleted or replaced."""

import contextlib
import os
import secrets
import sqlite3
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from loopl_actors.log import log
from loopl_actors.protocol.content import new_id
from loopl_actors.protocol.errors import StoreError
from loopl_actors.storage.sqlite.connection import SQLiteConnection
from loopl_actors.storage.sqlite.format import check, connect, connect_writer, migrate, pragma
from loopl_actors.storage.sqlite.locks import LockedFile

# Where SQLite's connections say that they are open, as (start, length) in the store and in its
# `-shm` file. One that finds no lock there takes itself for the only one, and resets the log.
OPEN_IN_STORE, OPEN_IN_INDEX = (0x40000002, 510), (128, 1)
# The byte after SQLite's own, which stands for the right to write.
WRITER = (0x40000200, 1)
# Where the file's header has the schema's version. We raise it between checkpoints, so that it
# tells this store from its own earlier copies, and start it at random, to tell it from others.
VERSION_OFFSET, FIRST_VERSIONS = 40, range(2**16, 2**30)
# Whoever deletes the store's files may still be at it while they are written again.
REPAIR_ATTEMPTS = 5


class StoreFile:
    """Opens a store file for writing, creating it if need be. Read `db` anew for each use."""

    def __init__(self, path: Path) -> None:
        self.path, self._uri = path, f"{path.as_uri()}?mode=rw"
        self._displaced: str | None = None
        self._stamped: int | None = None
        if _exists(path):
            check(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock_file = _take_lock_file(path)
        try:
            _remove(path, "-new")  # A crash in a repair leaves a copy that Forget would miss.
            if not _exists(path):
                _install(_build(path, migrate), path)
            self._open()
        except BaseException:
            self._lock_file.close()
            raise

    def _open(self) -> None:
        """Changes nothing unless it succeeds."""
        path = self.path
        with contextlib.ExitStack() as stack:

            def hold(suffix: str) -> LockedFile:
                return stack.enter_context(contextlib.closing(LockedFile(Path(f"{path}{suffix}"))))

            # The lock file can be deleted, so the lock that counts is on the store itself.
            _claim(main := hold(""), WRITER, path, "another supervisor")
            db = stack.enter_context(contextlib.closing(connect_writer(self._uri)))
            migrate(db)
            if (
                pragma(db, "schema_version") < FIRST_VERSIONS.start
            ):  # It is new, migrated or made by a backup.
                db.execute(f"PRAGMA schema_version = {secrets.choice(FIRST_VERSIONS)}")
                db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            wal, index = hold("-wal"), hold("-shm")
            main.lock(*OPEN_IN_STORE, exclusive=False)
            index.lock(*OPEN_IN_INDEX, exclusive=False)
            self.main, self.db, self._log_files = main, db, (wal, index)
            self._seen, self._opened = self._version_in_file(), stack.pop_all()

    def verify(self) -> None:
        """Make sure that the next start will find all that is committed, or raise `StoreError`.

        Files that were deleted are written again from the connection. A file that someone has put
        in the store's place is left alone, and ours is saved beside it.
        """
        if self._displaced:
            raise StoreError(self._displaced)
        in_place, (wal, index) = self.main.in_place, self._log_files
        if self._overwritten() if in_place else self.path.exists():
            self._give_way()
        if not (in_place and wal.in_place and index.in_place):
            self._write_back()

    def reconnect(self) -> None:
        """Replace the connection, unless files were deleted and only it can still read them."""
        spare = connect_writer(self._uri)
        if all(each.in_place for each in (self.main, *self._log_files)):
            self.db, spare = spare, self.db
        spare.close()

    def stamp(self) -> None:
        """In a transaction that writes: have the next checkpoint change the file's version."""
        if pragma(self.db, "schema_version") == self._seen:
            self._stamped = self._seen + 2  # A copy by VACUUM INTO has the one in between.
            self.db.execute(f"PRAGMA schema_version = {self._stamped}")

    def _version_in_file(self) -> int:
        return int.from_bytes(os.pread(self.main.descriptor, 4, VERSION_OFFSET))

    def _overwritten(self) -> bool:
        """A checkpoint gives the file the log's version, which others may have raised since."""
        if (found := self._version_in_file()) <= self._seen:
            return found < self._seen
        newest = pragma(self.db, "schema_version")
        if found > newest or found < newest == self._stamped:
            return True
        self._seen = found
        return False

    def _write_back(self) -> None:
        """The old connection may be all that is left, so it is kept until a new one is open."""
        log.error("store_files_deleted", store=str(self.path))
        self.db.execute("PRAGMA wal_checkpoint(PASSIVE)")
        if not self._lock_file.in_place:
            old_lock, self._lock_file = self._lock_file, _take_lock_file(self.path)
            old_lock.close()
        old_db, old, ours = self.db, self._opened, os.fstat(self.main.descriptor).st_ino
        for attempts_left in reversed(range(REPAIR_ATTEMPTS)):
            try:
                draft = _build(self.path, self.db.backup)
                if self.path.exists() and self.path.stat().st_ino != ours:
                    draft.unlink()
                    self._give_way()
                ours = draft.stat().st_ino
                _install(draft, self.path)
                self._open()
                break
            except (FileNotFoundError, sqlite3.OperationalError):
                if not attempts_left:
                    raise
        old_db.close()
        old.close()

    def _give_way(self) -> NoReturn:
        self._displaced = f"{self.path} was replaced while in use; restart to use the new file"
        rescued = Path(f"{self.path}-replaced-{new_id()[:8]}")
        with contextlib.suppress(sqlite3.Error, OSError):
            _install(_build(rescued, self.db.backup), rescued)
            self._displaced += f". What could be saved of the old one is in {rescued}"
        for each in self._log_files:
            if each.in_place:
                each.path.unlink()  # The next start would replay the log into the new file.
        log.error("store_replaced", error=self._displaced)
        raise StoreError(self._displaced)

    def close(self) -> None:
        """The last connection to close moves the log into the file, unless a lock is in its way."""
        with contextlib.suppress(StoreError, sqlite3.Error, OSError):
            self.verify()
            self.main.unlock(*OPEN_IN_STORE)
        self.db.close()
        self._opened.close()
        self._lock_file.close()


def has_writer(path: Path) -> bool:
    """It takes no lock, so it cannot keep a writer out. False if we may not read the lock file."""
    with contextlib.suppress(OSError), Path(f"{path}-lock").open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _exists(path: Path) -> bool:
    return path.exists() and (path.is_dir() or path.stat().st_size > 0)


def _build(path: Path, fill: Callable[[SQLiteConnection], object]) -> Path:
    """A store is built aside and then moved, so that a crash never leaves half of one."""
    draft = Path(f"{path}-new")
    _remove(draft, "", "-journal", "-wal", "-shm")
    draft.touch(0o600)
    with contextlib.closing(connect(draft.as_uri())) as db:
        fill(db)
        db.execute("PRAGMA journal_mode = WAL")
    return draft


def _install(draft: Path, path: Path) -> None:
    _remove(path, "-wal", "-shm")  # An earlier store's log would be replayed into this one.
    draft.replace(path)


def _remove(path: Path, *suffixes: str) -> None:
    for suffix in suffixes:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _take_lock_file(path: Path) -> LockedFile:
    """Keeps two processes from creating one store, and tells the second who the first is."""
    me = f"process {os.getpid()} ({Path((sys.argv or [''])[0]).name})"
    file = LockedFile(Path(f"{path}-lock"), create=True)
    try:
        holder = os.pread(file.descriptor, 1000, 0).decode(errors="replace") or "another process"
        _claim(file, (0, 0), path, "a supervisor of this process" if holder == me else holder)
        os.ftruncate(file.descriptor, 0)
        os.write(file.descriptor, os.fsencode(me))
    except BaseException:
        file.close()
        raise
    return file


def _claim(file: LockedFile, where: tuple[int, int], store: Path, holder: str) -> None:
    try:
        file.lock(*where, exclusive=True)
    except (BlockingIOError, PermissionError):
        raise StoreError(
            f"{store} is in use by {holder}; "
            "a store has one writer, so reach that one with Agent.connect or loopl send, stop it, "
            "or use another file"
        ) from None
