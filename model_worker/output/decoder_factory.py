"""Builds each request's `ConstrainedDecoder`, with its parser, grammar and safeguards."""

from collections.abc import Sequence, Set
from functools import cached_property, lru_cache, partial

import msgspec

from loopl_actors.protocol.content import Message, ToolResult
from loopl_actors.protocol.model import ModelRequest
from model_worker.dialects.dialect import MARKER, Dialect
from model_worker.llama import Vocabulary
from model_worker.output.decoder import ConstrainedDecoder, ControlTokens, Reminder
from model_worker.output.grammar import Grammar
from model_worker.output.parser import Parser, ReplyStart
from model_worker.output.prose_calls import tools_to_run
from model_worker.prompt import instructions
from model_worker.prompt.profiles import ERROR, Profile
from model_worker.prompt.template import Template
from model_worker.prompt.template_caps import turn

_ANSWER = "@@"  # Stands for the model's answer, so that we can find what a template puts after it.


class DecoderFactory:
    """Holds what all of a model's decoders share, such as recently compiled grammars."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        dialect: Dialect,
        template: Template,
        profile: Profile,
        stop: Sequence[str],
    ) -> None:
        self._vocabulary = vocabulary
        self._dialect = dialect
        self._template = template
        self._stop = stop
        self._profile = profile
        self._grammar = lru_cache(maxsize=16)(self._make_grammar)

    def start(self, request: ModelRequest, opening: ReplyStart) -> ConstrainedDecoder:
        dialect, structured = self._dialect, request.output_schema is not None
        tools = {tool.name: tool.input_schema for tool in request.tools}
        prompt, since = _latest_prompt(request.messages)
        results = [result for message in since for result in message.tool_results]
        wanted = tools_to_run(prompt, tools)
        reminder = self._reminder(request, since, wanted) if wanted and not structured else None
        # If only some tools are wanted, what follows their results is an explanation.
        urged = wanted and not opening.continuing and (len(wanted) == len(tools) or not results)
        chooses = tools and not (structured or opening.continuing or results)
        return ConstrainedDecoder(
            self._vocabulary,
            Parser(dialect, tools, self._stop, opening, structured, self._dialect_controls),
            self._grammar(msgspec.json.encode((tools, request.output_schema))),
            budget=None if self._profile.reasoning is True else int(self._profile.reasoning),
            wrap_up=dialect.think[1] + dialect.after_think,
            structured=structured,
            controls=self._controls,
            reminder=reminder,
            given="\n".join([prompt, *(result.content for result in results)]),
            no_call=self._vocabulary.tokenize(dialect.no_call if chooses else "", special=False),
            one_call=self._profile.one_call,
            first_bias=self._on_openers(self._call_bias(request, results) if urged else 0),
        )

    def _reminder(
        self, request: ModelRequest, since_prompt: Sequence[Message], wanted: Set[str]
    ) -> Reminder | None:
        end_of_turn, question, thinking = self._question
        if not question:
            return None
        tools = {tool.name: tool.input_schema for tool in request.tools}
        used = [use.name for message in since_prompt for use in message.tool_uses]
        results = [result for message in since_prompt for result in message.tool_results]
        failed = {
            name
            for name, result in zip(used, results, strict=False)
            if ERROR.match(result.marked) and used.count(name) == 1
        }
        return Reminder(
            tools=tools.keys(),
            barred=tools.keys() - wanted | set(used),
            failed=wanted & failed,
            earlier=[use for message in request.messages for use in message.tool_uses],
            end_of_turn=end_of_turn,
            question=question,
            parser=partial(Parser, self._dialect, tools, opening=ReplyStart(thinking)),
            first_bias=self._on_openers(self._profile.reminder_bias),
        )

    def _call_bias(self, request: ModelRequest, results: Sequence[ToolResult]) -> float:
        if not results:
            if any(message.tool_uses for message in request.messages):
                return self._profile.later_call_bias
            structured = request.output_schema is not None
            return self._profile.first_call_bias + structured * self._profile.structured_bias
        first_went_well = len(results) == 1 and not ERROR.match(results[0].marked)
        return self._profile.next_call_bias if first_went_well else 0

    def _on_openers(self, bias: float) -> dict[int, float]:
        if not bias or self._profile.reasoning:
            return {}
        markers = self._vocabulary.markers.items()
        tokens = [token for name, token in markers if name.startswith(self._dialect.openers)]
        # An opener that is no token of its own is favoured by its first one.
        spelled = self._vocabulary.tokenize(self._dialect.before, special=False)
        return dict.fromkeys(tokens or spelled[:1], bias)

    @cached_property
    def _question(self) -> tuple[list[int], list[int], bool]:
        """The tokens that end a turn, those of the reminder, and whether it opens a think block.

        There are none if the template cannot show a second turn.
        """
        tag = MARKER.search(self._dialect.before + self._dialect.forms[0])
        reminder = instructions.REMINDER.format(how=f" in {tag[0]} tags" if tag else "")
        turns = [turn("user", "u"), turn("assistant", _ANSWER), turn("user", reminder)]
        text = self._template.attempt(turns).partition(_ANSWER)[2]
        tokens = self._vocabulary.tokenize(text, special=True)
        # White space may come before the token that ends a turn.
        ends = (n + 1 for n, token in enumerate(tokens[:3]) if token in self._vocabulary.eog)
        end = next(ends, 0)
        return tokens[:end], tokens[end:], self._dialect.ends_in_reasoning(text)

    @cached_property
    def _dialect_controls(self) -> dict[str, int]:
        """The control tokens that the dialect is written with, by their spelling."""
        markers, controls = self._vocabulary.markers.items(), self._vocabulary.controls
        return {s: token for s, token in markers if token in controls and self._dialect.uses(s)}

    @cached_property
    def _controls(self) -> ControlTokens:
        barred = self._vocabulary.controls.difference(
            self._vocabulary.eog, self._dialect_controls.values()
        )
        return ControlTokens(barred, barred.intersection(self._question[1]))

    def _make_grammar(self, encoded: bytes) -> Grammar:
        tools, output = msgspec.json.decode(encoded)
        return Grammar(self._vocabulary, self._dialect, tools, output)


def _latest_prompt(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    """The user's last words, and the messages that came after them."""
    for index in reversed(range(len(messages))):
        if messages[index].is_prompt:
            return messages[index].text, messages[index + 1 :]
    return "", messages
