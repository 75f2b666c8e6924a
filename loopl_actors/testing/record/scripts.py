"""Real tools, hooks, replies and errors, as the data that a scenario file has for them."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from loopl_actors.cycle import assembler, effects
from loopl_actors.hooks import register
from loopl_actors.models.adapter import ModelAdapter
from loopl_actors.protocol.content import Message, ReasoningBlock, clip
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.hooks import BeforeToolCallEvent
from loopl_actors.protocol.model import Model
from loopl_actors.protocol.tool import SubAgent, Tool
from loopl_actors.testing.scenario.real_checks import hook_name
from loopl_actors.testing.scenario.script import ERRORS, script_of, specs_of

Data = dict[str, Any]


def describe_reply(reply: Message, partial: assembler.PartialMessage) -> Data:
    """The keys of a `Turn`. `partial` is what the reply was assembled from."""
    usual = "tool_use" if reply.tool_uses else "end_turn"
    return {
        "think": "".join(b.text for b in reply.content if isinstance(b, ReasoningBlock)) or None,
        "say": reply.text or None,
        "call": script_of(reply).get("call"),
        "stop_reason": None if partial.stop_reason == usual else partial.stop_reason,
        "usage": msgspec.to_builtins(partial.metadata.usage),
    }


def describe_model(model: Model) -> Data:
    """The keys of a `ModelScript`."""
    adapter = ModelAdapter(model)
    blind = {} if adapter.vision else {"vision": False}
    return {"context_length": adapter.context_length} | blind


def describe_tools(tools: Iterable[Tool]) -> Data:
    described = {}
    for tool in tools:
        fields: Data = {"real": True, "description": tool.spec.description or None}
        fields |= {"timeout": tool.timeout, "exclusive": tool.exclusive or None}
        fields["idempotent"] = tool.idempotent or None
        fields["always_shown"] = tool.always_shown or None
        # Such a tool's calls take turns, as those of a script with a `state` do.
        fields["state"] = {} if tool.exclusive and tool.context_parameter else None
        fields["needs_approval"] = [] if callable(tool.needs_approval) else tool.needs_approval
        if isinstance(agent := tool.handler, SubAgent):
            budget = without_none(msgspec.to_builtins(agent.budget))
            fields["agent"] = {"system_prompt": agent.system_prompt, "budget": budget}
            fields["agent"] |= without_none({"model": agent.model})
            fields["agent"]["tools"] = describe_tools(agent.tools)
        else:
            fields |= {"schema": tool.spec.input_schema, "async": tool.is_async or None}
        described[tool.name] = without_none(fields)
    return described


def describe_hooks(hooks: Iterable[Any]) -> list[Data]:
    return [
        {"name": hook_name(hook), "on": event.__name__, "real": True}
        for event, found in register({}, hooks).items()
        for hook in found
    ]


def hook_changes(effect: effects.RunHooks, event: Any) -> Iterator[tuple[str, Any]]:
    """What the hooks assigned. An approval that the tool itself needs is not among it."""
    sent = effect.event
    if isinstance(event, BeforeToolCallEvent) and (chosen := event.selected_tool):
        named = effect.tools.get(event.tool_use.name)
        asks = event.needs_approval or chosen.needs_approval is True
        if asks and not (named and named.needs_approval):
            yield "needs_approval", True
    for key in sent.WRITABLE:
        value = getattr(event, key)
        if value == getattr(sent, key) or key in ("needs_approval", "selected_tool"):
            continue
        if key == "result":
            yield from {"result": value.content, "status": value.status}.items()
        elif key == "tool_use":
            yield key, {value.name: value.input}
        elif key == "stop_response":
            yield key, value and script_of(value.message)
        elif key == "tools":
            kept = [spec for spec in getattr(sent, key) if spec in value]
            yield key, [spec.name for spec in value] if kept == value else specs_of(value)
        else:
            yield key, [*map(script_of, value)] if key == "messages" else value


def describe_error(error: BaseException) -> Data:
    known = next(kind for kind in type(error).__mro__ if ERRORS.get(kind.__name__) is kind)
    return {known.__name__: clip(describe(error).removeprefix(f"{known.__name__}: "), 1000)}


def without_none(fields: Data) -> Data:
    return {key: value for key, value in fields.items() if value is not None}
