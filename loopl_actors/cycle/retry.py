"""How long to wait before a model that failed is called again."""

from loopl_actors.protocol.config import Retry


def backoff(retry: Retry, failures: int, retry_after: float | None) -> float:
    """Seconds to wait: double for each failure, or what the provider asked for, up to the cap."""
    delay: float = retry.initial_delay * 2 ** min(failures - 1, 64)
    asked = retry_after if isinstance(retry_after, int | float) else 0
    return min(max(delay, asked), retry.max_delay)
