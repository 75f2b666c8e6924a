"""Builds llguidance grammars from a dialect's call formats and the tools' schemas."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLParserLimits

from loopl_actors.protocol.schema import Schema
from model_worker.dialects.dialect import ARGS, ID, INDEX, NAME, Dialect
from model_worker.dialects.notation import JSON
from model_worker.llama import Vocabulary
from model_worker.output.lark_builder import LarkBuilder, either
from model_worker.output.parser import Goal

# Roomy enough for thousands of tools. Verbose errors would quote the reply.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=500_000,
    initial_lexer_fuel=20_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


@dataclass
class Grammar:
    """The grammars for one set of tools and one output schema, each compiled on first use."""

    vocabulary: Vocabulary
    dialect: Dialect
    tools: Mapping[str, Schema]
    output: Schema | None
    _compiled: dict[Goal, LLMatcher] = field(default_factory=dict)

    def matcher(self, goal: Goal, written: str) -> LLMatcher | None:
        """A new matcher that has read `written`, or `None` if the grammar does not allow that."""
        if goal not in self._compiled:
            self._compiled[goal] = self._compile(goal)
        matcher = self._compiled[goal].deep_copy()
        tokens = self.spell(written)
        fits = not matcher.is_error() and matcher.try_consume_tokens(tokens) == len(tokens)
        return matcher if fits else None

    def spell(self, markup: str) -> list[int]:
        """Some tokens that spell `markup`, with markers as single tokens."""
        greedy = self.vocabulary.guidance.greedy_tokenize
        pieces = self._split(markup)
        return [
            t for piece in pieces for t in ([piece] if isinstance(piece, int) else greedy(piece))
        ]

    def _split(self, markup: str) -> list[str | int]:
        """Text, and the ids of the markers in it that llguidance matches only as tokens."""
        markers, is_special = self.vocabulary.markers, self.vocabulary.guidance.is_special_token
        found = [s for s, token in markers.items() if s and s in markup and is_special(token)]
        pattern = "|".join(map(re.escape, sorted(found, key=len, reverse=True))) or "(?!)"
        pieces = filter(None, re.split(f"({pattern})", markup))
        return [markers[piece] if piece in found else piece for piece in pieces]

    def _compile(self, goal: Goal) -> LLMatcher:
        """A schema that llguidance refuses is replaced by any object. The others are kept."""
        matcher = self._build(goal, self.tools, self.output)
        if not matcher.is_error():
            return matcher
        tools = {
            name: {} if self._build("calls", {name: schema}, None).is_error() else schema
            for name, schema in self.tools.items()
        }
        matcher = self._build(goal, tools, self.output)
        return self._build(goal, tools, {}) if matcher.is_error() else matcher

    def _build(self, goal: Goal, tools: Mapping[str, Schema], output: Schema | None) -> LLMatcher:
        lark, dialect = LarkBuilder(self._split), self.dialect
        options = [self._calls(lark, tools)] if tools else []
        if goal != "calls":
            options = [_optional(lark, dialect.lead) + calls for calls in options]
            answer = lark.value(output, output or {}, JSON)
            options.append(f"{_optional(lark, dialect.before_answer)} {answer}")
        opener = dialect.think[0]
        if goal == "reply" and any(marker in opener for marker in self.vocabulary.markers):
            space = dialect.lead if dialect.lead.isspace() else ""
            options.append(rf"{_optional(lark, space)}{lark.markup(opener)} /(?s:.+)/")
        lead = either([lark.markup(dialect.after_think), ""]) if goal == "answer" else ""
        source = lark.source(f"{lead} {either(options)}")
        return LLMatcher(self.vocabulary.guidance, source, log_level=0, limits=_LIMITS)

    def _calls(self, lark: LarkBuilder, tools: Mapping[str, Schema]) -> str:
        dialect = self.dialect
        arguments = {name: lark.arguments(tools[name], dialect.notation) for name in tools}
        call = lark.define(either(_form(lark, form, arguments) for form in dialect.forms))
        more = "" if dialect.between is None else f"({lark.markup(dialect.between)} {call})*"
        after = lark.markup(dialect.after) + "".join(_optional(lark, c) for c in dialect.trail)
        return f"{lark.markup(dialect.before)} {call} {more} {after}"


def _optional(lark: LarkBuilder, markup: str) -> str:
    return markup and f"({lark.markup(markup)})? "


def _form(lark: LarkBuilder, form: str, arguments: Mapping[str, str]) -> str:
    """One form of call, for any tool. Only the part from the name to the arguments is repeated."""
    call_id = lark.define("/[a-zA-Z0-9]{9}/", "T")
    fields = {json.dumps(ID): call_id, json.dumps(INDEX): "/[0-9]{1,5}/"}
    atoms = [fields.get(atom, atom) for atom in lark.atoms(form)]
    first = next(index for index, atom in enumerate(atoms) if NAME in atom)
    last = atoms.index(json.dumps(ARGS))
    named = " ".join(atoms[first:last])
    tools = either(
        f"{named.replace(NAME, json.dumps(name)[1:-1])} {rule}" for name, rule in arguments.items()
    )
    return " ".join([*atoms[:first], lark.define(tools), *atoms[last + 1 :]])
