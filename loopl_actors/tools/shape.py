"""Between Python types and JSON: schemas for the model, and checks of what it writes."""

import datetime
import functools
import json
import os
import re
import types
import typing
from typing import Any

import msgspec

from loopl_actors.protocol.content import checked
from loopl_actors.tools.encoding import to_json
from loopl_actors.tools.schema import tidy

CONSTRAINTS = (
    "description",
    "gt",
    "ge",
    "lt",
    "le",
    "multiple_of",
    "min_length",
    "max_length",
    "pattern",
)
_DATE = re.compile(r'"\d{4}-\d\d-\d\d')


class Shape:
    """A Python type or a JSON Schema. Raises `TypeError` for one that JSON cannot carry."""

    def __init__(self, kind: Any) -> None:
        self._type = None if isinstance(kind, dict) else supported(kind)
        schema = kind if self._type is None else tidy(_schema_of(self._type))
        self.schema: dict[str, Any] = checked(schema, dict[str, Any], "the schema")

    def convert(self, data: Any) -> Any:
        """A value of this shape that shares nothing with `data`. Raises `ValueError`."""
        data = checked(data, Any, "the value")
        if self._type is not None:
            return _convert(data, self._type)
        from jsonschema.exceptions import best_match

        if fault := best_match(self._validator.iter_errors(data)):
            raise ValueError(f"{fault.message:.500} - at `{fault.json_path}`")
        return data

    def parse(self, text: str) -> Any:
        return self.convert(msgspec.json.decode(text))

    @functools.cached_property
    def _validator(self) -> Any:
        import jsonschema.validators
        import referencing

        kind = jsonschema.validators.validator_for(self.schema, jsonschema.Draft202012Validator)
        # An empty registry keeps a `$ref` from being fetched over the network.
        return kind(self.schema, registry=referencing.Registry())


class _Either(type):
    """A union that msgspec cannot tell apart, such as of two dataclasses: each is tried in turn."""

    members: tuple[Any, ...]

    def __instancecheck__(cls, instance: object) -> bool:
        return True


def supported(kind: Any) -> Any:
    """The same type, with each union that msgspec refuses replaced by an `_Either`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        try:
            msgspec.json.Decoder(kind)
        except TypeError:
            return _Either("Either", (), {"members": tuple(map(supported, arguments))})
        return typing.Union[tuple(map(supported, arguments))]  # noqa: UP007
    if origin is typing.Annotated:
        return _annotated(supported(arguments[0]), [*map(_constraint, arguments[1:])])
    if kind is datetime.datetime or kind is datetime.time:
        example = "2030-01-31T09:30:00" if kind is datetime.datetime else "09:30:00"
        return typing.Annotated[kind, msgspec.Meta(examples=[example])]
    if isinstance(origin, type) and (inner := tuple(map(supported, arguments))) != arguments:
        return types.GenericAlias(origin, inner)
    return kind


def _annotated(kind: Any, notes: list[msgspec.Meta]) -> Any:
    """msgspec takes limits only on the members of a union, and not on its `None`."""
    limited = any(getattr(note, key) is not None for note in notes for key in CONSTRAINTS[1:])
    if not limited or typing.get_origin(kind) is not typing.Union:
        return typing.Annotated[(kind, *notes)]
    members = (m if m is types.NoneType else _annotated(m, notes) for m in typing.get_args(kind))
    return typing.Union[tuple(members)]  # noqa: UP007


def _constraint(note: Any) -> Any:
    """An `Annotated` note as msgspec's: a description, or Pydantic's `Field` and its limits."""
    if isinstance(note, str):
        return msgspec.Meta(description=note)
    if isinstance(note, msgspec.Meta):
        return note
    found: dict[str, Any] = {}
    for part in (note, *getattr(note, "metadata", ())):
        if hasattr(part, "__get_pydantic_core_schema__"):
            raise TypeError(f"{part!r} would not be applied; put that field in a Pydantic model")
        found |= {key: v for key in CONSTRAINTS if (v := getattr(part, key, None)) is not None}
    return msgspec.Meta(**found)


def _schema_of(kind: Any) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def describe(other: Any) -> dict[str, Any]:
        if isinstance(other, _Either):
            return {"anyOf": [hoisted(_schema_of(member), member) for member in other.members]}
        if hasattr(other, "model_json_schema"):
            return hoisted(other.model_json_schema(), other)
        if issubclass(other, os.PathLike):
            return {"type": "string"}
        raise TypeError(f"{other.__name__} has no JSON form")

    def hoisted(schema: dict[str, Any], owner: Any) -> dict[str, Any]:
        for name, definition in schema.pop("$defs", {}).items():
            if definitions.setdefault(name, definition) != definition:
                raise TypeError(f"{owner} holds a second type named {name}; rename one of them")
        return schema

    schema = hoisted(msgspec.json.schema(kind, schema_hook=describe), kind)
    return {**schema, "$defs": definitions}


def _convert(data: Any, kind: Any) -> Any:
    try:
        return _as(kind, data, strict=True)
    except msgspec.ValidationError as strict_fault:
        # Models often quote numbers. Lax mode takes those, but it also takes "nan", and reads
        # 20300131 as seconds since 1970.
        value = _as(kind, data, strict=False)
        json.loads(text := to_json(value), parse_constant=functools.partial(_refuse, strict_fault))
        if len(_DATE.findall(text)) > len(_DATE.findall(to_json(data))):
            raise
        return value


def _as(kind: Any, data: Any, strict: bool) -> Any:
    other = functools.partial(_decode_other, strict)
    return msgspec.convert(data, kind, dec_hook=other, strict=strict)


def _refuse(fault: Exception, constant: str) -> None:
    raise fault


def _decode_other(strict: bool, kind: Any, data: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(msgspec.json.encode(data))
    if not isinstance(kind, _Either):
        return kind(data)
    if type(data) in kind.members:
        return data
    # A member takes the data only if it keeps all of it, unless none does.
    fits: list[Any] = []
    faults = []
    for strictly in (True, strict):
        for member in () if fits else kind.members:
            try:
                fits.append(_as(member, data, strictly))
            except ValueError as fault:
                faults.append(str(fault))
    if not fits:
        raise ValueError("it fits no member of the union: " + "; ".join(dict.fromkeys(faults)))
    keys = set(data) if isinstance(data, dict) else set()
    return min(fits, key=lambda value: len(keys - set(json.loads(to_json(value)))) if keys else 0)
