"""What a batch of each width costs on this machine, and how much drafting that buys."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

_LIFETIME = 1024  # Steps. A width that was measured badly gets another chance after this.
_TILE = 4  # Matrix kernels work on tiles of rows, so a ragged wide batch is never the best buy.


class Costs:
    """Learns from the steps that are taken anyway, so nothing is spent on calibration.

    The length of the context and the load on the machine move all costs together. So a common
    level follows them quickly, and the curve, which alone decides widths, changes slowly.
    """

    def __init__(self, curve: dict[int, float] | None = None) -> None:
        """A `curve` that is given is kept, whatever is observed."""
        self._curve = curve or {}
        self._fixed = curve is not None
        self._level = 1.0
        self._measured_at: dict[int, int] = {}
        self._step = 0

    def observe(self, width: int, seconds: float) -> None:
        if self._fixed:
            return
        if known := self._curve.get(width):
            surprise = min(max(seconds / (self._level * known), 0.25), 4)
            # Noise only ever adds time, so a quick step says more about its width than a slow one.
            self._curve[width] *= surprise ** (0.3 if surprise < 1 else 0.1)
            self._level *= surprise**0.5
        else:
            self._curve[width] = seconds / self._level
        self._step += 1
        self._measured_at[width] = self._step
        for old in [w for w, at in self._measured_at.items() if at < self._step - _LIFETIME]:
            del self._curve[old], self._measured_at[old]

    def affordable(self, gains: Sequence[float], replies: int, width: int) -> int:
        """How many drafted tokens to add to a batch of `width` that advances so many `replies`.

        `gains` are the steps that each token is expected to save. One is worth the time per token
        of the best step that could be taken instead.
        """
        if not self._curve or not gains:
            return 0
        saved = list(accumulate(gains, initial=0.0))
        worth = min(
            self._estimate(replies + n) / (replies + saved[n]) for n in _counts(replies, len(gains))
        )
        return max(
            _counts(width, len(gains)), key=lambda n: saved[n] * worth - self._estimate(width + n)
        )

    def _estimate(self, width: int) -> float:
        """Between measured widths the guess is a straight line; beyond them, in proportion."""
        widths = sorted(self._curve)
        at = bisect_left(widths, width)
        if at in (0, len(widths)):
            nearest = widths[min(at, len(widths) - 1)]
            return self._curve[nearest] * width / nearest
        low, high = widths[at - 1], widths[at]
        share = (width - low) / (high - low)
        return self._curve[low] * (1 - share) + self._curve[high] * share


def _counts(width: int, most: int) -> list[int]:
    return [
        count
        for count in range(most + 1)
        if count == 0 or width + count < _TILE or (width + count) % _TILE == 0
    ]


def nominal() -> Costs:
    """A typical CPU's curve, for when timing must not decide anything."""
    return Costs({1: 1.0, 2: 1.5, 4: 2.4, 8: 4.0, 15: 6.5, 16: 5.2, 64: 16.0})
