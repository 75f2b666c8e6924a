"""What a batch of each width costs on this machine just now, and how much drafting that buys."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

_LIFETIME = 512  # Steps. Costs move with the length of the context and the load on the machine.


class Costs:
    """Learns from the steps that are taken anyway, so nothing is spent on calibration."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._measured_at: dict[int, int] = {}
        self._step = 0

    @classmethod
    def nominal(cls) -> "Costs":
        """A typical CPU's curve, for when timing must not decide anything."""
        costs = cls()
        for width, steps in {1: 1.0, 2: 1.5, 4: 2.4, 8: 4.0, 15: 6.5, 16: 5.2, 64: 16.0}.items():
            costs.observe(width, steps)
        return costs

    def observe(self, width: int, seconds: float) -> None:
        self._step += 1
        # Noise only ever adds time, so a quick step is believed more than a slow one.
        known = self._seconds.get(width, seconds)
        self._seconds[width] = known + (seconds - known) * (0.5 if seconds < known else 0.2)
        self._measured_at[width] = self._step
        for old in [w for w, at in self._measured_at.items() if at < self._step - _LIFETIME]:
            del self._seconds[old], self._measured_at[old]

    def estimate(self, width: int) -> float:
        """Between measured widths the guess is a straight line; beyond them, in proportion."""
        widths = sorted(self._seconds)
        at = bisect_left(widths, width)
        if at in (0, len(widths)):
            nearest = widths[min(at, len(widths) - 1)]
            return self._seconds[nearest] * width / nearest
        low, high = widths[at - 1], widths[at]
        share = (width - low) / (high - low)
        return self._seconds[low] * (1 - share) + self._seconds[high] * share

    def affordable(self, chances: Sequence[float], replies: int, width: int) -> int:
        """How many drafted tokens to add to a batch of `width` that advances so many `replies`.

        `chances` is sorted, the likeliest first. A token that turns out right is worth the time
        per token of the best step that could have been taken for it instead.
        """
        if not self._seconds or not chances:
            return 0
        gains = list(accumulate(chances, initial=0.0))
        worth = min(self.estimate(replies + n) / (replies + gain) for n, gain in enumerate(gains))
        return max(range(len(gains)), key=lambda n: gains[n] * worth - self.estimate(width + n))
