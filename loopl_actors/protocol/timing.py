"""When a schedule's ticks come: once, at an interval, or by cron in a time zone."""

import difflib
import math
from datetime import datetime, timedelta
from typing import Any, Literal
from zoneinfo import ZoneInfo, available_timezones

import msgspec
import tzlocal
from cronsim import CronSim, CronSimError

Missed = Literal["once", "skip"]
SHORTEST_S, LONGEST_S = 0.001, 100 * 366 * 86400


class Timing(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of `at`, in seconds since the epoch, `every`, and `cron` with its `timezone`."""

    at: float | None = None
    every: float | None = None
    cron: str | None = None
    timezone: str | None = None

    def after(self, moment: float, since: float) -> float:
        """The first tick later than `moment`, or infinity. Intervals are counted from `since`."""
        if self.every:
            return round(since + self.every * (math.floor((moment - since) / self.every) + 1), 6)
        if self.cron and self.timezone:
            start = datetime.fromtimestamp(moment, ZoneInfo(self.timezone))
            # If an hour comes twice, cronsim puts a fixed time in the first, which may be past.
            ticks = map(datetime.timestamp, CronSim(self.cron, start))
            return next((tick for tick in ticks if tick > moment), math.inf)
        return self.at if self.at is not None and self.at > moment else math.inf


def interval(every: Any) -> float:
    """A schedule's `every` in seconds."""
    if isinstance(every, timedelta):
        every = every.total_seconds()
    if isinstance(every, bool) or not isinstance(every, int | float):
        raise TypeError(f"every must be a number of seconds or a timedelta, not {every!r:.60}")
    if not SHORTEST_S <= every <= LONGEST_S:
        raise ValueError(f"every must be from {SHORTEST_S} seconds to a century, not {every!r:.60}")
    return float(every)


def plain_cron(cron: Any) -> str:
    """The expression with single spaces. Raises unless it has five fields and ever matches."""
    if not isinstance(cron, str):
        raise TypeError(f"cron must be text such as '0 7 * * *', not {cron!r:.60}")
    try:
        # Programs differ on what a sixth field means, and with one cronsim ignores daylight saving.
        if len(fields := cron.split()) != 5:
            raise CronSimError(f"It has {len(fields)} fields")
        if next(CronSim(cron, datetime(2000, 1, 1)), None) is None:
            raise CronSimError("No date matches it")
    except CronSimError as error:
        raise ValueError(
            f"the cron expression {cron!r:.80} is not valid: {str(error).lower()}; give the "
            "minute, hour, day of the month, month and day of the week, as in '30 7 * * MON-FRI'"
        ) from None
    return " ".join(fields)


def zone_name(timezone: Any) -> str:
    """The IANA name of a zone or, with `None`, of this machine's."""
    name = str(tzlocal.get_localzone() if timezone is None else timezone)
    try:
        ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        known = {each.lower(): each for each in sorted(available_timezones())}
        known |= {key.rpartition("/")[2]: each for key, each in known.items()}
        close = difflib.get_close_matches(name.lower()[:60], known, n=1, cutoff=0.8)
        what = "this machine's time zone" if timezone is None else "the time zone"
        raise ValueError(
            f"{what} {name!r:.60} is not known; "
            f"give timezone an IANA name, such as {known[close[0]] if close else 'Europe/Oslo'!r}"
        ) from None
    return name
