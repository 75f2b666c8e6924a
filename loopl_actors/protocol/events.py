"""What a run tells its `reply_to` and the subscribers. A terminal event is the last."""

import functools
from typing import Any, Literal

import msgspec

from loopl_actors.protocol import errors
from loopl_actors.protocol.content import Message, ToolResult, ToolUse
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.stream import StopReason, Usage


class RunRef(msgspec.Struct, frozen=True):
    conversation: str
    run_id: str


class Event(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """`parent` is set on the events of a sub-agent."""

    conversation: str = ""
    run_id: str = ""
    parent: RunRef | None = None


class Accepted(Event, frozen=True):
    """The prompt is in the store. If it is a sub-agent's, `sub_agent` is that tool's name."""

    sub_agent: str | None = None


class CycleStarted(Event, frozen=True):
    cycle: int


class Delta(Event, frozen=True):
    """A piece of a reply as it is written."""

    delta: str


class Text(Delta, frozen=True):
    pass


class Reasoning(Delta, frozen=True):
    pass


class ToolUseStream(Delta, frozen=True):
    """A piece of a call's arguments, as JSON."""

    name: str
    tool_use_id: str


class Discarded(Event, frozen=True):
    """The deltas of the current reply are withdrawn, so stop showing them."""


class ModelLoading(Event, frozen=True):
    stage: Literal["download", "import", "load", "read"]
    name: str
    fraction: float | None = None
    device: str | None = None
    warning: str | None = None


class ModelFallback(Event, frozen=True):
    """The model of this `name` is asked for the reply, in place of one that failed."""

    name: str
    cause: str = ""


class ModelResponded(Event, frozen=True):
    stop_reason: StopReason
    usage: Usage | None
    duration_s: float


class MessageAdded(Event, frozen=True):
    message: Message


class ToolStarted(Event, frozen=True):
    tool_use: ToolUse


class ToolProgress(Event, frozen=True):
    """A running tool's own report. `fraction` is from 0 to 1. It is not stored."""

    tool_use: ToolUse
    message: str
    fraction: float | None = None


class ToolFinished(Event, frozen=True):
    """The result is in the store. Every call gets one, also a call that never started."""

    tool_use: ToolUse
    result: ToolResult


class ApprovalNeeded(Event, frozen=True):
    """The call waits for a `Decide` until `deadline`, in seconds since the epoch.

    `context` is that of the prompt, as for `ResultNeeded`.
    """

    approval_id: str
    tool_use: ToolUse
    deadline: float
    sub_agent: str | None = None
    context: Any = None


class ResultNeeded(Event, frozen=True):
    """The tool has returned `Deferred`, so the call waits for a `Deliver` until `deadline`."""

    tool_use: ToolUse
    deadline: float
    sub_agent: str | None = None
    context: Any = None

    @property
    def tool_use_id(self) -> str:
        return self.tool_use.id


class Throttle(Event, frozen=True):
    """The model is tried again in `delay` seconds."""

    delay: float
    cause: str = ""


class ContextPressure(Event, frozen=True):
    """The request has grown to about `tokens`, and will be cut before the next model call."""

    tokens: int
    context_length: int


class ContextReduced(Event, frozen=True):
    """The window was cut. The sizes are estimates."""

    tokens_before: int
    tokens_after: int


class LoopWarning(Event, frozen=True):
    tools: tuple[str, ...]
    repeats: int


class StateChanged(Event, frozen=True):
    """For subscribers that ask. `detail` names the hook event, or the model that a prompt chose."""

    state: str
    detail: str = ""


class EventsMissed(Event, frozen=True):
    """For a connected agent's subscribers, of no run. `connected` is whether it has a daemon."""

    connected: bool


class Terminal(Event, frozen=True):
    result: AgentResult


class Finished(Terminal, frozen=True):
    """The run answered or halted."""


class ForceStop(Terminal, frozen=True, dict=True):
    """The run hit the output limit or failed."""

    @functools.cached_property
    def error(self) -> errors.LooplError:
        """What `Agent` raises. In the process where the run failed, it has its `__cause__`."""
        kinds: dict[str | None, type[errors.LooplError]] = {
            "output_limit": errors.MaxTokensReachedError,
            "context_overflow": errors.ContextWindowOverflowError,
        }
        error = kinds.get(self.result.reason, errors.EventLoopError)(self.result.summary)
        error.result = self.result
        return error


def terminal(
    result: AgentResult,
    run: RunRef,
    parent: RunRef | None = None,
    cause: BaseException | None = None,
) -> Terminal:
    """The event that ends a run with this result, which takes the run's names if it has none."""
    if not result.run_id:
        result = msgspec.structs.replace(result, conversation=run.conversation, run_id=run.run_id)
    forced = result.outcome == "failed" or result.reason == "output_limit"
    event = (ForceStop if forced else Finished)(
        result, conversation=run.conversation, run_id=run.run_id, parent=parent
    )
    if isinstance(event, ForceStop):
        event.error.__cause__ = cause
    return event
