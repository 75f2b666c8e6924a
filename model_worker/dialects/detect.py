"""Chooses a model's dialect, and checks it against the calls that its template writes."""

import json
from collections.abc import Sequence

from loopl_actors.protocol.errors import ModelUnavailableError
from loopl_actors.protocol.stream import ContentBlockDelta, ContentBlockStart
from model_worker.dialects.derive_calls import UnknownFormatError, derive
from model_worker.dialects.derive_prose import with_prose
from model_worker.dialects.dialect import Dialect
from model_worker.dialects.families import CALLS_ONLY, COMPLETE, DIALECTS, FAMILIAR, GENERIC
from model_worker.dialects.samples import Call, Samples, schema_of
from model_worker.llama import Vocabulary
from model_worker.output.grammar import Grammar
from model_worker.output.parser import Parser
from model_worker.prompt.template import Template

_TRIAL: tuple[Call, ...] = (
    ("first", {"a": "x < y", "b": -7, "c": True, "d": ["x", 0.5], "e": {"f": None}}),
    ("second", {}),
)


def known_dialect(source: str, name: str | None) -> Dialect | None:
    """The hand-written dialect of this name, or else the one whose `signs` the template has."""
    if not name:
        return _by_signs(source, COMPLETE)
    names = sorted({*FAMILIAR, *(dialect.name for dialect in DIALECTS)})
    if _plain(name) not in names:
        raise ModelUnavailableError(f"unknown dialect {name!r}; choose one of {', '.join(names)}")
    return next((dialect for dialect in DIALECTS if dialect.name == _plain(name)), None)


def detect_dialect(
    template: Template, vocabulary: Vocabulary, entry: Dialect | None, name: str | None
) -> tuple[Dialect, str | None]:
    """The dialect, and why it is `generic` if that was not asked for."""
    if entry in COMPLETE and (name or entry.template):
        return entry, None
    ends = (vocabulary.detokenize([token]) for token in vocabulary.eog)
    samples = Samples(template, ends)
    if entry and name:
        return with_prose(entry, samples), None
    try:
        dialect, reason = _native(samples, vocabulary, entry), None
    except UnknownFormatError as error:
        dialect, reason = with_prose(GENERIC, samples), f"the chat template {error}"
    if name and dialect.name != _plain(name):
        raise ModelUnavailableError(
            f"the chat template does not write {_plain(name)} calls; "
            "leave `dialect` out, or give a `template` that does"
        )
    return dialect, reason


def _native(samples: Samples, vocabulary: Vocabulary, entry: Dialect | None) -> Dialect:
    if not samples.caps.calls:
        if entry:
            return entry
        if described := _by_signs(samples.template.source, CALLS_ONLY):
            return with_prose(described, samples)
        raise UnknownFormatError("does not write tool calls")
    if entry and not _fault(entry, samples, vocabulary):
        return entry
    dialect = derive(samples)
    if fault := _fault(dialect, samples, vocabulary):
        raise UnknownFormatError(fault)
    return dialect


def _fault(dialect: Dialect, samples: Samples, vocabulary: Vocabulary) -> str | None:
    """What goes wrong when a model writes calls just as its template does."""
    tools = {name: schema_of(arguments) for name, arguments in _TRIAL}
    grammar = Grammar(vocabulary, dialect, tools, None)
    for calls in [_TRIAL[:1], _TRIAL[1:] if dialect.between is None else _TRIAL]:
        text, parser = samples.calls(calls), Parser(dialect, tools)
        if _read(parser, text) != list(calls) or parser.constraint is None:
            return "writes calls that do not parse back"
        held = text[parser.constraint.start :]
        matcher = grammar.matcher("calls", held if dialect.trail else held.rstrip())
        if matcher is None:
            return "writes calls that do not fit the grammar"
        if not matcher.is_accepting():
            return "writes calls after which the turn cannot end"
    return None


def _read(parser: Parser, text: str) -> list[Call] | None:
    """The calls in a reply, unless it has anything else."""
    blocks: list[list[str]] = []
    for event in [*parser.feed(text), *parser.close(cut=False)]:
        if isinstance(event, ContentBlockStart):
            blocks.append([event.name or ""])
        elif isinstance(event, ContentBlockDelta):
            blocks[-1].append(event.delta)
    try:
        return [(name, json.loads("".join(deltas))) for name, *deltas in blocks]
    except ValueError:
        return None


def _by_signs(source: str, dialects: Sequence[Dialect]) -> Dialect | None:
    text = source.replace('\\"', '"')
    return next((d for d in dialects if all(sign in text for sign in d.signs)), None)


def _plain(name: str) -> str:
    return name.strip().lower()
