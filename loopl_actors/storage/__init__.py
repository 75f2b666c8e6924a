"""Where conversations are kept: the `Store` interface, and the SQL that all databases share."""

import os
import re
from pathlib import Path

from loopl_actors.protocol.errors import StoreError
from loopl_actors.storage.interface import Store
from loopl_actors.storage.sqlite.store import SQLiteStore, read_file as read_store

__all__ = ["open_store", "read_store"]


def open_store(location: str | os.PathLike[str] | None) -> Store:
    """Open a store as its writer, creating or migrating it first. None gives one in memory."""
    if location is None or os.fspath(location) == ":memory:":
        return SQLiteStore(None)
    if re.match(r"file:|[a-z][a-z0-9+]+:/", os.fspath(location)):
        raise StoreError(
            "the store must be a file's path, not a URL; or use None for one in memory"
        )
    return SQLiteStore(Path(location).expanduser().resolve())
