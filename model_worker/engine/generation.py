"""One reply as it grows: sampled tokens, forced tokens and the events that they make."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from loopl_actors.protocol.errors import ModelCrashedError
from loopl_actors.protocol.stream import MessageStart, StreamEvent
from model_worker.engine.retokenizer import WINDOW, Retokenizer
from model_worker.engine.sampling import Logits, Sampler

if TYPE_CHECKING:
    from model_worker.output.decoder import ConstrainedDecoder


class Generation:
    """Appends to `tokens`, which starts as the prompt, until the reply ends or it has `limit`."""

    def __init__(
        self,
        tokens: list[int],
        limit: int,
        reply: ConstrainedDecoder,
        sampler: Sampler,
        retokenizer: Retokenizer | None = None,
    ) -> None:
        self.tokens = tokens
        self.prompt_length = len(tokens)
        self.limit = limit
        self.forced: set[int] = set()  # The tokens that the grammar decided.
        self._reply, self._sampler, self._retokenizer = reply, sampler, retokenizer
        self._events: list[StreamEvent] = [MessageStart()]

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def ended(self) -> bool:
        return self._reply.ended is not None or self.room <= 0

    def advance(self, draft: Sequence[int], logits: Callable[[int], Logits]) -> int:
        """Sample on for as long as the reply follows `draft`; return how much of it was right.

        `logits(n)` are those after `n` tokens of the draft. Every token is chosen just as it
        would be with no draft, so a draft can save steps but cannot change the reply. The count
        is negative when tokens from before the draft were respelled.
        """
        start, right = len(self.tokens), 0
        while True:
            self._push(self._choose(logits(right)))
            self.force()
            if (kept := self._retokenize()) < start + right:
                return kept - start
            for token in self.tokens[start + right :]:
                if right == len(draft) or draft[right] != token:
                    return right
                right += 1
            if self.ended:
                return right

    def force(self) -> None:
        """Append the tokens that the grammar has already decided."""
        while not self.ended and (forced := self._reply.forced()):
            for token in forced:
                if not self.ended:
                    self.forced.add(token)
                    self._push(token)

    def take_events(self) -> list[StreamEvent]:
        """The events since the last call. Do not call it again once the reply has ended."""
        events, self._events = self._events, []
        if self.ended:
            events += self._reply.close(self._reply.ended or "max_tokens")
        return events

    def _choose(self, logits: Logits) -> int:
        self._sampler.penalise(logits, self.tokens)
        self._reply.bias(logits)
        try:
            token = self._sampler.pick(logits)
        except ArithmeticError as error:  # The cache may be spoilt too, so start afresh.
            raise ModelCrashedError(f"llama.cpp gave no usable logits: {error}") from error
        if self._reply.allows(token):
            return token
        self._reply.mask(logits)
        return self._sampler.pick(logits)

    def _retokenize(self) -> int:
        """Returns how many tokens are unchanged."""
        start = max(self.prompt_length, len(self.tokens) - WINDOW)
        if self._retokenizer and (change := self._retokenizer.retokenize(self.tokens[start:])):
            same, rest = change
            if start + same + len(rest) <= self.limit:
                self.tokens[start + same :] = rest
                return start + same
        return len(self.tokens)

    def _push(self, token: int) -> None:
        self.tokens.append(token)
        self._events += self._reply.push(token)
