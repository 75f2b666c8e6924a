"""Prefix caching: which tokens each llama.cpp sequence holds, and which cells they share."""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count, islice
from operator import ne
from typing import Literal, Protocol

from loopl_actors.protocol.wire import MAX_PREFIXES

Owner = tuple[str, str | None]
"""A conversation and the path of its store."""

Kind = Literal["latest", "checkpoint", "system"]
"""What a slot holds: a conversation as it stands, an earlier state of it, or a system prompt."""

MIN_SNAPSHOT_TOKENS = 32
"""Fewer tokens than this are as quick to evaluate as to write or read."""


class KVMemory(Protocol):
    """The operations on llama.cpp's key-value cells that the cache needs."""

    def reserve(self, cells: int) -> None: ...
    def shortest(self, seq_id: int) -> int: ...
    def copy(self, source: int, target: int, length: int) -> None: ...
    def cut(self, seq_id: int, length: int) -> None: ...


class SnapshotStore(Protocol):
    """Keeps a conversation's key-value state after its eviction, or over a restart."""

    def tokens(self, owner: Owner) -> list[int]: ...
    def save(self, owner: Owner, seq_id: int, tokens: list[int], used_ns: int) -> None: ...
    def restore(self, owner: Owner, seq_id: int) -> list[int]: ...


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the prefix that two lists share."""
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


@dataclass(eq=False)
class Slot:
    """One llama.cpp sequence. Slots that share a prefix list the same `cells` for it.

    `prompt` is the position of the last token of the prompt that it was acquired for. The
    tokens of an image are negative, and the odd ones among them are `stacked`: with M-RoPE, an
    image has more cells than positions.
    """

    seq_id: int
    owner: Owner
    kind: Kind
    prompt: int = 0
    busy: bool = False
    unsaved: bool = False
    used_ns: int = field(default_factory=time.time_ns)
    tokens: list[int] = field(default_factory=list)
    cells: list[int] = field(default_factory=list)
    stacked: list[int] = field(default_factory=list)  # Their indexes.

    def position(self, length: int) -> int:
        """llama.cpp's position of the token that follows the first `length`."""
        return length - bisect_left(self.stacked, length)


