"""What the benchmark tells a side's process, and what it hears back."""

from typing import Protocol

import msgspec

from benchmarks.kit import Call

MAX_CYCLES = 6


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
    context: int
    max_tokens: int
    kit: str
    warm_up: list[tuple[str, str]]
    prompts: list[tuple[str, str]]
    at_once: bool
    durable: bool
    tuning: Tuning


class Reply(msgspec.Struct, frozen=True):
    answer: str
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
    async def ask(self, conversation: str, prompt: str) -> str:
        """The final text, also when it was cut at the token limit."""

    def totals(self) -> tuple[int, int]:
        """The tokens that the model's process has prefilled and generated since it started."""
