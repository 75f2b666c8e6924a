"""Collects what the parser reads as stream events."""

from typing import Literal

from loopl_actors.protocol.stream import (
    BlockWriter,
    ContentBlockDelta,
    ContentBlockStart,
    StreamEvent,
)

Kind = Literal["text", "reasoning", "tool_use"]


class Blocks:
    """A buffer of block events. White space next to markup is left out of the blocks."""

    def __init__(self, verbatim: bool) -> None:
        self._events: list[StreamEvent] = []
        self._writer = BlockWriter()
        self._space = ""
        self._verbatim = verbatim  # the first block continues an earlier one

    def prose(self, kind: Kind, text: str) -> None:
        if self._writer.open != kind:
            if not self._verbatim:
                text = text.lstrip()
            if not text:
                return
            self._start(ContentBlockStart(kind))
        if body := text.rstrip():
            self.delta(self._space + body)
            self._space = ""
        self._space += text[len(body) :]

    def call(self, name: str) -> None:
        self._start(ContentBlockStart("tool_use", name))

    def delta(self, text: str) -> None:
        if self._events and isinstance(last := self._events[-1], ContentBlockDelta):
            self._events[-1] = ContentBlockDelta(last.delta + text)
        elif text:
            self._events.append(ContentBlockDelta(text))

    def end(self, keep_space: bool = False) -> None:
        self.delta(self._space if keep_space else "")
        self._events += self._writer.close()
        self._space, self._verbatim = "", False

    def drain(self) -> list[StreamEvent]:
        events, self._events = self._events, []
        return events

    def _start(self, start: ContentBlockStart) -> None:
        self.end()
        self._events += self._writer.enter(start.kind, start)
