"""How a model shows tools that were found late, without changing what it has read before."""

from collections.abc import Container

from msgspec.json import encode
from msgspec.structs import replace

from loopl_actors.protocol.content import Message, TextBlock, ToolResult, ToolSpec
from loopl_actors.protocol.model import ModelRequest

FIND_TOOLS = "find_tools"
HEADING = "These tools can now be called too:"


def unused_name(name: str, taken: Container[str]) -> str:
    """A name for a tool of ours that gives way to the user's tools."""
    return unused_name(f"{name}_", taken) if name in taken else name


def inlined(request: ModelRequest, heading: str = HEADING) -> ModelRequest:
    """The request with each of its `found` tools moved to the end of the message that found it."""
    if not request.found:
        return request
    listed, messages = {tool.name: tool for tool in request.tools}, list(request.messages)
    for index, message in enumerate(messages):
        # A model that wraps another may have left out messages or tools.
        names = [name for name in request.found.get(index, ()) if name in listed]
        if names and message.role == "user":
            lines = [heading, *(_described(listed.pop(name)) for name in names)]
            messages[index] = _with_text(message, "\n\n" + "\n".join(lines))
    return replace(request, messages=tuple(messages), tools=tuple(listed.values()), found={})


def _described(tool: ToolSpec) -> str:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return encode(fields).decode()


def _with_text(message: Message, text: str) -> Message:
    *blocks, last = message.content
    if isinstance(last, ToolResult):
        return Message(message.role, [*blocks, replace(last, content=last.content + text)])
    return Message(message.role, [*blocks, last, TextBlock(text)])
