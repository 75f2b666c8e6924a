"""What a batch of each width costs on this machine, and how many draft tokens pay."""

from collections import deque
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

import numpy as np

_TILE = 4  # Matrix kernels work on tiles of rows, and take the rest one at a time.
_SAMPLES = 5  # The quickest of these counts, since noise only ever adds time.
_TRIES = 2  # One slow step must not rule a width out.
_LIFETIME = 200  # Steps. Even a width that was slow every time gets another chance after this.
# A typical CPU's cost by width, in lone tokens. The first few tokens each add the most.
_TYPICAL = {1: 1.0, 2: 1.55, 3: 2.05, 4: 2.4, 8: 4.0, 12: 5.4, 16: 5.3, 64: 16.0, 512: 128.0}


class BatchCostModel:
    """Learns from the steps that are taken anyway, so nothing is spent on calibration.

    Estimates err on the low side, because a width that looks too cheap is used and measured again,
    while one that looks too dear never would be.
    """

    def __init__(self, curve: dict[int, float] | None = None) -> None:
        """A `curve` that is given is kept, whatever is observed."""
        self._fixed = curve is not None
        self._samples = {width: deque([cost] * _TRIES) for width, cost in (curve or {}).items()}
        self._measured_at: dict[int, int] = {}
        self._step = 0

    def observe(self, width: int, seconds: float) -> None:
        if self._fixed or seconds <= 0 or _past_tile(width):
            return
        self._samples.setdefault(width, deque(maxlen=_SAMPLES)).append(seconds)
        self._step += 1
        self._measured_at[width] = self._step
        for old in [w for w, at in self._measured_at.items() if at < self._step - _LIFETIME]:
            del self._samples[old], self._measured_at[old]

    def affordable(self, gains: Sequence[float], replies: int, width: int) -> int:
        """How many drafted tokens to add to a batch of `width` that advances so many `replies`.

        `gains` are the steps that each token is expected to save. One is worth the time per token
        of the best step that could be taken instead.
        """
        if not gains:
            return 0
        saved = list(accumulate(gains, initial=0.0))
        worth = min(
            self._estimate(replies + n) / (replies + saved[n]) for n in _counts(replies, len(gains))
        )
        return max(
            _counts(width, len(gains)), key=lambda n: saved[n] * worth - self._estimate(width + n)
        )

    def _estimate(self, width: int) -> float:
        if rest := _past_tile(width):
            return self._estimate(width - rest) + rest * (self._estimate(2) - self._estimate(1))
        samples = self._samples.get(width, ())
        if len(samples) >= _TRIES:
            return min(samples)
        return (
            self._interpolated(width) if self._fixed else min([*samples, self._optimistic(width)])
        )

    def _interpolated(self, width: int) -> float:
        widths = sorted(self._samples)
        return float(np.interp(width, widths, [self._samples[w][0] for w in widths]))

    def _optimistic(self, width: int) -> float:
        """A typical CPU's curve, flattened as far as any measure suggests.

        It starts at the nearest narrower width whose cost is known, or else at a lone token.
        """
        costs = {known: min(samples) for known, samples in self._samples.items()} or {1: 1.0}
        lone = costs.pop(1, None) or min(cost / _typical(known) for known, cost in costs.items())
        scales = [max(0, cost - lone) / (_typical(known) - 1) for known, cost in costs.items()]
        narrower = [w for w in costs if w < width and len(self._samples[w]) >= _TRIES]
        start = max(narrower, default=1)
        return costs.get(start, lone) + min([lone, *scales]) * (_typical(width) - _typical(start))


@cache
def _typical(width: int) -> float:
    return float(np.interp(width, list(_TYPICAL), list(_TYPICAL.values())))


def _past_tile(width: int) -> int:
    return width % _TILE if width > _TILE else 0


def _counts(width: int, most: int) -> list[int]:
    return [count for count in range(most + 1) if count == 0 or not _past_tile(width + count)]


def nominal() -> BatchCostModel:
    """A typical CPU's curve, for when timing must not decide anything."""
    return BatchCostModel(_TYPICAL)
