"""Which tokens of which requests go into the next batch. Plain integers; no weights."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import count, islice

from model_worker.kv.prefix_cache import Cache, Kind, Owner, Slot

_DECODING = 4  # A job with no more than this to evaluate goes ahead of those that prefill.
_HEADROOM = 32  # Cells that admission leaves for each reply, so that pausing is rare.
_WORTH_WAITING = 4  # Tokens of a shared prefix.


@dataclass(eq=False)
class Job:
    """Tokens that must be evaluated. Its reply appends more to the same list."""

    owner: Owner
    tokens: list[int]
    kind: Kind = "latest"
    checkpoints: dict[int, Kind] = field(default_factory=dict)
    slot: Slot | None = None
    cached: int | None = None
    served: int = 0

    @property
    def done(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.done


class Scheduler:
    """Continuous batching over one cache.

    A batch has at most `width` tokens. With `aligned`, prompts are cut at multiples of `width`
    and only a conversation's own next turn starts between them. A lone request then meets the
    same arithmetic whatever other conversations left in the cache.
    """

    def __init__(self, cache: Cache, *, width: int, concurrency: int, aligned: bool) -> None:
        self.width = width
        self.aligned = aligned
        self.active: list[Job] = []  # The oldest is first.
        self.waiting: deque[Job] = deque()
        self._cache = cache
        self._concurrency = concurrency
        self._turns = count(1)

    def submit(self, job: Job) -> None:
        """Queue a job, which must never grow past the cache's capacity."""
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        """End a job. What it evaluated stays in the cache."""
        if job.slot is None:
            self.waiting.remove(job)
            return
        self.active.remove(job)
        self._cache.release(job.slot)
        job.slot = None

    def next_batch(self) -> dict[Job, int]:
        """How many tokens to evaluate for each job. The cache has room for them all."""
        self._admit()
        for job in self.active:
            if job.slot and (kind := job.checkpoints.pop(job.done, None)):
                self._cache.checkpoint(job.slot, kind)
        while not self._cache.make_room(sum((batch := self._fill()).values())):
            youngest = self.active[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
        for job in batch:
            job.served = next(self._turns)
        return batch

    def _fill(self) -> dict[Job, int]:
        """Replies under way go first; prompts take turns at the rest of the width."""
        batch, room = {}, self.width
        for job in sorted(self.active, key=lambda job: (job.pending > _DECODING, job.served)):
            stops = [stop - job.done for stop in job.checkpoints if stop > job.done]
            if self.aligned:
                stops.append(self.width - job.done % self.width)
            if size := min(job.pending, room, *stops):
                batch[job] = size
                room -= size
        return batch

    def _admit(self) -> None:
        for job in list(islice(self.waiting, self._concurrency)):
            if len(self.active) == self._concurrency:
                return
            if self._follows_another(job):
                continue
            promised = sum(other.pending + _HEADROOM for other in self.active)
            room = self._cache.capacity - promised
            if self.active and self._cache.pinned(job.tokens) + _HEADROOM > room:
                return  # Later jobs wait too, or small ones would starve a large one.
            self._start(job, spare=room - self._cache.pinned(()))

    def _start(self, job: Job, spare: int) -> None:
        reusable = job.tokens[:-1]  # The last token is always evaluated, for its logits.
        own = self._cache.continued(job.owner, reusable) if self.aligned else 0
        job.slot = self._cache.acquire(job.owner, job.kind, reusable[: own or None], spare)
        job.slot.prompt = len(reusable)
        if self.aligned and not own:
            self._cache.cut(job.slot, job.done - job.done % self.width)
        if job.cached is None:
            job.cached = job.done
        self.waiting.remove(job)
        self.active.append(job)

    def _follows_another(self, job: Job) -> bool:
        """Whether an active job is about to evaluate a prefix that this one could then share."""
        leaders = [other for other in self.active if other.pending >= _WORTH_WAITING]
        if not leaders:
            return False
        worthwhile = self._cache.match(job.tokens)[1] + _WORTH_WAITING
        for other in leaders:
            length = max(other.done + 1, worthwhile)
            if length <= len(job.tokens) and other.tokens[:length] == job.tokens[:length]:
                return True
        return False
