"""The store's format: recognising it, creating it, and bringing an older one up to date."""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import msgspec

from loopl_actors.protocol.content import Message, ToolResult, ToolUse
from loopl_actors.protocol.errors import StoreError

APPLICATION_ID = int.from_bytes(b"lopl")
FORMAT = 2
BUSY_TIMEOUT_S = 5


def connect(target: str) -> sqlite3.Connection:
    return sqlite3.connect(
        target, timeout=BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True
    )


def digest(message: Message) -> int:
    """A number to find a message by. It is stored, so it must never change."""
    parts = [
        (block.id, block.input)
        if isinstance(block, ToolUse)
        else (block.content if isinstance(block, ToolResult) else block.text)
        for block in message.content
    ]
    return zlib.crc32(msgspec.json.encode(parts))


def _run_script(db: sqlite3.Connection, name: str, version: int) -> None:
    script = resources.files(__package__).joinpath(name).read_text("utf-8")
    db.executescript(
        f"""BEGIN IMMEDIATE; {script}
        PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version}; COMMIT;"""
    )


def create_tables(db: sqlite3.Connection) -> None:
    _run_script(db, "schema.sql", FORMAT)


def migrate(db: sqlite3.Connection) -> None:
    """Each step is one transaction, so a crash leaves a store of one format or the next."""
    (found,) = db.execute("PRAGMA user_version").fetchone()
    if found == 1:
        db.execute("VACUUM")  # Format 1 left deleted text in its free pages.
    db.create_function("digest", 1, lambda row: digest(msgspec.json.decode(row, type=Message)))
    for version in range(found + 1, FORMAT + 1):
        _run_script(db, f"to-format-{version}.sql", version)


def check(path: Path) -> None:
    """Refuse a file that is not a store of a format that we know, and leave it as it is."""
    if not path.is_file():
        raise StoreError(f"there is no store file at {path}; check the path")
    # With no log beside it the file is whole, and reading it as immutable creates no side files.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with contextlib.closing(connect(f"{path.as_uri()}?{mode}")) as db:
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
    check(path)
    with contextlib.closing(connect(f"{path.as_uri()}?mode=ro")) as db:
        yield db
