"""The one grammar builder: a dialect's forms, filled in with the tools' schemas."""

import json
from collections.abc import Mapping

from llguidance import LLMatcher, LLParserLimits

from model_worker.dialects.dialect import ARGS, ID, MARKER, NAME, Dialect
from model_worker.dialects.notation import JSON
from model_worker.llama import Vocabulary
from model_worker.parser import Goal
from model_worker.rules import Rules, either
from model_worker.schema import Schema

# Roomy enough for thousands of tools. Verbose errors would quote the reply.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=500_000,
    initial_lexer_fuel=20_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)


class Grammar:
    """The grammars for one set of tools and one output schema, each compiled on first use."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        dialect: Dialect,
        tools: Mapping[str, Schema],
        output: Schema | None,
    ) -> None:
        self._vocabulary = vocabulary
        self._dialect = dialect
        self._tools = tools
        self._output = output
        self._compiled: dict[Goal, LLMatcher] = {}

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
        greedy = self._vocabulary.guidance.greedy_tokenize
        tokens, start = [], 0
        for found in MARKER.finditer(markup):
            if (token := self._special(found[0])) is not None:
                tokens += [*greedy(markup[start : found.start()]), token]
                start = found.end()
        return tokens + greedy(markup[start:])

    def _special(self, spelling: str) -> int | None:
        token = self._vocabulary.markers.get(spelling)
        is_special = token is not None and self._vocabulary.guidance.is_special_token(token)
        return token if is_special else None

    def _compile(self, goal: Goal) -> LLMatcher:
        """A schema that llguidance refuses gives way to any object, and spoils no other."""
        matcher = self._build(goal, self._tools, self._output)
        if not matcher.is_error():
            return matcher
        tools = {
            name: {} if self._build("calls", {name: schema}, None).is_error() else schema
            for name, schema in self._tools.items()
        }
        matcher = self._build(goal, tools, self._output)
        return self._build(goal, tools, {}) if matcher.is_error() else matcher

    def _build(self, goal: Goal, tools: Mapping[str, Schema], output: Schema | None) -> LLMatcher:
        rules, dialect = Rules(self._special), self._dialect
        options = [self._calls(rules, tools)] if tools else []
        if goal != "calls":
            answer = rules.value(output, output or {}, JSON)
            options.append(f"{rules.markup(dialect.before_answer)} {answer}")
        if goal == "reply" and dialect.think[0].startswith(tuple(self._vocabulary.markers)):
            options.append(rf"{rules.markup(dialect.think[0])} /(?s:.+)/")
        lead = either([rules.markup(dialect.after_think), ""]) if goal == "answer" else ""
        source = rules.source(f"{lead} {either(options)}")
        return LLMatcher(self._vocabulary.guidance, source, log_level=0, limits=_LIMITS)

    def _calls(self, rules: Rules, tools: Mapping[str, Schema]) -> str:
        dialect = self._dialect
        arguments = {name: rules.arguments(tools[name], dialect.notation) for name in tools}
        call = rules.define(either(_form(rules, form, arguments) for form in dialect.forms))
        more = "" if dialect.between is None else f"({rules.markup(dialect.between)} {call})*"
        return f"{rules.markup(dialect.before)} {call} {more} {rules.markup(dialect.after)}"


def _form(rules: Rules, form: str, arguments: Mapping[str, str]) -> str:
    """One form of call, for any tool. Only the part from the name to the arguments is repeated."""
    call_id = rules.define("/[a-zA-Z0-9]{9}/", "T")
    atoms = [call_id if atom == json.dumps(ID) else atom for atom in rules.atoms(form)]
    first = next(index for index, atom in enumerate(atoms) if NAME in atom)
    last = atoms.index(json.dumps(ARGS))
    middle = " ".join(atoms[first + 1 : last])
    tools = either(
        f"{atoms[first].replace(NAME, json.dumps(name)[1:-1])} {middle} {rule}"
        for name, rule in arguments.items()
    )
    return " ".join([*atoms[:first], rules.define(tools), *atoms[last + 1 :]])
