"""Samples one reply, verifying drafts and appending the tokens that the grammar forces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loopl_actors.protocol.errors import ModelCrashedError
from loopl_actors.protocol.stream import MessageStart, StreamEvent
from model_worker.engine.sampling import Logits, Sampler

if TYPE_CHECKING:
    from model_worker.output.decoder import ConstrainedDecoder


@dataclass(eq=False)
class Generation:
    """`tokens` start as a copy of the prompt, and grow until the reply ends or up to `limit`."""

    tokens: list[int]
    limit: int
    decoder: ConstrainedDecoder
    sampler: Sampler

    def __post_init__(self) -> None:
        self.tokens, self.prompt_length = list(self.tokens), len(self.tokens)
        self.forced: set[int] = set()  # The tokens that the grammar decided.
        self._events: list[StreamEvent] = [MessageStart()]

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def ended(self) -> bool:
        return self.decoder.ended is not None or self.room <= 0

    def advance(self, draft: Sequence[int], logits: Callable[[int], Logits]) -> int:
        """Sample on for as long as the reply follows `draft`; return how many tokens did.

        `logits(n)` are those after `n` tokens of the draft. Every token is chosen just as it
        would be with no draft, so a draft can save steps but cannot change the reply.
        """
        start, accepted = len(self.tokens), 0
        while True:
            self._push(self._choose(logits(accepted)))
            self.force()
            for token in self.tokens[start + accepted :]:
                if accepted == len(draft) or draft[accepted] != token:
                    return accepted
                accepted += 1
            if self.ended:
                return accepted

    def force(self) -> None:
        """Append the tokens that the grammar has already decided."""
        while not self.ended and (forced := self.decoder.forced()):
            for token in forced:
                if not self.ended:
                    self.forced.add(token)
                    self._push(token)

    def take_events(self) -> list[StreamEvent]:
        """The events since the last call. Do not call it again once the reply has ended."""
        events, self._events = self._events, []
        if self.ended:
            events += self.decoder.close(self.decoder.ended or "max_tokens")
        return events

    def _choose(self, logits: Logits) -> int:
        self.sampler.penalise(logits, self.tokens)
        self.decoder.bias(logits)
        try:
            token = self.sampler.pick(logits)
        except ArithmeticError as error:  # The cache may be spoilt too, so start afresh.
            raise ModelCrashedError(f"llama.cpp gave no usable logits: {error}") from error
        if self.decoder.allows(token):
            return token
        self.decoder.mask(logits)
        return self.sampler.pick(logits)

    def _push(self, token: int) -> None:
        self.tokens.append(token)
        self._events += self.decoder.push(token)
