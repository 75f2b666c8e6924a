"""What a template can express, found by rendering small conversations with it."""

import json
from typing import Any

import msgspec

from model_worker.prompt.template import Template, Turn

_SIGN = "Zq7"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class TemplateCaps(msgspec.Struct, frozen=True):
    """The roles and fields that a template renders. `MessageAdapter` works around the rest."""

    system: bool
    tools: bool
    calls: bool
    results: bool
    """It shows a result, and not just as it would the same words from the user."""
    parallel_calls: bool
    text_with_calls: bool
    """Text in a turn does not make it leave out that turn's calls."""
    no_text: str | None
    """The content of a turn that has only calls."""
    repeated_user: bool
    reasoning_key: str | None
    """The field of a turn that holds its reasoning."""


class _Arguments(dict[str, Any]):
    """A template that takes the arguments for a string gets them as JSON."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __radd__(self, text: str) -> str:
        return text + str(self)


def turn(role: str, content: str | None, **fields: Any) -> Turn:
    """Some templates insist on the field for reasoning."""
    return {"role": role, "content": content, "reasoning_content": "", **fields}


def tool_entry(name: str, description: str, parameters: dict[str, Any]) -> Turn:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call_entry(name: str, arguments: dict[str, Any], call_id: str) -> Turn:
    function = {"name": name, "arguments": _Arguments(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def result_entry(call: Turn, text: str) -> Turn:
    return turn("tool", text, name=call["function"]["name"], tool_call_id=call["id"])


def probe(template: Template, own_prompt: bool) -> TemplateCaps:
    """With `own_prompt`, the template's support for tools is not used, whatever it is."""
    user = turn("user", "u")
    tools = [tool_entry("f", _SIGN, {"type": "object", "properties": {}})]

    def exchange(*values: str, text: str | None = "", result: str = "r", **more: str) -> list[Turn]:
        calls = [call_entry("f", {"a": value}, str(i) * 9) for i, value in enumerate(values)]
        results = [result_entry(call, result) for call in calls]
        return [user, turn("assistant", text, tool_calls=calls, **more), *results]

    def native(turns: list[Turn]) -> str:
        prompt = "" if own_prompt else template.attempt(turns)
        return prompt if _SIGN in prompt else ""

    # Some templates write calls only for no content, or add an empty answer for empty content.
    empty, none = native(exchange(_SIGN)), native(exchange(_SIGN, text=None))
    no_text = None if none and (not empty or len(none) < len(empty)) else ""
    calls = bool(empty or none)
    answered = exchange("v", text=no_text, result=_SIGN)
    return TemplateCaps(
        system=_SIGN
        in template.attempt([turn("system", _SIGN), *(exchange("v") if calls else [user])]),
        tools=not own_prompt and _SIGN in template.attempt([user], tools),
        calls=calls,
        results=native(answered) not in ("", native([*answered[:2], turn("user", _SIGN)])),
        parallel_calls=not calls or bool(native(exchange("v", _SIGN, text=no_text))),
        text_with_calls=not calls or bool(native(exchange(_SIGN, text="t"))),
        no_text=no_text,
        repeated_user=_SIGN in template.attempt([turn("user", _SIGN), user]),
        reasoning_key=next(
            (key for key in REASONING_KEYS if native(exchange("v", **{key: _SIGN}))), None
        ),
    )
