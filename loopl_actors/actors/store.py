"""The actor that owns the store's connection."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.records import Batch
from loopl_actors.runtime.child import Child, ChildDied
from loopl_actors.runtime.job import Broken, Job
from loopl_actors.runtime.threads import Threads
from loopl_actors.storage.sqlite.reader import Reader, store_errors
from loopl_actors.storage.sqlite.store import Store

# The most jobs to take before the commits among them are synced.
GROUP = 256


@dataclass(eq=False)
class Query:
    """A read that may be long. It sees the commits sent before it, and holds up none after it."""

    read: Callable[[Reader], Any]


class Steps:
    """Long work on the store. Whatever else is waiting gets its turn between two steps."""

    def __init__(self, begin: Callable[[Store], Iterator[None]]) -> None:
        self._begin = begin
        self._steps: Iterator[None] | None = None

    def take(self, store: Store) -> bool:
        """False when there are no more."""
        self._steps = self._steps or self._begin(store)
        return next(self._steps, self) is not self


class StoreActor(Child):
    """A job is a `Batch`, a `Query`, `Steps`, or a quick function of the store.

    All are safe to repeat, so none is claimed. Commits wait until the inbox is empty and then
    share one sync. A store in memory has no sync to share, and no second connection for queries.
    """

    def __init__(self, report: Callable[[ChildDied], None], store: Store, readers: Threads) -> None:
        super().__init__(report)
        self._store, self._readers = store, readers
        self._commits: list[Job] = []
        self._taken = 0

    def perform(self, job: Job) -> None:
        store, order = self._store, job.order
        self._taken += 1
        if job.over:
            pass
        elif isinstance(order, Batch):
            self._commits.append(job)
        elif isinstance(order, Query | Steps):
            self._commit_waiting()
            job.busy(order, True)
            (self._query if isinstance(order, Query) else self._step)(job)
        else:
            job.finish(self._attempt(lambda: order(store)))
        self._flush()

    def _query(self, job: Job) -> None:
        store, query = self._store, job.order.read

        def read(no_thread: Exception | None = None) -> None:
            assert store.path
            try:
                with Reader.open(store.path) as reader:
                    reply = query(reader)
            except Exception as error:
                reply = Broken(error)
            self._finish(job, reply)

        reply = self._attempt(lambda: None if store.path else query(store))
        if store.path and not isinstance(reply, Broken):
            self._readers.submit(read, refuse=read)
        else:
            self._finish(job, reply)

    def _step(self, job: Job) -> None:
        more = self._attempt(lambda: job.order.take(self._store))
        if more is True:
            self.actor_inbox.post(job)
        else:
            self._finish(job, more or None)

    def _finish(self, job: Job, reply: object) -> None:
        job.finish(reply)
        job.busy(job.order, False)

    def ignore(self, message: object) -> None:
        self._flush()

    def _flush(self) -> None:
        if self.actor_inbox.empty() or self._taken >= GROUP or not self._store.path:
            self._commit_waiting()

    def _commit_waiting(self) -> None:
        # A commit that is over has failed before, and its runs have been told so.
        commits = [each for each in self._commits if not each.over]
        self._commits, self._taken = [], 0
        if commits:
            self._commit(commits)

    def _commit(self, jobs: list[Job]) -> None:
        reply = self._attempt(lambda: self._store.commit([job.order for job in jobs]))
        # One conversation's fault must not fail the others. A lock would only be waited for again.
        if isinstance(reply, Broken) and len(jobs) > 1 and not _is_lock(reply.error.__cause__):
            for job in jobs:
                self._commit([job])
        for job in jobs:
            job.finish(reply)

    def _attempt(self, operation: Callable[[], object]) -> object:
        try:
            with store_errors(self._store.path):
                self._store.verify()
                return operation()
        except StoreError as error:
            return Broken(error)


def _is_lock(error: BaseException | None) -> bool:
    return getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY"
