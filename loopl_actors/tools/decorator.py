"""`@tool`: a `Tool` from a function's hints and docstring."""

import contextlib
import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, Unpack, overload

import docstring_parser
import msgspec

from loopl_actors.protocol.tool import Tool, context_parameter
from loopl_actors.tools.shape import Shape, supported, to_json


class Options(TypedDict, total=False):
    timeout: float | None
    exclusive: bool
    needs_approval: bool | Callable[[dict[str, Any], Any], Any]


class MethodTool(Tool):
    """A decorated method. Looking it up on an instance gives a tool of that instance."""

    def __get__(self, instance: object, owner: type | None = None) -> Tool:
        if instance is None:
            return self
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return Tool(**fields | {"handler": fields["handler"].__get__(instance, owner)})


@overload
def tool(
    function: Callable[..., Any], /, *, name: str | None = None, **options: Unpack[Options]
) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, **options: Unpack[Options]
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    **options: Unpack[Options],
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a function or method, sync or async, a tool. It can still be called directly.

    Raises `TypeError` for a parameter that a model could not fill in.
    """
    if function is None:
        return lambda later: tool(later, name=name, **options)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{function.__name__} yields, but a tool must return its result")
    name = name or getattr(function, "__name__", repr(function))
    assert name is not None
    parameters = list(inspect.signature(function).parameters.values())
    unbound = bool(parameters) and parameters[0].name == "self"
    parameters = [p for p in parameters[unbound:] if p.name != context_parameter(function)]
    try:
        shape = _shape(function, parameters)
    except (TypeError, NameError) as error:
        raise TypeError(
            f"cannot describe the parameters of the tool {name} to a model: {error}"
        ) from error
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    _annotate(shape.schema, parameters, {p.arg_name: p.description for p in docstring.params})
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def bind(arguments: dict[str, Any]) -> dict[str, Any]:
        given = msgspec.structs.asdict(shape.convert(arguments))
        return defaults | {key: value for key, value in given.items() if key in arguments}

    description = (docstring.description or "").strip()
    kind = MethodTool if unbound else Tool
    return kind(name, description, shape.schema, function, bind=bind, **options)


def _shape(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> Shape:
    # Only these hints are resolved: the others may name types that exist for checkers alone.
    holder = type("Hints", (), {})
    holder.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation != p.empty}
    names = getattr(inspect.unwrap(function), "__globals__", {})
    hints = typing.get_type_hints(holder, names, include_extras=True)
    fields: list[Any] = []
    for p in parameters:
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise TypeError(f"{p.name} is {p.kind.description}; give each argument its own name")
        kind = supported(hints.get(p.name, Any))
        fields.append((p.name, kind) if p.default is p.empty else (p.name, kind, msgspec.UNSET))
    return Shape(msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True))


def _annotate(
    schema: dict[str, Any], parameters: list[inspect.Parameter], notes: dict[str, str | None]
) -> None:
    for parameter in parameters:
        described = schema["properties"][parameter.name]
        if note := notes.get(parameter.name):
            described["description"] = note
        if parameter.default is not parameter.empty:
            # A sentinel has no JSON form, and the model need not know it.
            with contextlib.suppress(TypeError, ValueError):
                described["default"] = msgspec.json.decode(to_json(parameter.default))


def by_name(tools: Iterable[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    """Check a set of tools. A plain function is taken as if it had `@tool`."""
    named: dict[str, Tool] = {}
    for given in tools:
        if not callable(given):
            raise TypeError(f"{given!r} is not a tool; pass a function, or one made with @tool")
        each = given if isinstance(given, Tool) else tool(given)
        if isinstance(each, MethodTool):
            raise TypeError(f"{each.name} is a method; pass it from an instance, not the class")
        if named.setdefault(each.spec.name, each) is not each:
            raise ValueError(f"two tools are named {each.name}; rename one with @tool(name=...)")
    return named
