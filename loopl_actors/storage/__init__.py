"""Where conversations are kept.

`interface` says what a store does. `reads`, `writes` and `erase` do it, in SQL that is not tied to
one database, and `sqlite` has what is.
"""

import os
import re
from pathlib import Path

from loopl_actors.protocol.errors import StoreError
from loopl_actors.storage.interface import Store
from loopl_actors.storage.sqlite.store import SQLiteStore


def open_store(location: str | os.PathLike[str] | None) -> Store:
    """Open a store as its writer, creating or migrating it first. None gives one in memory."""
    if location is None or os.fspath(location) == ":memory:":
        return SQLiteStore(None)
    if re.match(r"file:|[a-z][a-z0-9+]+:/", os.fspath(location)):
        raise StoreError(
            "the store must be a file's path, not a URL; or use None for one in memory"
        )
    return SQLiteStore(Path(location).expanduser().resolve())
