"""What becomes of a schedule when it is replaced, when it is due, and when the clock goes back."""

import math

from msgspec.structs import replace

from loopl_actors.protocol.records import StoredSchedule
from loopl_actors.protocol.times import TOLERANCE_S, iso

# A tick that is later than this, or than half of its interval, counts as missed.
GRACE_S = 60


def first(new: StoredSchedule, old: StoredSchedule | None, now: float) -> StoredSchedule:
    """A schedule with its first tick, or with the place in time of the one that it replaces."""
    timing = new.timing
    if old:
        # The only tick of a schedule is never skipped for the sake of an earlier one.
        last_run_id = old.last_run_id if timing.at is None else None
        new = replace(new, revision=old.revision + 1, last_run_id=last_run_id)
    if old and old.planned <= now:
        if old.timing == timing:
            return replace(new, due=old.due, planned=old.planned)
        if old.timing.every and timing.every:
            return replace(new, due=old.due - old.timing.every + timing.every, planned=old.planned)
    return replace(new, due=timing.after(now, now) if timing.at is None else timing.at, planned=now)


def advance(schedule: StoredSchedule, now: float) -> tuple[StoredSchedule, float | None]:
    """The schedule as it should be now, and the time of the tick to run, if there is one.

    Its `due` is infinite once no tick is left.
    """
    timing, due = schedule.timing, schedule.due
    if due > now + TOLERANCE_S:
        set_back = schedule.planned > now
        return first(schedule, schedule, now) if set_back else schedule, None
    missed_before = now - min(GRACE_S, (timing.every or math.inf) / 2)
    tick = due if due >= missed_before else timing.after(missed_before, due)
    following = timing.after(max(now, due) + TOLERANCE_S, due)
    moved = replace(schedule, due=following, planned=now, revision=schedule.revision + 1)
    if tick < following:
        return moved, tick
    return moved, due if schedule.missed == "once" else None


def run_id(schedule_id: str, tick: float) -> str:
    """As in `disks@2030-01-07T06:00:00Z`. A conversation never runs the same id twice."""
    return f"{schedule_id}@{iso(tick)}"
