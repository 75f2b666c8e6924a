"""Filters a reply's events, dropping repeated tool calls and ending the reply at the first."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress

from loopl_actors.protocol.content import ToolUse
from loopl_actors.protocol.stream import (
    ContentBlockDelta,
    ContentBlockStart,
    ContentBlockStop,
    StreamEvent,
)


class CallFilter:
    """Drops a call that repeats an earlier one of the same reply, and is then `done`.

    A call after the first is therefore held back until it is whole. A model that does want a call
    twice makes it again after the result. With `one_call`, it is `done` after the first.
    """

    def __init__(self, one_call: bool) -> None:
        self.done = False
        self.called = False
        self.calls_only = False
        self.text = ""
        self._one_call = one_call
        self._barred: Collection[str] = ()
        self._calls: list[tuple[str, object]] = []
        self._block = ContentBlockStart("text")
        self._arguments: list[str] = []
        self._held: list[StreamEvent] = []

    def take(self, events: list[StreamEvent]) -> list[StreamEvent]:
        return [passed for event in events if not self.done for passed in self._take(event)]

    def pass_only_calls(self, earlier: Iterable[ToolUse], barred: Collection[str]) -> None:
        """From now on drop reasoning. Be `done` at text, an `earlier` call or a `barred` tool."""
        self.calls_only = True
        self._barred = barred
        self._calls += [(use.name, use.arguments) for use in earlier]

    def _take(self, event: StreamEvent) -> list[StreamEvent]:
        if isinstance(event, ContentBlockStart):
            self._block = event
        if self._block.kind == "tool_use" and self._block.name not in self._barred:
            return self._call(event)
        if self.calls_only:
            self.done = self._block.kind != "reasoning"
            return []
        if self._block.kind == "text" and isinstance(event, ContentBlockDelta):
            self.text += event.delta
        return [event]

    def _call(self, event: StreamEvent) -> list[StreamEvent]:
        self._held.append(event)
        if isinstance(event, ContentBlockDelta):
            self._arguments.append(event.delta)
        if isinstance(event, ContentBlockStop):
            call, self._arguments = (self._block.name, _value("".join(self._arguments))), []
            repeated = call in self._calls
            self._calls.append(call)
            self.done = repeated or self._one_call
            if repeated:
                return []
        elif self._calls:
            return []
        self.called = True
        held, self._held = self._held, []
        return held


def _value(arguments: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(arguments)
    return arguments
