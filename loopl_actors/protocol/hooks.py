"""The nine hook events. A hook changes the run by assigning to the fields in `WRITABLE`."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import msgspec
from msgspec.structs import replace

from loopl_actors.protocol.content import Message, ToolResult, ToolSpec, ToolUse
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.stream import StopReason
from loopl_actors.protocol.tool import Tool


class HookEvent(msgspec.Struct, kw_only=True):
    """What a hook is called with. `context` is that of the prompt that it works for."""

    WRITABLE: ClassVar[tuple[str, ...]] = ()
    # After hooks run in reverse, and all of them run even if one raises.
    UNWINDS: ClassVar[bool] = False

    conversation: str = ""
    run_id: str = ""
    context: Any = None


Hook = Callable[[Any], Any]


class BeforeInvocationEvent(HookEvent):
    """A prompt starts, or steers a run. `messages` is what it adds: nothing, if it continues."""

    WRITABLE = ("messages", "cancel")

    messages: list[Message]
    cancel: bool | str = False


class MessageAddedEvent(HookEvent):
    message: Message


class BeforeModelCallEvent(HookEvent):
    """Changes apply to this one request, and not to the window."""

    WRITABLE = ("messages", "system_prompt", "tools", "cancel")

    messages: list[Message]
    system_prompt: str
    tools: list[ToolSpec]
    projected_input_tokens: int
    cancel: bool | str = False

    @classmethod
    def about(cls, request: ModelRequest, tokens: int) -> Self:
        return cls(list(request.messages), request.system_prompt, list(request.tools), tokens)

    def applied_to(self, request: ModelRequest) -> ModelRequest:
        """The request with the changes that the hooks made."""
        messages, tools = tuple(self.messages), tuple(self.tools)
        return replace(request, messages=messages, system_prompt=self.system_prompt, tools=tools)


class ModelStopResponse(msgspec.Struct, frozen=True):
    message: Message
    stop_reason: StopReason


class AfterModelCallEvent(HookEvent):
    """`stop_response` is `None` if the call failed or was not made. `retry` discards it."""

    WRITABLE = ("stop_response", "retry")
    UNWINDS = True

    stop_response: ModelStopResponse | None = None
    exception: BaseException | None = None
    attempt_count: int = 1
    retry: bool = False


class BeforeToolsEvent(HookEvent):
    """`cancel` gives every call of the reply an error result, and the run goes on."""

    WRITABLE = ("cancel",)

    message: Message
    cancel: bool | str = False


class BeforeToolCallEvent(HookEvent):
    """`selected_tool` is `None` for a name that the run has no tool for."""

    WRITABLE = ("tool_use", "selected_tool", "cancel_tool", "needs_approval")

    tool_use: ToolUse
    selected_tool: Tool | None
    cancel_tool: bool | str = False
    needs_approval: bool = False


class AfterToolCallEvent(HookEvent):
    """`cancel_message` is set if the call was refused or cut short. `retry` runs it again."""

    WRITABLE = ("result", "retry")
    UNWINDS = True

    tool_use: ToolUse
    selected_tool: Tool | None
    result: ToolResult
    exception: BaseException | None = None
    cancel_message: str | None = None
    retry: bool = False


class AfterToolsEvent(HookEvent):
    """`message` holds the results. `end_turn` ends the run; a string becomes its answer."""

    WRITABLE = ("end_turn",)
    UNWINDS = True

    message: Message
    end_turn: bool | str = False


class AfterInvocationEvent(HookEvent):
    UNWINDS = True

    result: AgentResult
