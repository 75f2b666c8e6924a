"""Derives how calls are written from a template's samples, whose names and values we chose."""

import re
from typing import Any

from msgspec.structs import replace

from model_worker.dialects.derive_prose import TAG, parts, with_prose
from model_worker.dialects.dialect import ARGS, FIELDS, ID, INDEX, MARKER, NAME, Dialect
from model_worker.dialects.families import FAMILIAR, HERMES
from model_worker.dialects.notation import (
    COMPACT_JSON,
    GEMMA,
    JSON,
    PYTHON,
    PYTHON_VALUES,
    Notation,
    tags,
)
from model_worker.dialects.samples import (
    ANSWER,
    CALL_IDS,
    Samples,
    shared_end,
    shared_start,
)
from model_worker.output.schema import type_of
from model_worker.prompt.template_caps import call_entry, result_entry, tool_entry, turn

_TOOL = "Ztool"
_STRINGS = {"Zkeya": "Zvaluea", "Zkeyb": "Zvalueb"}
_OTHER_TYPES: tuple[Any, ...] = (7, 0.5, True, None, ["Zitem"], {"Zitem": 7})
_LITERALS = (
    *(JSON, COMPACT_JSON, GEMMA, PYTHON),
    replace(PYTHON, nested=replace(PYTHON_VALUES, quotes=('"', "'"))),
)
_ID_MEMBER = re.compile(rf', ?"\w+": ?"\$ID"|"\w+": ?"\$ID", ?|(?<=\$NAME)(?:{MARKER.pattern})\$ID')


class UnknownFormatError(Exception):
    """Says what is wrong with the template's calls, as the end of a sentence about it."""


def derive(samples: Samples) -> Dialect:
    """The dialect that the template's calls seem to be in. Raises `UnknownFormatError`."""
    dialect = with_prose(HERMES, samples)
    lead, one = _split_lead(samples.calls([(_TOOL, _STRINGS)]), dialect)
    if _TOOL not in one:
        raise UnknownFormatError("does not write a call's name within the model's turn")
    notation = next((n for n in _LITERALS if n.write(_STRINGS) in one), None) or _tags(samples, one)
    two = _split_lead(samples.calls([(_TOOL, _STRINGS)] * 2), dialect)[1]
    dialect = _with_forms(replace(dialect, notation=notation, lead=lead), one, two)
    # Whatever parts text from the calls that follow it is no part of that text.
    _, shown, rest = samples.calls([(_TOOL, _STRINGS)], ANSWER).partition(ANSWER)
    gap = rest.removesuffix(one) if rest.endswith(one) else ""
    dialect = replace(
        _with_openers(dialect),
        silent=tuple(dict.fromkeys([*dialect.silent, *parts(gap)])),
        preamble_is_reasoning=not shown,
        plain_schemas=_rewrites_schemas(samples),
        bridge=None if _takes_text_after_results(samples) else "(interrupted)",
    )
    return replace(dialect, name=_name(dialect), signs=())


def _split_lead(sample: str, dialect: Dialect) -> tuple[str, str]:
    """What stands between any reasoning and the calls, and the calls."""
    opener, closer = dialect.think
    if sample.lstrip().startswith((opener, closer)):
        sample = sample.partition(closer)[2] or sample.lstrip().removeprefix(opener)
        sample = sample.removeprefix(dialect.after_think)
    skipped = "|".join([r"\s", *map(re.escape, dialect.silent)])
    calls = re.sub(rf"\A(?:{skipped})+", "", sample)
    return sample.removesuffix(calls), calls


def _tags(samples: Samples, one: str) -> Notation:
    """The notation of a call in which each argument has markup of its own."""
    words = [word for member in _STRINGS.items() for word in member]
    found = re.fullmatch("(.*)" + "(.+?)".join(words) + "(.*)", one, re.DOTALL)
    joint = found and re.fullmatch(rf"(\s*{TAG.pattern})(\s*)(\S.*)", found[3], re.DOTALL)
    if not found or not joint or not found[1].endswith(joint[3]) or found[2] != found[4]:
        raise UnknownFormatError("writes arguments in no notation that we can read")
    colon, (after, space, before) = found[2], joint.groups()
    # A call with no arguments tells white space between them from white space after each.
    empty = found[1].removesuffix(before) + found[5].removeprefix(after + space)
    if found[5].startswith(after + space) and samples.calls([(_TOOL, {})]).endswith(empty):
        after, space = after + space, ""

    def member(value: Any) -> str:
        return samples.calls([(_TOOL, {"Zkey": value})]).partition("Zkey")[2].partition(after)[0]

    written = {type_of(value): member(value) for value in _OTHER_TYPES}
    notation = tags(
        (before, colon, after), space, PYTHON_VALUES if "['" in written["array"] else JSON
    )
    typed = {kind: text[: text.rfind(colon[-1]) + 1] for kind, text in written.items()}
    opening, _, closing = member("Z<\nZ").removeprefix(colon).partition("Z<\nZ")
    return replace(
        notation,
        typed_colons=tuple((kind, text) for kind, text in typed.items() if text not in ("", colon)),
        verbatim=(opening, closing) if opening and closing else None,
    )


