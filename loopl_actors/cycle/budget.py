"""What a run has left of its budget, and the share that its sub-agents get."""

from loopl_actors.protocol.config import Budget
from loopl_actors.protocol.records import Progress


def exhausted(budget: Budget, progress: Progress) -> str | None:
    """The limit that a run has reached. A timer watches `max_wall_time`."""
    for name, limit, spent in (
        ("max_iterations", budget.max_iterations, progress.cycles),
        ("max_tool_calls", budget.max_tool_calls, progress.tool_calls),
        ("max_generated_tokens", budget.max_generated_tokens, progress.generated_tokens),
    ):
        if limit is not None and spent >= limit:
            return f"{name}={limit}"
    return None


def tokens_left(budget: Budget, progress: Progress) -> int | None:
    most = budget.max_generated_tokens
    return None if most is None else most - progress.generated_tokens


def share(own: Budget, parent: Budget, progress: Progress, children: int) -> Budget:
    """A sub-agent's budget: its own, within an even share of what its parent has left."""

    def within(name: str, spent: int, among: int, least: int) -> int | None:
        limits = [getattr(own, name)]
        if (total := getattr(parent, name)) is not None:
            limits.append(max((total - spent) // among, least))
        return min((limit for limit in limits if limit is not None), default=None)

    return Budget(
        max_iterations=within("max_iterations", 0, 1, 1),
        max_tool_calls=within("max_tool_calls", progress.tool_calls, children, 0),
        max_wall_time=own.max_wall_time,
        max_generated_tokens=within("max_generated_tokens", progress.generated_tokens, children, 1),
    )
