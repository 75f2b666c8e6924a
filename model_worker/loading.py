"""From a GGUF and settings to an engine that is ready to serve."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from loopl_actors.protocol import wire
from loopl_actors.protocol.stream import Loading
from model_worker import llama
from model_worker.cache import Cache
from model_worker.disk import Disk
from model_worker.engine import Engine
from model_worker.sampling import Sampling
from model_worker.scheduler import Scheduler
from model_worker.threads import default_threads

if TYPE_CHECKING:
    from model_worker.chat import Chat

# A batch is the unit of cancelling and of taking turns: as narrow as is still efficient.
_CPU_WIDTH, _GPU_WIDTH = 64, 512
# A recurrent model sets aside a whole state, tens of megabytes, for each sequence.
_SLOTS, _RECURRENT_SLOTS = 64, 16


def load(path: Path, settings: wire.Settings, send: Callable[[wire.Report], None]) -> Engine:
    """Raises `ModelUnavailableError`."""
    progress = _progress(path.name, send)
    progress(0.0)
    vocabulary = llama.Vocabulary.from_file(path)
    with ThreadPoolExecutor(1) as pool:
        preparing = pool.submit(_chat, vocabulary, settings)
        weights = llama.Weights(path, settings.gpu_layers, progress)
        context_length = min(settings.context_length, weights.trained_context or 2**31)
        capacity = settings.kv_tokens or settings.context_length
        slots = _RECURRENT_SLOTS if weights.recurrent else _SLOTS
        width = _GPU_WIDTH if weights.on_gpu else _CPU_WIDTH
        threads = settings.threads or default_threads()
        context = llama.Context(
            weights, cells=max(capacity, width), sequences=slots, width=width, threads=threads
        )
        chat = preparing.result()
    sampling = Sampling.choose(settings, vocabulary.metadata)
    seeded = settings.seed is not None and sampling.temperature > 0
    disk = Disk(context, _identity(path, settings, seeded), settings.state_bytes)
    checkpointed = weights.recurrent or weights.window > 0
    cache = Cache(context, disk, capacity=capacity, slots=slots, checkpointed=checkpointed)
    return Engine(
        context=context,
        cache=cache,
        scheduler=Scheduler(cache, width=width, concurrency=slots // 2, aligned=seeded),
        vocabulary=vocabulary,
        chat=chat,
        settings=settings,
        sampling=sampling,
        context_length=context_length,
        # A recurrent state cannot take back a wrong draft, and draft widths depend on timing.
        drafting=not weights.recurrent and not seeded,
        send=send,
    )


def _chat(vocabulary: llama.Vocabulary, settings: wire.Settings) -> Chat:
    """Runs while the weights load, which leaves the interpreter and a core free."""
    from model_worker.chat import Chat

    chat = Chat(
        vocabulary,
        dialect=settings.dialect,
        template=settings.template,
        reasoning=settings.reasoning,
        stop=settings.stop,
    )
    vocabulary.guidance()
    return chat


def _progress(name: str, send: Callable[[wire.Report], None]) -> Callable[[float], None]:
    """Reports at most once for each twentieth."""
    sent = set()

    def progress(fraction: float) -> None:
        if (twentieth := int(fraction * 20)) not in sent:
            sent.add(twentieth)
            send(Loading("load", name, fraction))

    return progress


def _identity(path: Path, settings: wire.Settings, seeded: bool) -> str:
    """All that a saved state depends on. The change time moves whenever the file is touched."""
    stat = path.stat()
    file = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    cache = (settings.context_length, settings.kv_tokens, settings.gpu_layers, seeded)
    return repr((llama.build(), file, cache))
