"""`@tool`: a `Tool` from a function's hints and docstring."""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Container, Iterable
from typing import Any, TypedDict, Unpack, overload

import docstring_parser
import msgspec

from loopl_actors.protocol.tool import Tool, ToolContext, is_context
from loopl_actors.tools.arguments.pydantic_constraints import Factory, declared_default, is_field
from loopl_actors.tools.arguments.type_adapter import TypeAdapter, supported
from loopl_actors.tools.results import to_json

# The part of a docstring that goes into the schema: Google's, NumPy's, or Sphinx's and Epydoc's.
_PARAMETERS = re.compile(
    r"""^(?:Args|Arguments|Parameters|Params):[ \t]*\n (?:(?:[ \t].*)?\n)*
      | ^Parameters\n-+\n (?:(?!.*\n---).*\n)*
      | ^[:@](?:param|type|arg|keyword)\b.*\n (?:[ \t].*\n)*""",
    re.MULTILINE | re.VERBOSE,
)


class Options(TypedDict, total=False):
    timeout: float | None
    exclusive: bool
    idempotent: bool
    always_shown: bool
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
    # Annotations that are strings may name what is local to where the tool is defined.
    local_names = dict(sys._getframe(1).f_locals)
    if function is None:
        return lambda later: _make(later, name, options, local_names)
    return _make(function, name, options, local_names)


def _make(
    function: Callable[..., Any], name: str | None, options: Options, local_names: dict[str, Any]
) -> Tool:
    source, fixed = _source(function)
    name = name or str(getattr(source, "__name__", type(source).__name__))
    try:
        parameters = [p for p in _parameters(function) if p.name not in fixed]
        unbound = bool(parameters) and parameters[0].name == "self"
        hints = _hints(source, parameters[unbound:], local_names)
        context = next((key for key, hint in hints.items() if is_context(hint)), None)
        parameters = [p for p in parameters[unbound:] if p.name != context]
        defaults = {p.name: make for p in parameters if (make := _default(p, hints.get(p.name)))}
        adapter = _adapter(parameters, hints, defaults)
    except (TypeError, NameError) as error:
        raise TypeError(f"{name} cannot be a tool: {error}") from error
    docstring = inspect.getdoc(source) or ""
    notes = {p.arg_name: p.description for p in docstring_parser.parse(docstring).params}
    fixed_defaults = {k: make for k, make in defaults.items() if not isinstance(make, Factory)}
    _annotate(adapter.schema, notes, fixed_defaults)

    def bind(arguments: dict[str, Any]) -> dict[str, Any]:
        given = msgspec.structs.asdict(adapter.convert(arguments))
        return {k: defaults[k]() if v is msgspec.UNSET else v for k, v in given.items()}

    parsed = any(notes.get(p.name) for p in parameters)
    description = (_PARAMETERS.sub("", f"{docstring}\n") if parsed else docstring).strip()
    return (MethodTool if unbound else Tool)(
        name, description, adapter.schema, function, bind=bind, context_parameter=context, **options
    )


def _source(function: Any) -> tuple[Any, set[str]]:
    """The function inside any `functools.partial`, and the keywords that those have bound."""
    if isinstance(function, functools.partial):
        source, fixed = _source(function.func)
        return source, fixed | function.keywords.keys()
    return function, set()


def _parameters(function: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("it yields, but a tool must return its result")
    source = _source(function)[0]
    if isinstance(inspect.unwrap(getattr(source, "__func__", source)), Tool):
        raise TypeError("it wraps a tool; put @tool above the other decorators")
    if sys.version_info >= (3, 14):
        import annotationlib

        lazily = annotationlib.Format.FORWARDREF
        return inspect.signature(function, annotation_format=lazily).parameters.values()
    return inspect.signature(function).parameters.values()


def _hints(
    source: Any, parameters: list[inspect.Parameter], local_names: dict[str, Any]
) -> dict[str, Any]:
    """The parameters' hints only, since others may name imports under `TYPE_CHECKING`."""
    written = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    written = {name: ToolContext if is_context(hint) else hint for name, hint in written.items()}
    function = inspect.unwrap(source if inspect.isroutine(source) else source.__call__)
    names = getattr(function, "__globals__", {})
    holder = types.SimpleNamespace(__annotations__=written)
    return typing.get_type_hints(holder, names, local_names, include_extras=True)


def _default(parameter: inspect.Parameter, hint: Any) -> Callable[[], Any] | None:
    if parameter.default is parameter.empty:
        return declared_default(hint)
    return lambda: parameter.default


def _adapter(
    parameters: list[inspect.Parameter], hints: dict[str, Any], optional: Container[str]
) -> TypeAdapter:
    fields: list[Any] = []
    for p in parameters:
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise TypeError(f"{p.name} is {p.kind.description}; give each argument its own name")
        if is_field(p.default):
            raise TypeError(f"write {p.name} as Annotated[type, Field(...)], with a plain default")
        kind = hints.get(p.name, Any)
        kind = supported(kind | None if p.default is None and kind is not Any else kind)
        fields.append((p.name, kind, msgspec.UNSET) if p.name in optional else (p.name, kind))
    return TypeAdapter(
        msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    )


def _annotate(
    schema: dict[str, Any], notes: dict[str, str | None], defaults: dict[str, Callable[[], Any]]
) -> None:
    for name, described in schema["properties"].items():
        if note := notes.get(name):
            described["description"] = note
        if name in defaults:
            # A sentinel has no JSON form, and the model need not know it.
            with contextlib.suppress(TypeError, ValueError):
                described["default"] = msgspec.json.decode(to_json(defaults[name]()))


def by_name(tools: Iterable[Tool | Callable[..., Any]]) -> dict[str, Tool]:
    """The tools by name, which must be unique. A plain function is taken as if it had `@tool`."""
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
