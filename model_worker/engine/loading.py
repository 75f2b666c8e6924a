"""Loads a GGUF, and puts an engine together around it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from loopl_actors.protocol import wire
from loopl_actors.protocol.errors import ModelUnavailableError
from loopl_actors.protocol.stream import Loading
from model_worker import llama
from model_worker.engine.devices import describe_device
from model_worker.engine.drafter import Drafter
from model_worker.engine.engine import Engine
from model_worker.engine.idle_prefill import IdlePrefill
from model_worker.engine.machine import default_threads, memory_bytes
from model_worker.engine.sampling import Sampling
from model_worker.engine.scheduler import Scheduler, Widths
from model_worker.engine.sequence_builder import SequenceBuilder
from model_worker.kv.context import KVContext
from model_worker.kv.disk import DiskSnapshots
from model_worker.kv.offloading import OffloadingContext
from model_worker.kv.prefix_cache import PrefixCache
from model_worker.repacking import Repacker, find_matrices, knows_tensors
from model_worker.speculative.speculator import Speculator
from model_worker.weights import projectors
from model_worker.weights.files import gguf_parts

if TYPE_CHECKING:
    from model_worker.engine.vision import Vision
    from model_worker.prompt.chat_format import ChatFormat

# A batch is the unit of cancelling and of taking turns: as narrow as is still efficient.
_CPU_WIDTHS, _PLAIN_WIDTHS = Widths.all(64), Widths(256, 128, 64)
_GPU_WIDTHS = Widths(512, 512, 512, beside=64)
# A recurrent model sets aside a whole state, tens of megabytes, for each sequence.
_SLOTS, _RECURRENT_SLOTS = 64, 16
# Each draft token that it can take back costs as much again. They may add half the weights' size.
_MOST_ROLLBACK, _ROLLBACK_SHARE = 7, 0.5
_Q4_K_FILES = ("14", "15")  # llama_ftype, for Q4_K_S and Q4_K_M.

Alive = Callable[[], AbstractContextManager[object]]


def load(
    path: Path,
    settings: wire.Settings,
    send: Callable[[wire.Report], None],
    alive: Alive = nullcontext,
) -> Engine:
    """Raises `ModelUnavailableError`. `alive` is entered for slow work that sends nothing."""
    device = describe_device(settings.gpu_layers)
    progress = _progress(path.stem, device, send)
    progress(0.0)
    vocabulary = llama.Vocabulary.from_file(path)
    seeded, threads = settings.seed is not None, settings.threads or default_threads()
    with ThreadPoolExecutor(1) as pool:  # Loading leaves the interpreter and a core free.
        preparing = pool.submit(prepare_chat, vocabulary, settings)
        plain = suits_plain(path, vocabulary.metadata, settings)
        weights = llama.Weights(path, settings.gpu_layers, progress, plain=plain)
        repacker = Repacker(find_matrices(weights.visit_graph) if plain else [], threads)
        if seeded:  # Rounding must not depend on how long the worker has been idle.
            repacker.repack_all()
        vision = None
        try:
            vision = _vision(path, weights, settings, threads, alive)
        except ModelUnavailableError as error:
            if isinstance(settings.projector, str):
                raise
            send(Loading("load", path.stem, 1.0, device, f"{path.stem} reads only text: {error}."))
        layout = Layout.choose(weights, settings, vision)
        context = layout.context(weights, threads)
        chat = preparing.result()
    if chat.fallback_reason:
        warning = f"{path.stem} gets a generic prompt for tools, because {chat.fallback_reason}."
        send(Loading("load", path.stem, 1.0, device, warning))
    identity = _identity(weights.files.values(), layout)
    if vision:
        projector = _identity([vision.projector.path.stat()], layout)
        identity += f"{projector} {settings.max_image_tokens}"
    disk = DiskSnapshots(context, identity, settings.state_bytes)
    cache = PrefixCache(
        context, disk, capacity=layout.cells, slots=layout.slots, checkpointed=layout.checkpointed
    )
    scheduler = Scheduler(
        cache, layout.widths, concurrency=layout.slots // 2, aligned=seeded, dense=layout.compact
    )
    block = scheduler.width if seeded else 1
    builder = SequenceBuilder(
        chat, usable_context(weights, settings), layout.checkpointed, block, vision
    )
    # A saved prefix has the rounding of whatever shared its batches.
    prefix_owner = (lambda request: ("", None)) if seeded else disk.prefix_owner
    drafting = context.rollback or not weights.recurrent
    return Engine(
        name=path.stem,
        context=context,
        repacker=repacker,
        cache=cache,
        scheduler=scheduler,
        builder=builder,
        idle_prefill=IdlePrefill(builder, cache, scheduler, prefix_owner),
        drafter=Speculator(vocabulary, repeatable=seeded) if drafting else Drafter(),
        settings=settings,
        sampling=Sampling.choose(settings, vocabulary.metadata, chat.profile.temperature),
        # Steps are costed in processor time where that means anything: other load moves it less.
        clock=time.perf_counter if weights.on_gpu else time.process_time,
        send=send,
    )


def _vision(
    path: Path, weights: llama.Weights, settings: wire.Settings, threads: int, alive: Alive
) -> Vision | None:
    """A model with no projector does not even import what images need."""
    if not (found := projectors.find(path, settings.projector)):
        return None
    from model_worker.engine.vision import Vision
    from model_worker.mtmd import Projector

    with alive():
        return Vision(Projector(found, weights, threads, settings.max_image_tokens), alive)


def suits_plain(path: Path, metadata: Mapping[str, str], settings: wire.Settings) -> bool:
    """Whether to keep plain weights beside the repacked ones, as `repacking.py` describes.

    It is known to pay only here. A mixture of experts gives each matrix too few tokens.
    """
    experts = metadata.get(f"{metadata.get('general.architecture')}.expert_count", "0")
    return (
        (settings.gpu_layers == 0 or not llama.gpus())
        and all(map(llama.cpu_has, ("AVX512_VNNI", "REPACK")))
        and not llama.cpu_has("AMX_INT8")
        and metadata.get("general.file_type") in _Q4_K_FILES
        and experts == "0"
        and knows_tensors()
        and 3 * sum(part.stat().st_size for part in gguf_parts(path)) < memory_bytes()
    )


def suits_bf16() -> bool:
    """Dense attention is quicker in BF16 only where the processor multiplies that directly."""
    return llama.cpu_has("AVX512_BF16")


def usable_context(weights: llama.Weights, settings: wire.Settings) -> int:
    return min(settings.context_length, weights.trained_context or settings.context_length)


class Layout(NamedTuple):
    """The size and arrangement of the cache and of a batch."""

    cells: int
    slots: int
    widths: Widths
    checkpointed: bool
    compact: bool  # Idle cells are offloaded.
    bf16: bool
    rollback: int
    seeded: bool
    gpu_layers: int | None
    tile_width: int  # The batch that an image needs, if its tiles cannot be split.

    @classmethod
    def choose(
        cls, weights: llama.Weights, settings: wire.Settings, vision: Vision | None = None
    ) -> Layout:
        seeded = settings.seed is not None
        cells = settings.kv_tokens or settings.context_length
        checkpointed = weights.recurrent or weights.window > 0
        # Dense attention pays for every busy conversation's cells, and its sums depend on where
        # the cells lie, so it does not suit a pool for many long conversations or a seed.
        crowded = cells > settings.context_length
        # Offloading also needs each cell to have a position of its own.
        stacked = vision and vision.projector.mrope
        compact = not (weights.on_gpu or checkpointed or crowded or seeded or stacked)
        on_cpu = _PLAIN_WIDTHS if weights.plain and not seeded else _CPU_WIDTHS
        return cls(
            cells=cells,
            slots=_RECURRENT_SLOTS if weights.recurrent else _SLOTS,
            widths=_GPU_WIDTHS if weights.on_gpu else on_cpu,
            checkpointed=checkpointed,
            compact=compact,
            bf16=compact and suits_bf16(),
            rollback=_rollback(weights) if weights.recurrent else 0,
            seeded=seeded,
            gpu_layers=settings.gpu_layers if weights.on_gpu else 0,
            tile_width=vision.width if vision else 0,
        )

    def context(self, weights: llama.Weights, threads: int, full: bool = False) -> KVContext:
        """An offloading context starts small. With `full`, this is the one that it grows into."""
        return (OffloadingContext if self.compact and not full else KVContext)(
            weights,
            cells=self.cells,
            sequences=self.slots,
            width=max(self.widths.prompts, self.tile_width),
            threads=threads,
            dense=self.compact,
            bf16=self.bf16,
            rollback=self.rollback,
        )


def _rollback(weights: llama.Weights) -> int:
    states = _RECURRENT_SLOTS * weights.recurrent_state_bytes()
    return min(_MOST_ROLLBACK, int(weights.size * _ROLLBACK_SHARE / max(states, 1)))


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


def _identity(stats: Iterable[os.stat_result], layout: Layout) -> str:
    """All that a saved state depends on. The change time moves whenever the file is touched."""
    return repr((llama.build(), layout, [(s.st_ino, s.st_size, s.st_ctime_ns) for s in stats]))
