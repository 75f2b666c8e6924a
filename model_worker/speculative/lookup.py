"""Drafts a reply's next tokens by finding its last ones in the proposers' corpora."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from model_worker.engine.generation import Generation
from model_worker.speculative.acceptance import AcceptanceModel, Features
from model_worker.speculative.proposer import END, REPLY_START, Corpus, pack

_NGRAM_SIZES = (32, 16, 8, 6, 4, 3, 2, 1)
_LONGEST = _NGRAM_SIZES[0]
_OCCURRENCES = 4
_LEAST_CHANCE = 0.1
_OFFSET_RATE = 0.3
_FORCED_GAIN = 0.5  # A token that the grammar would force saves only its place in a later batch.


class Guess(NamedTuple):
    """`chance` is that of the draft being right this far; `gain`, the steps that it may save."""

    token: int
    chance: float
    gain: float


class _Match(NamedTuple):
    corpus: Corpus
    text: str
    length: int
    followers: list[str]
    guess: str
    at: int


class Lookup:
    """The n-gram search for one reply.

    Every token is scored against the guesses that would have been made for it, drafted or not, so
    chances fall where guesses miss and recover where they hold, at no cost in evaluation.
    """

    def __init__(self, model: AcceptanceModel, generation: Generation, corpora: Iterable[Corpus]):
        self._model, self._generation, self._given = model, generation, corpora
        self._reply = REPLY_START
        self._offset = 0.0  # It lowers the chances in a reply whose guesses miss, as in new prose.

    @cached_property
    def _corpora(self) -> list[Corpus]:
        return sorted(self._given, key=lambda corpus: corpus.is_context)

    def draft(self) -> Iterator[Guess]:
        """Guesses, for as long as they have some chance and the reply has room."""
        self.learn()
        tail, chance = self._reply[-_LONGEST:], 1.0
        for _ in range(self._generation.room - 1):
            rated = [(self._chance(why), guess, why) for guess, why in self._guesses(tail)]
            if not rated or chance < _LEAST_CHANCE:
                return
            odds, guess, why = max(rated, key=lambda each: each[:2])
            if guess >= REPLY_START[0]:
                return
            chance *= odds
            tail = (tail + guess)[-_LONGEST:]
            yield Guess(ord(guess), chance, chance * (_FORCED_GAIN if why.get("forced") else 1))

    def learn(self) -> None:
        """Train the acceptance model on the tokens that were added since the last call."""
        reply = REPLY_START + pack(self._generation.reply)
        for end in range(len(self._reply), len(reply)):
            self._reply = reply[:end]
            for guess, features in self._guesses(self._reply[-_LONGEST:]):
                if guess != END:
                    right = guess == reply[end]
                    error = right - self._chance(features)
                    self._offset = min(0, self._offset + _OFFSET_RATE * error)
                    self._model.observe(features, right)
        self._reply = reply

    def _chance(self, features: Features) -> float:
        return self._model.chance(features, self._offset)

    def _guesses(self, tail: str) -> list[tuple[str, Features]]:
        matches: list[_Match] = []
        for corpus in self._corpora:
            text = corpus.text + self._reply if corpus.is_context else corpus.text
            match = _longest(corpus, text, tail)
            if match and not (corpus.is_context and any(m.length >= match.length for m in matches)):
                matches.append(match)
        return [(match.guess, _features(match, matches, tail)) for match in matches]


def _features(match: _Match, matches: list[_Match], tail: str) -> Features:
    corpus, text, length, followers, guess, at = match
    others = [other for other in matches if other is not match]
    nearby = [text[place] for place in _places_after(text, tail[-min(2, length) :])]
    return {
        "bias": 1,
        "match": math.log(length),
        "longest": length == _LONGEST,
        "agreed": math.log(followers.count(guess)),
        "disputed": 1 - followers.count(guess) / len(followers),
        "bigram_disputed": 1 - nearby.count(guess) / len(nearby),
        "seconded": any(other.guess == guess for other in others),
        "outmatched": any(other.guess != guess and other.length > length for other in others),
        **corpus.features(at, tail),
    }


def _longest(corpus: Corpus, text: str, tail: str) -> _Match | None:
    """What most often followed the latest occurrences of the longest ending of `tail`."""
    for length in _NGRAM_SIZES:
        if length <= len(tail) and (places := _places_after(text, tail[-length:])):
            followers = [text[at] for at in places]
            guess = max(followers, key=followers.count)
            return _Match(corpus, text, length, followers, guess, places[followers.index(guess)])
    return None


def _places_after(text: str, needle: str) -> list[int]:
    """The places just after the latest occurrences of `needle`."""
    places: list[int] = []
    end = len(text) - 1
    while len(places) < _OCCURRENCES and (at := text.rfind(needle, 0, end)) >= 0:
        places.append(at + len(needle))
        end = at + len(needle) - 1
    return places
