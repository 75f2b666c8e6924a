"""Notices a model that makes the same calls again and again."""

from collections.abc import Sequence

import msgspec

from loopl_actors.protocol.content import ToolUse
from loopl_actors.protocol.events import LoopWarning


class Streak(msgspec.Struct, frozen=True):
    """How many times in a row the same calls have come."""

    signature: bytes = b""
    count: int = 0

    def after(self, uses: Sequence[ToolUse]) -> "Streak":
        signature = msgspec.json.encode([(use.name, use.input) for use in uses], order="sorted")
        return Streak(signature, self.count + 1 if signature == self.signature else 1)


class Streaks(msgspec.Struct, frozen=True):
    call: Streak = Streak()
    batch: Streak = Streak()


def watch(
    streaks: Streaks, uses: Sequence[ToolUse], threshold: int
) -> tuple[Streaks, LoopWarning | None]:
    """Count a reply's calls. There is a warning at each multiple of the threshold."""
    call, batch, warning = streaks.call, streaks.batch.after(uses), None
    if batch.count % threshold == 0:
        warning = LoopWarning(tuple(use.name for use in uses), batch.count)
    for use in uses:
        call = call.after([use])
        if call.count % threshold == 0:
            warning = warning or LoopWarning((use.name,), call.count)
    return Streaks(call, batch), warning