class PrefixCache:
    """Hands out slots that start with the longest evaluated prefix, and evicts idle ones.

    Cells are only ever reused for equal tokens at equal positions, whoever owns them. A model that
    cannot be rewound at will is `checkpointed`: what it keeps on disk is its checkpoint.
    """

    def __init__(
        self,
        memory: KVMemory,
        snapshots: SnapshotStore,
        *,
        capacity: int,
        slots: int,
        checkpointed: bool,
    ) -> None:
        self.capacity = capacity
        self.checkpointed = checkpointed
        self.slots: list[Slot] = []  # The least recently used is first.
        self.prefixes: deque[Owner] = deque(maxlen=MAX_PREFIXES)  # Snapshots that anyone may use.
        self._memory, self._snapshots = memory, snapshots
        self._unused_ids = list(range(slots))
        self._references: Counter[int] = Counter()
        self._cell_ids = count()

    @property
    def free(self) -> int:
        return self.capacity - len(self._references)

    def match(self, tokens: Sequence[int]) -> tuple[Slot | None, int]:
        """The slot that can give the longest prefix of `tokens`, and the length of that."""
        best, longest = None, 0
        for slot in self.slots:
            length = common_prefix_length(slot.tokens, tokens)
            if length and length >= longest and self._rewinds(slot, length):
                best, longest = slot, length
        return best, longest

    def shared(self, slot: Slot) -> int:
        """How many of the slot's first cells some other slot holds too."""
        return bisect_left(slot.cells, True, key=lambda cell: self._references[cell] == 1)

    def continued(self, owner: Owner, tokens: Sequence[int]) -> int:
        """How much of `tokens` the owner's slot holds, if they go on from its last prompt."""
        for slot in self.slots:
            length = common_prefix_length(slot.tokens, tokens)
            if (slot.owner, slot.kind) == (owner, "latest") and length > slot.prompt:
                return length
        return 0

    def pinned(self, tokens: Sequence[int]) -> int:
        """The cells that could not be evicted if `tokens` were evaluated beside the busy slots."""
        source, length = self.match(tokens)
        cells = set(source.cells[:length] if source else ())
        cells.update(*(slot.cells for slot in self.slots if slot.busy))
        return len(cells) + len(tokens) - length

    def acquire(self, owner: Owner, kind: Kind, tokens: Sequence[int], spare: int) -> Slot:
        """A busy slot holding a prefix of `tokens`, which takes over from the owner's last one.

        State is read from disk if that is worth it and takes no more than `spare` cells.
        """
        source, length = self.match(tokens)
        snapshots = [(each, self._snapshots.tokens(each)) for each in (owner, *self.prefixes)]
        saver, saved = max(snapshots, key=lambda each: common_prefix_length(each[1], tokens))
        slot = self._new(owner, kind, sparing=source)
        assert slot, "the scheduler leaves two slots idle"
        slot.busy = True
        gain = common_prefix_length(saved, tokens) - length
        if gain >= MIN_SNAPSHOT_TOKENS and len(saved) <= spare:
            self._drop_older(slot)
            self._restore(slot, saver, tokens, len(saved))
            source, length = self.match(tokens)
        if source and source is not slot:
            self._share(source, slot, length)
        self._drop_older(slot)
        return slot

    def checkpoint(self, slot: Slot, kind: Kind) -> None:
        """Keep the slot's present state, so that a later prompt can part from it here."""
        for other in self.slots:
            mine = kind == "system" or other.owner == slot.owner
            if mine and other.kind == kind and other.tokens == slot.tokens:
                return
        if copy := self._new(slot.owner, kind, sparing=None):
            self._share(slot, copy, len(slot.tokens))
            copy.unsaved = kind == "checkpoint"
            self._drop_older(copy)

    def release(self, slot: Slot) -> None:
        slot.busy = False
        slot.unsaved = slot.kind == "system" or not self.checkpointed
        self._touch(slot)
        if not slot.tokens:
            self._drop(slot)

    def extend(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Record tokens that have just been evaluated."""
        self._hold(slot, tokens, list(islice(self._cell_ids, len(tokens))))

    def cut(self, slot: Slot, length: int, draft: bool = False) -> None:
        """Keep the first `length` tokens, or none if the model cannot go back there.

        It can always take back a `draft`, straight after the batch.
        """
        if length >= len(slot.tokens):
            return
        length = length if draft or self._rewinds(slot, length) else 0
        self._memory.cut(slot.seq_id, slot.position(length))
        for cell in slot.cells[length:]:
            self._references[cell] -= 1
            if not self._references[cell]:
                self._references.pop(cell)
        del slot.tokens[length:], slot.cells[length:]
        del slot.stacked[bisect_left(slot.stacked, length) :]

    def make_room(self, cells: int) -> bool:
        """Evict idle slots until that many cells are free. False if they run out first."""
        while self.free < cells and self._evict(sparing=None):
            pass
        self._memory.reserve(len(self._references) + min(cells, self.free))
        return self.free >= cells

    def forget(self, owner: Owner) -> None:
        """Drop the owner's idle slots without saving them."""
        for slot in [slot for slot in self.slots if slot.owner == owner and not slot.busy]:
            self._drop(slot)

    def save(self) -> None:
        """Write out the idle slots. System prompts and the latest go first, as time may run out."""
        for slot in sorted(self.slots, key=lambda slot: (slot.kind != "system", -slot.used_ns)):
            self._save(slot)

    def _rewinds(self, slot: Slot, length: int) -> bool:
        if length == len(slot.tokens):
            return True
        in_image = length > 0 and slot.tokens[length - 1] < 0 and slot.tokens[length] < 0
        return not in_image and slot.position(length) >= self._memory.shortest(slot.seq_id)

    def _new(self, owner: Owner, kind: Kind, sparing: Slot | None) -> Slot | None:
        if not self._unused_ids and not self._evict(sparing):
            return None
        self.slots.append(Slot(self._unused_ids.pop(), owner, kind))
        return self.slots[-1]

    def _hold(self, slot: Slot, tokens: Sequence[int], cells: list[int]) -> None:
        if min(tokens, default=0) < 0:
            numbered = enumerate(tokens, len(slot.tokens))
            slot.stacked += [index for index, token in numbered if token < 0 and token % 2]
        slot.tokens += tokens
        slot.cells += cells
        self._references.update(cells)

    def _share(self, source: Slot, target: Slot, length: int) -> None:
        self.cut(target, 0)
        self._memory.copy(source.seq_id, target.seq_id, source.position(length))
        self._hold(target, source.tokens[:length], source.cells[:length])
        if length == len(source.tokens):
            self._touch(source)

    def _restore(self, slot: Slot, saver: Owner, tokens: Sequence[int], cells: int) -> None:
        if self.make_room(cells):
            self.extend(slot, self._snapshots.restore(saver, slot.seq_id))
            self.cut(slot, common_prefix_length(slot.tokens, tokens))

    def _touch(self, slot: Slot) -> None:
        slot.used_ns = time.time_ns()
        self.slots.remove(slot)
        self.slots.append(slot)

    def _drop_older(self, slot: Slot) -> None:
        for other in list(self.slots):
            same = (other.owner, other.kind) == (slot.owner, slot.kind)
            if same and other is not slot and not other.busy:
                self._drop(other)

    def _evict(self, sparing: Slot | None) -> bool:
        idle = [slot for slot in self.slots if not slot.busy and slot is not sparing]
        if not idle:
            return False
        # A system prompt that conversations still start with goes last: it would free no cell.
        slot = min(idle, key=lambda s: s.kind == "system" and self.shared(s) == len(s.cells))
        self._save(slot)
        self._drop(slot)
        return True

    def _save(self, slot: Slot) -> None:
        if slot.unsaved:
            slot.unsaved = False
            self._snapshots.save(slot.owner, slot.seq_id, slot.tokens, slot.used_ns)

    def _drop(self, slot: Slot) -> None:
        self.cut(slot, 0)
        self.slots.remove(slot)
        self._unused_ids.append(slot.seq_id)
