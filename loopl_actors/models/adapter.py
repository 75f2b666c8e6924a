"""Using any object that has `stream` as a model, whether that is sync or async."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Any, Literal

from msgspec.structs import replace

from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import Metadata, Usage
from loopl_actors.protocol.vision import text_only

# How many events of a sync stream may wait for an async reader.
READ_AHEAD = 64


def attributed(event: Any, model: Model) -> Any:
    """The event, with the model's `name` on its usage, unless that names a model already."""
    if isinstance(event, Metadata) and isinstance(usage := event.usage, Usage) and not usage.model:
        name = getattr(model, "name", "")
        return replace(event, usage=replace(usage, model=name if isinstance(name, str) else ""))
    return event


async def async_events(model: Model, request: ModelRequest) -> AsyncGenerator[Any, None]:
    """The events of a model of either kind. A sync one runs on a thread."""
    is_async = inspect.isasyncgenfunction(model.stream)
    stream = model.stream(request) if is_async else await asyncio.to_thread(model.stream, request)
    events = stream if isinstance(stream, AsyncIterator) else _from_thread(stream)
    try:
        async for event in events:
            yield attributed(event, model)
    finally:
        if hasattr(events, "aclose"):
            await events.aclose()


async def _from_thread(stream: Iterable[Any]) -> AsyncGenerator[Any, None]:
    """One thread reads a little ahead, since going to it for each event would cost far more."""
    loop, events, end = asyncio.get_running_loop(), asyncio.Queue[Any](), object()
    room, wanted = threading.Semaphore(READ_AHEAD), True

    def read() -> None:
        try:
            for event in stream:
                loop.call_soon_threadsafe(events.put_nowait, event)
                if not (room.acquire() and wanted):
                    break
        finally:
            if hasattr(stream, "close"):
                stream.close()

    def ended(done: asyncio.Future[Any]) -> None:
        if not done.cancelled():
            done.exception()  # Or asyncio would log an error that came after the reader had left.
        events.put_nowait(end)

    reading = loop.run_in_executor(None, contextvars.copy_context().run, read)
    reading.add_done_callback(ended)
    try:
        while (event := await events.get()) is not end:
            room.release()
            yield event
        await reading
    finally:
        wanted = False
        room.release()


class ModelAdapter:
    """Any object that has `stream`, with the defaults of `Model` for whatever else it lacks."""

    def __init__(self, model: Model) -> None:
        if isinstance(model, type) or not hasattr(model, "stream"):
            raise TypeError(f"{model!r} is not a model; pass one such as LocalModel(...)")
        self.model = model
        self.is_async = inspect.isasyncgenfunction(model.stream)
        self.prepares = getattr(type(model), "prepare", Model.prepare) is not Model.prepare
        # A test double promises this, so that its calls keep the ids that a script gives them.
        self.unique_call_ids: bool = getattr(model, "unique_call_ids", False)

    @property
    def context_length(self) -> int:
        """Read afresh, since a model may learn only as it loads that its context is shorter."""
        return getattr(self.model, "context_length", Model.context_length)

    @property
    def vision(self) -> bool:
        """Read afresh too, since a model may learn only from its server or its files."""
        return bool(getattr(self.model, "vision", False))

    @property
    def takes_hints(self) -> bool:
        """Whether it has a `prepare`. One that passes hints on says whether they are of use now."""
        return self.prepares and bool(getattr(self.model, "takes_hints", True))

    def suited(self, request: ModelRequest) -> ModelRequest:
        """The request, with notes for its images if the model cannot see. See `text_only`."""
        return request if self.vision else text_only(request)

    def call(self, method: Literal["open", "prepare", "forget", "close"], *args: object) -> Any:
        """Call one of the optional methods, if the model has it."""
        return getattr(self.model, method, lambda *args: None)(*args)
