"""Copies a whole store into an empty one, whichever database either is in."""

import contextlib
import os

from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.queries import Barrier
from loopl_actors.storage import open_store, read_store
from loopl_actors.storage.interface import Connection

# Each comes after those that it refers to. What only tells of live processes is not copied.
TABLES = """conversations heads messages runs progress calls decisions images image_uses collections
    passages passage_terms tool_states waits parked schedules"""
# The newest passages may have been deleted, and the target would give their numbers out again.
LAST_INDEXED = """UPDATE collections SET indexed = (
    SELECT coalesce(max(number), 0) FROM passages WHERE collection = id AND number <= indexed)"""


def copy_store(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> dict[str, int]:
    """Copy in one transaction, and count each table's rows. No supervisor may have either open."""
    read_store(source, Barrier())  # Opening a source that is missing would create it.
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(contextlib.closing(open_store(source)))
        new = stack.enter_context(contextlib.closing(open_store(target)))
        if not new.location:
            raise StoreError("a store in memory would end with the copy; give a path or a URL")
        reading, writing = (stack.enter_context(store.exclusive()) for store in (old, new))
        if any(writing.execute(f"SELECT 1 FROM {t} LIMIT 1").fetchone() for t in TABLES.split()):
            raise StoreError(
                f"{new.location} is not empty, and was left as it is; "
                "copy to a new file or an empty database"
            )
        counts = {table: _copy_table(reading, writing, table) for table in TABLES.split()}
        writing.execute(LAST_INDEXED)
        return counts


def _copy_table(source: Connection, target: Connection, table: str) -> int:
    # SQLite leaves the key of a full-text table out of `*`.
    every = "rowid, terms" if table == "passage_terms" else "*"
    described = source.execute(f"SELECT {every} FROM {table} LIMIT 0").description
    columns, marks = ", ".join(column[0] for column in described), ", ".join("?" * len(described))
    insert, count = f"INSERT INTO {table} ({columns}) VALUES ({marks})", 0
    with source.scan(f"SELECT {columns} FROM {table}") as rows:
        for row in rows:
            target.execute(insert, row)
            count += 1
    return count
