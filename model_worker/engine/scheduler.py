"""Decides which tokens of which requests go into the next batch. It needs no model."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count, islice

from model_worker.kv.prefix_cache import Kind, Owner, PrefixCache, Slot

_DECODING = 4  # A sequence with no more tokens than this pending goes ahead of prefills.
_HEADROOM = 32  # Cells that admission leaves for each reply, so that preemption is rare.
_MIN_SHARED_PREFIX = 4


@dataclass(eq=False)
class Sequence:
    """A request as the scheduler sees it: tokens to evaluate, and the cache slot they go into."""

    owner: Owner
    tokens: list[int]
    kind: Kind = "latest"
    checkpoints: dict[int, Kind] = field(default_factory=dict)  # By position.
    slot: Slot | None = None
    cached: int | None = None  # The tokens that were already evaluated when it first started.
    last_turn: int = 0

    @property
    def evaluated(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.evaluated


Batch = dict[Sequence, int]
"""How many tokens of each sequence to evaluate."""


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
        """Queue a sequence, which must never grow past the cache's capacity."""
        self.waiting.append(seq)

    def remove(self, seq: Sequence) -> None:
        """End a sequence. What it evaluated stays in the cache."""
        if seq.slot is None:
            self.waiting.remove(seq)
            return
        self.active.remove(seq)
        self._cache.release(seq.slot)
        seq.slot = None

    def next_batch(self) -> Batch:
        """The next batch. If the cache has no room for it, the youngest sequences are preempted."""
        self._admit()
        for seq in self.active:
            if seq.slot and (kind := seq.checkpoints.pop(seq.evaluated, None)):
                self._cache.checkpoint(seq.slot, kind)
        while not self._cache.make_room(sum((batch := self._fill()).values())):
            youngest = self.active[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
        for seq in batch:
            seq.last_turn = next(self._turns)
        return batch

    def _fill(self) -> Batch:
        """Replies under way go first; prompts take turns at the rest of the width."""
        batch, room = {}, self.width
        for seq in sorted(self.active, key=lambda seq: (seq.pending > _DECODING, seq.last_turn)):
            stops = [stop - seq.evaluated for stop in seq.checkpoints if stop > seq.evaluated]
            if self.aligned:
                stops.append(self.width - seq.evaluated % self.width)
            if size := min(seq.pending, room, *stops):
                batch[seq] = size
                room -= size
        return batch

    def _admit(self) -> None:
        for seq in list(islice(self.waiting, self._concurrency)):
            if len(self.active) == self._concurrency:
                return
            if self._waits_for_prefix(seq):
                continue
            reserved = sum(other.pending + _HEADROOM for other in self.active)
            room = self._cache.capacity - reserved
            if self.active and self._cache.pinned(seq.tokens) + _HEADROOM > room:
                return  # Later sequences wait too, or small ones would starve a large one.
            self._start(seq, spare=room - self._cache.pinned(()))

    def _start(self, seq: Sequence, spare: int) -> None:
        reusable = seq.tokens[:-1]  # The last token is always evaluated, for its logits.
        own = self._cache.continued(seq.owner, reusable) if self.aligned else 0
        seq.slot = self._cache.acquire(seq.owner, seq.kind, reusable[: own or None], spare)
        seq.slot.prompt = len(reusable)
        if self.aligned and not own:
            self._cache.cut(seq.slot, seq.evaluated - seq.evaluated % self.width)
        if seq.cached is None:
            seq.cached = seq.evaluated
        self.waiting.remove(seq)
        self.active.append(seq)

    def _waits_for_prefix(self, seq: Sequence) -> bool:
        """Whether an active sequence is about to evaluate a prefix that this one could share."""
        leaders = [other for other in self.active if other.pending >= _MIN_SHARED_PREFIX]
        if not leaders:
            return False
        worthwhile = self._cache.match(seq.tokens)[1] + _MIN_SHARED_PREFIX
        for other in leaders:
            length = max(other.evaluated + 1, worthwhile)
            if length <= len(seq.tokens) and other.tokens[:length] == seq.tokens[:length]:
                return True
        return False
