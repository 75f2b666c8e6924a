"""Earlier replies, reworded for the text that a new one must answer.

A daemon is asked much the same things all day. If "Reboot db-1" led to a call, then "Reboot web-7"
probably leads to that call with the other name, and all of it can be verified in one batch.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from operator import eq
from typing import NamedTuple

from loopl_actors.protocol.content import ToolSpec
from model_worker.dialects.dialect import Dialect

_WORD = re.compile(r"\w+(?:[-./@:]\w+)*")  # A host, a path, an address or a price is one word.
_EDGE = 300  # Characters. Of a longer text, only this much of each end is compared.
_MOST = 4
_NEARLY = 0.6  # Of the best likeness.
_ENOUGH = 3  # Points, for one word to stand in for another.


class Cue(NamedTuple):
    """What a reply answers: the latest prompt, and the results since."""

    neighbours: dict[str, tuple[str, str]]  # The words before and after each.
    words: frozenset[str]  # In lower case.
    after_result: bool

    @classmethod
    def of(cls, text: str, after_result: bool) -> Cue:
        words = _WORD.findall(f"{text[:_EDGE]} {text[-_EDGE:]}" if len(text) > 2 * _EDGE else text)
        around = zip(["", *words], [*words[1:], ""], strict=False)
        neighbours = dict(zip(words, around, strict=False))
        return cls(neighbours, frozenset(map(str.lower, words)), after_result)


class CachedReply(NamedTuple):
    """`forced` are the tokens that the grammar decided. A `described` reply was never given."""

    cue: Cue
    reply: str
    forced: frozenset[int] = frozenset()
    described: bool = False


class Analogy(NamedTuple):
    """`stale` are the tokens of words that are left from the old cue, with no counterpart."""

    precedent: CachedReply
    likeness: float
    tokens: list[int]
    stale: frozenset[int]


def described(tool: ToolSpec, dialect: Dialect) -> CachedReply:
    """A tool's description as if it had been a prompt, and a call up to its first value."""
    required = tool.input_schema.get("required")
    arguments = {str(name): "\0" for name in required[:1]} if isinstance(required, list) else {}
    start = re.split(r"\0|\\u0000", dialect.write([(tool.name, arguments, "\0")]))[0]
    cue = Cue.of(f"{tool.name.replace('_', ' ')} {tool.description}", after_result=False)
    return CachedReply(cue, start, described=True)


def analogies(
    cue: Cue, precedents: Sequence[CachedReply], tokenize: Callable[[str], list[int]]
) -> Iterator[Analogy]:
    """The few precedents whose cues share the most rare words with this one, the best last."""
    alike = [each for each in precedents if each.cue.after_result == cue.after_result]
    counts = Counter(word for each in alike for word in each.cue.words)
    rarity = {word: math.log(1 + len(alike) / count) for word, count in counts.items()}

    def weight(words: frozenset[str]) -> float:
        return sum(rarity.get(word, 0) for word in sorted(words))

    def likeness(other: Cue) -> float:
        both = weight(cue.words & other.words)
        return both and both / math.sqrt(own * weight(other.words))

    own = weight(cue.words)
    ranked = sorted(((likeness(each.cue), each) for each in alike), key=lambda pair: pair[0])
    for score, precedent in ranked[-_MOST:]:
        if score >= _NEARLY * ranked[-1][0]:
            reply, stale = _reword(precedent, cue, known=counts)
            spellings = (token for word in stale for token in tokenize(f"{word} {word}"))
            yield Analogy(precedent, score, tokenize(reply), frozenset(spellings))


def _reword(precedent: CachedReply, cue: Cue, known: Container[str]) -> tuple[str, list[str]]:
    """Swap the words that the reply took from its cue for the likeliest words of the new one."""
    old = precedent.cue
    fresh = [word for word in cue.neighbours if word.lower() not in old.words]
    taken = [] if precedent.described else dict.fromkeys(_WORD.findall(precedent.reply))
    gone = [word for word in taken if word in old.neighbours and word.lower() not in cue.words]

    def fit(word: str, other: str) -> int:
        placed = sum(map(eq, old.neighbours[word], cue.neighbours[other]))
        shaped = _shape(word) == _shape(other)
        return placed + shaped * (2 if word.isalpha() else 3) + (other.lower() not in known)

    swaps: dict[str, str] = {}
    pairs = ((fit(word, other), word, other) for word in gone for other in fresh)
    for score, word, other in sorted(pairs, key=lambda pair: -pair[0]):
        if score >= _ENOUGH and word not in swaps and other not in swaps.values():
            swaps[word] = other
    reply = _WORD.sub(lambda word: swaps.get(word[0], word[0]), precedent.reply)
    return reply, [word for word in gone if word not in swaps]


def _shape(word: str) -> tuple[bool, ...]:
    return word[0].isupper(), word[-1].isupper(), word[-1].isdigit(), word.isalnum()
