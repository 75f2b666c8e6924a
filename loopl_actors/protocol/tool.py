"""A tool, as the loop holds it."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
import threading
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from loopl_actors.protocol.config import Budget, require_positive
from loopl_actors.protocol.content import Message, ToolSpec, checked, clean

# The longest name that every model's API takes.
MAX_PORTABLE_NAME_CHARS = 64
# The `context_parameter` of a handler that takes any keywords, since no argument has this name.
CONTEXT_KEYWORD = "<tool context>"


def _no_store(message: object) -> Any:
    raise RuntimeError("this tool needs an agent's store; give it to an Agent")


@dataclass(frozen=True)
class ToolContext:
    """Given to a tool that has a parameter of this type. The model never sees it.

    `cancelled` is set on a stop or a timeout: a long sync tool should poll it or wait on it.
    `state` is JSON that lasts for the conversation. What the call changes in it is committed with
    its result, unless it raises or is cut short. `ask_store` is for `recall` and `memory`.
    """

    conversation: str
    run_id: str
    tool_use_id: str
    context: Any = None
    cancelled: threading.Event = field(default_factory=threading.Event)
    state: MutableMapping[str, Any] = field(default_factory=dict)
    on_progress: Callable[[str, float | None], None] | None = field(default=None, repr=False)
    ask_store: Callable[[Any], Any] = field(default=_no_store, repr=False)

    def progress(self, message: str = "", fraction: float | None = None) -> None:
        """Send the run's listeners a `ToolProgress` event. It never waits, in any thread.

        `fraction` is the part that is done, and is brought within 0 and 1.
        """
        if not isinstance(message, str):
            raise TypeError(f"progress takes text and then a fraction, not {message!r:.60}")
        if fraction is not None:
            fraction = None if math.isnan(fraction) else min(max(float(fraction), 0.0), 1.0)
        if self.on_progress:
            self.on_progress(message, fraction)


@dataclass(frozen=True)
class Deferred:
    """What a tool returns if its result comes later, by `Deliver`, within `timeout` seconds."""

    timeout: float = 86_400

    def __post_init__(self) -> None:
        require_positive(self, "timeout", needed=True)


def portable_name(name: str) -> str:
    """The nearest name that every model's API takes. Two names may give the same one."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_PORTABLE_NAME_CHARS]


def is_context(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return bool(re.fullmatch(r"([\w.]+\.)?ToolContext( \| None)?", annotation))
    return annotation in (ToolContext, ToolContext | None)


@dataclass(frozen=True)
class SubAgent:
    """Stands in a tool's `handler` for an agent that the supervisor runs itself."""

    system_prompt: str
    tools: Sequence[Tool]
    budget: Budget
    model: str | None = None


@dataclass(eq=False)
class ToolSource:
    """Tools that may change, by name: those that users were `first` given, and those of now.

    Any thread may replace `tools`, but none changes it in place.
    """

    first: Mapping[str, Tool] = field(default_factory=dict)
    tools: Mapping[str, Tool] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Tool:
    """A handler, sync or async, that gets arguments of `input_schema` as keywords.

    `timeout` overrides `AgentConfig.tool_timeout`. An `exclusive` tool runs one call at a time in
    each replica. An `idempotent` one is run again, under the same `tool_use_id`, if a crash cuts it
    short. One that is `always_shown` is in every request, however many tools there are. `origin` is
    the source that it came from, and its name there.
    `needs_approval` is a flag, or a test that gets the arguments and the prompt's `context`.
    `bind` turns the model's arguments into the keywords, and raises `ValueError` for bad ones;
    without it they are checked against the schema and passed as they are. The parameter for
    a `ToolContext` is found by its annotation. `offer` gets a prompt and the window, and gives the
    lines that the tool would find for it, for a model that does not think of asking.
    """

    name: str
    description: str
    input_schema: dict[str, Any]
    handler: Callable[..., Any] | SubAgent
    _: KW_ONLY
    timeout: float | None = None
    exclusive: bool = False
    idempotent: bool = False
    always_shown: bool = False
    origin: tuple[ToolSource, str] | None = field(default=None, repr=False)
    needs_approval: bool | Callable[[dict[str, Any], Any], Any] = False
    bind: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    context_parameter: str | None = None
    offer: Callable[[str, Sequence[Message], ToolContext], list[str]] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", self.name):
            raise ValueError(
                f"{self.name!r} cannot name a tool; use up to 128 of A-Z, a-z, 0-9, '_', '-', '.'"
            )
        if not callable(self.handler) and not isinstance(self.handler, SubAgent):
            raise TypeError(f"the handler of {self.name} must be a function, not {self.handler!r}")
        if not isinstance(self.needs_approval, bool) and not callable(self.needs_approval):
            raise TypeError(f"needs_approval of {self.name} must be True, False or a function")
        require_positive(self, "timeout")
        if callable(self.handler) and not self.context_parameter:
            # Some built-in functions have no signature, and so no such parameter.
            with contextlib.suppress(ValueError, NameError):
                for name, parameter in inspect.signature(self.handler).parameters.items():
                    if is_context(parameter.annotation):
                        object.__setattr__(self, "context_parameter", name)

    @cached_property
    def spec(self) -> ToolSpec:
        schema = checked(self.input_schema, dict[str, Any], f"the schema of {self.name}")
        return ToolSpec(self.name, clean(self.description), schema)

    @cached_property
    def may_defer(self) -> bool:
        """Whether a result might be delivered for a call before the handler has returned."""
        returns = getattr(self.handler, "__annotations__", {}).get("return")
        return bool(self.context_parameter) or "Deferred" in str(returns)

    @cached_property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.handler, type(self.handler).__call__)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the handler directly, as the plain function that it was."""
        if isinstance(self.handler, SubAgent):
            raise TypeError(f"{self.name} is a sub-agent, which only a supervisor can run")
        return self.handler(*args, **kwargs)
