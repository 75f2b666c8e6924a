"""Turns a parser's findings into well-formed block events."""

from typing import Literal

from loopl_actors.protocol.stream import (
    ContentBlockDelta,
    ContentBlockStart,
    ContentBlockStop,
    StreamEvent,
)

Kind = Literal["text", "reasoning", "tool_use"]


class Blocks:
    """White space next to markup belongs to the markup, so it is left out of the blocks."""

    def __init__(self, verbatim: bool) -> None:
        self._events: list[StreamEvent] = []
        self._open: Kind | None = None
        self._space = ""
        self._verbatim = verbatim  # the first block continues an earlier one

    def prose(self, kind: Kind, text: str) -> None:
        if self._open != kind:
            if not self._verbatim:
                text = text.lstrip()
            if not text:
                return
            self.end()
            self._events.append(ContentBlockStart(kind))
            self._open = kind
        if body := text.rstrip():
            self.delta(self._space + body)
            self._space = ""
        self._space += text[len(body) :]

    def call(self, name: str) -> None:
        self.end()
        self._events.append(ContentBlockStart("tool_use", name))
        self._open = "tool_use"

    def delta(self, text: str) -> None:
        if self._events and isinstance(last := self._events[-1], ContentBlockDelta):
            self._events[-1] = ContentBlockDelta(last.delta + text)
        elif text:
            self._events.append(ContentBlockDelta(text))

    def end(self, keep_space: bool = False) -> None:
        if self._open:
            self.delta(self._space if keep_space else "")
            self._events.append(ContentBlockStop())
        self._open, self._space, self._verbatim = None, "", False

    def drain(self) -> list[StreamEvent]:
        events, self._events = self._events, []
        return events
