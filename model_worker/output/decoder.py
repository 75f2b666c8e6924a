"""Constrained decoding of one reply: which tokens are allowed or forced, and what they mean."""

import codecs
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from loopl_actors.protocol.content import ToolUse
from loopl_actors.protocol.stream import MessageStop, StopReason, StreamEvent
from model_worker.llama import Vocabulary
from model_worker.output.call_filter import CallFilter
from model_worker.output.grammar import Grammar
from model_worker.output.parser import Constraint, Parser
from model_worker.output.prose_calls import announced_in, called_in
from model_worker.output.repetition import loops_on_tools, repeats_sentences

# How many characters into a call we keep trying to bring it under the grammar. The first try
# fails when the model spells out a marker that it has a token for.
_PATIENCE = 80
# A loop is looked for, and so ended, only where a call, a sentence or a line can end.
_BREAKS = frozenset(")}>.!?\n")


class ControlTokens(NamedTuple):
    """The control tokens that are no part of a dialect, and so must never be read as text."""

    barred: frozenset[int]
    turn_marks: frozenset[int]
    """Those that frame a turn. A model that writes one after its answer has finished."""


class Reminder(NamedTuple):
    """How to ask a model whether it meant to make a call that it wrote as text."""

    tools: Set[str]
    barred: Set[str]
    """An answer that shows one of these only reports or explains it."""
    failed: Set[str]
    """Those of `barred` that ran once, and failed. An answer may announce another try."""
    earlier: Sequence[ToolUse]
    """Calls that it must not be led to make again."""
    end_of_turn: list[int]
    """For a model that has not ended its turn itself."""
    question: list[int]
    """From the end of the model's turn, through a user's, to where the model's next one begins."""
    parser: Callable[[], Parser]
    first_bias: Mapping[int, float]


