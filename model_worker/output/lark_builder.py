"""Turns schemas into llguidance's Lark rules, in any notation.

llguidance's own `%json` holds keys to the schema's order, so a model that starts with a later key
could never write an earlier one. We use it only for strings and numbers with constraints.

Its lexer takes the longest match and never backs up. So punctuation is always one lexeme a
character, and a quoted string always one lexeme.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from llguidance import LLMatcher

from loopl_actors.protocol.schema import Schema
from model_worker.dialects.dialect import FIELD, MARKER
from model_worker.dialects.notation import Notation, has_escapes, quoted
from model_worker.output.schema import variants

_ATOMS = re.compile(rf'{MARKER.pattern}|"(?:\w+|\$NAME)"|{FIELD}|\w+|.', re.DOTALL)
_INSIDE = re.compile(rf"{FIELD}|\w+|.")
_ESCAPE = r"""["\\\/bfnrt]|u[0-9a-fA-F]{4}"""
_STRINGS = {
    '"': rf'/"(\\({_ESCAPE})|[^"\\\x00-\x1F])*"/',
    "'": rf"/'(\\({_ESCAPE}|'|x[0-9a-fA-F]{{2}}|U00[01][0-9a-fA-F]{{5}})|[^'\\])*'/",
}
_BARE_KEY = r"""/[^\s:=<>(){}\[\],"'][^:=<>(){}\[\],"'\n]*/"""
_ANYTHING = "/(?s:.*)/"
_NUMBERS = {
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?/",
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_CONSTRAINTS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
}
_TRACKED_KEYS = 64  # the bits in a rule's parameter


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(option or '""' for option in options)) + ")"


