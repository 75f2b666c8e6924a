"""Reads a call's arguments in a dialect's notation, and streams them out as JSON."""

import json
import re
import sys
from collections.abc import Callable

import msgspec

from model_worker.dialects.notation import TAGS, Notation, has_escapes
from model_worker.scanner import Reading, Scanner, Sink
from model_worker.schema import Schema, parameter_types, type_of

_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_KEY = re.compile(r"[^:=<>(){}\[\],\n]*")
_TAG_KEY = re.compile(r"[^<>\n]*")
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


def read_arguments(
    scanner: Scanner, notation: Notation, schema: Schema, emit: Sink, strayed: Callable[[], None]
) -> Reading[None]:
    """Arguments that are malformed or cut off are emitted as far as they go, and not closed.

    `strayed` is called when we put up with something that the grammar reads differently.
    """
    if notation is TAGS:
        return _read_tags(scanner, schema, emit, strayed)
    return _read_literal(scanner, notation, emit)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _read_literal(scanner: Scanner, notation: Notation, emit: Sink) -> Reading[None]:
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


def _read_tags(
    scanner: Scanner, schema: Schema, emit: Sink, strayed: Callable[[], None]
) -> Reading[None]:
    emit("{")
    comma = ""
    while (yield from scanner.accept("<parameter=", loose=True)):
        key = (yield from scanner.take(_TAG_KEY)).strip()
        yield from scanner.accept(">")
        emit(f'{comma}"{_escaped(key)}": ')
        comma = ", "
        end = yield from _read_tag_value(scanner, parameter_types(schema, key), emit)
        if not end:
            return
        if end.endswith("</parameter>"):
            scanner.at += len(end)
        else:
            strayed()
    if not scanner.starved:
        emit("}")


def _read_tag_value(scanner: Scanner, types: set[str], emit: Sink) -> Reading[str]:
    """Returns the tag that ended the value, which need not be the one that closes it."""
    line = "\n" if (yield from scanner.accept("\n")) else ""
    ends = ("\n</parameter>", "</parameter>", f"{line}<parameter=", f"{line}</function>")
    if types == {"string"}:
        emit('"')
        end = yield from scanner.until(ends, lambda text: emit(_escaped(text)))
        emit('"' if end else "")
        return end
    parts: list[str] = []
    if "string" not in types:
        yield from _skip_literal(scanner, parts)
    end = yield from scanner.until(ends, parts.append)
    emit(_typed("".join(parts), types) if end else "".join(parts))
    return end


def _skip_literal(scanner: Scanner, parts: list[str]) -> Reading[None]:
    """Pass over an array or object, whose strings may hold closing tags."""
    if (yield from scanner.peek()) in ("[", "{"):
        yield from _read_literal(scanner, TAGS.inner.inner, parts.append)


def _typed(text: str, types: set[str]) -> str:
    """Unquoted text as JSON: what it reads as if the schema allows that, or else a string."""
    literal = _WORDS.get(text.strip(), text.strip())
    try:
        kind = type_of(msgspec.json.decode(literal))
    except (msgspec.DecodeError, RecursionError):
        kind = "string"
    fits = kind in types or (kind == "integer" and "number" in types) or "string" not in types
    return literal if fits and kind != "string" else f'"{_escaped(text)}"'
