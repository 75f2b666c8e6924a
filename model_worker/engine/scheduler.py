"""Which tokens of which requests go into the next batch. Plain integers; no weights."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import count, islice

from model_worker.kv.prefix_cache import Kind, Owner, PrefixCache, Slot

_DECODING = 4  # A job with no more than this to evaluate goes ahead of those that prefill.
_HEADROOM = 32  # Cells that admission leaves for each reply, so that pausing is rare.
_WORTH_WAITING = 4  # Tokens of a shared prefix.


@dataclass(eq=False)
class Sequence:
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

    def __init__(self, cache: PrefixCache, *, width: int, concurrency: int, aligned: bool) -> None:
        self.width = width
        self.aligned = aligned
        self.active: list[Sequence] = []  # The oldest is first.
        self.waiting: deque[Sequence] = deque()
        self._cache = cache
        self._concurrency = concurrency
        self._turns = count(1)

    def submit(self, seq: Sequence) -> None:
        """Queue a job, which must never grow past the cache's capacity."""
        self.waiting.append(seq)

    def remove(self, seq: Sequence) -> None:
        """End a job. What it evaluated stays in the cache."""
        if seq.slot is None:
            self.waiting.remove(seq)
            return
        self.active.remove(seq)
        self._cache.release(seq.slot)
        seq.slot = None

    def next_batch(self) -> dict[Sequence, int]:
        """How many tokens to evaluate for each job. The cache has room for them all."""
        self._admit()
        for seq in self.active:
            if seq.slot and (kind := seq.checkpoints.pop(seq.done, None)):
                self._cache.checkpoint(seq.slot, kind)
        while not self._cache.make_room(sum((batch := self._fill()).values())):
            youngest = self.active[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
        for seq in batch:
            seq.served = next(self._turns)
        return batch

    def _fill(self) -> dict[Sequence, int]:
        """Replies under way go first; prompts take turns at the rest of the width."""
        batch, room = {}, self.width
        for seq in sorted(self.active, key=lambda seq: (seq.pending > _DECODING, seq.served)):
            stops = [stop - seq.done for stop in seq.checkpoints if stop > seq.done]
            if self.aligned:
                stops.append(self.width - seq.done % self.width)
            if size := min(seq.pending, room, *stops):
                batch[seq] = size
                room -= size
        return batch

    def _admit(self) -> None:
        for seq in list(islice(self.waiting, self._concurrency)):
            if len(self.active) == self._concurrency:
                return
            if self._follows_another(seq):
                continue
            promised = sum(other.pending + _HEADROOM for other in self.active)
            room = self._cache.capacity - promised
            if self.active and self._cache.pinned(seq.tokens) + _HEADROOM > room:
                return  # Later jobs wait too, or small ones would starve a large one.
            self._start(seq, spare=room - self._cache.pinned(()))

    def _start(self, seq: Sequence, spare: int) -> None:
        reusable = seq.tokens[:-1]  # The last token is always evaluated, for its logits.
        own = self._cache.continued(seq.owner, reusable) if self.aligned else 0
        seq.slot = self._cache.acquire(seq.owner, seq.kind, reusable[: own or None], spare)
        seq.slot.prompt = len(reusable)
        if self.aligned and not own:
            self._cache.cut(seq.slot, seq.done - seq.done % self.width)
        if seq.cached is None:
            seq.cached = seq.done
        self.waiting.remove(seq)
        self.active.append(seq)

    def _follows_another(self, seq: Sequence) -> bool:
        """Whether an active job is about to evaluate a prefix that this one could then share."""
        leaders = [other for other in self.active if other.pending >= _WORTH_WAITING]
        if not leaders:
            return False
        worthwhile = self._cache.match(seq.tokens)[1] + _WORTH_WAITING
        for other in leaders:
            length = max(other.done + 1, worthwhile)
            if length <= len(seq.tokens) and other.tokens[:length] == seq.tokens[:length]:
                return True
        return False
