"""The `Connection` interface on PostgreSQL, in as few round trips as the shared SQL allows.

Statements are queued in libpq's pipeline, and go to the server together when the result of one is
needed. psycopg's own pipeline cannot do that: it sends each statement at once, waits without a
limit, and leaves the server in a state in which no timeout ends a frozen client's transaction.
"""

import contextlib
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult
from psycopg.waiting import Wait

from loopl_actors.storage.interface import Row
from loopl_actors.storage.postgres.database import FAILURES, Database, set_up

# libpq sends less than 8 kB in one piece. The server times a client only between pipelines and
# until their first message is whole, so a larger statement has a pipeline to itself.
PIPELINE_BYTES, STATEMENT_BYTES = 8000, 120
# The most that a scan fetches at a time.
PAGE_ROWS, PAGE_BYTES = 256, 2**20
# The plan of a prepared statement is kept, so one made for a small table has to suit a large one.
SETTINGS = {"enable_seqscan": "off"}


class Result:
    """The part of a DB-API cursor that the store uses. Any use of it waits for the server."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.received: PGresult | None = None
        self._rows: Iterator[Row] | None = None

    def _wait(self) -> PGresult:
        if self.received is None:
            self._session.sync()
        assert self.received is not None
        return self.received

    @property
    def rowcount(self) -> int:
        return self._wait().command_tuples or 0

    @property
    def description(self) -> list[tuple[str]]:
        result = self._wait()
        return [((result.fname(column) or b"").decode(),) for column in range(result.nfields)]

    def __iter__(self) -> Iterator[Row]:
        if self._rows is None:
            result, loader = self._wait(), self._session.loader
            loader.set_pgresult(result)
            self._rows = iter(loader.load_rows(0, result.ntuples, _loaded))
            loader.set_pgresult(None)
        return self._rows

    def fetchone(self) -> Row | None:
        return next(iter(self), None)

    def fetchall(self) -> list[Row]:
        return list(self)


class Session:
    """One connection, for one thread at a time. After a `StoreError` it can only be closed.

    `on_silence` is as for a `LimitedConnection`.
    """

    def __init__(self, database: Database, on_silence: Callable[[float], None]) -> None:
        self._database, self._connection = database, database.open()
        self._connection.on_silence = on_silence
        self._libpq, self.loader = self._connection.pgconn, Transformer(self._connection)
        self._prepared: dict[str, bytes] = {}
        self._queued: deque[Result] = deque()
        self._queued_bytes = self._scans = 0
        self._libpq.enter_pipeline_mode()
        self.execute(set_up(SETTINGS))

    def execute(self, sql: str, values: Sequence[Any] = (), /) -> Result:
        try:
            if not (name := self._prepared.get(sql)):
                name = self._prepared[sql] = b"loopl_%d" % len(self._prepared)
                self._queue(len(sql))
                self._libpq.send_prepare(name, translate(sql).encode())
            dumped = list(map(_dumped, values))
            formats = [isinstance(value, bytes) for value in values]
            result = self._queue(sum(map(len, filter(None, dumped))))
            self._libpq.send_query_prepared(name, dumped, formats, Format.BINARY)
        except FAILURES as error:
            raise self._database.explain(error) from None
        return result

    @contextlib.contextmanager
    def scan(self, sql: str, values: Sequence[Any] = (), /) -> Iterator[Iterator[Row]]:
        self._scans += 1
        self.execute(f"DECLARE scan_{self._scans} NO SCROLL CURSOR FOR {sql}", values)
        yield self._pages(f"scan_{self._scans}")
        self.execute(f"CLOSE scan_{self._scans}")
        self._scans -= 1

    def _pages(self, cursor: str) -> Iterator[Row]:
        count = 4
        while True:
            # A prepared FETCH would keep the columns of its first cursor.
            with self._database.errors():
                page = self._queue(0)
                fetch = f"FETCH {count} FROM {cursor}".encode()
                self._libpq.send_query_params(fetch, None, result_format=Format.BINARY)
            yield from (rows := page.fetchall())
            if len(rows) < count:
                return
            size = sum(len(each) for row in rows for each in row if isinstance(each, str | bytes))
            count = min(4 * count, PAGE_ROWS, count * PAGE_BYTES // (size + 1) + 1)

    def passages_with(self, every: Sequence[str], some: Sequence[str], limit: int) -> Result:
        terms, wanted = "string_to_array(terms, ' ')", "string_to_array(?, ' ')"
        where = f"{terms} @> {wanted}" + (f" AND {terms} && {wanted}" if some else "")
        # Adding 0 keeps the planner from walking through every collection's rows, newest first.
        sql = f"SELECT rowid FROM passage_terms WHERE {where} ORDER BY rowid + 0 DESC LIMIT ?"
        return self.execute(sql, (*(" ".join(part) for part in (every, some) if part), limit))

    def sync(self) -> None:
        """Send what is queued and wait for its results. Raises for the first that failed."""
        libpq = self._libpq
        with self._database.errors():
            libpq.pipeline_sync()
            while libpq.flush():
                self._wait(Wait.RW)
            while self._queued:
                self._queued.popleft().received = self._next_result()
                libpq.get_result()  # None follows each statement's result.
            self._next_result()
        self._queued_bytes = 0

    def close(self) -> None:
        """The server rolls back a transaction that is still open."""
        self._connection.close()

    def _queue(self, size: int) -> Result:
        """Make room for a statement that is about to be given to libpq."""
        if self._queued and self._queued_bytes + size + STATEMENT_BYTES > PIPELINE_BYTES:
            self.sync()
        self._queued_bytes += size + STATEMENT_BYTES
        self._queued.append(result := Result(self))
        return result

    def _next_result(self) -> PGresult:
        while self._libpq.is_busy():
            self._wait(Wait.R)
        if (result := self._libpq.get_result()) is None:
            raise psycopg.OperationalError("the connection was lost")
        if result.status == ExecStatus.FATAL_ERROR:
            error = error_from_result(result)
            raise error if error.sqlstate else psycopg.OperationalError(str(error))
        return result

    def _wait(self, wanted: Wait) -> None:
        self._connection.wait_until_ready(wanted)
        self._libpq.consume_input()


def translate(sql: str) -> str:
    """The shared SQL as PostgreSQL takes it."""
    numbers = itertools.count(1)
    sql = re.sub(r"(?s)/\*postgres (.*?)\*/", r"\1", sql)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


# PostgreSQL's text cannot hold NUL, which a model may put in a tool's name. These escapes sort as
# what they stand for does, and JSON never needs them.
def _dumped(value: object) -> bytes | None:
    if isinstance(value, str):
        return value.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")
    return value if value is None or isinstance(value, bytes) else str(value).encode()


def _loaded(values: Sequence[Any]) -> Row:
    return tuple(
        each.replace("\1\1", "\0").replace("\1\2", "\1") if isinstance(each, str) else each
        for each in values
    )
