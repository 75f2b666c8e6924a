"""Loads a GGUF, and puts an engine together around it."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from loopl_actors.protocol import wire
from loopl_actors.protocol.stream import Loading
from model_worker import llama
from model_worker.engine.devices import describe_device
from model_worker.engine.drafter import Drafter
from model_worker.engine.engine import Engine
from model_worker.engine.idle_prefill import IdlePrefill
from model_worker.engine.retokenizer import Retokenizer
from model_worker.engine.sampling import Sampling
from model_worker.engine.scheduler import Scheduler
from model_worker.engine.sequence_builder import SequenceBuilder
from model_worker.engine.threads import default_threads
from model_worker.kv.context import KVContext
from model_worker.kv.disk import DiskSnapshots
from model_worker.kv.offloading import OffloadingContext
from model_worker.kv.prefix_cache import PrefixCache
from model_worker.speculative.speculator import Speculator
from model_worker.weights.files import gguf_parts

if TYPE_CHECKING:
    from model_worker.prompt.chat_format import ChatFormat

# A batch is the unit of cancelling and of taking turns: as narrow as is still efficient.
_CPU_WIDTH, _GPU_WIDTH = 64, 512
# A recurrent model sets aside a whole state, tens of megabytes, for each sequence.
_SLOTS, _RECURRENT_SLOTS = 64, 16


def load(path: Path, settings: wire.Settings, send: Callable[[wire.Report], None]) -> Engine:
    """Raises `ModelUnavailableError`."""
    device = describe_device(settings.gpu_layers)
    progress = _progress(path.stem, device, send)
    progress(0.0)
    vocabulary = llama.Vocabulary.from_file(path)
    seeded = settings.seed is not None
    with ThreadPoolExecutor(1) as pool:  # Loading leaves the interpreter and a core free.
        preparing = pool.submit(prepare_chat, vocabulary, settings)
        weights = llama.Weights(path, settings.gpu_layers, progress)
        layout = Layout.choose(weights, settings)
        context = layout.context(weights, settings.threads or default_threads())
        chat = preparing.result()
    if chat.fallback_reason:
        warning = f"{path.stem} gets a generic prompt for tools, because {chat.fallback_reason}."
        send(Loading("load", path.stem, 1.0, device, warning))
    disk = DiskSnapshots(context, _identity(path, layout), settings.state_bytes)
    cache = PrefixCache(
        context, disk, capacity=layout.cells, slots=layout.slots, checkpointed=layout.checkpointed
    )
    scheduler = Scheduler(cache, width=layout.width, concurrency=layout.slots // 2, aligned=seeded)
    block = layout.width if seeded else 1
    builder = SequenceBuilder(chat, usable_context(weights, settings), layout.checkpointed, block)
    drafting = not weights.recurrent  # A recurrent state cannot take back a wrong guess.
    return Engine(
        context=context,
        cache=cache,
        scheduler=scheduler,
        builder=builder,
        idle_prefill=IdlePrefill(builder, cache, scheduler),
        drafter=Speculator(vocabulary, chat.dialect, repeatable=seeded) if drafting else Drafter(),
        settings=settings,
        sampling=Sampling.choose(settings, vocabulary.metadata, chat.profile.temperature),
        retokenizer=None if layout.checkpointed else Retokenizer(vocabulary),
        # Steps are costed in processor time where that means anything: other load moves it less.
        clock=time.perf_counter if weights.on_gpu else time.process_time,
        send=send,
    )


def usable_context(weights: llama.Weights, settings: wire.Settings) -> int:
    return min(settings.context_length, weights.trained_context or settings.context_length)


class Layout(NamedTuple):
    """The size and arrangement of the cache and of a batch."""

    cells: int
    slots: int
    width: int
    checkpointed: bool
    compact: bool  # Idle cells are offloaded.
    seeded: bool
    gpu_layers: int | None

    @classmethod
    def choose(cls, weights: llama.Weights, settings: wire.Settings) -> Layout:
        seeded = settings.seed is not None
        cells = settings.kv_tokens or settings.context_length
        checkpointed = weights.recurrent or weights.window > 0
        # Dense attention pays for every busy conversation's cells, and its sums depend on where
        # the cells lie, so it does not suit a pool for many long conversations or a seed.
        crowded = cells > settings.context_length
        return cls(
            cells=cells,
            slots=_RECURRENT_SLOTS if weights.recurrent else _SLOTS,
            width=_GPU_WIDTH if weights.on_gpu else _CPU_WIDTH,
            checkpointed=checkpointed,
            compact=not (weights.on_gpu or checkpointed or crowded or seeded),
            seeded=seeded,
            gpu_layers=settings.gpu_layers if weights.on_gpu else 0,
        )

    def context(self, weights: llama.Weights, threads: int, full: bool = False) -> KVContext:
        """An offloading context starts small. With `full`, this is the one that it grows into."""
        shape = {"cells": self.cells, "sequences": self.slots, "width": self.width}
        if self.compact and not full:
            return OffloadingContext(weights, threads=threads, **shape)
        return KVContext(weights, threads=threads, dense=self.compact, **shape)


def prepare_chat(vocabulary: llama.Vocabulary, settings: wire.Settings) -> ChatFormat:
    from model_worker.prompt.chat_format import ChatFormat

    chat = ChatFormat(
        vocabulary,
        dialect=settings.dialect,
        template=settings.template,
        reasoning=settings.reasoning,
        stop=settings.stop,
    )
    _ = vocabulary.guidance  # It takes a while to build.
    return chat


def _progress(
    name: str, device: str, send: Callable[[wire.Report], None]
) -> Callable[[float], None]:
    """Reports at most once for each twentieth."""
    sent = set()

    def progress(fraction: float) -> None:
        if (twentieth := int(fraction * 20)) not in sent:
            sent.add(twentieth)
            send(Loading("load", name, fraction, device))

    return progress


def _identity(path: Path, layout: Layout) -> str:
    """All that a saved state depends on. The change time moves whenever the file is touched."""
    stats = [part.stat() for part in gguf_parts(path)]
    return repr((llama.build(), layout, [(s.st_ino, s.st_size, s.st_ctime_ns) for s in stats]))
