"""Opening a store: its format, its privacy, and the one writer's lock."""

import contextlib
import fcntl
import os
import sqlite3
import sys
import threading
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from loopl_actors.protocol.errors import StoreError

APPLICATION_ID = int.from_bytes(b"lopl")
FORMAT = 1
BUSY_TIMEOUT_S = 5

# A POSIX lock belongs to the whole process, so writers within it are told apart here.
_writing: set[Path] = set()
_writing_lock = threading.Lock()


def _schema() -> str:
    tables = resources.files(__package__).joinpath("schema.sql").read_text("utf-8")
    return f"""BEGIN; {tables}
        PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}; COMMIT;"""


def _connect(target: str) -> sqlite3.Connection:
    return sqlite3.connect(
        target, timeout=BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True
    )


@contextlib.contextmanager
def open_memory() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(_connect(":memory:")) as db:
        db.executescript(_schema() + "PRAGMA foreign_keys = ON;")
        yield db


def _check(path: Path) -> None:
    """Refuse a file that is not a store of a format that we know, and leave it as it is."""
    if not path.is_file():
        raise StoreError(f"there is no store file at {path}; check the path")
    # With no log beside it the file is whole, and reading it as immutable creates no side files.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with contextlib.closing(_connect(f"{path.as_uri()}?{mode}")) as db:
        try:
            (application,), (version,) = (
                db.execute(f"PRAGMA {name}").fetchone()
                for name in ("application_id", "user_version")
            )
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            application = version = None
        if application != APPLICATION_ID:
            raise StoreError(
                f"{path} is not a loopl store, and was left as it is; use another path"
            )
        if version > FORMAT:
            raise StoreError(
                f"{path} has store format {version}, but this release reads up to {FORMAT}; "
                "it was left as it is, so upgrade loopl-actors"
            )


@contextlib.contextmanager
def open_reader(path: Path) -> Iterator[sqlite3.Connection]:
    _check(path)
    with contextlib.closing(_connect(f"{path.as_uri()}?mode=ro")) as db:
        yield db


@contextlib.contextmanager
def open_writer(path: Path) -> Iterator[sqlite3.Connection]:
    """Creates the store if there is none."""

    def exists() -> bool:
        return path.exists() and (path.is_dir() or path.stat().st_size > 0)

    if exists():
        _check(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock(path):
        if not exists():
            _create(path)
        with contextlib.closing(_connect(path.as_uri())) as db:
            # On macOS, only `fullfsync` gets past the drive's own cache.
            db.executescript(
                """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
                PRAGMA foreign_keys = ON;"""
            )
            yield db


def _create(path: Path) -> None:
    """Built aside and then moved, so that a crash never leaves half a store."""
    draft = Path(f"{path}-new")
    # The log of a store that was deleted would be replayed into the new one.
    for stale in (draft, Path(f"{path}-wal"), Path(f"{path}-shm"), Path(f"{draft}-journal")):
        stale.unlink(missing_ok=True)
    draft.touch(0o600)
    with contextlib.closing(_connect(draft.as_uri())) as db:
        db.executescript(_schema() + "PRAGMA journal_mode = WAL;")
    draft.replace(path)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """A lock that no child inherits, and that the system frees when its process dies."""
    remedy = "a store has one writer, so stop that one or use another file"
    with _writing_lock:
        if path in _writing:
            raise StoreError(f"{path} is in use by a supervisor of this process; {remedy}")
        _writing.add(path)
    try:
        descriptor = os.open(f"{path}-lock", os.O_RDWR | os.O_CREAT, 0o600)
        with open(descriptor, "r+", encoding="utf-8", errors="replace") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                holder = file.read() or "another process"
                raise StoreError(f"{path} is in use by {holder}; {remedy}") from None
            file.truncate()
            file.write(f"process {os.getpid()} ({Path((sys.argv or [''])[0]).name})")
            file.flush()
            yield
    finally:
        _writing.discard(path)
