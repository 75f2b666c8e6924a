"""The `Store` interface on SQLite."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.queries import Query, Reply, Update
from loopl_actors.protocol.records import Batch
from loopl_actors.protocol.wire import state_files
from loopl_actors.storage import erase, reads, writes
from loopl_actors.storage.interface import CommitResult, StoreLockedError
from loopl_actors.storage.search import updates
from loopl_actors.storage.sqlite import scrub
from loopl_actors.storage.sqlite.connection import SQLiteConnection
from loopl_actors.storage.sqlite.file import StoreFile
from loopl_actors.storage.sqlite.format import check, connect, connect_writer, migrate

REMEDIES = {
    "SQLITE_FULL": "free some space on its disk",
    "SQLITE_BUSY": "end the transaction that another program holds on it",
    "SQLITE_CORRUPT": "restore it from a backup",
}


class SQLiteStore:
    """The one writer of a store file or, with no path, of a store in memory."""

    is_shared = False

    outage = None

    def __init__(self, path: Path | None) -> None:
        self.location = self.state_path = str(path) if path else None
        self._stale = False
        with _store_errors(path):
            self.file = StoreFile(path) if path else None
            self.db = self.file.db if self.file else migrate(connect_writer(":memory:"))

    def commit(self, batches: Sequence[Batch]) -> list[CommitResult]:
        with self._transaction() as db:
            return [writes.apply(db, batch) for batch in batches]

    def read(self, query: Query[Reply]) -> Reply:
        with _store_errors(self.location):
            return cast(Reply, reads.answer(query, self._verified()))

    def read_concurrently(self, query: Query[Reply]) -> Reply:
        assert self.file
        return read_file(self.file.path, query)

    def update(self, update: Update) -> Iterator[None]:
        while True:
            with self._transaction() as db:
                done = updates.step(update, db)
            if done:
                return
            yield

    def erase(self, conversations: Sequence[str]) -> Iterator[None]:
        left = list(conversations)
        while left:
            with self._transaction() as db:
                for name in erase.delete_some(db, left, erase.STEP_BYTES):
                    for file in state_files(self.location, name) if self.location else ():
                        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                            file.unlink()
            with _store_errors(self.location):  # A long checkpoint would hold up a commit.
                self.db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            yield

    def scrub(self) -> Iterator[None]:
        for first in itertools.chain([True], itertools.repeat(False)):
            with self._transaction() as db:
                if not scrub.merge_index(db, first):
                    break
            yield
        with _store_errors(self.location):
            self._verified()
            for _ in scrub.steps(self.file) if self.file else ():
                yield
                self._verified()

    def verify(self) -> None:
        with _store_errors(self.location):
            self._verified()

    def reconnect(self) -> None:
        self._stale = True

    def stop_waiting(self, after: float) -> None:
        """There is no server to wait for."""

    def exclusive(self) -> contextlib.AbstractContextManager[SQLiteConnection]:
        return self._transaction()

    def close(self) -> None:
        (self.file or self.db).close()

    def _verified(self) -> SQLiteConnection:
        """The connection, once it is fresh and leads to the store that the next start will open."""
        if self._stale:
            self.db.rollback()
        if self.file:
            self.file.verify()
            if self._stale:
                self.file.reconnect()
            self.db = self.file.db
        elif self._stale:  # A database in memory ends with its connection, so it is copied.
            self.db.backup(fresh := connect_writer(":memory:"))
            self.db.close()
            self.db = fresh
        self._stale = False
        return self.db

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[SQLiteConnection]:
        """Verifies afterwards too, so that a commit to a deleted file is not acknowledged."""
        with _store_errors(self.location):
            with self._verified() as db:
                db.execute("BEGIN IMMEDIATE")
                changes = db.total_changes
                yield db
                if self.file and db.total_changes != changes:
                    self.file.stamp()
            self._verified()


def read_file(path: Path, query: Query[Reply]) -> Reply:
    """Answer a query on a connection of its own, which changes nothing."""
    with _store_errors(path):
        check(path)
        with contextlib.closing(connect(f"{path.as_uri()}?mode=ro")) as db:
            db.execute("BEGIN")
            return cast(Reply, reads.answer(query, db))


@contextlib.contextmanager
def _store_errors(path: Path | str | None) -> Iterator[None]:
    """Turns a failure of SQLite or of the disk into a `StoreError` that names the remedy."""
    try:
        yield
    except (sqlite3.Error, OSError, ValueError) as error:
        code = getattr(error, "sqlite_errorname", "")
        usual = "check its path, its permissions and its disk" if path else "free some memory"
        words = f"the store {path or 'in memory'} failed ({error}); {REMEDIES.get(code, usual)}"
        raise (StoreLockedError if code == "SQLITE_BUSY" else StoreError)(words) from error
