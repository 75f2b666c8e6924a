"""Offloads idle key-value cells from llama.cpp's pool, for dense attention on a CPU.

There, dense attention is about twice as quick as flash attention for each cell, but it visits every
cell up to the last one in use, whoever holds it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_worker.kv.context import KVContext
from model_worker.kv.prefix_cache import Kind, Owner, PrefixCache, Slot, common_prefix_length
from model_worker.llama import Weights

_FIRST_CELLS = 3072  # llama.cpp zeroes a new pool, which costs start-up time and memory.
_GROWTH = 3
# By this many tokens, an idle slot has slowed the others by about the cost of offloading it. Narrow
# batches pay more for each cell, so every batch counts as a few tokens more than it has.
_IDLE_TOKENS, _BATCH_TOKENS = 256, 7
_WORTH_DEFRAGMENTING = 384


class _Tail(NamedTuple):
    start: int
    cells: int
    state: NDArray[np.uint8]


class OffloadingContext(KVContext):
    """Moves the unshared ends of idle sequences out of the pool, and grows the pool when needed.

    An offloaded end comes back when it is next used, and still counts against the cache's capacity,
    so nothing else has to know.
    """

    def __init__(self, weights: Weights, *, cells: int, sequences: int, **options: Any) -> None:
        first = min(cells, _FIRST_CELLS)
        super().__init__(weights, cells=first, sequences=sequences + 1, **options)
        self._capacity, self._scratch = cells, sequences
        self._offloaded: dict[int, _Tail] = {}
        self._tokens = 0
        self._idle_since: dict[Slot, int] = {}  # By the count of tokens.
        self._resident = 0  # Never less than the cells that are filled.
        self._high_water = 0  # llama.cpp fills the lowest free cell, so none past this is filled.

    def reserve(self, cells: int) -> None:
        self._fit(cells - sum(tail.cells for tail in self._offloaded.values()))

    def run_alone(self, cache: PrefixCache, owner: Owner, kind: Kind, tokens: list[int]) -> None:
        """Offload all that this sequence will not use."""
        for slot in cache.slots:
            if (slot.owner, slot.kind) != (owner, kind):
                needed = common_prefix_length(slot.tokens, tokens)
                self._offload(slot, max(cache.shared(slot), needed))

    def before_step(self, cache: PrefixCache) -> None:
        """Offload what has been idle for a while, and close wide gaps in the pool."""
        idle = (slot for slot in cache.slots if not slot.busy)
        self._idle_since = {slot: self._idle_since.get(slot, self._tokens) for slot in idle}
        for slot, since in self._idle_since.items():
            if self._tokens - since >= _IDLE_TOKENS:
                self._idle_since[slot] = self._tokens
                self._offload(slot, cache.shared(slot))
        self.reserve(cache.capacity - cache.free)
        if self._high_water - self._resident >= max(_WORTH_DEFRAGMENTING, self._resident):
            self.defragment(self.cells)
            self._high_water = self._resident

    def decode(self, runs: Sequence[tuple[int, int, Sequence[int], int]]) -> None:
        super().decode(runs)
        self._tokens += _BATCH_TOKENS + sum(len(tokens) for _, _, tokens, _ in runs)

    def copy(self, source: int, target: int, length: int, start: int = 0) -> None:
        self._fetch(source, length)
        super().copy(source, target, length, start)

    def cut(self, seq_id: int, length: int) -> None:
        self._fetch(seq_id, length)
        self._offloaded.pop(seq_id, None)
        super().cut(seq_id, length)

    def state_size(self, seq_id: int) -> int:
        self._fetch(seq_id, self._capacity)
        return super().state_size(seq_id)

    def save(self, seq_id: int, path: Path) -> bool:
        self._fetch(seq_id, self._capacity)
        return super().save(seq_id, path)

    def _fit(self, resident: int) -> None:
        if resident > self.cells:
            self.defragment(min(self._capacity, max(resident, self.cells * _GROWTH)))
            self._high_water = 0
        self._resident = resident
        self._high_water = max(self._high_water, resident)

    def _offload(self, slot: Slot, start: int) -> None:
        cells = len(slot.tokens) - start
        if cells and slot.seq_id not in self._offloaded:
            super().copy(slot.seq_id, self._scratch, len(slot.tokens), start)
            self._offloaded[slot.seq_id] = _Tail(start, cells, self.export(self._scratch))
            super().cut(self._scratch, 0)
            super().cut(slot.seq_id, start)
            self._resident -= cells

    def _fetch(self, seq_id: int, length: int) -> None:
        """Bring a sequence's end back, if its first `length` tokens reach into it."""
        if seq_id in self._offloaded and length > self._offloaded[seq_id].start:
            tail = self._offloaded.pop(seq_id)
            self._fit(self._resident + tail.cells)
            self.insert(self._scratch, tail.state)
            super().copy(self._scratch, seq_id, tail.start + tail.cells, tail.start)
            super().cut(self._scratch, 0)
