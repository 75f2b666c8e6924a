"""Prompts that are read ahead of need, only while no request is waiting."""

from __future__ import annotations

from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.scheduler import Job, Scheduler
from model_worker.engine.sequence_builder import Jobs
from model_worker.kv.prefix_cache import Cache, Owner, common

_PENDING = 16
_FORGOTTEN = 1024


class Hints:
    """Each conversation's latest hint. One at a time becomes the scheduler's only `job`."""

    def __init__(self, jobs: Jobs, cache: Cache, scheduler: Scheduler) -> None:
        self.pending: dict[Owner, ModelRequest] = {}
        self.job: Job | None = None
        self._jobs, self._cache, self._scheduler = jobs, cache, scheduler
        self._forgotten: dict[Owner, None] = {}

    def add(self, request: ModelRequest) -> None:
        owner = request.conversation, request.store
        # How far a hint gets is a matter of timing, and only whole blocks hide that.
        if owner in self._forgotten or (self._scheduler.aligned and request.messages):
            return
        if self.job and self.job.owner == owner:
            self.stop()
        self.pending[owner] = request
        if len(self.pending) > _PENDING:
            self._drop(next(iter(self.pending)))

    def overtake(self, owner: Owner) -> None:
        """A request has come. It makes its conversation's hint stale, and the others wait."""
        self.stop()
        self._drop(owner)
        self._forgotten.pop(owner, None)

    def forget(self, owner: Owner) -> None:
        """Also refuse its hints that are still on their way, which would bring its text back."""
        self._drop(owner)
        self._forgotten[owner] = None
        if len(self._forgotten) > _FORGOTTEN:
            del self._forgotten[next(iter(self._forgotten))]

    def take(self) -> Job | None:
        """The newest hint as a job for the caller to submit, unless it has nothing to add."""
        owner, request = next(reversed(self.pending.items()))
        try:
            job = self._jobs.for_hint(request)
        except Exception:  # The request that follows the hint will report it.
            job = Job(owner, [])
        known = (common(slot.tokens, job.tokens) for slot in self._cache.slots)
        if max(known, default=0) < len(job.tokens):
            self.job = job
        else:
            self._drop(owner)
        return self.job

    def settle(self) -> None:
        """Call after each step."""
        if self.job and not self.job.pending:
            self._drop(self.job.owner)

    def stop(self) -> None:
        """Set the job aside. What it has evaluated stays cached, and its hint stays pending."""
        if self.job:
            self._scheduler.remove(self.job)
            self.job = None

    def _drop(self, owner: Owner) -> None:
        if self.job and self.job.owner == owner:
            self.stop()
        self.pending.pop(owner, None)
