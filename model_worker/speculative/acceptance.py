"""Predicts whether a draft token will be accepted."""

import math

Features = dict[str, float]

_LEARNING_RATE = 0.02

# Where learning starts: a fit to SmolLM2's replies to office chores, errands and essays, and to
# invented file edits. `python -m benchmarks.drafts` fits these, and each proposer's, anew.
_WEIGHTS = {
    "bias": -0.2,
    "match": 0.9,  # The logarithm of the length of the match behind the guess.
    "longest": 2.3,  # The match is as long as any that is looked for.
    "agreed": 1.0,  # The logarithm of how many such matches went on this way.
    "disputed": -3.1,  # The share of them that went another way.
    "bigram_disputed": -1.1,  # The same share for the last two tokens alone.
    "seconded": 2.8,  # Another corpus gives the same guess.
    "outmatched": -2.1,  # Another corpus has a longer match, and another guess.
}


class AcceptanceModel:
    """A logistic regression that learns online. `weights` are those of the proposers' features."""

    def __init__(self, weights: Features) -> None:
        self.weights = _WEIGHTS | weights

    def chance(self, features: Features, offset: float = 0) -> float:
        score = offset + sum([self.weights[name] * value for name, value in features.items()])
        return 0.5 + math.tanh(score / 2) / 2

    def observe(self, features: Features, accepted: bool) -> None:
        step = _LEARNING_RATE * (accepted - self.chance(features))
        for name, value in features.items():
            self.weights[name] += step * value
