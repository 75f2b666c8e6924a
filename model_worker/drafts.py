"""Guesses at a reply's next tokens, from its own context and from earlier replies."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import mul
from typing import Literal, NamedTuple

from model_worker.cache import Owner, common
from model_worker.generation import Generation

_MATCHES = (32, 16, 8, 6, 4, 3, 2, 1)
_LONGEST = _MATCHES[0]
_WITNESSES = 4
_HOPELESS = 0.1
_REMEMBERED_REPLIES = 32
_REMEMBERED_TOKENS = 256
_LEARNING_RATE = 0.02
_FORCED_GAIN = 0.3  # A token that the grammar would force saves only its place in a later batch.
# Characters past any vocabulary. One parts texts; a reply opens with a run of one of the others.
_BREAK, _AFTER_PROMPT, _AFTER_RESULT = "\U0010ffff", "\U0010fffe", "\U0010fffd"
_OPENING = 4


class Evidence(NamedTuple):
    """What speaks for and against a guess: the terms of a logistic model."""

    always: float
    match: float  # The logarithm of the length of the match behind it.
    run: float  # The match is as long as any that is looked for.
    agreed: float  # The logarithm of how many such matches went on this way.
    disputed: float  # The share of them that went another way.
    forks: float  # The same share for the last two tokens alone.
    seconded: float  # Another text gives the same guess.
    outmatched: float  # Another text has a longer match, and another guess.
    replied: float  # It comes from an earlier reply.
    asked: float  # It comes from the text that this reply answers.
    forced: float  # There, the grammar decided it.
    stale: float  # The earlier reply took it from a text of its own, and ours does not have it.


# Where learning starts: a fit to invented transcripts of look-ups, file edits and prose.
_WEIGHTS = Evidence(-0.9, 1.0, 2.9, 1.5, -2.8, -1.8, 1.8, -1.1, 0.2, 1.0, 1.1, -3.1)


def _spell(tokens: Iterable[int]) -> str:
    """One character for each token, so that `str.rfind` can do the searching."""
    return "".join(map(chr, tokens))


def _texts(texts: Iterable[Sequence[int]]) -> str:
    return "".join(_spell(text) + _BREAK for text in texts)


_Origin = Literal["forced", "copied", "new"]


class _Reply(NamedTuple):
    owner: Owner
    text: str
    origins: list[_Origin]


class Guess(NamedTuple):
    """`chance` is that of the draft being right this far; `gain`, the steps that it may save."""

    token: int
    chance: float
    gain: float


class Experience:
    """What the worker's replies share: how earlier ones went, and which guesses tend to hold."""

    def __init__(self) -> None:
        self.replies: deque[_Reply] = deque(maxlen=_REMEMBERED_REPLIES)
        self._weights = list(_WEIGHTS)

    def forget(self, owner: Owner) -> None:
        kept = [reply for reply in self.replies if reply.owner != owner]
        self.replies = deque(kept, maxlen=_REMEMBERED_REPLIES)

    def chance(self, evidence: Evidence) -> float:
        return 0.5 + math.tanh(sum(map(mul, self._weights, evidence)) / 2) / 2

    def observe(self, evidence: Evidence, right: bool) -> None:
        step = _LEARNING_RATE * (right - self.chance(evidence))
        self._weights = [w + step * term for w, term in zip(self._weights, evidence, strict=True)]


class Drafter:
    """Follows one reply as it grows. `asked` are the texts that it must answer, and
    `quoted` are earlier ones as a call would spell them.

    Every token is scored against the guesses that would have been made for it, drafted or not, so
    chances fall where guesses miss and recover where they hold, at no cost in evaluation.
    """

    def __init__(
        self,
        experience: Experience,
        generation: Generation,
        asked: Iterable[Sequence[int]],
        quoted: Iterable[Sequence[int]],
        after_result: bool,
    ) -> None:
        self._experience = experience
        self._generation = generation
        self._start = generation.prompt_length
        self._asked, self._quoted = _texts(asked), quoted
        self._reply = (_AFTER_RESULT if after_result else _AFTER_PROMPT) * _OPENING

    @cached_property
    def _earlier(self) -> tuple[str, list[_Origin]]:
        """Taken on first use, since a request may wait in a long queue."""
        replies = self._experience.replies
        return "".join(r.text for r in replies), [origin for r in replies for origin in r.origins]

    @cached_property
    def _context(self) -> str:
        return _texts([self._generation.tokens[: self._start], *self._quoted])

    def propose(self) -> Iterator[Guess]:
        """A draft, for as long as it has some chance and the reply has room."""
        self._follow()
        tail, chance = self._reply[-_LONGEST:], 1.0
        for _ in range(self._generation.room - 1):
            rated = [
                (self._experience.chance(why), why, guess) for guess, why in self._guesses(tail)
            ]
            if not rated or chance < _HOPELESS:
                return
            odds, why, guess = max(rated)
            if guess >= _AFTER_RESULT:
                return
            chance *= odds
            tail = (tail + guess)[-_LONGEST:]
            yield Guess(ord(guess), chance, chance * (_FORCED_GAIN if why.forced else 1))

    def finish(self, owner: Owner) -> None:
        self._follow()
        if len(self._reply) > _OPENING:
            text = self._reply[:_REMEMBERED_TOKENS] + _BREAK
            forced, start = self._generation.forced, self._start - _OPENING
            origins: list[_Origin] = [
                "forced" if at in forced else "copied" if token in self._asked else "new"
                for at, token in enumerate(text, start)
            ]
            self._experience.replies.append(_Reply(owner, text, origins))

    def _follow(self) -> None:
        """Learn from the tokens that were added since the last call."""
        reply = self._reply[:_OPENING] + _spell(self._generation.tokens[self._start :])
        known = common(reply, self._reply)  # Less than before, if some were respelled.
        for end in range(known, len(reply)):
            self._reply = reply[:end]
            for guess, evidence in self._guesses(self._reply[-_LONGEST:]):
                if guess != _BREAK:
                    self._experience.observe(evidence, guess == reply[end])
        self._reply = reply

    def _guesses(self, tail: str) -> list[tuple[str, Evidence]]:
        texts = (self._earlier[0], self._asked)
        matches = [match for text in texts if (match := _longest(text, tail))]
        # The context repeats the other two, so it counts only where it knows more.
        match = _longest(self._context + self._reply, tail)
        if match and all(match.length > other.length for other in matches):
            matches.append(match)
        return [(match.guess, self._weigh(match, matches, tail)) for match in matches]

    def _weigh(self, match: _Match, matches: list[_Match], tail: str) -> Evidence:
        text, length, seen, guess, at = match
        others = [other for other in matches if other is not match]
        nearby = [text[place] for place in _followers(text, tail[-min(2, length) :])]
        replies, origins = self._earlier
        origin = origins[at] if text is replies else None
        return Evidence(
            always=1,
            match=math.log(length),
            run=length == _LONGEST,
            agreed=math.log(seen.count(guess)),
            disputed=1 - seen.count(guess) / len(seen),
            forks=1 - nearby.count(guess) / len(nearby),
            seconded=any(other.guess == guess for other in others),
            outmatched=any(other.guess != guess and other.length > length for other in others),
            replied=origin is not None,
            asked=text is self._asked,
            forced=origin == "forced",
            stale=origin == "copied" and guess not in self._asked,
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
