"""A model that says what it is told to."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from loopl_actors.protocol import stream
from loopl_actors.protocol.content import ReasoningBlock, TextBlock, ToolUse
from loopl_actors.protocol.model import Model, ModelRequest

# After this many, every call gets a new id, so that a long script does not fill the memory.
MAX_KEPT_IDS = 1000


class ScriptedModel(Model):
    """`script` is a list of turns, or a function from the request to a turn.

    A turn is a string, a `ToolUse`, an exception to raise, or a list or an iterator of those. The
    strings of an iterator stream as they come. A turn may also hold a `ReasoningBlock`, a
    `MessageStop` to set the stop reason, and a `Usage` or `Metadata` to report. `requests` keeps
    what a list script was asked. A call keeps its id, unless an earlier call has had it.
    """

    unique_call_ids = True
    vision = True

    def __init__(
        self, script: Iterable[Any] | Callable[[ModelRequest], Any], context_length: int = 8192
    ) -> None:
        if isinstance(script, str):
            raise TypeError(f"the script is a list of turns, such as [{script!r}]")
        self.context_length = context_length
        self.requests: list[ModelRequest] = []
        self._script = script if callable(script) else iter(script)
        self._ids: set[str] = set()
        self._lock = threading.Lock()

    def _play(self, turn: Any) -> Iterator[stream.StreamEvent]:
        for event in play(turn):
            if isinstance(event, stream.ContentBlockStart) and event.tool_use_id:
                with self._lock:
                    if event.tool_use_id in self._ids or len(self._ids) >= MAX_KEPT_IDS:
                        event = stream.ContentBlockStart("tool_use", event.name)
                    else:
                        self._ids.add(event.tool_use_id)
            yield event

    def stream(self, request: ModelRequest) -> Iterator[stream.StreamEvent]:
        if callable(self._script):
            return self._play(self._script(request))
        with self._lock:
            self.requests.append(request)
            for turn in self._script:
                return self._play(turn)
            raise IndexError(f"the script has no turn for model call {len(self.requests)}; add one")


def play(turn: Any) -> Iterator[stream.StreamEvent]:
    """The stream events of one turn."""
    stop, metadata, blocks = stream.MessageStop(), stream.Metadata(), stream.BlockWriter()
    yield stream.MessageStart()
    for part in turn if isinstance(turn, list | tuple | Iterator) else [turn]:
        if isinstance(part, stream.MessageStop):
            stop = part
        elif isinstance(part, stream.Usage | stream.Metadata):
            metadata = stream.Metadata(part) if isinstance(part, stream.Usage) else part
        else:
            start, text = _block(part)
            yield from blocks.enter(object() if start.kind == "tool_use" else start.kind, start)
            if start.kind == "tool_use" and stop.stop_reason == "end_turn":
                stop = stream.MessageStop("tool_use")
            yield stream.ContentBlockDelta(text)
    yield from blocks.close()
    yield stop
    yield metadata


def _block(part: Any) -> tuple[stream.ContentBlockStart, str]:
    match part:
        case str(text) | TextBlock(text):
            return stream.ContentBlockStart("text"), text
        case ReasoningBlock(text):
            return stream.ContentBlockStart("reasoning"), text
        case ToolUse(name, given, call_id):
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return stream.ContentBlockStart("tool_use", name, call_id), arguments
    if isinstance(part, BaseException) or (
        isinstance(part, type) and issubclass(part, BaseException)
    ):
        raise part
    raise TypeError(f"{part!r} cannot be in a turn; use a string, a ToolUse or an exception")
