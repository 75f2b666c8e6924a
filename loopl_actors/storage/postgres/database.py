"""Connecting to PostgreSQL. The password stays in this file: no name, error or repr shows it."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.waiting import Wait

from loopl_actors.protocol.errors import StoreError
from loopl_actors.storage.interface import StoreLockedError, UnreachableError

SCHEMA = "loopl"
# How long the server lets a process that is frozen or cut off keep a transaction, and its locks.
SILENT_CLIENT_S = 5
STATEMENT_TIMEOUT_S = 30
# By then a server that works has answered, if only to say that the statement took too long.
SILENT_SERVER_S = STATEMENT_TIMEOUT_S + 5
# Parameters of libpq, each of which the URL can override.
DEFAULTS = {
    "fallback_application_name": "loopl",
    "target_session_attrs": "primary",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "keepalives_count": 5,
    "tcp_user_timeout": 10_000,
}
# They are set after connecting, since poolers refuse most settings at the start.
SETTINGS = {
    "search_path": SCHEMA,
    "default_transaction_isolation": "read committed",
    "idle_in_transaction_session_timeout": f"{SILENT_CLIENT_S}s",
    "tcp_user_timeout": f"{SILENT_CLIENT_S}s",
    "tcp_keepalives_idle": f"{SILENT_CLIENT_S}s",
    "tcp_keepalives_interval": "1s",
    "lock_timeout": f"{2 * SILENT_CLIENT_S}s",
    "statement_timeout": f"{STATEMENT_TIMEOUT_S}s",
    "jit": "off",
}
FAILURES = psycopg.Error, OSError, ValueError
# By SQLSTATE, or by its class: https://www.postgresql.org/docs/current/errcodes-appendix.html
LOST = ("08", "57P", "25P03", "25006")
LOCKED, ROLLED_BACK = "55P03", "40"
REMEDIES = {
    LOCKED: "end the transaction that another program holds on it",
    "42501": f"let its user create the schema {SCHEMA}, or make that user the schema's owner",
    "42P01": "if there is a pooler in front of it, put that in session mode",
    "53100": "free some space on the server's disk",
    "54000": "keep a conversation's name and a run_id to 2,500 bytes together",
}

T = TypeVar("T")


class RolledBackError(StoreError):
    """The server ended a transaction that clashed with another, as in a deadlock."""


class LimitedConnection(psycopg.Connection[Any]):
    """Gives up on a server that is silent for `patience` seconds, which any thread may change.

    psycopg would wait for ever, and TCP notices nothing if a server or a proxy is only frozen.
    Meanwhile `on_silence` is called with the seconds so far, and may raise.
    """

    patience: float = SILENT_SERVER_S
    on_silence: Callable[[float], None] | None = None

    def wait_until_ready(self, wanted: Wait) -> None:
        """Wait until the socket can be read or written, for a caller that uses libpq itself."""

        def until_ready() -> PQGen[None]:
            while not (yield wanted):
                pass

        self.wait(until_ready())

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._limited(gen), *arguments, **options)

    def _limited(self, steps: PQGen[T]) -> PQGen[T]:
        """Several times a second, psycopg sends in whether the socket is ready."""
        heard = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard = time.monotonic()
                elif (silent := time.monotonic() - heard) > self.patience:
                    raise psycopg.OperationalError(f"no answer came for {self.patience:g} s")
                elif self.on_silence:
                    self.on_silence(silent)
                wanted = steps.send(ready)
        except StopIteration as end:
            return cast(T, end.value)


class Database:
    """Where a store is. `name` is its URL without the password and the parameters."""

    def __init__(self, url: str) -> None:
        if (parameters := _parse(url)) is None:
            raise StoreError(
                "the store's URL is malformed; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE,"
                " with any of @ / ? & % or a space in the password percent-encoded, as %40 for @"
            )
        self._parameters: dict[str, Any] = DEFAULTS | parameters | {"client_encoding": "UTF8"}
        user, host, port, name = (parameters.get(k, "") for k in ("user", "host", "port", "dbname"))
        self.name = f"postgresql://{user and f'{user}@'}{host}{port and f':{port}'}/{name}"

    def __repr__(self) -> str:
        return self.name

    def connect(self, **settings: str) -> LimitedConnection:
        """A connection in autocommit mode, with `SETTINGS` and then these. Raises `StoreError`."""
        with self.errors(), contextlib.ExitStack() as undo:
            db = undo.enter_context(contextlib.closing(self.open()))
            db.execute(set_up(settings))
            undo.pop_all()
            return db

    def open(self) -> LimitedConnection:
        """As `connect`, but the caller runs `set_up`."""
        with self.errors():
            return LimitedConnection.connect(autocommit=True, **self._parameters)

    def refuse_shared_sessions(self) -> None:
        """Raise if two connections lead to one session. A busy pooler may go unnoticed."""
        sql = "SELECT pg_backend_pid()"
        with self.errors(), contextlib.closing(self.open()) as first:
            # A pooler tells its client a process id of its own making.
            if (found := first.execute(sql).fetchone()) == (first.info.backend_pid,):
                return
            with contextlib.closing(self.open()) as second:
                if second.execute(sql).fetchone() == found:
                    raise StoreError(
                        f"a pooler shares the sessions of {self} among its clients; "
                        "connect to the server itself, or to a pooler in session mode"
                    )

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turns a failure of psycopg into a `StoreError` that names the remedy."""
        try:
            yield
        except FAILURES as error:
            raise self.explain(error) from None

    def explain(self, error: Exception) -> StoreError:
        """Raise it `from None`: details can quote a row, and a `pgconn` has the password."""
        if not isinstance(error, psycopg.Error):
            return StoreError(f"the store {self} failed ({error})")
        code, said = error.sqlstate or "", error.diag.message_primary or str(error)
        failed = f"the store {self} failed ({' '.join(said.split())})"
        if code.startswith(LOST) if code else isinstance(error, psycopg.OperationalError):
            return UnreachableError(f"{failed}; check the server and the URL")
        if code.startswith(ROLLED_BACK):
            return RolledBackError(f"{failed}; try again")
        kind = StoreLockedError if code == LOCKED else StoreError
        return kind(f"{failed}; {REMEDIES.get(code, 'see the log of its server')}")


def set_up(settings: dict[str, str]) -> str:
    """The statement that gives a session `SETTINGS` and these, and makes its commits durable."""
    calls = (f"set_config('{k}', '{v}', false)" for k, v in (SETTINGS | settings).items())
    # A server that is set to wait for more, such as a standby, keeps its choice.
    durable = "replace(current_setting('synchronous_commit'), 'off', 'on')"
    return f"SELECT {', '.join(calls)}, set_config('synchronous_commit', {durable}, false)"


def _parse(url: str) -> dict[str, Any] | None:
    """libpq's errors quote the URL, and it takes part of a badly written password for a name."""
    try:
        found = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        return None
    forbidden = {"host": ".@|[?=]", "port": r"[^\d,]", "dbname": "[@=]"}
    misread = any(re.search(signs, str(found.get(key, ""))) for key, signs in forbidden.items())
    at_in_query = re.match(r"postgresql://[^/@]*\?[^/@]*=[^/@]*@", url)
    return found if url.isprintable() and not (misread or at_in_query) else None
