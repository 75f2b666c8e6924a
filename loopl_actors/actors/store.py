"""The actor that owns the store's connection."""

from collections.abc import Callable

from loopl_actors.actors.child import Child, ChildDied
from loopl_actors.actors.job import Broken, Job
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.records import Batch
from loopl_actors.storage.reader import store_errors
from loopl_actors.storage.store import Store

# The most jobs to take before the commits among them are synced.
GROUP = 256


class StoreActor(Child):
    """A job is a `Batch` or a function of the store. Both are safe to repeat, so none is claimed.

    Commits wait until the inbox is empty and then share one sync. Scrubs share one rewrite.
    A store in memory has no sync to share, so there a commit goes ahead of the reads behind it.
    """

    def __init__(self, report: Callable[[ChildDied], None], store: Store) -> None:
        super().__init__(report)
        self._store = store
        self._commits: list[Job] = []
        self._scrubs: list[Job] = []
        self._taken = 0

    def perform(self, job: Job) -> None:
        if isinstance(job.order, Batch) and not (self._store.path or job.over):
            self._commit([job])
        elif isinstance(job.order, Batch):
            self._commits.append(job)
        elif job.order is Store.scrub:
            self._scrubs.append(job)
        elif not job.over:
            job.finish(self._attempt(lambda: job.order(self._store)))
        self._taken += 1
        self._flush()

    def ignore(self, message: object) -> None:
        self._flush()

    def _flush(self) -> None:
        if self.actor_inbox.empty() or self._taken >= GROUP:
            # A commit that is over has failed before, and its runs have been told so.
            commits, scrubs = [each for each in self._commits if not each.over], self._scrubs
            self._commits, self._scrubs, self._taken = [], [], 0
            if commits:
                self._commit(commits)
            if scrubs:
                reply = self._attempt(self._store.scrub)
                for each in scrubs:
                    each.finish(reply)

    def _commit(self, jobs: list[Job]) -> None:
        reply = self._attempt(lambda: self._store.commit([job.order for job in jobs]))
        cause = reply.error.__cause__ if isinstance(reply, Broken) else None
        # One conversation's fault must not fail the others. A lock would only be waited for again.
        if cause and len(jobs) > 1 and getattr(cause, "sqlite_errorname", "") != "SQLITE_BUSY":
            for job in jobs:
                self._commit([job])
        for job in jobs:
            job.finish(reply)

    def _attempt(self, operation: Callable[[], object]) -> object:
        try:
            with store_errors(self._store.path):
                return operation()
        except StoreError as error:
            return Broken(error)
