"""What the benchmark tells a side's process, and what it hears back."""

from typing import Protocol

import msgspec

from benchmarks.task_format import Call

MAX_CYCLES = 10


class Tuning(msgspec.Struct, frozen=True):
    """The peer's settings. With `window`, it grows to the second size and is cut to the first."""

    flags: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    window: tuple[int, int] | None = None
    save_slot: bool = False


class Plan(msgspec.Struct, frozen=True):
    """`warm_up` and `prompts` are pairs of a conversation and a text."""

    module: str
    gguf: str
    threads: int
    tuning: Tuning = Tuning()
    context: int = 8192
    max_tokens: int = 512
    kit: str = "none"
    warm_up: list[tuple[str, str]] = []
    prompts: list[tuple[str, str]] = []
    at_once: bool = False
    durable: bool = False


class Reply(msgspec.Struct, frozen=True):
    answer: str
    cut: bool
    calls: list[Call]
    seconds: float


class Outcome(msgspec.Struct, frozen=True):
    """`began` and `ended` are on the monotonic clock, which processes share."""

    replies: list[Reply]
    began: float
    ended: float
    prefilled: int
    generated: int
    peak_bytes: int = 0


class Side(Protocol):
    async def ask(self, conversation: str, prompt: str) -> tuple[str, bool]:
        """The final text, and whether it was cut at the token limit."""

    def totals(self) -> tuple[int, int]:
        """The tokens that the model's process has prefilled and generated since it started."""
