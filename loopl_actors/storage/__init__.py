"""Where conversations are kept: the `Store` interface, and the SQL that all databases share."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from loopl_actors.extras import require
from loopl_actors.protocol.errors import NoDaemonError, StoreError
from loopl_actors.protocol.queries import Query, Reply
from loopl_actors.storage.channel import Channel
from loopl_actors.storage.interface import Store
from loopl_actors.storage.sqlite.channel import ClientChannel, DaemonChannel
from loopl_actors.storage.sqlite.store import SQLiteStore, read_file
from loopl_actors.storage.sqlite.tool_index import ToolIndex as ToolIndex

if TYPE_CHECKING:
    from loopl_actors.storage.postgres.database import Database

_POSTGRES_URL = re.compile(r"(?is)[\s\ufeff]*postgres(?:ql)?://(.*)")
# Other ways to name a database. As a file's name, one would give its password away.
_NOT_A_PATH = re.compile(
    r"(?i)^file:|^[a-z][a-z0-9+]+:/|://|postgres[\w+]*:/|^[^/:]*:[^/@]*@"
    r"""|(^|[\s;?&"'])(password|dbname)\s*=|^host\s*=\S*\s"""
)


def locate(location: str | os.PathLike[str]) -> "Path | Database":
    """The SQLite file or the PostgreSQL database that is meant. Either is safe to print."""
    if url := _POSTGRES_URL.match(os.fspath(location)):
        require("psycopg", "a store in PostgreSQL")
        from loopl_actors.storage.postgres.database import Database

        return Database(f"postgresql://{url[1].rstrip()}")
    if _NOT_A_PATH.search(os.fspath(location)):
        raise StoreError(
            "the store must be a file's path, a str that starts with postgresql://, or None for "
            "one in memory, and not a URL or a connection string of another form"
        )
    return Path(location).expanduser().resolve()


def open_store(location: str | os.PathLike[str] | None) -> Store:
    """Open a store for writing, creating or migrating it first. None gives one in memory."""
    if location is None or os.fspath(location) == ":memory:":
        return SQLiteStore(None)
    if isinstance(place := locate(location), Path):
        return SQLiteStore(place)
    from loopl_actors.storage.postgres.store import PostgresStore

    return PostgresStore(place)


def open_channel(
    location: str | os.PathLike[str] | None, daemon: bool, private: bool = False
) -> Channel:
    """This process's end of a store's channel, to be started. A `daemon` has the store open.

    So has a `private` supervisor, whose end is offered to no client and keeps daemons out.
    """
    if location is None or os.fspath(location) == ":memory:":
        raise NoDaemonError("a store in memory cannot be connected to; give a path or a URL")
    if isinstance(place := locate(location), Path):
        return DaemonChannel(place) if daemon else ClientChannel(place)
    from loopl_actors.storage.postgres.channel import PostgresChannel

    return PostgresChannel(place, daemon, private)


def read_store(location: str | os.PathLike[str], query: Query[Reply]) -> Reply:
    """Answer a query from one consistent view of a store, whether or not it is being written."""
    if isinstance(place := locate(location), Path):
        return read_file(place, query)
    from loopl_actors.storage.postgres.store import read_database

    return read_database(place, query)
