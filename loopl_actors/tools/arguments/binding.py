"""Turns the arguments of a call into the keywords of its tool's handler."""

from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from loopl_actors.protocol.content import clip
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.errors import LooplError
from loopl_actors.protocol.tool import Tool
from loopl_actors.tools.arguments.type_adapter import TypeAdapter

_adapters: WeakKeyDictionary[Tool, TypeAdapter] = WeakKeyDictionary()


class BadArgumentsError(LooplError):
    """A model's arguments do not fit the tool's schema."""


def arguments_for(tool: Tool, given: Any) -> dict[str, Any]:
    """Raises `BadArgumentsError`. This may run a user's validators."""
    try:
        if not tool.bind and tool not in _adapters:
            _adapters[tool] = TypeAdapter(tool.spec.input_schema)
        return (tool.bind or _adapters[tool].convert)(detached(given))
    except ValueError as error:
        schema = clip(msgspec.json.encode(tool.spec.input_schema).decode(), 2000)
        raise BadArgumentsError(
            f"Bad arguments: {clip(str(error), 1000)}. Those of {tool.name} must fit {schema}"
        ) from error