class ConstrainedDecoder:
    """Tells the sampler which tokens may come next, and turns those chosen into stream events.

    Free text costs no grammar work: a matcher exists only while the parser reports a `Constraint`.
    After `budget` tokens of reasoning, the markup `wrap_up` is forced. When `structured`, the turn
    cannot end before its answer.

    If the turn ends with a call that is only text, the `reminder` is forced, once. Calls in the
    model's next turn are added to this reply. Nothing else of that exchange is seen. A turn that
    repeats itself is ended, unless it quotes `given`, the prompt and its results.

    If the reply starts with the first token of `no_call`, the others are forced, and none is seen.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        parser: Parser,
        grammar: Grammar,
        *,
        budget: int | None,
        wrap_up: str,
        structured: bool,
        controls: ControlTokens,
        reminder: Reminder | None,
        given: str,
        no_call: list[int],
        one_call: bool,
        first_bias: Mapping[int, float],
    ) -> None:
        self.ended: StopReason | None = None
        self._vocabulary = vocabulary
        self._parser = parser
        self._grammar = grammar
        self._budget = budget
        self._wrap_up = wrap_up
        self._structured = structured
        self._controls = controls
        self._reminder = reminder
        self._given = given
        self._no_call = no_call
        self._first_bias = first_bias
        self._filter = CallFilter(one_call)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._constraint: Constraint | None = None
        self._matcher: LLMatcher | None = None
        self._forced: list[int] = []
        self._hiding = False  # The forced tokens are not shown.
        self._reasoning_tokens = 0
        self._follow_parser()

    def bias(self, logits: NDArray[np.float32]) -> None:
        """Add `first_bias` to the logits of the reply's first token, in place."""
        if not self._parser.scanner.text:
            for token, bias in self._first_bias.items():
                logits[token] += bias

    def allows(self, token: int) -> bool:
        """Whether `token` may come next. Never looks at the rest of the vocabulary."""
        if self._forced:
            return token == self._forced[0]
        if token in self._vocabulary.eog:
            if self._matcher:
                return self._matcher.is_accepting()
            return not (self._structured and self._parser.thinking)
        if token in self._controls.barred:
            answered = bool(self._filter.text) and not (self._matcher or self._parser.thinking)
            return answered and token in self._controls.turn_marks
        return self._matcher is None or self._matcher.validate_tokens([token]) == 1

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logits of the tokens that may not come next to -inf, in place."""
        allowed = np.zeros(len(logits), dtype=np.bool_)
        if self._forced:
            allowed[self._forced[0]] = True
        elif self._matcher:
            bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
            allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
            if self._matcher.is_error():
                self._matcher = None  # past llguidance's limits; the loop still checks the call
        if not (self._forced or self._matcher):
            allowed[:] = True
        for token in self._vocabulary.eog | self._controls.barred:
            allowed[token] = self.allows(token)
        logits[~allowed] = -np.inf

    def forced(self) -> list[int]:
        """The tokens that must come next. The caller pushes them like any others."""
        if self.ended:
            return []
        if self._forced or self._matcher is None:
            return list(self._forced)
        tokens = self._matcher.compute_ff_tokens()
        return tokens[: self._matcher.validate_tokens(tokens)] if tokens else []

    def push(self, token: int) -> list[StreamEvent]:
        """Accept the next token. One that `allows` refuses is read too, and lifts the grammar."""
        self._forced = self._forced[1:] if self._forced[:1] == [token] else []
        no_call, self._no_call = self._no_call, []
        if no_call[:1] == [token]:
            self._forced, self._hiding, self._first_bias = no_call[1:], True, {}
        if self._hiding:
            self._hiding = bool(self._forced)
            self._follow_parser()
            return []
        if token in self._vocabulary.eog or token in self._controls.barred:
            return self._end_turn()
        self._reasoning_tokens += self._parser.thinking
        if self._matcher and not self._matcher.try_consume_tokens([token]):
            self._matcher = None
        text = self._utf8.decode(self._vocabulary.piece(token))
        events = self._filter.take(self._parser.feed(text))
        self._follow_parser()
        complete = self._matcher and self._matcher.is_stopped() and not self._matcher.is_error()
        if self._parser.stopped:
            self.ended = self._reason("stop_sequence")
        elif complete or self._filter.done:
            self.ended = self._reason("end_turn")
        elif events and not _BREAKS.isdisjoint(text) and self._loops():
            events += self._end_turn(interrupted=True)
        return events

    def close(self, reason: StopReason) -> list[StreamEvent]:
        """Flush the events that were held back, ending with `MessageStop`."""
        events = self._flush(cut=reason == "max_tokens")
        if self._filter.calls_only and not self._filter.called:
            reason = "end_turn"  # The answer was whole, even if the reminder had no room.
        return [*events, MessageStop(self._reason(reason))]

    def _flush(self, cut: bool) -> list[StreamEvent]:
        events = self._parser.feed(self._utf8.decode(b"", final=True))
        return self._filter.take(events + self._parser.close(cut))

    def _loops(self) -> bool:
        if self._filter.called or self._parser.constraint or self._parser.thinking:
            return False
        if self._reminder and loops_on_tools(self._filter.text, self._reminder.tools):
            return True
        return repeats_sentences(self._filter.text, self._given)

    def _end_turn(self, interrupted: bool = False) -> list[StreamEvent]:
        events = self._flush(cut=False)
        reminder, self._reminder = self._reminder, None
        answer = "" if self._filter.called else self._filter.text
        barred = reminder.barred - set(announced_in(answer, reminder.failed)) if reminder else set()
        if reminder and called_in(answer, reminder.tools - barred):
            self._parser, self._first_bias = reminder.parser(), reminder.first_bias
            self._forced = (reminder.end_of_turn if interrupted else []) + reminder.question
            self._filter.pass_only_calls(reminder.earlier, barred)
            self._hiding = True
            self._budget, self._constraint, self._matcher = 0, None, None
        else:
            self.ended = self._reason("end_turn")
        return events

    def _reason(self, reason: StopReason) -> StopReason:
        finished = reason in ("end_turn", "stop_sequence")
        return "tool_use" if finished and self._filter.called else reason

    def _follow_parser(self) -> None:
        constraint, text = self._parser.constraint, self._parser.scanner.text
        if constraint is None:
            self._matcher = None
        elif constraint != self._constraint or (
            not self._matcher and len(text) - constraint.start < _PATIENCE
        ):
            self._matcher = self._grammar.matcher(constraint.goal, text[constraint.start :])
        self._constraint = constraint
        spent = self._budget is not None and self._reasoning_tokens >= self._budget
        if spent and self._parser.thinking and not self._forced and not self._utf8.getstate()[0]:
            self._forced = self._grammar.spell(self._wrap_up)
