"""Guesses at a reply's next tokens, from its own context and from earlier replies."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from model_worker.cache import Owner

# The chance that a guess is right, by the length of the match behind it, before any is observed.
_PRIORS = {24: 0.96, 12: 0.9, 8: 0.8, 6: 0.75, 4: 0.65, 3: 0.55, 2: 0.4, 1: 0.2}
_LONGEST = max(_PRIORS)
_WITNESSES = 3
_HOPELESS = 0.15
_REMEMBERED_REPLIES = 32
_REMEMBERED_TOKENS = 256
_BREAK = "\U0010ffff"

Evidence = tuple[int, int, int]
"""The length of a match, how many occurrences agree on what follows, and how many do not."""


def _spell(tokens: Iterable[int]) -> str:
    """One character for each token, so that `str.rfind` can do the searching."""
    return "".join(map(chr, tokens))


class Experience:
    """What the worker's replies share: how earlier ones began, and how often guesses hold."""

    def __init__(self) -> None:
        self._replies: deque[tuple[Owner, str]] = deque(maxlen=_REMEMBERED_REPLIES)
        self._record: dict[Evidence, tuple[float, int]] = {}

    @property
    def replies(self) -> str:
        return _BREAK.join(text for _, text in self._replies)

    def remember(self, owner: Owner, tokens: Sequence[int], reply_start: int) -> None:
        kept = tokens[max(0, reply_start - _LONGEST) : reply_start + _REMEMBERED_TOKENS]
        self._replies.append((owner, _spell(kept)))

    def forget(self, owner: Owner) -> None:
        kept = [reply for reply in self._replies if reply[0] != owner]
        self._replies = deque(kept, maxlen=_REMEMBERED_REPLIES)

    def chance(self, evidence: Evidence) -> float:
        return self._recall(evidence)[0]

    def observe(self, evidence: Evidence, right: bool) -> None:
        chance, weight = self._recall(evidence)
        self._record[evidence] = chance + (right - chance) / (weight + 1), min(weight + 1, 48)

    def _recall(self, evidence: Evidence) -> tuple[float, int]:
        length, agreed, disagreed = evidence
        return self._record.get(evidence) or (_PRIORS[length] * agreed / (agreed + disagreed), 4)


class Drafter:
    """Follows a list of tokens as it grows to `limit`. `sources` are texts that it may repeat.

    Every token is scored against the guess that would have been made for it, drafted or not, so
    chances fall where guesses miss and recover where they hold, at no cost in evaluation.
    """

    def __init__(
        self,
        experience: Experience,
        tokens: list[int],
        sources: Iterable[Sequence[int]],
        limit: int,
    ) -> None:
        self._experience = experience
        self._tokens = tokens
        self._limit = limit
        self._reply_start = self._followed = len(tokens)
        self._text = _BREAK.join([experience.replies, *map(_spell, sources), _spell(tokens)])

    def propose(self, most: int) -> list[tuple[int, float]]:
        """Up to `most` tokens, each with the chance that the draft is right that far."""
        self._follow()
        most = min(most, self._limit - len(self._tokens) - 1)
        tail, chance = self._text[-_LONGEST:], 1.0
        draft: list[tuple[int, float]] = []
        while len(draft) < most and chance > _HOPELESS and (guess := self._guess(tail)):
            chance *= self._experience.chance(guess[1])
            draft.append((ord(guess[0]), chance))
            tail = tail[1:] + guess[0]
        return draft

    def finish(self, owner: Owner) -> None:
        if len(self._tokens) > self._reply_start:
            self._follow()
            self._experience.remember(owner, self._tokens, self._reply_start)

    def _follow(self) -> None:
        """Learn from the tokens that were added since the last call."""
        for actual in _spell(self._tokens[self._followed :]):
            if guess := self._guess(self._text[-_LONGEST:]):
                self._experience.observe(guess[1], guess[0] == actual)
            self._text += actual
        self._followed = len(self._tokens)

    def _guess(self, tail: str) -> tuple[str, Evidence] | None:
        """What most often followed the latest occurrences of the longest match for `tail`."""
        for length in _PRIORS:
            if length <= len(tail) and (seen := self._followers(tail[-length:])):
                guess = max(seen, key=seen.count)
                return guess, (length, seen.count(guess), len(seen) - seen.count(guess))
        return None

    def _followers(self, needle: str) -> list[str]:
        seen: list[str] = []
        end = len(self._text) - 1
        while len(seen) < _WITNESSES and (at := self._text.rfind(needle, 0, end)) >= 0:
            if (follower := self._text[at + len(needle)]) != _BREAK:
                seen.append(follower)
            end = at + len(needle) - 1
        return seen
