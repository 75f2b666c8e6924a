"""The store's format: recognising it, and bringing a new or an old store up to date.

The scripts are in `storage/schema`, and `PYTHON_STEPS` has what SQL cannot do.
"""

import contextlib
import sqlite3
from pathlib import Path

from msgspec.json import decode

from loopl_actors.protocol.content import Message
from loopl_actors.protocol.errors import StoreError
from loopl_actors.storage import schema
from loopl_actors.storage.schema import APPLICATION_ID, FORMAT
from loopl_actors.storage.sqlite.connection import SQLiteConnection
from loopl_actors.storage.writes import digest


def _add_digests(db: sqlite3.Connection) -> None:
    db.create_function("digest", 1, lambda row: digest(decode(row, type=Message)))
    db.execute("UPDATE messages SET digest = digest(message)")


# Each with the format that it leads to. A format's scripts run by name, and then its steps.
PYTHON_STEPS = [(2, _add_digests)]
SCRIPTS = schema.scripts("sqlite")
BUSY_TIMEOUT_S = 5


def connect(uri: str) -> SQLiteConnection:
    return SQLiteConnection(
        uri, timeout=BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True
    )


def connect_writer(uri: str) -> SQLiteConnection:
    """A connection whose commits are durable and whose deletions overwrite."""
    with contextlib.ExitStack() as undo:
        db = undo.enter_context(contextlib.closing(connect(uri)))
        # On macOS, only `fullfsync` gets past the drive's own cache.
        db.executescript(
            """PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
            PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;"""
        )
        undo.pop_all()
        return db


def pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def migrate(db: SQLiteConnection) -> SQLiteConnection:
    """Take each later format in one transaction, so that a crash leaves one format or the next."""
    if (found := pragma(db, "user_version")) == 1:
        db.execute("VACUUM")  # Format 1 left deleted text in its free pages.
    for target in range(found + 1, FORMAT + 1):
        with db:
            scripts = "\n".join(script for number, script in SCRIPTS if number == target)
            db.executescript(f"BEGIN IMMEDIATE; {scripts}")
            for step in (step for number, step in PYTHON_STEPS if number == target):
                step(db)
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {target}")
    return db


def check(path: Path) -> None:
    """Refuse a file that is not a store of a format that we know, and leave it as it is."""
    if not path.is_file():
        raise StoreError(f"there is no store file at {path}; check the path")
    # With no log beside it the file is whole, and reading it as immutable creates no side files.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with contextlib.closing(connect(f"{path.as_uri()}?{mode}")) as db:
        try:
            application, version = pragma(db, "application_id"), pragma(db, "user_version")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            application = version = 0
        if application != APPLICATION_ID:
            raise StoreError(
                f"{path} is not a loopl store, and was left as it is; use another path"
            )
        if version > FORMAT:
            raise schema.too_new(path, version)
