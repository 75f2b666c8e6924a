"""Decides which tokens of which requests go into the next batch. It needs no model."""

from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from model_worker.kv.prefix_cache import Kind, Owner, PrefixCache, Slot, common_prefix_length

if TYPE_CHECKING:
    from model_worker.engine.vision import Span

_DECODING = 4  # A sequence with no more tokens than this pending goes ahead of prefills.
_HEADROOM = 32  # Cells that admission leaves for each reply, so that preemption is rare.
_MIN_SHARED_PREFIX = 4
_BACKGROUND_EVERY = 32  # Beside interactive work, background work has a turn in so many steps.
_MOST_OVERTAKEN = 256  # Then a background sequence counts as interactive.
# Dense attention makes each token visit every cell. At about this many visits to the cells of
# others, a prompt loses more by running beside them than its reply gains.
_DENSE_VISITS = 2**20
_MOST_DEFERRED = 64


class Widths(NamedTuple):
    """The most tokens in a batch. Whoever arrives, or is between two tokens, waits for one."""

    prompts: int  # When no reply is under way.
    mixed: int
    background: int  # When there is no interactive work.
    beside: int = 0  # The background tokens that any batch of interactive work takes along.

    @classmethod
    def all(cls, width: int) -> "Widths":
        return cls(width, width, width)


@dataclass(eq=False)
class Sequence:
    """A request as the scheduler sees it: tokens to evaluate, and the cache slot they go into."""

    owner: Owner
    tokens: list[int]
    kind: Kind = "latest"
    checkpoints: dict[int, Kind] = field(default_factory=dict)  # By position.
    background: bool = False
    tiles: list["Span"] = field(default_factory=list)  # Those of its images, in order.
    slot: Slot | None = None
    cached: int | None = None  # The tokens that were already evaluated when it first started.
    last_turn: int = 0
    overtaken: int = 0  # Steps of interactive work, while it was first in the background queue.
    deferred: int = 0  # Steps for which it was the first to wait for the others' cells to go.

    @property
    def yields(self) -> bool:
        """Whether it makes way for interactive work."""
        return self.background and self.overtaken < _MOST_OVERTAKEN

    @property
    def evaluated(self) -> int:
        return len(self.slot.tokens) if self.slot else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.evaluated

    @property
    def next_tile(self) -> "Span | None":
        """The first that is not all evaluated."""
        return next((span for span in self.tiles if span.end > self.evaluated), None)

    @property
    def at_image(self) -> bool:
        return bool(self.tiles and self.pending) and self.tokens[self.evaluated] < 0


Batch = dict[Sequence, int]
"""How many tokens of each sequence to evaluate."""


