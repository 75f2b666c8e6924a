"""Budgets, the loop detector and backoff: plain arithmetic."""

from collections.abc import Sequence

import msgspec

from loopl_actors.protocol.config import Budget, Retry
from loopl_actors.protocol.content import ToolUse
from loopl_actors.protocol.events import LoopWarning
from loopl_actors.protocol.records import Progress


def exhausted(budget: Budget, progress: Progress) -> str | None:
    """The limit that a run has reached. A timer watches `max_wall_time`."""
    spent = {
        "max_iterations": progress.cycles,
        "max_tool_calls": progress.tool_calls,
        "max_generated_tokens": progress.output_tokens + progress.unreported_tokens,
    }
    for name, amount in spent.items():
        if (limit := getattr(budget, name)) is not None and amount >= limit:
            return f"{name}={limit}"
    return None


def tokens_left(budget: Budget, progress: Progress) -> int | None:
    most = budget.max_generated_tokens
    return None if most is None else most - progress.output_tokens - progress.unreported_tokens


def share(own: Budget, parent: Budget, progress: Progress, children: int) -> Budget:
    """A sub-agent's budget: its own, within an even share of what its parent has left."""

    def within(name: str, spent: int, among: int, least: int) -> int | None:
        limits = [getattr(own, name)]
        if (total := getattr(parent, name)) is not None:
            limits.append(max((total - spent) // among, least))
        return min((limit for limit in limits if limit is not None), default=None)

    tokens = progress.output_tokens + progress.unreported_tokens
    return Budget(
        max_iterations=within("max_iterations", 0, 1, 1),
        max_tool_calls=within("max_tool_calls", progress.tool_calls, children, 0),
        max_wall_time=own.max_wall_time,
        max_generated_tokens=within("max_generated_tokens", tokens, children, 1),
    )


class Streak(msgspec.Struct, frozen=True):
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


def backoff(retry: Retry, failures: int, retry_after: float | None) -> float:
    delay: float = retry.initial_delay * 2 ** min(failures - 1, 64)
    asked = retry_after if isinstance(retry_after, int | float) else 0
    return min(max(delay, asked), retry.max_delay)
