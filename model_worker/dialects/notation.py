"""How values are spelled. The grammar, the reader and the writer all work from these tables."""

from __future__ import annotations

import json
from typing import Any

import msgspec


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

    @property
    def inner(self) -> Notation:
        """The notation of the values inside an object or array."""
        return self.nested or self

    def words(self, value: bool | None) -> tuple[str, ...]:
        return self.null if value is None else self.true if value else self.false

    def write(self, value: Any) -> str:
        if isinstance(value, dict):
            before, colon, after = self.member
            members = (
                before + quoted(key, self.key_quotes[0]) + colon + self.inner.write(item) + after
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

_PYTHON_VALUES = Notation(
    key_quotes=('"', "'"),
    quotes=("'", '"'),
    true=("True", "true"),
    false=("False", "false"),
    null=("None", "null"),
)
PYTHON = Notation(braces=("(", ")"), member=("", "=", ""), key_quotes=("",), nested=_PYTHON_VALUES)

GEMMA = Notation(
    comma=",", member=("", ":", ""), key_quotes=("",), quotes=('<|"|>',), null=("null", "None")
)

TAGS = Notation(
    braces=("", ""),
    comma="",
    member=("<parameter=", ">\n", "\n</parameter>\n"),
    key_quotes=("",),
    nested=msgspec.structs.replace(_PYTHON_VALUES, key_quotes=('"',), quotes=("",), nested=JSON),
)