class LarkBuilder:
    """A grammar under construction. Methods return expressions and define what those need.

    `split` cuts markup into text and the ids of markers that llguidance matches only as tokens.
    """

    def __init__(self, split: Callable[[str], list[str | int]]) -> None:
        self._lines: list[str] = []
        self._pending: list[tuple[str, object, Schema, Notation]] = []
        self._split = cache(split)
        self._names: dict[object, str] = {}

    def source(self, start: str) -> str:
        """The finished grammar. Values wait until now, since references can chain very deep."""
        while self._pending:
            name, schema, root, notation = self._pending.pop()
            options = (self._variant(option, root, notation) for option in variants(schema, root))
            self._lines.append(f"{name}: {either(options)}")
        return "\n".join([f"start: {start}", *self._lines])

    def define(self, body: str, prefix: str = "r", options: str = "") -> str:
        """Name an expression. An upper-case prefix makes it a single lexeme."""
        key = (body, prefix, options)
        if key not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def atoms(self, markup: str) -> list[str]:
        """Markup as lexemes and marker tokens."""
        atoms = []
        for piece in self._split(markup):
            if isinstance(piece, int):
                atoms.append(f"<[{piece}]>")
                continue
            for atom in _ATOMS.findall(piece):
                inside = _INSIDE.findall(atom) if MARKER.fullmatch(atom) else [atom]
                atoms += map(_literal, inside)
        return atoms

    def markup(self, markup: str) -> str:
        return " ".join(self.atoms(markup))

    def value(self, schema: object, root: Schema, notation: Notation) -> str:
        """Any value of `schema`, whose references point into `root`."""
        text = json.dumps(schema)
        key = (text, id(root) if '"$ref"' in text else None, notation)
        if key not in self._names:
            self._names[key] = f"r{len(self._names)}"
            self._pending.append((self._names[key], schema, root, notation))
        return self._names[key]

    def arguments(self, schema: Schema, notation: Notation) -> str:
        objects = [option for option in variants(schema, schema) if option["type"] == "object"]
        # Empty `properties` here mean that there are no arguments; further in, that any will do.
        closed = ({"additionalProperties": "properties" not in o} | o for o in objects or [{}])
        return self.define(either(self._variant(option, schema, notation) for option in closed))

    def _variant(self, schema: Schema, root: Schema, notation: Notation) -> str:
        kind = schema.get("type", "object")
        if "enum" in schema:
            return self._listed(kind, schema["enum"], notation)
        if kind == "object":
            return self._object(schema, root, notation)
        if kind == "array":
            return self._array(schema, root, notation)
        if kind in ("boolean", "null"):
            return self._listed(kind, [True, False] if kind == "boolean" else [None], notation)
        if kind != "string":
            return _constrained(schema) or self.define(_NUMBERS[kind], "T")
        constrained = _constrained(schema) if notation.quotes == ('"',) else None
        return constrained or either(map(self._string, notation.quotes))

    def _listed(self, kind: str, values: list[Any], notation: Notation) -> str:
        if kind == "string":
            return either(self._one_of(values, quote) for quote in notation.quotes)
        if kind in ("object", "array"):
            return either(self._variant(_exactly(value), {}, notation) for value in values)
        if kind in ("boolean", "null"):
            return either(json.dumps(word) for value in values for word in notation.words(value))
        return self._one_of(map(json.dumps, values), "")

    def _one_of(self, texts: Iterable[str], quote: str) -> str:
        if has_escapes(quote):
            return self.define(either(json.dumps(quoted(text, quote)) for text in texts), "T")
        texts = list(texts)
        inside = ""
        if any(texts):
            lexeme = self.define(either(json.dumps(text) for text in texts if text), "T")
            inside = lexeme if all(texts) else f"{lexeme}?"
        return f"{self.markup(quote)} {inside} {self.markup(quote)}".strip()

    def _string(self, quote: str) -> str:
        if has_escapes(quote):
            return self.define(_STRINGS[quote], "T")
        return f"{self.markup(quote)} {self._through(quote)}"

    def _through(self, end: str) -> str:
        """Any text, up to and including `end`."""
        ended = f"{_ANYTHING} {_literal(end)}"
        first, *rest = self._split(end)
        if isinstance(first, int):
            text = self.define(f"/(?s:.+)/ & ~({ended} {_ANYTHING})", "T")
            return f"{text}? {self.markup(end)}"
        if not rest:
            return self.define(ended, options="[lazy]")
        text = self.define(f"{_ANYTHING} {_literal(first)}", "T")
        return f"{text} {self.markup(end.removeprefix(first))}"

    def _array(self, schema: Schema, root: Schema, notation: Notation) -> str:
        first, rest = schema.get("prefixItems", []), schema.get("items")
        if isinstance(rest, list):
            first, rest = rest, schema.get("additionalItems")
        least, most = max(schema.get("minItems", 0), 0), schema.get("maxItems")
        if rest is False:
            most = len(first) if most is None else min(most, len(first))
        if most is not None and most < least:
            most = None
        if most == 0:
            return self.markup("[]")
        comma = self.markup(notation.comma)
        items = [self.value(item, root, notation.inner) for item in (first or [rest])[:most]]
        body = ""
        if most is None or most > len(items):
            counts = f"{max(least - len(items), 0)},{'' if most is None else most - len(items)}"
            body = f"({comma} {self.value(rest, root, notation.inner)}){{{counts}}}"
        for index, item in reversed(list(enumerate(items))):
            group = self.define(f"{comma if index else ''} {item} {body}")
            body = group if index < least else f"{group}?"
        return f'"[" {body} "]"'

    def _object(self, schema: Schema, root: Schema, notation: Notation) -> str:
        """Members in any order, each at most once, with every required one present."""
        declared = schema.get("properties", {})
        required = list(dict.fromkeys(k for k in schema.get("required", []) if isinstance(k, str)))
        keys = required + [k for k in declared if k not in required and declared[k] is not False]
        members = [
            self._member(
                either(self._one_of([key], quote) for quote in notation.key_quotes),
                declared.get(key),
                root,
                notation,
            )
            for key in keys
        ]
        tracked, free = members[:_TRACKED_KEYS], members[_TRACKED_KEYS:]
        others = schema.get("additionalProperties", not declared)
        if others is not False or "patternProperties" in schema:
            others = {} if "patternProperties" in schema else others
            free.append(self._member(self._other_key(keys, notation), others, root, notation))
        body = self._any_order(tracked, min(len(required), _TRACKED_KEYS), free, notation)
        opening, closing = map(self.markup, notation.braces)
        return f"{opening} {body} {closing}".strip()

    def _any_order(self, once: list[str], needed: int, free: list[str], notation: Notation) -> str:
        """The first `needed` of `once` must come. The rule's parameter has a bit for each seen."""
        comma = self.markup(notation.comma)
        more = self.define(f"({comma} {either(free)})*") if free else ""
        rest = ""
        if once:
            rest = self._names[len(self._names)] = f"r{len(self._names)}"
            steps = [
                f"{comma} {member} {more} {rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, member in enumerate(once)
            ]
            done = f'"" %if is_ones([0:{needed}])' if needed else '""'
            self._lines.append(f"{rest}::_ : " + "\n  | ".join([done, *steps]))
        starts = [f"{member} {more} {rest}::{1 << bit:#x}" for bit, member in enumerate(once)]
        if free:
            starts.append(f"{either(free)} {more} {rest and rest + '::0x0'}")
        return either(starts if needed else [*starts, ""])

    def _other_key(self, keys: list[str], notation: Notation) -> str:
        """Any key but the declared ones, which would escape their own schemas this way."""
        options = []
        for quote in notation.key_quotes:
            taken = either(json.dumps(quoted(key, quote)) for key in keys)
            pattern = _STRINGS.get(quote, _BARE_KEY)
            options.append(self.define(f"{pattern} & ~{taken}" if keys else pattern, "T"))
        return either(options)

    def _member(self, key: str, schema: object, root: Schema, notation: Notation) -> str:
        if notation.tagged:
            return self._tagged_member(key, schema, root, notation)
        before, colon, after = map(self.markup, notation.member)
        value = self.value(schema, root, notation.inner)
        return self.define(f"{before} {key} {colon} {value} {after}")

    def _tagged_member(self, key: str, schema: object, root: Schema, notation: Notation) -> str:
        """A free string is any text up to its closing tag, which covers every other value too."""
        before, _, after = notation.member
        groups: dict[str, list[Schema]] = {}
        for option in variants(schema, root):
            groups.setdefault(notation.colon(option["type"]), []).append(option)
        values = []
        for colon, options in groups.items():
            if any(option["type"] == "string" and "enum" not in option for option in options):
                closer = after.strip()
                value = f"{self._through(closer)} {self.markup(after.partition(closer)[2])}"
            else:
                value = (
                    f"{self.value({'anyOf': options}, root, notation.inner)} {self.markup(after)}"
                )
            values.append(f"{self.markup(colon)} {value}")
        return self.define(f"{self.markup(before)} {key} {either(values)}")


def _constrained(schema: Schema) -> str | None:
    """A string or number under as many of its constraints as llguidance can express."""
    options = {"type": schema["type"], "x-guidance": {"whitespace_flexible": False}}
    kept: Schema = {}
    for keyword in _CONSTRAINTS[schema["type"]]:
        if keyword in schema:
            trial = kept | {keyword: schema[keyword]}
            if not LLMatcher.validate_grammar(f"start: %json {json.dumps(options | trial)}"):
                kept = trial
    return f"%json {json.dumps(options | kept)}" if kept else None


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    members = {key: {"const": item} for key, item in value.items()}
    return {"properties": members, "required": list(value), "additionalProperties": False}
