"""The one streaming parser: a reply's text in, blocks of reasoning, text and calls out."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

from loopl_actors.protocol.stream import StreamEvent
from model_worker.arguments import read_arguments
from model_worker.blocks import Blocks, Kind
from model_worker.dialects.dialect import ARGS, HOLES, ID, MARKER, NAME, Dialect
from model_worker.scanner import Reading, Scanner
from model_worker.schema import Schema

_NAME = re.compile(r"""[^\s"'<>(){}\[\],]*""")
_TAIL_PARTS = re.compile(rf"{MARKER.pattern}|\$ID|\w+|\S")

Goal = Literal["calls", "reply", "answer"]
"""What a grammar describes: calls; a whole structured reply; the part of one after reasoning."""


class Hold(NamedTuple):
    """The text from `start` on has to follow the grammar for `goal`."""

    goal: Goal
    start: int


class Opening(NamedTuple):
    """Where the prompt leaves the model."""

    thinking: bool = False
    continuing: bool = False


class Parser:
    """Accepts more than the grammar does, since not every call is written under one.

    Without `tools`, nothing is a call. When `structured`, an answer is JSON and holds no markup.
    """

    def __init__(
        self,
        dialect: Dialect,
        tools: Mapping[str, Schema],
        stop: Sequence[str] = (),
        opening: Opening = Opening(),  # noqa: B008
        structured: bool = False,
    ) -> None:
        self.thinking = opening.thinking
        self.stopped = False  # by a stop sequence
        self.hold: Hold | None = None
        self.scanner = Scanner()
        self.blocks = Blocks(verbatim=opening.continuing)
        self._dialect = dialect
        self._tools = tools
        self._openers = dialect.openers if tools else ()
        self._stop = tuple(filter(None, stop))
        self._structured = structured
        self._cut = False
        self._reading = self._reply(opening.continuing)
        next(self._reading)

    def feed(self, text: str) -> list[StreamEvent]:
        self.scanner.text += text
        next(self._reading, None)
        return self.blocks.drain()

    def close(self, cut: bool) -> list[StreamEvent]:
        """Flush what was held back. `cut` says that the model had not ended its turn."""
        self.scanner.ended, self._cut = True, cut
        next(self._reading, None)
        self.blocks.end(keep_space=True)
        return self.blocks.drain()

    def _reply(self, continuing: bool) -> Reading[None]:
        if self.thinking:
            yield from self._reasoning()
        elif continuing:
            yield from self._prose("text")
        elif self._structured:
            self.hold = Hold("reply", 0)
        while not self.stopped and (yield from self.scanner.peek()):
            if not (yield from self._markup()):
                yield from self._prose("text")

    def _markup(self) -> Reading[bool]:
        """Read what has a meaning only where an answer would begin, if that comes next."""
        scanner, dialect = self.scanner, self._dialect
        start = scanner.at
        if self._tools and (yield from scanner.accept_any(dialect.first_openers)):
            scanner.at = start
            return (yield from self._calls(committed=True))
        if (yield from scanner.peek()).isspace():
            scanner.at += 1
            return True
        if (yield from scanner.accept(dialect.think[0])):
            yield from self._reasoning()
            return True
        if (yield from scanner.accept_any(dialect.silent)):
            return True
        if self._tools and (yield from scanner.accept_any(self._openers)):
            scanner.at = start
            return (yield from self._calls(committed=True))
        return bool(self._tools) and dialect.bare and (yield from self._calls(committed=False))

    def _prose(self, kind: Kind) -> Reading[None]:
        """Read text, and calls within it, up to the end, a stop sequence or silent markup."""
        scanner, sink = self.scanner, partial(self.blocks.prose, kind)
        plain = self._structured and kind == "text"
        needles = () if plain else (*self._openers, *self._dialect.silent, *self._stop)
        while (found := (yield from scanner.until(needles, sink))) in self._openers:
            if not (yield from self._calls(committed=True)):
                sink(found)
                scanner.at += len(found)
        self.stopped = found in self._stop

    def _reasoning(self) -> Reading[None]:
        """A call in here is a draft, unless the turn ends with the block still open."""
        scanner, sink = self.scanner, partial(self.blocks.prose, "reasoning")
        opener, closer = self._dialect.think
        self.thinking, self.hold = True, None
        yield from scanner.accept(opener, loose=True)
        while (found := (yield from scanner.until((closer, *self._openers), sink))) != closer:
            if not found:
                return
            start = scanner.at
            if (yield from self._head(self._dialect.before)):
                if not (yield from scanner.until((closer,), len)) and not self._cut:
                    scanner.at, scanner.starved = start, False
                    return (yield from self._prose("reasoning"))
            else:
                scanner.at = start + len(found)
            sink(scanner.text[start : scanner.at])
        scanner.at += len(closer)
        self.blocks.end()
        self.thinking = False
        if self._structured:
            self.hold = Hold("answer", scanner.at)

    def _calls(self, committed: bool) -> Reading[bool]:
        """Read a run of calls. If there is none, consume nothing."""
        scanner, dialect = self.scanner, self._dialect
        hold = self.hold if self._structured else Hold("calls", scanner.at)
        if committed:
            self.hold = hold
        scanner.starved = False
        head = yield from self._head(dialect.before)
        if not head:
            self.hold = self.hold if self._structured else None
            return committed and self._cut_short(announce=True)
        self.hold = hold
        while head:
            yield from self._call(*head)
            head = None if dialect.between is None else (yield from self._head(dialect.between))
        yield from self._tail(dialect.after)
        self._cut_short(announce=False)
        return True

    def _cut_short(self, announce: bool) -> bool:
        """Drop markup that the end of the stream left unfinished, so that it is no answer."""
        if not (self._cut and self.scanner.starved):
            return False
        if announce:
            names = _NAME.findall(self.scanner.text, self.scanner.at)
            self.blocks.call(next((name for name in names if name in self._tools), ""))
        self.scanner.at = len(self.scanner.text)
        return True

    def _head(self, lead: str) -> Reading[tuple[str, str] | None]:
        """Read `lead` and a form up to its arguments. Returns the name and the form's rest."""
        scanner = self.scanner
        start = scanner.at
        for form in self._dialect.forms:
            head, tail = form.split(ARGS)
            name = ""
            for part in HOLES.split(lead + head):
                if part in (NAME, ID):
                    yield from scanner.skip_space()
                    word = yield from scanner.take(_NAME)
                    name = word if part == NAME else name
                    if not word:
                        break
                elif not (yield from scanner.accept(part, loose=True)):
                    break
            else:
                return name, tail
            scanner.at = start
        return None

    def _call(self, name: str, tail: str) -> Reading[None]:
        self.blocks.call(name)
        schema, notation = self._tools.get(name, {}), self._dialect.notation
        yield from read_arguments(self.scanner, notation, schema, self.blocks.delta, self._release)
        self.blocks.end()
        yield from self._tail(tail)

    def _tail(self, markup: str) -> Reading[None]:
        """Consume as much of some closing markup as the model wrote."""
        for part in _TAIL_PARTS.findall(markup):
            if part == ID:
                yield from self.scanner.take(_NAME)
            else:
                yield from self.scanner.accept(part, loose=True)

    def _release(self) -> None:
        self.hold = None
