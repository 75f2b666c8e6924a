"""The best settings found for the peer, chosen for each workload on its own."""

from benchmarks.plan import Tuning


def flags(text: str) -> tuple[str, ...]:
    return tuple(text.split())


TUNED = {
    "short": Tuning(),
    "long": Tuning(),
    "crowd": Tuning(),
    "resume": Tuning(flags("-np 1"), save_slot=True),
    "edit": Tuning(),
    "chat": Tuning(),
}
