"""A tool, as the loop holds it."""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from loopl_actors.protocol.config import Budget, require_positive
from loopl_actors.protocol.content import ToolSpec, checked, clean


@dataclass(frozen=True)
class ToolContext:
    """Given to a tool that has a parameter of this type. The model never sees it.

    `cancelled` is set on a stop or a timeout: a long sync tool should poll it or wait on it.
    """

    conversation: str
    run_id: str
    tool_use_id: str
    context: Any = None
    cancelled: threading.Event = field(default_factory=threading.Event)


def context_parameter(function: Callable[..., Any]) -> str | None:
    """The parameter that is annotated as a `ToolContext`, also if the annotation is a string."""
    for name, annotation in getattr(inspect.unwrap(function), "__annotations__", {}).items():
        if name != "return" and re.search(r"\bToolContext\b", str(annotation)):
            return str(name)
    return None


@dataclass(frozen=True)
class SubAgent:
    """Stands in a tool's `handler` for an agent that the supervisor runs itself."""

    system_prompt: str
    tools: Sequence[Tool]
    budget: Budget


@dataclass(frozen=True, eq=False)
class Tool:
    """A handler, sync or async, that gets arguments of `input_schema` as keywords.

    `timeout` overrides `AgentConfig.tool_timeout`. An `exclusive` tool never runs twice at once.
    `needs_approval` is a flag, or a test that gets the arguments and the prompt's `context`.
    `bind` turns the model's arguments into the keywords, and raises `ValueError` for bad ones;
    without it they are checked against the schema and passed as they are.
    """

    name: str
    description: str
    input_schema: dict[str, Any]
    handler: Callable[..., Any] | SubAgent
    _: KW_ONLY
    timeout: float | None = None
    exclusive: bool = False
    needs_approval: bool | Callable[[dict[str, Any], Any], Any] = False
    bind: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", self.name):
            raise ValueError(
                f"{self.name!r} cannot name a tool; use up to 128 of A-Z, a-z, 0-9, '_', '-', '.'"
            )
        if not callable(self.handler) and not isinstance(self.handler, SubAgent):
            raise TypeError(f"the handler of {self.name} must be a function, not {self.handler!r}")
        require_positive(self, "timeout")

    @cached_property
    def spec(self) -> ToolSpec:
        schema = checked(self.input_schema, dict[str, Any], f"the schema of {self.name}")
        return ToolSpec(self.name, clean(self.description), schema)

    @cached_property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.handler)

    @cached_property
    def context_parameter(self) -> str | None:
        return context_parameter(self.handler) if callable(self.handler) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the handler directly, as the plain function that it was."""
        if isinstance(self.handler, SubAgent):
            raise TypeError(f"{self.name} is a sub-agent, which only a supervisor can run")
        return self.handler(*args, **kwargs)