def _with_forms(dialect: Dialect, one: str, two: str) -> Dialect:
    """Tell what each call has from what stands before, between and after them."""

    def with_fields(sample: str) -> str:
        sample = sample.replace(dialect.notation.write(_STRINGS), ARGS).replace(_TOOL, NAME)
        return re.sub("|".join(CALL_IDS), ID, sample)

    one, two = with_fields(one), with_fields(two)
    first_index = 0
    # A lone digit that the next call has one higher is a count of the calls.
    if (digit := re.search(r'(?<=[":])[01]\b', one)) and str(int(digit[0]) + 1) in two:
        first_index = int(digit[0])
        one, two = (re.sub(r'(?<=[":])[012]\b', INDEX, sample) for sample in (one, two))
    start, *middle, end = FIELDS.split(one)
    core, stripped = "".join(middle), end.rstrip()
    if core.count(ARGS) != 1 or NAME in core.partition(ARGS)[2]:
        raise UnknownFormatError("does not write a call's name and then its arguments")
    before, form, between, after = "", start + core + stripped, None, ""
    if two.count(core) == 2:
        joint = two.split(core)[1]
        tail = shared_start(joint, stripped).rstrip()
        head = shared_end(joint.removeprefix(tail), start).lstrip()
        before, after = start.removesuffix(head), stripped.removeprefix(tail)
        form, between = head + core + tail, joint.removeprefix(tail).removesuffix(head)
    # The grammar must never leave a model that has written white space no way but another call.
    spaces = (end.removeprefix(stripped), between or "")
    return replace(
        dialect,
        forms=tuple(dict.fromkeys((form, _ID_MEMBER.sub("", form)))),
        before=before,
        between=between,
        after=after,
        first_index=first_index,
        trail="" if after or between is None else max(filter(str.isspace, spaces), default=""),
    )


def _with_openers(dialect: Dialect) -> Dialect:
    """Find the text that begins a call and nothing else. With none, calls are bare."""
    opener = _opener(dialect.before + dialect.forms[0])
    others = (dialect.think[0], dialect.before_answer.strip(), *dialect.silent)
    if not opener or any(other.startswith(opener) for other in others):
        return replace(dialect, openers=(), bare=True)
    dialect = replace(dialect, openers=(opener,))
    # Models are known to leave out the outer of two tags that stand before the name.
    inner = re.fullmatch(rf"{TAG.pattern}\s*(<\w+=\$NAME.*)", dialect.forms[0], re.DOTALL)
    if inner and not dialect.before:
        return replace(
            dialect, forms=(*dialect.forms, inner[1]), openers=(opener, _opener(inner[1]))
        )
    return dialect


def _opener(markup: str) -> str:
    """A tag loses its ">", which a vocabulary with no such marker joins to what comes next."""
    literal = FIELDS.split(markup)[0]
    if tag := TAG.match(literal):
        return tag[0].removesuffix(">")
    return re.split(r'["{\n]', literal)[0]


def _name(dialect: Dialect) -> str:
    markup = dialect.before + dialect.forms[0]
    for name, familiar in FAMILIAR.items():
        if "".join(markup.split()).startswith(familiar):
            return name
    kind = "JSON" if dialect.notation in (JSON, COMPACT_JSON) else "literals"
    tag = re.search(rf"{TAG.pattern}|<\w+|\w+\[", FIELDS.sub(" ", markup))
    return ("tags" if dialect.notation.tagged else kind) + (f" after {tag[0]}" if tag else "")


def _rewrites_schemas(samples: Samples) -> bool:
    """Whether the template would lose, or fail on, a parameter whose type is a union."""
    unions = {"a": {"anyOf": [{"type": "string"}]}, "b": {"type": ["integer", "null"]}}
    tool = tool_entry("f", "d", {"type": "object", "properties": unions})
    return samples.caps.tools and "anyOf" not in samples.template.attempt(
        [turn("user", "u")], [tool]
    )


def _takes_text_after_results(samples: Samples) -> bool:
    call = call_entry("f", {}, CALL_IDS[0])
    reply = turn("assistant", samples.caps.no_text, tool_calls=[call])
    turns = [turn("user", "u"), reply, result_entry(call, "r"), turn("user", ANSWER)]
    return ANSWER in samples.template.attempt(turns)
