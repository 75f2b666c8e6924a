"""Choosing a token from logits."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from loopl_actors.protocol.wire import Settings

Logits = NDArray[np.float32]

_PENALISED = 64  # The latest tokens, as in llama.cpp.
_GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}


class Sampling(msgspec.Struct, frozen=True):
    temperature: float = 0.0
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0

    @classmethod
    def choose(
        cls, settings: Settings, metadata: Mapping[str, str], temperature: float | None = None
    ) -> Self:
        """The user's values, then the profile's `temperature`, then the GGUF's if in range."""
        if settings.temperature is None:
            settings = msgspec.structs.replace(settings, temperature=temperature)
        chosen = {}
        for name, key in _GGUF_KEYS.items():
            value = getattr(settings, name)
            if value is None:
                with suppress(KeyError, msgspec.ValidationError):
                    advice = {name: metadata[f"general.sampling.{key}"]}
                    value = getattr(msgspec.convert(advice, Settings, strict=False), name)
            if value is not None:
                chosen[name] = value
        return cls(**chosen)


class Sampler:
    """The random choices of one reply."""

    def __init__(self, sampling: Sampling, seed: int | None) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(seed) if sampling.temperature else None

    def penalise(self, logits: Logits, tokens: Sequence[int]) -> None:
        if (penalty := self._sampling.repeat_penalty) != 1:
            seen = list(set(tokens[-_PENALISED:]))
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)

    def pick(self, logits: Logits) -> int:
        """Raises `ArithmeticError` if no token is possible or the logits are not numbers."""
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ArithmeticError(f"the best logit is {logits[best]}")
        if self._random is None:
            return best
        tokens = self._candidates(logits, logits[best])
        scaled = (logits[tokens].astype(np.float64) - logits[best]) / self._sampling.temperature
        return int(tokens[(scaled + self._random.gumbel(size=len(tokens))).argmax()])

    def _candidates(self, logits: Logits, best: float) -> NDArray[np.intp]:
        """What top-k, top-p and min-p leave, in llama.cpp's order: before the temperature."""
        k = self._sampling.top_k
        tokens = np.argpartition(-logits, k)[:k] if 0 < k < len(logits) else np.arange(len(logits))
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
        odds = np.exp(logits[tokens].astype(np.float64) - best)
        nucleus = np.searchsorted(odds.cumsum(), self._sampling.top_p * odds.sum()) + 1
        return tokens[: min(nucleus, np.count_nonzero(odds >= self._sampling.min_p))]
