"""How values are spelled. The grammar, the reader and the writer all work from these tables."""

from __future__ import annotations

import json
from typing import Any

import msgspec
from msgspec.structs import replace

from model_worker.output.schema import type_of


class Notation(msgspec.Struct, frozen=True):
    """The defaults describe JSON. Of several spellings, we write the first and accept all."""

    braces: tuple[str, str] = ("{", "}")
    comma: str = ", "
    member: tuple[str, str, str] = ("", ": ", "")  # before the key, after it, after the value
    key_quotes: tuple[str, ...] = ('"',)
    quotes: tuple[str, ...] = ('"',)
    true: tuple[str, ...] = ("true",)
    false: tuple[str, ...] = ("false",)
    null: tuple[str, ...] = ("null",)
    nested: Notation | None = None

    tagged: bool = False
    """A member's value has no quotes, and runs to the markup that follows it."""
    typed_colons: tuple[tuple[str, str], ...] = ()
    """What stands between key and value, for each type, where that names the type."""
    verbatim: tuple[str, str] | None = None
    """What may enclose a tagged string without being part of it, as CDATA does."""

    def colon(self, kind: str) -> str:
        return dict(self.typed_colons).get(kind, self.member[1])

    @property
    def inner(self) -> Notation:
        """The notation of the values inside an object or array."""
        return self.nested or self

    @property
    def markup(self) -> tuple[str, ...]:
        """The delimiters that may hold special tokens, at every depth."""
        own = (*self.member, *self.quotes, *dict(self.typed_colons).values(), self.comma)
        return (*own, *(self.verbatim or ()), *(self.nested.markup if self.nested else ()))

    def words(self, value: bool | None) -> tuple[str, ...]:
        return self.null if value is None else self.true if value else self.false

    def write(self, value: Any) -> str:
        if isinstance(value, dict):
            before, _, after = self.member
            members = (
                f"{before}{quoted(key, self.key_quotes[0])}{self.colon(type_of(item))}"
                f"{self.inner.write(item)}{after}"
                for key, item in value.items()
            )
            return self.braces[0] + self.comma.join(members) + self.braces[1]
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.inner.write, value)) + "]"
        if isinstance(value, str):
            return quoted(value, self.quotes[0])
        if value is None or isinstance(value, bool):
            return self.words(value)[0]
        return json.dumps(value)


def has_escapes(quote: str) -> bool:
    """Whether a backslash is special between these quotes. Between markers, text is verbatim."""
    return quote in ('"', "'")


def quoted(text: str, quote: str) -> str:
    if has_escapes(quote):
        parts = (json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"'))
        text = '"'.join(parts).replace(quote, "\\" + quote)
    return quote + text + quote


JSON = Notation()
COMPACT_JSON = Notation(comma=",", member=("", ":", ""))

PYTHON_VALUES = Notation(
    key_quotes=('"', "'"),
    quotes=("'", '"'),
    true=("True", "true"),
    false=("False", "false"),
    null=("None", "null"),
)
PYTHON = Notation(braces=("(", ")"), member=("", "=", ""), key_quotes=("",), nested=PYTHON_VALUES)

GEMMA = Notation(
    comma=",", member=("", ":", ""), key_quotes=("",), quotes=('<|"|>',), null=("null", "None")
)


def tags(member: tuple[str, str, str], comma: str, inner: Notation) -> Notation:
    """Arguments that each stand in `member`'s markup, with arrays and objects as in `inner`."""
    values = replace(PYTHON_VALUES, key_quotes=inner.key_quotes, quotes=("",), nested=inner)
    return Notation(
        braces=("", ""), comma=comma, member=member, key_quotes=("",), nested=values, tagged=True
    )
