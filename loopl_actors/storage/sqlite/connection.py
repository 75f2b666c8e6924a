"""The `Connection` interface on SQLite."""

import contextlib
import sqlite3
from collections.abc import Sequence
from typing import Any


class SQLiteConnection(sqlite3.Connection):
    def scan(self, sql: str, values: Sequence[Any] = (), /) -> contextlib.closing[sqlite3.Cursor]:
        return contextlib.closing(self.execute(sql, values))

    def passages_with(
        self, every: Sequence[str], some: Sequence[str], limit: int
    ) -> sqlite3.Cursor:
        wanted = " AND ".join([*every, f"({' OR '.join(some)})"] if some else every)
        sql = "SELECT rowid FROM passage_terms WHERE passage_terms MATCH ? ORDER BY 1 DESC LIMIT ?"
        return self.execute(sql, (wanted, limit))
