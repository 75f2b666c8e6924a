"""The streaming parser for every dialect: splits a reply into reasoning, text and tool calls."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

from loopl_actors.protocol.schema import Schema
from loopl_actors.protocol.stream import StreamEvent
from model_worker.dialects.dialect import ARGS, FIELD, FIELDS, ID, INDEX, MARKER, NAME, Dialect
from model_worker.output.arguments import read_literal, read_tags
from model_worker.output.blocks import Blocks, Kind
from model_worker.output.scanner import Reading, Scanner

_NAME = re.compile(r"""[^\s"'<>(){}\[\],]*""")
_NAME_TO_COLON = re.compile(r"""[^\s"'<>(){}\[\],:]*""")
_HEADER_WORDS = re.compile(r"[\w .=/-]*")
_TAIL_PARTS = re.compile(rf"{MARKER.pattern}|{FIELD}|\w+|\S")
_FENCE = re.compile(r"^ *```", re.MULTILINE)

Goal = Literal["calls", "reply", "answer"]
"""What a grammar describes: calls; a whole structured reply; the part of one after reasoning."""


class Constraint(NamedTuple):
    """The text from `start` on has to follow the grammar for `goal`."""

    goal: Goal
    start: int


class ReplyStart(NamedTuple):
    """The state in which the prompt leaves the reply: in a think block, or partway through."""

    thinking: bool = False
    continuing: bool = False
    answer: str = ""
    """The text that is being continued."""


class _Code:
    """Follows the Markdown of an answer: the text `before`, then a scanner's from `start` on."""

    def __init__(self, start: int, before: str = "") -> None:
        self._read = start
        self._line = before
        self._fences = 0  # before that line

    def is_open(self, scanner: Scanner) -> bool:
        """Whether the scanner has stopped inside a fence or a code span."""
        unread, self._read = scanner.text[self._read : scanner.at], scanner.at
        lines, _, self._line = (self._line + unread).rpartition("\n")
        self._fences += len(_FENCE.findall(lines))
        fences = self._fences + bool(_FENCE.match(self._line))
        return fences % 2 == 1 or self._line.replace("```", "").count("`") % 2 == 1


