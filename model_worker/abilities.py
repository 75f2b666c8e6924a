"""What a template can express, found by rendering small conversations with it."""

from typing import Any

import msgspec

from model_worker.template import Template, Turn

_SIGN = "Zq7"


class Abilities(msgspec.Struct, frozen=True):
    system: bool
    tools: bool
    calls: bool
    results: bool
    parallel_calls: bool
    repeated_user: bool
    reasoning_key: str | None
    """The field of a turn that holds its reasoning."""


def turn(role: str, content: str, **fields: Any) -> Turn:
    return {"role": role, "content": content, **fields}


def tool_entry(name: str, description: str, parameters: dict[str, Any]) -> Turn:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call_entry(name: str, arguments: dict[str, Any], call_id: str) -> Turn:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def probe(template: Template, own_prompt: bool) -> Abilities:
    """With `own_prompt`, the template's support for tools is not used, whatever it is."""
    user = turn("user", "u")
    tools = [tool_entry("f", _SIGN, {"type": "object", "properties": {}})]

    def exchange(*values: str, result: str = "r", **fields: str) -> list[Turn]:
        calls = [call_entry("f", {"a": value}, str(i) * 9) for i, value in enumerate(values)]
        results = [turn("tool", result, name="f", tool_call_id=call["id"]) for call in calls]
        return [user, turn("assistant", "", tool_calls=calls, **fields), *results]

    def native(turns: list[Turn]) -> bool:
        return not own_prompt and template.shows(_SIGN, turns)

    calls = native(exchange(_SIGN))
    keys = ("reasoning_content", "thinking")
    return Abilities(
        system=template.shows(
            _SIGN, [turn("system", _SIGN), *(exchange("v") if calls else [user])]
        ),
        tools=not own_prompt and template.shows(_SIGN, [user], tools),
        calls=calls,
        results=native(exchange("v", result=_SIGN)),
        parallel_calls=not calls or native(exchange("v", _SIGN)),
        repeated_user=template.shows(_SIGN, [turn("user", _SIGN), user]),
        reasoning_key=next((key for key in keys if native(exchange("v", **{key: _SIGN}))), None),
    )
