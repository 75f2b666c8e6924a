"""The settings of a supervisor. Times are in seconds."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, Protocol, Self

import msgspec
from msgspec.structs import replace

from loopl_actors.protocol.content import MAX_DEPTH, Message
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import MAX_REPLY_CHARS, Model, Priority


def require_positive(owner: object, *names: str, whole: bool = False, needed: bool = False) -> None:
    """Raise `ValueError` unless each attribute is finite and above 0, or an optional `None`."""
    for name in names:
        value = getattr(owner, name)
        number = isinstance(value, int if whole else (int, float)) and not isinstance(value, bool)
        if (needed or value is not None) and not (number and 0 < value < math.inf):
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"{type(owner).__name__}.{name} must be {kind} above 0, not {value!r}")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Budget(Settings, frozen=True):
    """What one run may spend; `None` is no limit. A run that reaches a limit halts."""

    max_iterations: int | None = None
    max_tool_calls: int | None = None
    max_wall_time: float | None = None
    max_generated_tokens: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "max_iterations", "max_generated_tokens", whole=True)
        require_positive(self, "max_wall_time")
        if self.max_tool_calls != 0:
            require_positive(self, "max_tool_calls", whole=True)


class RunOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The keywords of a prompt that are stored with its run. A new one is declared only here.

    `budget` and `system_prompt` replace the supervisor's, and `tools` narrows its tools by name.
    `context` is JSON for tools and hooks, which the model never sees. `model` names one of the
    supervisor's `models`, and `images` are shown with the text.
    """

    budget: Budget | None = None
    system_prompt: str | None = None
    tools: Sequence[str] | None = None
    context: Any = None
    priority: Priority = "interactive"
    model: str | None = None
    images: Sequence[Image] | None = None

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RunOptions.__struct_fields__}


class Retry(Settings, frozen=True):
    """Backoff for a throttled or crashed model: the wait doubles, up to `max_delay`."""

    max_attempts: int = 6
    initial_delay: float = 4
    max_delay: float = 240

    def __post_init__(self) -> None:
        require_positive(self, "max_attempts", whole=True, needed=True)
        delays = (name for name in ("initial_delay", "max_delay") if getattr(self, name) != 0)
        require_positive(self, *delays, needed=True)


class LoopDetector(Settings, frozen=True):
    """Warns when one call, or one batch, comes `threshold` times in a row; may also halt."""

    threshold: int = 3
    halt: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, int) or self.threshold < 2:
            raise ValueError(f"LoopDetector.threshold must be 2 or more, not {self.threshold!r}")


class Limits(Settings, frozen=True):
    """Bounds that keep a daemon up whatever arrives. docs/guarantees.md says what each does."""

    max_prompt_chars: int = 1_000_000
    max_result_chars: int = 100_000
    max_stored_result_chars: int = 5_000_000
    max_reply_chars: int = MAX_REPLY_CHARS
    max_argument_depth: int = 64
    max_calls_per_reply: int = 64
    max_queued_prompts: int = 1_000
    max_agent_depth: int = 3
    threads: int = 32
    max_abandoned_threads: int = 64
    max_restarts: int = 10
    max_images: int = 100
    max_state_bytes: int = 100_000

    def __post_init__(self) -> None:
        require_positive(self, *self.__struct_fields__, whole=True, needed=True)
        if self.max_argument_depth > MAX_DEPTH // 2:
            raise ValueError(f"Limits.max_argument_depth can be at most {MAX_DEPTH // 2}")


class Window(msgspec.Struct, frozen=True):
    """What a conversation manager is given: `messages` to be cut down to `limit` tokens.

    `task` holds the indexes of the latest prompt and its steering, which must be kept.
    `overflowed` is true when the model has refused the window, so that it must shrink.
    `timeout` is how long the manager may take. `hooked` is true when a hook sees each request.

    `model` is the supervisor's, for a manager that writes summaries. `guard(model)` gives a model
    whose requests pass the run's hooks and budget, as those of `model` do. Both stream as async
    generators. `unguarded` is the supervisor's model itself, for a manager to wrap and then guard.
    """

    messages: tuple[Message, ...]
    task: tuple[int, ...]
    limit: int
    tokens: Callable[[Message], float]
    overflowed: bool = False
    conversation: str = ""
    context_length: int = 0
    model: Model | None = None
    timeout: float | None = None
    guard: Callable[[Model], Model] = lambda model: model
    unguarded: Model | None = None
    hooked: bool = False


class ConversationManager(Protocol):
    def reduce_context(self, window: Window) -> Sequence[Message] | Awaitable[Sequence[Message]]:
        """What the model should see instead. Cut deeply: after each cut it rereads the rest."""


class AgentConfig(Settings, frozen=True, kw_only=True):
    """A supervisor's settings. No manager means the sliding window, and no timeout no limit."""

    budget: Budget = Budget()
    loop_detector: LoopDetector | None = LoopDetector()
    retry: Retry = Retry()
    conversation_manager: ConversationManager | None = None
    offer_matches: bool | None = None
    tool_executor: Literal["concurrent", "sequential"] = "concurrent"
    tool_search: bool = True
    tool_timeout: float | None = 300
    hook_timeout: float | None = 60
    approval_timeout: float = 3600
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        require_positive(self, "tool_timeout", "hook_timeout", "approval_timeout")
        if self.tool_executor not in ("concurrent", "sequential"):
            raise ValueError(
                f"tool_executor must be 'concurrent' or 'sequential', not {self.tool_executor!r}"
            )
        kinds: dict[str, Any] = {
            "budget": Budget,
            "loop_detector": LoopDetector | None,
            "retry": Retry,
            "offer_matches": bool | None,
            "tool_search": bool,
            "approval_timeout": int | float,
            "limits": Limits,
        }
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"AgentConfig.{name} must be {kind}, not {getattr(self, name)!r}")
        manager = self.conversation_manager
        if manager is not None and not hasattr(manager, "reduce_context"):
            raise TypeError(f"the conversation manager {manager!r} needs a reduce_context method")

    @classmethod
    def guarded(cls, **changes: Any) -> Self:
        """For runs that nobody watches: 20 iterations, and a halt at the third repeat."""
        config = cls(**{"loop_detector": LoopDetector(halt=True), **changes})
        iterations = config.budget.max_iterations or 20
        return replace(config, budget=replace(config.budget, max_iterations=iterations))
