"""How a run ended."""

from typing import Any, Literal

import msgspec

from loopl_actors.protocol.content import Message
from loopl_actors.protocol.stream import StopReason, Usage

Outcome = Literal["answered", "halted", "failed"]


class Metrics(msgspec.Struct, frozen=True):
    """Tokens are those that the model reported. Calls and tokens include sub-agents'.

    `usage` has the same tokens by model, in the order that the models were first used.
    """

    cycle_count: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    tokens_per_second: float | None = None
    model_time_s: float = 0
    tool_time_s: float = 0
    wall_time_s: float = 0
    usage: tuple[Usage, ...] = ()


class AgentResult(msgspec.Struct, frozen=True):
    """What a run came to. Unless it answered, `reason` says why for code, and `summary` for people.

    `text` is that of the last reply, which is partial after a cancel. `run_id` names the run that
    did the work, which for a steering prompt is the one that it joined. A run that is
    `suspended` failed for want of a model, and waits in the store to be run on.
    """

    outcome: Outcome
    reason: str | None = None
    summary: str = ""
    stop_reason: StopReason | None = None
    text: str = ""
    output: Any = None
    messages: tuple[Message, ...] = ()
    metrics: Metrics = Metrics()
    conversation: str = ""
    run_id: str = ""
    suspended: bool = False

    @property
    def final(self) -> bool:
        """False if the same prompt, sent again with its `run_id`, may yet get another result."""
        return not self.suspended and self.reason not in (
            "shutdown",
            "no_daemon",
            "taken_over",
            "store_error",
            "internal_error",
            "busy",
            "queue_full",
        )

    def __str__(self) -> str:
        return self.text if self.outcome == "answered" else self.summary
