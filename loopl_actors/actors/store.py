"""The actor that owns the store's connection."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from loopl_actors.protocol.errors import ConflictError, StoreError
from loopl_actors.protocol.queries import Erase, Query, Scrub, SlowQuery, StoreMessage, Update
from loopl_actors.protocol.records import Batch
from loopl_actors.runtime.children import Child, ChildDied
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.threads import DaemonThreadPool
from loopl_actors.storage.interface import Store, StoreLockedError, UnreachableError

# The most jobs to take before the commits among them are synced.
GROUP = 256

T = TypeVar("T")


class StoreActor(Child[StoreMessage]):
    """Commits, reads and erases for every conversation. Its messages are in `protocol.queries`.

    Commits wait until the inbox is empty and then share one sync. The reply to one is None once it
    is durable, and a failure if it is in conflict. Every message is safe to repeat, so after a
    restart the new actor is sent them again, and takes them on a fresh connection.
    """

    idempotent = True

    def __init__(
        self, report: Callable[[ChildDied], None], store: Store, readers: DaemonThreadPool
    ) -> None:
        def died(death: ChildDied) -> None:
            store.reconnect()
            report(death)

        super().__init__(died)
        self._store, self._readers = store, readers
        self._commits: list[Job[Any]] = []
        self._taken = 0
        self._steps: dict[Job[object], Iterator[None]] = {}

    def perform(self, job: Job[StoreMessage]) -> None:
        message = job.message
        self._taken += 1
        match message:
            case _ if job.over:
                self._steps.pop(job, None)
            case Batch():
                self._commits.append(job)
            case Update() | Erase() | Scrub():
                self._commit_waiting()
                self._take_step(job, message)
            case SlowQuery():
                self._commit_waiting()
                self._read_slowly(job, message)
            case Query():
                job.finish(_attempt(partial(self._store.read, message)))
        self._commit_if_due()

    def ignore(self, message: object) -> None:
        self._commit_if_due()

    def _read_slowly(self, job: Job[object], query: Query[object]) -> None:
        """Hand a query to a reader thread. A store in memory has no second connection for it."""
        store = self._store

        def read(no_thread: Exception | None = None) -> None:
            job.finish(_attempt(partial(store.read_concurrently, query), Exception))

        if not store.location:
            job.finish(_attempt(partial(store.read, query)))
        elif failure := _attempt(store.verify):
            job.finish(failure)
        else:
            self._readers.submit(read, refuse=read)

    def _take_step(self, job: Job[object], message: Update | Erase | Scrub) -> None:
        """Do a little of the work, then go to the back of the inbox so that others get a turn."""
        steps = self._steps.pop(job, None) or self._steps_of(message)
        outcome = _attempt(lambda: next(steps, "done"))
        if outcome is None:
            self._steps[job] = steps
            self.actor_inbox.post(job)
        else:
            job.finish(None if outcome == "done" else outcome)

    def _steps_of(self, message: Update | Erase | Scrub) -> Iterator[None]:
        match message:
            case Update():
                return self._store.update(message)
            case Erase(conversations):
                return self._store.erase(conversations)
        return self._store.scrub()

    def _commit_if_due(self) -> None:
        # A store in memory has no sync to share.
        if self.actor_inbox.empty() or self._taken >= GROUP or not self._store.location:
            self._commit_waiting()

    def _commit_waiting(self) -> None:
        # A commit that is over has failed before, and its runs have been told so.
        commits = [each for each in self._commits if not each.over]
        self._commits, self._taken = [], 0
        if commits:
            self._commit(commits)

    def _commit(self, jobs: list[Job[Any]]) -> None:
        try:
            results = self._store.commit([job.message for job in jobs])
        except StoreError as error:
            # One conversation's fault must not fail the others. A wait would only be repeated.
            waited = isinstance(error, StoreLockedError | UnreachableError)
            retry_each = len(jobs) > 1 and not waited
            for job in jobs:
                self._commit([job]) if retry_each else job.finish(JobFailed(error))
        else:
            for job, result in zip(jobs, results, strict=True):
                job.finish(JobFailed(_conflict(job.message)) if result == "conflict" else None)


def _conflict(batch: Batch) -> ConflictError:
    return ConflictError(
        f"another program changed the conversation {batch.conversation!r} in the store during "
        "this run; let only its supervisor write to a store"
    )


def _attempt(operation: Callable[[], T], expected: type[Exception] = StoreError) -> T | JobFailed:
    """What the operation returns, or its failure as a reply."""
    try:
        return operation()
    except expected as error:
        return JobFailed(error)
