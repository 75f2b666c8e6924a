"""A llama.cpp model that runs in a process of its own."""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Self

import msgspec

from loopl_actors.log import log
from loopl_actors.models.local.worker import Answer, Listener, Worker, is_last
from loopl_actors.protocol import wire
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    LooplError,
    ModelCrashedError,
    ModelUnavailableError,
    NoVisionError,
    RequestRejectedError,
)
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import Loading, StreamEvent
from loopl_actors.protocol.vision import images_in

_ERRORS = {
    "unavailable": ModelUnavailableError,
    "overflow": ContextWindowOverflowError,
    "no_vision": NoVisionError,
    "crashed": ModelCrashedError,
}
# Far more than any text needs. A larger request is refused without being tokenised.
_BYTES_PER_TOKEN = 256


class LocalModel(Model):
    """A GGUF model, served by a worker process that many conversations and agents can share.

    `source` is a `.gguf` file, a weights folder, `org/repo` or `org/repo:QUANT`; docs/models.md
    describes the other settings. The constructor starts nothing, and raises `ValueError` for a
    bad setting. Use the model as a context manager to keep it loaded between agents.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | None = None,
        *,
        context_length: int = 8192,
        kv_tokens: int | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repeat_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        reasoning: bool | int | None = None,
        dialect: str | None = None,
        template: str | None = None,
        projector: str | os.PathLike[str] | bool = True,
        max_image_tokens: int | None = None,
        threads: int | None = None,
        gpu_layers: int | None = None,
        state_bytes: int = 4 * 2**30,
        silence_timeout: float = 120.0,
        idle_timeout: float | None = None,
    ) -> None:
        given = {**locals(), "source": _anchor(source), "projector": _anchor(projector)}
        given["stop"] = (stop,) if isinstance(stop, str) else stop
        try:
            self.settings = msgspec.convert(given, wire.Settings)
        except msgspec.ValidationError as error:
            raise ValueError(f"bad LocalModel setting: {str(error).replace('$.', '')}") from None
        if kv_tokens is not None and kv_tokens < context_length:
            raise ValueError(
                f"kv_tokens ({kv_tokens}) must be at least context_length ({context_length})"
            )
        self.context_length = context_length
        # Only the worker can tell whether there is a projector, so until then there may be.
        self.vision = projector is not False
        self._ids = itertools.count()
        self._path: str | None = None
        # The hints that hold an agent's system prompt and tools, which each new worker is given.
        self._prefixes: deque[bytes] = deque(maxlen=wire.MAX_PREFIXES)
        self._begin_unused()
        _models.add(self)

    def _begin_unused(self) -> None:
        self._lock = threading.RLock()
        self._worker: Worker | None = None
        self._users = 0
        self._closed = False

    @property
    def pid(self) -> int | None:
        """The worker's process id, or None when there is no worker."""
        worker = self._worker
        return worker.pid if worker and worker.serving else None

    @property
    def name(self) -> str:
        """What to call the model in a trace. A path is cut to its last part."""
        source = self.settings.source or self._path or "default"
        return os.path.basename(source) if os.path.isabs(source) else source

    def stats(self) -> wire.Stats:
        """The totals of the latest worker, as of its last step. Never blocks."""
        return self._worker.stats if self._worker else wire.Stats()

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def open(self) -> None:
        """Start loading in the background. A failure is raised by the next request."""
        with self._lock, suppress(ModelCrashedError):
            self._users += 1
            self._closed = False
            self._running()

    def close(self) -> None:
        """Undo one `open`. The last ends the worker, and blocks while it saves state."""
        with self._lock:
            self._users = max(0, self._users - 1)
            self._closed = not self._users
            worker = self._worker if self._closed else None
        if worker:
            worker.close()

    async def stream(self, request: ModelRequest) -> AsyncGenerator[StreamEvent | Loading, None]:
        """Generate a reply, on any event loop. Cancelling the task or `aclose` abandons it.

        Raises `ModelUnavailableError`, `ContextWindowOverflowError` or `ModelCrashedError`.
        """
        import asyncio

        loop = asyncio.get_running_loop()
        answers: asyncio.Queue[Answer] = asyncio.Queue()

        def listener(answer: Answer) -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(answers.put_nowait, answer)

        id = next(self._ids)
        worker = self._ask(wire.Generate(id, self._encode(request)), listener)
        try:
            while True:
                match answer := await answers.get():
                    case Loading():
                        yield answer
                    case wire.Events():
                        for event in answer.events:
                            yield event
                    case wire.Failed(int(), "unavailable"):
                        raise RequestRejectedError(answer.message)
                    case wire.Failed():
                        raise _ERRORS[answer.kind](answer.message)
                if is_last(answer):
                    return
        finally:
            worker.cancel(id)

    def prepare(self, request: ModelRequest) -> None:
        """Have the worker read this much of a prompt when it has nothing else to do."""
        # Whatever is wrong with a hint, the request that follows it will say.
        with suppress(LooplError, UnicodeEncodeError):
            frame = wire.encode(wire.Prepare(self._encode(request)))
            with self._lock:
                self._running().tell(frame)
                if not request.messages and frame not in self._prefixes:
                    self._prefixes.append(frame)

    def forget(self, conversation: str, store: str | None) -> None:
        """Drop the conversation from the worker. Its saved state is the store's to erase."""
        if worker := self._worker:
            worker.forget(wire.Forget(next(self._ids), conversation, store))

    def pull(self, progress: Callable[[Loading], None] = lambda loading: None) -> Path:
        """Download and import the model without loading it, and return the GGUF's path.

        Blocks, and calls `progress` on this thread. Raises `ModelUnavailableError`.
        """
        pulled = self._ask_once(wire.Pull(0, self.settings.source), progress)
        assert isinstance(pulled, wire.Pulled)
        return Path(pulled.path)

    def inspect(
        self, request: ModelRequest, progress: Callable[[Loading], None] = lambda loading: None
    ) -> wire.Inspection:
        """Like `pull`, but return how the model would run and what it would read for `request`."""
        found = self._ask_once(wire.Inspect(0, self._pinned(), self._encode(request)), progress)
        assert isinstance(found, wire.Inspection)
        return found

    def load(self, progress: Callable[[Loading], None] = lambda loading: None) -> None:
        """Like `pull`, but return only when the model is ready. It stays so until `close`."""
        answers: SimpleQueue[Answer] = SimpleQueue()
        self._ask(wire.Ping(next(self._ids)), answers.put)
        _last(answers, progress)

    def _ask(self, command: wire.Generate | wire.Ping, listener: Listener) -> Worker:
        frame = wire.encode(command)
        while not (worker := self._running()).ask(command.id, frame, listener):
            pass  # It left between the two calls, so the next call starts another.
        return worker

    def _ask_once(
        self, command: wire.Pull | wire.Inspect, progress: Callable[[Loading], None]
    ) -> Answer:
        """Ask a worker that is started for this alone."""
        answers: SimpleQueue[Answer] = SimpleQueue()
        worker = Worker(self.settings)
        try:
            if not worker.ask(command.id, wire.encode(command), answers.put):
                raise ModelUnavailableError("the model worker ended as it started; try again")
            return _last(answers, progress)
        finally:
            worker.close()

    def _encode(self, request: ModelRequest) -> msgspec.Raw:
        data = msgspec.json.encode(request)
        images = sum(len(image.data or b"") for image in images_in(request.messages)) * 4 // 3
        if len(data) - images > self.context_length * _BYTES_PER_TOKEN:
            raise ContextWindowOverflowError(
                f"a request of {len(data)} bytes cannot fit {self.context_length} tokens; "
                "shorten it or raise context_length"
            )
        return msgspec.Raw(data)

    def _running(self) -> Worker:
        with self._lock:
            if self._closed:
                raise ModelUnavailableError("the model is closed; open it again to use it")
            if self._worker is None or not self._worker.serving:
                worker = Worker(
                    self.settings, after=self._worker, on_ready=self._loaded, on_crash=self._replace
                )
                worker.tell(wire.encode(wire.Load(self._pinned())))
                for frame in self._prefixes:
                    worker.tell(frame)
                self._worker = worker
            return self._worker

    def _pinned(self) -> wire.Settings:
        """A later worker loads the file that the last did: the default must not change midway."""
        if self.settings.source is None and self._path and os.path.exists(self._path):
            return msgspec.structs.replace(self.settings, source=self._path)
        return self.settings

    def _loaded(self, ready: wire.Ready) -> None:
        asked, trained = self.context_length, ready.context_length
        if trained < asked:
            log.warning("context_shortened", asked=asked, trained=trained)
        self._path, self.context_length = ready.path, ready.context_length
        self.vision = ready.vision

    def _replace(self) -> None:
        with suppress(ModelCrashedError, ModelUnavailableError):
            self._running()


def _after_fork() -> None:
    """A worker answers to threads of the parent, so a child starts its own when it needs one."""
    for model in _models:
        model._begin_unused()


_models = weakref.WeakSet[LocalModel]()
os.register_at_fork(after_in_child=_after_fork)


def _last(answers: SimpleQueue[Answer], progress: Callable[[Loading], None]) -> Answer:
    while isinstance(answer := answers.get(), Loading):
        progress(answer)
    if isinstance(answer, wire.Failed):
        raise ModelUnavailableError(answer.message)
    return answer


def _anchor(source: str | os.PathLike[str] | bool | None) -> object:
    """A path that still holds if the host changes directory before a worker starts."""
    if not isinstance(source, str | os.PathLike) or not source:
        return source
    path = os.path.expanduser(source)
    exists = any(map(os.path.exists, (path, path.rpartition(":")[0])))
    return os.path.abspath(path) if exists or isinstance(source, os.PathLike) else path
