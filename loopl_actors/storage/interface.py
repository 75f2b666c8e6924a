"""What the rest of the program may ask of a store, whichever database is behind it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.queries import Query, Reply, Update
from loopl_actors.protocol.records import Batch

# A batch is a duplicate if it was its conversation's last commit, and in conflict if it does not
# follow that commit. Neither changes anything, and a conflict must not be acknowledged.
CommitResult = Literal["applied", "duplicate", "conflict"]
Row = tuple[Any, ...]


class StoreLockedError(StoreError):
    """Another program kept the whole store locked for as long as we would wait."""


class UnreachableError(StoreError):
    """The connection failed or could not be made, so a commit on it may or may not be stored."""


class Connection(Protocol):
    """What `reads`, `writes` and `erase` need of a database.

    Their SQL marks values with `?`, and only PostgreSQL runs what is in a `/*postgres ...*/`.
    There, others write at the same time, and each result that is read may cost a round trip.
    """

    def execute(self, sql: str, values: Sequence[Any] = ..., /) -> Any:
        """Run one statement, and return its DB-API cursor."""

    def scan(
        self, sql: str, values: Sequence[Any] = ..., /
    ) -> AbstractContextManager[Iterator[Row]]:
        """Within a transaction, a query's rows, which are fetched only as far as they are read."""

    def passages_with(self, every: Sequence[str], some: Sequence[str], limit: int) -> Any:
        """A cursor of the newest passages' numbers that have `every` term, and one of `some`."""


class Store(Protocol):
    """An open store and its connection, for one thread at a time. Failures are `StoreError`s."""

    # Where the store is, less any password, or None if it is in memory and ends with the process.
    location: str | None
    # The file beside which a model may save its state, if there is one.
    state_path: str | None
    # Whether other supervisors may write to it too. It then answers `protocol.ownership`.
    is_shared: bool

    @property
    def outage(self) -> str | None:
        """What is wrong with a server that calls are waiting for. Any thread may ask."""

    def commit(self, batches: Sequence[Batch]) -> list[CommitResult]:
        """Commit the batches durably, with one sync. If it raises, acknowledge none of them."""

    def read(self, query: Query[Reply]) -> Reply:
        """Answer a query on the connection that commits."""

    def read_concurrently(self, query: Query[Reply]) -> Reply:
        """Answer a query from any thread, on a connection of its own. It needs a `location`."""

    def update(self, update: Update) -> Iterator[None]:
        """Make a change durably, in short steps between which the store is free for other work."""

    def erase(self, conversations: Sequence[str]) -> Iterator[None]:
        """Delete conversations in short steps, between which the store is free for other work."""

    def scrub(self) -> Iterator[None]:
        """Overwrite what deleted rows have left on the disk, in short steps too."""

    def verify(self) -> None:
        """Make sure that others who open the store now would find every commit."""

    def reconnect(self) -> None:
        """Have the next call use a fresh connection. The data and the right to write are kept."""

    def stop_waiting(self, after: float) -> None:
        """From any thread: soon `after` so many seconds, fail the calls that wait for a server."""

    def exclusive(self) -> AbstractContextManager[Connection]:
        """One transaction, of any length. It is refused if another process has the store open."""

    def close(self) -> None:
        """Give up the store, so that another process can write to it."""
