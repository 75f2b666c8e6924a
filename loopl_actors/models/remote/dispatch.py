"""Lets a server's model call found tools through one fixed tool.

A server takes calls only of the tools in a request's list, which stands at the start of the
prompt. Adding to that list would make it read the whole conversation again.
"""

from collections.abc import Iterator

from msgspec.json import encode
from msgspec.structs import replace

from loopl_actors.models.remote.history import safe_name
from loopl_actors.protocol.content import Block, Message, ToolSpec, ToolUse, parse_arguments
from loopl_actors.protocol.found_tools import inlined, unused_name
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.stream import ContentBlockDelta, ContentBlockStart, StreamEvent

_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "arguments": {"type": "string", "description": "The tool's arguments, as a JSON object."},
    },
    "required": ["name", "arguments"],
}


class Dispatcher:
    """`request` is what to send, and `unwrap` makes plain calls of those in the reply."""

    def __init__(self, request: ModelRequest) -> None:
        self.request, self._name = request, ""
        self._held: ContentBlockStart | None = None
        self._pieces: list[str] = []
        if request.found is None:
            return
        self._name = unused_name("call_tool", {safe_name(tool.name) for tool in request.tools})
        request = inlined(request, f"These tools can now be called with {self._name}:")
        self._listed = {tool.name for tool in request.tools}
        spec = ToolSpec(self._name, "Call a tool that a message has described.", _SCHEMA)
        messages = (Message(m.role, [*map(self._wrapped, m.content)]) for m in request.messages)
        self.request = replace(request, messages=tuple(messages), tools=(*request.tools, spec))

    def _wrapped(self, block: Block) -> Block:
        if not isinstance(block, ToolUse) or block.name in (*self._listed, self._name):
            return block
        given = {"name": block.name, "arguments": encode(block.arguments).decode()}
        return replace(block, name=self._name, input=given)

    def unwrap(self, event: StreamEvent) -> Iterator[StreamEvent]:
        """A dispatched call is held until it is whole, since its tool is named inside it."""
        if self._held and isinstance(event, ContentBlockDelta):
            self._pieces.append(event.delta)
            return
        if start := self._held:
            name, arguments = _inner_call(start.name, "".join(self._pieces))
            self._held, self._pieces = None, []
            yield from (replace(start, name=name), ContentBlockDelta(arguments))
        if isinstance(event, ContentBlockStart) and self._name and event.name == self._name:
            self._held = event
        else:
            yield event


def _inner_call(name: str, text: str) -> tuple[str, str]:
    """The tool and the arguments that a dispatched call names. A broken one stays as it is."""
    try:
        given = parse_arguments(text)
    except ValueError:
        return name, text
    if not isinstance(given.get("name"), str):
        return name, text
    arguments = given.get("arguments") or {}
    return given["name"], arguments if isinstance(arguments, str) else encode(arguments).decode()