class Parser:
    """Reads a reply as it is written, and sets `constraint` where a grammar should apply.

    It accepts more than the grammar does, since not every call is written under one. Without
    `tools`, nothing is a call. When `structured`, an answer is JSON and holds no markup. Otherwise
    a marker that is out of place is dropped, unless the answer quotes it as code. `controls` spell
    more such markers, which may be only a part of the dialect's tags.
    """

    def __init__(
        self,
        dialect: Dialect,
        tools: Mapping[str, Schema],
        stop: Sequence[str] = (),
        opening: ReplyStart = ReplyStart(),  # noqa: B008
        structured: bool = False,
        controls: Iterable[str] = (),
    ) -> None:
        self.thinking = opening.thinking
        self.stopped = False  # by a stop sequence
        self.constraint: Constraint | None = None
        self.scanner = Scanner()
        self.blocks = Blocks(verbatim=opening.continuing)
        self._dialect = dialect
        self._tools = tools
        self._openers = dialect.openers if tools else ()
        self._stop = tuple(sorted(filter(None, stop), key=len))
        self._silent = _longest_first(dialect.silent)
        think = filter(MARKER.search, dialect.think)
        self._strays = _longest_first({*dialect.markers, *think, *controls})
        self._needles = (*self._openers, *self._stop, *self._silent, *self._strays)
        self._code = _Code(0, opening.answer)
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
        after_markup = self.scanner.text.rstrip().endswith((*self._silent, *self._strays))
        self.blocks.end(keep_space=not after_markup)
        return self.blocks.drain()

    def _reply(self, continuing: bool) -> Reading[None]:
        if self.thinking:
            yield from self._reasoning()
        elif continuing:
            yield from self._prose("text")
        elif self._structured:
            self.constraint = Constraint("reply", 0)
        while not self.stopped and (yield from self.scanner.peek()):
            if not (yield from self._markup()):
                yield from self._prose("text")

    def _markup(self) -> Reading[bool]:
        """Read what has a meaning only where an answer would begin, if that comes next."""
        scanner, dialect = self.scanner, self._dialect
        if self._tools and (yield from scanner.sees(dialect.first_openers)):
            return (yield from self._calls(committed=True))
        if dialect.before_answer and (yield from scanner.accept(dialect.before_answer)):
            return True
        if (yield from scanner.peek()).isspace():
            scanner.at += 1
            return True
        if (yield from scanner.accept(dialect.think[0], loose=True)):
            yield from self._reasoning()
            return True
        committed = bool((yield from scanner.sees(self._openers, loose=True)))
        if (committed or (dialect.bare and self._tools)) and (yield from self._calls(committed)):
            return True
        return bool(
            (yield from scanner.accept_any(self._silent, loose=True))
            or (yield from self._header())
            or (yield from scanner.accept_any(self._strays))
        )

    def _header(self) -> Reading[bool]:
        """Consume a header, whatever words and markers it holds, if a whole one comes next."""
        scanner, dialect = self.scanner, self._dialect
        start = scanner.at
        if dialect.header is None:
            return False
        opening, closing = dialect.header
        if (yield from scanner.accept_any((opening, *map(str.strip, dialect.first_openers)))):
            while True:
                yield from scanner.take(_HEADER_WORDS)
                # A model may begin to reason before it has ended the header.
                reasons = yield from scanner.sees(dialect.think[:1])
                if reasons or (yield from scanner.accept(closing)):
                    return True
                if not (yield from scanner.accept_any(self._strays)):
                    break
        scanner.at = start
        return False

    def _prose(self, kind: Kind) -> Reading[None]:
        """Read text, and calls within it, up to the end, a stop sequence or another part."""
        scanner, sink = self.scanner, partial(self.blocks.prose, kind)
        needles = () if self._structured and kind == "text" else self._needles
        while (yield from scanner.until(needles, sink)):
            opens = (yield from scanner.sees(self._openers)) and not self._code.is_open(scanner)
            if opens and (yield from self._calls(True)):
                continue
            if (yield from scanner.sees(self._stop)):
                self.stopped = True
                return
            silent = yield from scanner.sees(self._silent)
            if MARKER.search(silent):
                return
            if not self._code.is_open(scanner):
                # After a space, the opener is a word of the sentence and opens nothing.
                spaced = scanner.text.endswith(" ", 0, scanner.at)
                if silent or (not spaced and (yield from scanner.sees(self._dialect.think[:1]))):
                    return
                if (yield from self._header()) or (yield from scanner.accept_any(self._strays)):
                    continue
            sink(scanner.text[scanner.at])
            scanner.at += 1

    def _reasoning(self) -> Reading[None]:
        """Read a think block. A call in it is only text, unless the turn ends with it open."""
        scanner, sink = self.scanner, partial(self.blocks.prose, "reasoning")
        opener, closer = self._dialect.think
        # A model that goes straight to the markup of its answer has stopped reasoning too.
        ends = (closer, *filter(MARKER.search, [self._dialect.before_answer]))
        self.thinking, self.constraint = True, None
        yield from scanner.accept(opener, loose=True)
        while (found := (yield from scanner.until((*ends, *self._openers), sink))) not in ends:
            if not found:
                return
            start = scanner.at
            if (yield from self._head(self._dialect.before)):
                if not (yield from scanner.until(ends, len)) and not self._cut:
                    scanner.at, scanner.hit_end = start, False
                    return (yield from self._prose("reasoning"))
            else:
                scanner.at = start + len(found)
            sink(scanner.text[start : scanner.at])
        yield from scanner.accept(closer)
        self._code = _Code(scanner.at)
        self.blocks.end()
        self.thinking = False
        if self._structured:
            self.constraint = Constraint("answer", scanner.at)

    def _calls(self, committed: bool) -> Reading[bool]:
        """Read a run of calls. If there is none, consume nothing."""
        scanner, dialect = self.scanner, self._dialect
        constraint = self.constraint if self._structured else Constraint("calls", scanner.at)
        if committed:
            self.constraint = constraint
        scanner.hit_end = False
        head = yield from self._head(dialect.before)
        if not head:
            self.constraint = self.constraint if self._structured else None
            return committed and self._cut_short(announce=True)
        self.constraint = constraint
        while head:
            yield from self._call(*head)
            head = None if dialect.between is None else (yield from self._head(dialect.between))
        yield from self._tail(dialect.after)
        self._cut_short(announce=False)
        return True

    def _cut_short(self, announce: bool) -> bool:
        """Drop markup that the end of the stream left unfinished, so that it is no answer."""
        if not (self._cut and self.scanner.hit_end):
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
            for part in FIELDS.split(lead + head):
                if part in (NAME, ID, INDEX):
                    yield from scanner.skip_space()
                    word = yield from scanner.take(_NAME_TO_COLON if f"{part}:" in head else _NAME)
                    name = word if part == NAME else name
                    if not word:
                        break
                elif not (yield from scanner.accept(part, loose=True)):
                    break
            else:
                # With no markup at all, only a tool's name and a brace tell a call from words.
                if head.strip() != NAME or lead or (yield from self._opens_arguments(name)):
                    return name, tail
            scanner.at = start
        return None

    def _opens_arguments(self, name: str) -> Reading[bool]:
        brace = self._dialect.notation.braces[:1]
        return name in self._tools and bool((yield from self.scanner.sees(brace, loose=True)))

    def _call(self, name: str, tail: str) -> Reading[None]:
        self.blocks.call(name)
        schema, notation = self._tools.get(name, {}), self._dialect.notation
        scanner, emit = self.scanner, self.blocks.delta
        if notation.tagged:
            yield from read_tags(scanner, notation, schema, tail, emit, self._unconstrain)
        else:
            yield from read_literal(scanner, notation, emit)
        self.blocks.end()
        yield from self._tail(tail)

    def _tail(self, markup: str) -> Reading[None]:
        """Consume as much of some closing markup as the model wrote."""
        for part in _TAIL_PARTS.findall(markup):
            if part in (ID, INDEX):
                yield from self.scanner.take(_NAME)
            else:
                yield from self.scanner.accept(part, loose=True)

    def _unconstrain(self) -> None:
        self.constraint = None


def _longest_first(markup: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(markup, key=len, reverse=True))
