"""What the benchmark tells a side's process, and what it hears back."""

from typing import Any, Protocol

import msgspec

from benchmarks.task_format import Call, Exchange, Step

MAX_CYCLES = 10


class Tuning(msgspec.Struct, frozen=True):
    """The peer's settings.

    With `window`, the conversation grows to the second size and is cut to the first. With
    `restore_slot`, a new server loads the state that the last one saved. `background_limit` is the
    number of background prompts that the client lets the server have at once.
    """

    flags: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    window: tuple[int, int] | None = None
    restore_slot: bool = False
    background_limit: int | None = None


class Plan(msgspec.Struct, frozen=True):
    """The work of one process. `warm_up` is not timed, and `background` runs behind `prompts`.

    `options` are for our `LocalModel`. `pause` is the idle time before each of the prompts.
    """

    module: str
    gguf: str
    threads: int
    tuning: Tuning = Tuning()
    options: dict[str, Any] = {}
    context: int = 8192
    max_tokens: int = 512
    kit: str = "none"
    files: dict[str, str] = {}
    warm_up: list[Step] = []
    background: list[Step] = []
    prompts: list[Step] = []
    at_once: bool = False
    pause: float = 0


class Reply(msgspec.Struct, frozen=True):
    answer: str
    cut: bool
    calls: list[Call]
    seconds: float


class Outcome(msgspec.Struct, frozen=True):
    """`began` is when the first prompt was sent, on the monotonic clock, which processes share."""

    replies: list[Reply]
    began: float
    prefilled: int
    generated: int
    peak_bytes: int = 0
    peak_unmapped_bytes: int = 0


class Side(Protocol):
    async def ask(self, conversation: str, prompt: str, background: bool) -> tuple[str, bool]:
        """The final text, and whether it was cut at the token limit."""

    def set_history(self, conversation: str, history: list[Exchange]) -> None:
        """Put these turns in place of the conversation's own."""

    async def idle(self, seconds: float) -> None:
        """Let this much time pass with no prompt."""

    def totals(self) -> tuple[int, int]:
        """The tokens that the model's process has prefilled and generated since it started."""
