"""Guesses at a reply's next tokens, from its own context and from replies like it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import mul
from typing import NamedTuple

from model_worker.engine.generation import Generation
from model_worker.kv.prefix_cache import common_prefix_length
from model_worker.speculative.cached_replies import Analogy

_MATCHES = (32, 16, 8, 6, 4, 3, 2, 1)
_LONGEST = _MATCHES[0]
_WITNESSES = 4
_HOPELESS = 0.1
_LEARNING_RATE = 0.02
_FORCED_GAIN = 0.5  # A token that the grammar would force saves only its place in a later batch.
# Characters past any vocabulary. One parts texts, and a run of the other opens a reply.
_BREAK, _OPENING = "\U0010ffff", "\U0010fffe" * 4


class Features(NamedTuple):
    """What speaks for and against a guess: the terms of a logistic model."""

    always: float
    match: float  # The logarithm of the length of the match behind it.
    run: float  # The match is as long as any that is looked for.
    agreed: float  # The logarithm of how many such matches went on this way.
    disputed: float  # The share of them that went another way.
    forks: float  # The same share for the last two tokens alone.
    seconded: float  # Another text gives the same guess.
    outmatched: float  # Another text has a longer match, and another guess.
    replied: float = 0  # It comes from an analogy.
    likeness: float = 0  # Of the texts that the two replies answer.
    followed: float = 0  # The same, while the reply has followed the analogy from its start.
    described: float = 0  # The analogy is made from a tool's description.
    forced: float = 0  # There, the grammar decided it.
    stale: float = 0  # It belongs to the other reply's question, and ours has nothing in its place.


# Where learning starts: a fit to SmolLM2's replies to office chores, errands and essays, and to
# invented file edits. None of them is a timed workload.
_WEIGHTS = Features(-0.2, 0.9, 2.3, 1.0, -3.1, -1.1, 2.8, -2.1, -1.1, 1.1, 0.9, 1.5, 2.2, -0.4)


def _spell(tokens: Iterable[int]) -> str:
    """One character for each token, so that `str.rfind` can do the searching."""
    return "".join(map(chr, tokens))


def _texts(texts: Iterable[Sequence[int]]) -> str:
    return "".join(_spell(text) + _BREAK for text in texts)


class Guess(NamedTuple):
    """`chance` is that of the draft being right this far; `gain`, the steps that it may save."""

    token: int
    chance: float
    gain: float


class AcceptanceModel:
    """Which guesses tend to hold, learnt from all of the worker's replies."""

    def __init__(self) -> None:
        self._weights = list(_WEIGHTS)

    def chance(self, evidence: Features) -> float:
        return 0.5 + math.tanh(sum(map(mul, self._weights, evidence)) / 2) / 2

    def observe(self, evidence: Features, right: bool) -> None:
        step = _LEARNING_RATE * (right - self.chance(evidence))
        self._weights = [w + step * term for w, term in zip(self._weights, evidence, strict=True)]


class NgramProposer:
    """Follows one reply as it grows. `asked` are the texts that it must answer, and `quoted` are
    earlier ones as a call would spell them. `analogies` are not read until a draft is wanted.

    Every token is scored against the guesses that would have been made for it, drafted or not, so
    chances fall where guesses miss and recover where they hold, at no cost in evaluation.
    """

    def __init__(
        self,
        odds: AcceptanceModel,
        generation: Generation,
        asked: Iterable[Sequence[int]],
        quoted: Iterable[Sequence[int]],
        analogies: Iterable[Analogy],
    ) -> None:
        self.generation = generation
        self._odds = odds
        self._asked, self._quoted, self._analogies = _texts(asked), quoted, analogies
        self._reply = _OPENING

    @cached_property
    def _alike(self) -> tuple[str, list[Analogy]]:
        """The analogies as one text, and for each of its places the one that it lies in."""
        text, sources = "", list[Analogy]()
        for analogy in self._analogies:
            text += _OPENING + _spell(analogy.tokens) + _BREAK
            sources += [analogy] * (len(text) - len(sources))
        return text, sources

    @cached_property
    def _context(self) -> str:
        return _texts([self.generation.tokens[: self.generation.prompt_length], *self._quoted])

    def propose(self) -> Iterator[Guess]:
        """A draft, for as long as it has some chance and the reply has room."""
        self.follow()
        tail, chance = self._reply[-_LONGEST:], 1.0
        for _ in range(self.generation.room - 1):
            rated = [(self._odds.chance(why), why, guess) for guess, why in self._guesses(tail)]
            if not rated or chance < _HOPELESS:
                return
            odds, why, guess = max(rated)
            if guess >= _OPENING[0]:
                return
            chance *= odds
            tail = (tail + guess)[-_LONGEST:]
            yield Guess(ord(guess), chance, chance * (_FORCED_GAIN if why.forced else 1))

    def follow(self) -> None:
        """Learn from the tokens that were added since the last call."""
        reply = _OPENING + _spell(self.generation.tokens[self.generation.prompt_length :])
        known = common_prefix_length(
            reply, self._reply
        )  # Less than before, if some were respelled.
        for end in range(known, len(reply)):
            self._reply = reply[:end]
            for guess, evidence in self._guesses(self._reply[-_LONGEST:]):
                if guess != _BREAK:
                    self._odds.observe(evidence, guess == reply[end])
        self._reply = reply

    def _guesses(self, tail: str) -> list[tuple[str, Features]]:
        texts = (self._alike[0], self._asked)
        matches = [match for text in texts if (match := _longest(text, tail))]
        # The context repeats the other two, so it counts only where it knows more.
        match = _longest(self._context + self._reply, tail)
        if match and all(match.length > other.length for other in matches):
            matches.append(match)
        return [(match.guess, self._weigh(match, matches, tail)) for match in matches]

    def _weigh(self, match: _Match, matches: list[_Match], tail: str) -> Features:
        text, length, seen, guess, at = match
        others = [other for other in matches if other is not match]
        nearby = [text[place] for place in _followers(text, tail[-min(2, length) :])]
        evidence = Features(
            always=1,
            match=math.log(length),
            run=length == _LONGEST,
            agreed=math.log(seen.count(guess)),
            disputed=1 - seen.count(guess) / len(seen),
            forks=1 - nearby.count(guess) / len(nearby),
            seconded=any(other.guess == guess for other in others),
            outmatched=any(other.guess != guess and other.length > length for other in others),
        )
        if text is not self._alike[0]:
            return evidence
        analogy = self._alike[1][at]
        return evidence._replace(
            replied=1,
            forks=0,
            likeness=analogy.likeness,
            followed=analogy.likeness * text.endswith(tail, 0, at),
            described=analogy.precedent.described,
            forced=ord(guess) in analogy.precedent.forced,
            stale=ord(guess) in analogy.stale,
        )


class _Match(NamedTuple):
    text: str
    length: int
    seen: list[str]
    guess: str
    at: int


def _longest(text: str, tail: str) -> _Match | None:
    """What most often followed the latest occurrences of the longest ending of `tail`."""
    for length in _MATCHES:
        if length <= len(tail) and (places := _followers(text, tail[-length:])):
            seen = [text[at] for at in places]
            guess = max(seen, key=seen.count)
            return _Match(text, length, seen, guess, places[seen.index(guess)])
    return None


def _followers(text: str, needle: str) -> list[int]:
    """The places just after the latest occurrences of `needle`."""
    places: list[int] = []
    end = len(text) - 1
    while len(places) < _WITNESSES and (at := text.rfind(needle, 0, end)) >= 0:
        places.append(at + len(needle))
        end = at + len(needle) - 1
    return places
