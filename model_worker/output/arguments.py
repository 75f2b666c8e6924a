"""Reads a call's arguments in a dialect's notation, and streams them out as JSON.

Arguments that are malformed or cut off are emitted as far as they go, and not closed.
"""

import json
import re
import sys
from collections.abc import Callable

import msgspec

from loopl_actors.protocol.schema import TYPES, Schema
from model_worker.dialects.dialect import MARKER
from model_worker.dialects.notation import Notation, has_escapes
from model_worker.output.scanner import Reading, Scanner, Sink
from model_worker.output.schema import parameter_types, type_of

_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_KEY = re.compile(r"[^:=<>(){}\[\],\n]*")
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_literal(scanner: Scanner, notation: Notation, emit: Sink) -> Reading[None]:
    quotes = (*notation.inner.quotes, '"', "'")
    closers: list[str] = []
    last = ""
    while True:
        yield from scanner.skip_space()
        character = yield from scanner.peek()
        if quote := (yield from scanner.accept_any(quotes)):
            yield from _read_string(scanner, quote, emit)
        elif character and character in "{[(" + ("}]),:=" if closers else ""):
            scanner.at += 1
            emit(_punctuation(character, closers))
        else:
            is_key = closers[-1:] == ["}"] and last in "{(,"
            word = yield from scanner.take(_KEY if is_key else _WORD)
            if not word:
                return
            emit(f'"{_escaped(word.strip())}"' if is_key else _WORDS.get(word, word))
        if not closers:
            return
        last = character


def _punctuation(character: str, closers: list[str]) -> str:
    """Parentheses are an object when they hold the arguments, and an array further in."""
    if character in "{[(":
        is_object = character == "{" or (character == "(" and not closers)
        closers.append("}" if is_object else "]")
        return "{" if is_object else "["
    if character in "}])":
        return closers.pop()
    return ", " if character == "," else ": "


def _read_string(scanner: Scanner, quote: str, emit: Sink) -> Reading[None]:
    emit('"')
    ends = (quote, "\\") if has_escapes(quote) else (quote,)
    while end := (yield from scanner.until(ends, lambda text: emit(_escaped(text)))):
        scanner.at += len(end)
        if end == quote:
            emit('"')
            return
        emit((yield from _read_escape(scanner)))


def _read_escape(scanner: Scanner) -> Reading[str]:
    """What follows a backslash, as JSON. As in Python, an unknown escape keeps its backslash."""
    start = scanner.at
    letter = yield from scanner.peek()
    scanner.at += len(letter)
    if letter == "'":
        return letter
    if letter in '"\\/bfnrt':
        return "\\" + letter
    digits, wanted = "", _HEX_DIGITS.get(letter, 0)
    while len(digits) < wanted and re.match("[0-9a-fA-F]", digit := (yield from scanner.peek())):
        digits += digit
        scanner.at += 1
    if wanted and len(digits) == wanted and int(digits, 16) <= sys.maxunicode:
        return json.dumps(chr(int(digits, 16)))[1:-1]
    scanner.at = start
    return "\\\\"


def read_tags(
    scanner: Scanner,
    notation: Notation,
    schema: Schema,
    tail: str,
    emit: Sink,
    unconstrain: Callable[[], None],
) -> Reading[None]:
    """`tail` follows the arguments. `unconstrain` is called where the grammar would differ."""
    before, colon, after = notation.member
    closers: tuple[str, ...] = (after.rstrip(), after.strip())
    colons = dict.fromkeys(notation.colon(kind).rstrip() for kind in TYPES)
    line = colon.removeprefix(colon.rstrip())
    emit("{")
    comma = ""
    while (yield from scanner.accept(before, loose=True)):
        parts: list[str] = []
        yield from scanner.until((colon[0], "<", ">", "\n"), parts.append)
        key, types = "".join(parts).strip(), set(TYPES)
        if written := (yield from scanner.accept_any(colons, loose=True)):
            types = {kind for kind in TYPES if notation.colon(kind).rstrip() == written}
        emit(f'{comma}"{_escaped(key)}": ')
        comma, ends = ", ", closers
        if line:  # Where tags have lines of their own, the next one shows a closer to be missing.
            lead = line if (yield from scanner.accept(line)) else ""
            ends += tuple(lead + tag for tag in (before, *MARKER.findall(tail)[:1]))
        types = parameter_types(schema, key) & types or types
        end = yield from _read_tag_value(scanner, notation, types, ends, emit)
        if not end:
            return
        if end in closers:
            scanner.at += len(end)
        else:
            unconstrain()
    if not scanner.hit_end:
        emit("}")


def _read_tag_value(
    scanner: Scanner, notation: Notation, types: set[str], ends: tuple[str, ...], emit: Sink
) -> Reading[str]:
    """Returns the one of `ends` that ended the value."""
    enclosed = notation.verbatim and (yield from scanner.accept(notation.verbatim[0]))
    if enclosed or types == {"string"}:
        closing = notation.verbatim[1] if notation.verbatim and enclosed else ""
        emit('"')
        ends = tuple(closing + end for end in ends)
        if end := (yield from scanner.until(ends, lambda text: emit(_escaped(text)))):
            emit('"')
            scanner.at += len(closing)
        return end.removeprefix(closing)
    parts: list[str] = []
    # The strings of an array or object may hold closing tags.
    if "string" not in types and (yield from scanner.sees("[{")):
        yield from read_literal(scanner, notation.inner.inner, parts.append)
    end = yield from scanner.until(ends, parts.append)
    emit(_typed("".join(parts), types) if end else "".join(parts))
    return end


def _typed(text: str, types: set[str]) -> str:
    """Unquoted text as JSON: what it reads as if the schema allows that, or else a string."""
    literal = _WORDS.get(text.strip(), text.strip())
    try:
        kind = type_of(msgspec.json.decode(literal))
    except (msgspec.DecodeError, RecursionError):
        kind = "string"
    fits = kind in types or (kind == "integer" and "number" in types) or "string" not in types
    return literal if fits and kind != "string" else f'"{_escaped(text)}"'
