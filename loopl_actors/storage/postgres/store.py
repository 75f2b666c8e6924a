"""The `Store` interface on PostgreSQL. Any number of processes may write to one store."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar, cast

from loopl_actors.protocol.ownership import Change
from loopl_actors.protocol.queries import Query, Reply, Update
from loopl_actors.protocol.records import Batch
from loopl_actors.storage import erase, reads, writes
from loopl_actors.storage.interface import CommitResult, UnreachableError
from loopl_actors.storage.postgres import format, ownership  # noqa: F401 (it adds answers)
from loopl_actors.storage.postgres.channel import waiting_letters
from loopl_actors.storage.postgres.database import SCHEMA, Database, RolledBackError
from loopl_actors.storage.postgres.outage import Outage
from loopl_actors.storage.postgres.session import Session
from loopl_actors.storage.search import updates

# Writers lock the rows that they depend on. A query may take many statements, and sees one moment.
WRITE, READ = "BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ"
MOST_ROLLBACKS = 10
LETTER_POLL_S = 0.005
# Each conversation takes several round trips to erase, so a step does less than in SQLite.
ERASE_STEP_BYTES = erase.STEP_BYTES // 8

T = TypeVar("T")


class PostgresStore:
    """Each transaction borrows a session, so any thread may call it."""

    # Other machines could not erase the files that a model saved on this one.
    state_path: str | None = None
    is_shared = True

    def __init__(self, database: Database) -> None:
        self.database = database
        self.location: str | None = database.name
        self._outage, self._closed = Outage(database.name), False
        database.refuse_shared_sessions()
        format.migrate(database)
        self._idle = [_connect(database, self._outage)]

    @property
    def outage(self) -> str | None:
        return self._outage.problem

    def commit(self, batches: Sequence[Batch]) -> list[CommitResult]:
        def attempt(db: Session) -> list[CommitResult]:
            apply = next(first_attempt, writes.apply)
            return [apply(db, batch) for batch in batches]

        first_attempt = iter([writes.apply_or_abort])
        return self.transact(attempt)

    def read(self, query: Query[Reply]) -> Reply:
        begin = WRITE if isinstance(query, Change) else READ
        return cast(Reply, self.transact(partial(reads.answer, query), begin))

    read_concurrently = read

    def update(self, update: Update) -> Iterator[None]:
        while not self.transact(partial(updates.step, update)):
            yield

    def erase(self, conversations: Sequence[str]) -> Iterator[None]:
        def step(db: Session) -> list[str]:
            # A replica that has loaded one of them can then no longer commit to it.
            for name in erase.delete_some(db, still_left := list(left), ERASE_STEP_BYTES):
                db.execute("DELETE FROM owners WHERE conversation = ?", (name,))
            return still_left

        left = list(conversations)
        while left:
            left = self.transact(step)
            yield

    def scrub(self) -> Iterator[None]:
        """We cannot reach the server's files. But a letter may quote the text, so wait for it."""
        earlier = left = self.transact(waiting_letters)
        while left and left.start < earlier.stop:
            time.sleep(LETTER_POLL_S)
            yield
            left = self.transact(waiting_letters)

    def verify(self) -> None:
        """What the server has acknowledged is where all will find it."""

    def reconnect(self) -> None:
        """A session in which anything went wrong has been closed already."""

    def stop_waiting(self, after: float) -> None:
        self._outage.stop_waiting(after)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[Session]:
        with self._transaction(WRITE) as db:
            format.keep_others_out(db, self.database, "it can be copied")
            db.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            yield db
            _advance_sequences(db)

    def close(self) -> None:
        self._closed = True
        self.stop_waiting(0)
        self._close_idle()

    def transact(self, work: Callable[[Session], T], begin: str = WRITE) -> T:
        """Do some work in a transaction, and again if it met a deadlock or lost its connection.

        The attempt before may have been committed after all, so the work must be safe to repeat.
        """
        started, rollbacks, losses = time.monotonic(), itertools.count(1), itertools.count()
        while True:
            self._outage.refuse_if_stopped()
            try:
                with self._transaction(begin) as db:
                    return work(db)
            except RolledBackError:
                if next(rollbacks) == MOST_ROLLBACKS:
                    raise
            except UnreachableError as error:
                self._close_idle()
                if next(losses):  # The first may be old news, of a session that was cut when idle.
                    self._outage.wait(error, started)

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[Session]:
        db = self._take_idle() or _connect(self.database, self._outage)
        try:
            db.execute(begin)
            yield db
            db.execute("COMMIT")
            db.sync()
        except BaseException:
            db.close()
            raise
        self._outage.end()
        self._idle.append(db)
        if self._closed:
            self._close_idle()

    def _take_idle(self) -> Session | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _close_idle(self) -> None:
        while db := self._take_idle():
            db.close()


def read_database(database: Database, query: Query[Reply]) -> Reply:
    """Answer a query without changing the store or waiting for its server."""
    with contextlib.closing(_connect(database, Outage(database.name))) as db:
        db.execute(READ)
        return cast(Reply, reads.answer(query, db))


def _connect(database: Database, outage: Outage) -> Session:
    with contextlib.ExitStack() as undo:
        db = undo.enter_context(contextlib.closing(Session(database, outage.on_silence)))
        format.join(db, database)
        undo.pop_all()
        return db


def _advance_sequences(db: Session) -> None:
    """A row that is inserted with its number does not move the sequence that gives them out."""
    sql = f"""SELECT table_name::text, column_name::text FROM information_schema.columns
        WHERE table_schema = '{SCHEMA}' AND is_identity = 'YES'"""
    for table, column in db.execute(sql).fetchall():
        sequence = f"pg_get_serial_sequence('{table}', '{column}')"
        last = f"greatest(max({column}), nextval({sequence}))"
        db.execute(f"SELECT setval({sequence}, {last}) FROM {table}")
