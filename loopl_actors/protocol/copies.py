"""Copies to hand to user code, so that changing a call's arguments there cannot change a run."""

from typing import Any, TypeVar

from msgspec.structs import replace

from loopl_actors.protocol import events
from loopl_actors.protocol.content import Message, ToolUse
from loopl_actors.protocol.result import AgentResult

T = TypeVar("T")


def detached(value: T) -> T:
    """The same event, result, message or JSON, sharing no list or dict with the original."""
    copier = _COPIERS.get(type(value))
    return copier(value) if copier else value


def _message(message: Message) -> Message:
    if not any(isinstance(block, ToolUse) for block in message.content):
        return message
    return replace(message, content=tuple(map(detached, message.content)))


def _result(result: AgentResult) -> AgentResult:
    messages = tuple(map(_message, result.messages))
    return replace(result, messages=messages, output=detached(result.output))


def _terminal(event: events.Terminal) -> events.Terminal:
    cause = event.error.__cause__ if isinstance(event, events.ForceStop) else None
    run = events.RunRef(event.conversation, event.run_id)
    return events.terminal(_result(event.result), run, event.parent, cause)


def _about_a_call(event: Any) -> Any:
    return replace(event, tool_use=detached(event.tool_use))


def _about_a_wait(event: Any) -> Any:
    return replace(_about_a_call(event), context=detached(event.context))


_COPIERS: dict[type, Any] = {
    dict: lambda data: {key: detached(each) for key, each in data.items()},
    list: lambda data: [detached(each) for each in data],
    ToolUse: lambda use: replace(use, input=detached(use.input)),
    Message: _message,
    AgentResult: _result,
    events.MessageAdded: lambda event: replace(event, message=_message(event.message)),
    events.ApprovalNeeded: _about_a_wait,
    events.ResultNeeded: _about_a_wait,
    events.ToolStarted: _about_a_call,
    events.ToolProgress: _about_a_call,
    events.ToolFinished: _about_a_call,
    events.Finished: _terminal,
    events.ForceStop: _terminal,
}
