"""Drafts from earlier replies to similar prompts, reworded for the new one.

A daemon is asked much the same things all day. If "Reboot db-1" led to a call, then "Reboot web-7"
probably leads to that call with the other name, and all of it can be verified in one batch.
"""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property, partial
from operator import eq
from typing import NamedTuple

from loopl_actors.protocol.content import ToolSpec
from loopl_actors.protocol.model import ModelRequest
from model_worker.dialects.dialect import Dialect
from model_worker.engine.generation import Generation
from model_worker.kv.prefix_cache import Owner
from model_worker.speculative.acceptance import Features
from model_worker.speculative.proposer import END, REPLY_START, Corpus, Proposer, inputs, pack

_WORD = re.compile(r"\w+(?:[-./@:]\w+)*")  # A host, a path, an address or a price is one word.
_EDGE = 300  # Characters. Of a longer text, only this much of each end is compared.
_MOST_REPLIES = 4
_NEAR_BEST = 0.6  # Of the best similarity.
_LEAST_FIT = 3  # Points, for one word to stand in for another.
_KEPT_REPLIES, _KEPT_TOKENS = 128, 256


class CachedReplyProposer(Proposer):
    weights = {
        "cached": -1.1,
        "similarity": 1.1,  # Of the questions that the two replies answer.
        "followed": 0.9,  # The same, while the reply has followed the cached one from its start.
        "described": 1.5,  # It is made from a tool's description.
        "forced": 2.2,  # There, the grammar decided the token.
        "stale": -0.4,  # The token is from the old question, and ours has nothing in its place.
    }

    @cached_property
    def _kept(self) -> deque[tuple[Owner, CachedReply]]:
        return deque(maxlen=_KEPT_REPLIES)

    def corpora(self, request: ModelRequest, generation: Generation) -> Iterator[Corpus]:
        question = _question(request)
        tools = () if question.after_result else request.tools  # A description is like a prompt.
        replies = [_from_description(tool, self.dialect) for tool in tools]
        replies += (cached for _, cached in self._kept)
        text, sources = "", list[Adapted]()  # For each place in the text, the reply that is there.
        for reply in _adapt(question, replies, partial(self.vocabulary.tokenize, special=True)):
            text += REPLY_START + pack(reply.tokens) + END
            sources += [reply] * (len(text) - len(sources))

        def features(at: int, tail: str) -> Features:
            cached, similarity, _, stale = sources[at]
            return {
                "bigram_disputed": 0,
                "cached": 1,
                "similarity": similarity,
                "followed": similarity * text.endswith(tail, 0, at),
                "described": cached.described,
                "forced": ord(text[at]) in cached.forced,
                "stale": ord(text[at]) in stale,
            }

        yield Corpus(text, features)

    def finish(self, request: ModelRequest, generation: Generation) -> None:
        if generation.reply:
            text = self.vocabulary.detokenize(generation.reply[:_KEPT_TOKENS])
            cached = CachedReply(_question(request), text, frozenset(generation.forced))
            self._kept.append(((request.conversation, request.store), cached))

    def forget(self, owner: Owner) -> None:
        self._kept = deque([pair for pair in self._kept if pair[0] != owner], _KEPT_REPLIES)


class Question(NamedTuple):
    """What a reply answers: the latest prompt, and the results since."""

    neighbours: dict[str, tuple[str, str]]  # The words before and after each.
    words: frozenset[str]  # In lower case.
    after_result: bool

    @classmethod
    def of(cls, text: str, after_result: bool) -> Question:
        words = _WORD.findall(f"{text[:_EDGE]} {text[-_EDGE:]}" if len(text) > 2 * _EDGE else text)
        around = zip(["", *words], [*words[1:], ""], strict=False)
        neighbours = dict(zip(words, around, strict=False))
        return cls(neighbours, frozenset(map(str.lower, words)), after_result)


class CachedReply(NamedTuple):
    """An earlier reply, or one `described` by a tool. The grammar decided the `forced` tokens."""

    question: Question
    reply: str
    forced: frozenset[int] = frozenset()
    described: bool = False


class Adapted(NamedTuple):
    """A reworded reply. `stale` tokens are from the old question, and have no counterpart."""

    cached: CachedReply
    similarity: float
    tokens: list[int]
    stale: frozenset[int]


def _question(request: ModelRequest) -> Question:
    after_result = any(message.tool_results for message in request.messages[-1:])
    return Question.of(" ".join(inputs(request)[1]), after_result)


def _from_description(tool: ToolSpec, dialect: Dialect) -> CachedReply:
    """A tool's description as if it had been a prompt, and a call up to its first value."""
    required = tool.input_schema.get("required")
    arguments = {str(name): "\0" for name in required[:1]} if isinstance(required, list) else {}
    start = re.split(r"\0|\\u0000", dialect.write([(tool.name, arguments, "\0")]))[0]
    question = Question.of(f"{tool.name.replace('_', ' ')} {tool.description}", after_result=False)
    return CachedReply(question, start, described=True)


def _adapt(
    question: Question, replies: Sequence[CachedReply], tokenize: Callable[[str], list[int]]
) -> Iterator[Adapted]:
    """The few replies whose questions share the most rare words with this one, the best last."""
    alike = [each for each in replies if each.question.after_result == question.after_result]
    counts = Counter(word for each in alike for word in each.question.words)
    rarity = {word: math.log(1 + len(alike) / count) for word, count in counts.items()}

    def weight(words: frozenset[str]) -> float:
        return sum(rarity.get(word, 0) for word in sorted(words))

    def similarity(other: Question) -> float:
        both = weight(question.words & other.words)
        return both and both / math.sqrt(own * weight(other.words))

    own = weight(question.words)
    ranked = sorted(((similarity(each.question), each) for each in alike), key=lambda pair: pair[0])
    for score, cached in ranked[-_MOST_REPLIES:]:
        if score >= _NEAR_BEST * ranked[-1][0]:
            reply, stale = _reword(cached, question, known=counts)
            spellings = (token for word in stale for token in tokenize(f"{word} {word}"))
            yield Adapted(cached, score, tokenize(reply), frozenset(spellings))


def _reword(
    cached: CachedReply, question: Question, known: Container[str]
) -> tuple[str, list[str]]:
    """Swap the words that the reply took from its question for the likeliest of the new one's."""
    old = cached.question
    fresh = [word for word in question.neighbours if word.lower() not in old.words]
    taken = [] if cached.described else dict.fromkeys(_WORD.findall(cached.reply))
    gone = [word for word in taken if word in old.neighbours and word.lower() not in question.words]

    def fit(word: str, other: str) -> int:
        placed = sum(map(eq, old.neighbours[word], question.neighbours[other]))
        shaped = _shape(word) == _shape(other)
        return placed + shaped * (2 if word.isalpha() else 3) + (other.lower() not in known)

    swaps: dict[str, str] = {}
    pairs = ((fit(word, other), word, other) for word in gone for other in fresh)
    for score, word, other in sorted(pairs, key=lambda pair: -pair[0]):
        if score >= _LEAST_FIT and word not in swaps and other not in swaps.values():
            swaps[word] = other
    reply = _WORD.sub(lambda word: swaps.get(word[0], word[0]), cached.reply)
    return reply, [word for word in gone if word not in swaps]


def _shape(word: str) -> tuple[bool, ...]:
    return word[0].isupper(), word[-1].isupper(), word[-1].isdigit(), word.isalnum()
