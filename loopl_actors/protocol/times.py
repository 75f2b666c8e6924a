"""Moments as users give them, and the places in a list of runs."""

import math
from datetime import UTC, datetime
from typing import NamedTuple, Self

LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
# A clock may round the time of a timer down by this much.
TOLERANCE_S = 1e-6


def seconds(moment: datetime | float, name: str) -> float:
    """Seconds since the epoch. Raises for a time with no zone, which could be any of many."""
    if isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise ValueError(
                f"{name} is {moment}, with no time zone; "
                "give it a tzinfo, or call its astimezone() if it is this machine's local time"
            )
        return max(moment.timestamp(), 0) if moment.year < 9999 else LATEST
    if isinstance(moment, bool) or not isinstance(moment, int | float):
        raise TypeError(f"{name} must be a datetime or seconds since the epoch, not {moment!r:.60}")
    if not 0 <= moment <= LATEST:
        raise ValueError(f"{name} is {moment!r:.60}, which is no date; count in seconds")
    return float(moment)


def iso(moment: float) -> str:
    """As in `2030-01-31T06:00:00Z`."""
    return f"{datetime.fromtimestamp(moment, UTC).replace(tzinfo=None).isoformat()}Z"


class Cursor(NamedTuple):
    """A run's place among the others. It stays valid when that run is forgotten."""

    number: int
    created: float

    def __str__(self) -> str:
        return f"{self.number}_{self.created!r}"

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            number, created = str.split(text, "_")
            if 0 <= int(number) < 2**63 and math.isfinite(float(created)):
                return cls(int(number), float(created))
        except (TypeError, ValueError):
            pass
        raise ValueError(f"before must be the `cursor` of a listed run, not {text!r:.60}")