class Scheduler:
    """Continuous batching over one cache.

    A batch has at most `width` tokens. Interactive sequences go first, and take the place of
    background ones if they must. With `dense`, long prompts run one after another.

    With `aligned`, prompts are cut at multiples of `width` and only a conversation's own next turn
    starts between them. A lone request then meets the same arithmetic whatever other conversations
    left in the cache.
    """

    def __init__(
        self, cache: PrefixCache, widths: Widths, *, concurrency: int, aligned: bool, dense: bool
    ) -> None:
        self.width = widths.prompts
        self.aligned = aligned
        self.active: list[Sequence] = []  # The oldest is first.
        self.waiting: list[Sequence] = []
        self._cache, self._widths, self._dense = cache, widths, dense
        self._concurrency = concurrency
        self._turns = count(1)
        self._steps = 0

    @property
    def interactive(self) -> bool:
        return not all(seq.yields for seq in (*self.active, *self.waiting))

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
        self._steps += 1
        self._admit()
        if first := next((seq for seq in self.waiting if seq.yields), None):
            first.overtaken += not all(seq.background for seq in self.active)
        for seq in self.active:
            if seq.slot and (kind := seq.checkpoints.pop(seq.evaluated, None)):
                self._cache.checkpoint(seq.slot, kind)
        while not self._cache.make_room(sum((batch := _of_one_kind(self._fill())).values())):
            self._preempt(max(reversed(self.active), key=lambda seq: seq.yields))
        for seq in batch:
            seq.last_turn = next(self._turns)
        return batch

    def _fill(self) -> Batch:
        widths = self._widths
        behind = [seq for seq in self.active if seq.yields]
        ahead = [seq for seq in self.active if not seq.yields]
        if not ahead:
            return self._share(behind, widths.background)
        turn = self._steps % _BACKGROUND_EVERY == 0
        batch = self._share(behind, max(widths.beside, turn * widths.background // 4))
        replying = any(seq.pending <= _DECODING for seq in ahead)
        room = (widths.mixed if replying else widths.prompts) - sum(batch.values())
        return self._share(ahead, room) | batch

    def _share(self, sequences: list[Sequence], room: int) -> Batch:
        """Replies under way go first; prompts take turns at the rest of the room."""
        batch = {}
        for seq in sorted(sequences, key=lambda seq: (seq.pending > _DECODING, seq.last_turn)):
            stops = [stop - seq.evaluated for stop in seq.checkpoints if stop > seq.evaluated]
            if span := seq.next_tile:
                stops.append((span.end if seq.at_image else span.start) - seq.evaluated)
            if self.aligned:
                stops.append(self.width - seq.evaluated % self.width)
            if size := min(seq.pending, room, *stops):
                batch[seq] = size
                room -= size
        return batch

    def _admit(self) -> None:
        first_deferred = True
        for seq in sorted(self.waiting, key=lambda seq: seq.yields)[: self._concurrency]:
            displaced = [] if seq.yields else [other for other in self.active if other.yields]
            if len(self.active) - len(displaced) == self._concurrency:
                return
            if leader := self._leader(seq, displaced):  # It has more use for what that has read.
                self._preempt(displaced.pop(displaced.index(leader)))
            others = [other for other in self.active if other not in displaced]
            if self._leader(seq, others):
                continue
            if self._too_dense(seq, others):
                seq.deferred += first_deferred
                first_deferred = False
                continue
            while not self._fits(seq):
                if not displaced:
                    return  # Later sequences wait too, or small ones would starve a large one.
                self._preempt(displaced.pop())
            self._start(seq, spare=self._room() - self._cache.pinned(()))

    def _room(self) -> int:
        return self._cache.capacity - sum(seq.pending + _HEADROOM for seq in self.active)

    def _fits(self, seq: Sequence) -> bool:
        if len(self.active) == self._concurrency:
            return False
        return not self.active or self._cache.pinned(seq.tokens) + _HEADROOM <= self._room()

    def _too_dense(self, seq: Sequence, others: list[Sequence]) -> bool:
        if not self._dense or not others or seq.deferred >= _MOST_DEFERRED:
            return False
        unread = len(seq.tokens) - self._cache.match(seq.tokens)[1]
        foreign = (len(o.tokens) - common_prefix_length(o.tokens, seq.tokens) for o in others)
        return unread * sum(foreign) > _DENSE_VISITS

    def _preempt(self, seq: Sequence) -> None:
        self.remove(seq)
        self.waiting.insert(0, seq)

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

    def _leader(self, seq: Sequence, others: list[Sequence]) -> Sequence | None:
        """One of `others` that is about to evaluate a prefix that this one could share."""
        leaders = [other for other in others if other.pending >= _MIN_SHARED_PREFIX]
        if not leaders:
            return None
        worthwhile = self._cache.match(seq.tokens)[1] + _MIN_SHARED_PREFIX
        for other in leaders:
            length = max(other.evaluated + 1, worthwhile)
            if length <= len(seq.tokens) and other.tokens[:length] == seq.tokens[:length]:
                return other
        return None


def _of_one_kind(batch: Batch) -> Batch:
    """A batch holds text or else part of one image, whichever has waited longer."""
    if not any(seq.at_image for seq in batch):
        return batch
    first = min(batch, key=lambda seq: seq.last_turn)
    if first.at_image and (span := first.next_tile):
        return {first: span.end - first.evaluated if span.whole else batch[first]}
    return {seq: size for seq, size in batch.items() if not seq.at_image}
