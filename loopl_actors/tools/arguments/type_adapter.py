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
from loopl_actors.tools.arguments.coercion import coerce
from loopl_actors.tools.arguments.pydantic_constraints import (
    LIMITS,
    as_meta,
    has_constrained_fields,
    validated,
)
from loopl_actors.tools.results import to_json
from loopl_actors.tools.schema import tidy

_DATE = re.compile(r'"\d{4}-\d\d-\d\d')


class TypeAdapter:
    """A Python type or a JSON Schema. Raises `TypeError` for one that JSON cannot carry."""

    def __init__(self, kind: Any) -> None:
        self._type = None if isinstance(kind, dict) else supported(kind)
        schema = kind if self._type is None else tidy(_schema_of(self._type))
        self.schema: dict[str, Any] = checked(schema, dict[str, Any], "the schema")

    def convert(self, data: Any) -> Any:
        """A value of this type that shares nothing with `data`. Raises `ValueError`."""
        data = coerce(checked(data, Any, "the value"), self.schema, defaults=self._type is None)
        if self._type is not None:
            return _convert(data, self._type)
        self._validator.check(data)
        return data

    def parse(self, text: str) -> Any:
        return self.convert(msgspec.json.decode(text))

    @functools.cached_property
    def _validator(self) -> Any:
        from loopl_actors.tools.arguments.validator import Validator

        return Validator(self.schema)


class _TriedUnion(type):
    """A union that msgspec cannot tell apart, such as of two dataclasses: each is tried in turn."""

    members: tuple[Any, ...]

    def __instancecheck__(cls, instance: object) -> bool:
        return True


def supported(kind: Any) -> Any:
    """The same type, with a stand-in for each part that msgspec would refuse or misread."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        try:
            msgspec.json.Decoder(kind)
        except TypeError:
            return _TriedUnion("Either", (), {"members": tuple(map(supported, arguments))})
        return typing.Union[tuple(map(supported, arguments))]  # noqa: UP007
    if origin is typing.Annotated:
        notes = [meta for note in arguments[1:] if (meta := as_meta(note)) is not None]
        if len(notes) == len(arguments[1:]):
            return _annotated(supported(arguments[0]), notes)
        own = [as_meta(note) for note in arguments[1:] if isinstance(note, str | msgspec.Meta)]
        return typing.Annotated[(validated(kind), *own)] if own else validated(kind)
    if has_constrained_fields(kind):
        return validated(kind)
    if kind is datetime.datetime or kind is datetime.time:
        example = "2030-01-31T09:30:00" if kind is datetime.datetime else "09:30:00"
        return typing.Annotated[kind, msgspec.Meta(examples=[example])]
    if isinstance(origin, type) and (inner := tuple(map(supported, arguments))) != arguments:
        return types.GenericAlias(origin, inner)
    return kind


def _annotated(kind: Any, notes: list[msgspec.Meta]) -> Any:
    """msgspec takes limits only on the members of a union, and not on its `None`."""
    limited = any(getattr(note, key) is not None for note in notes for key in LIMITS)
    if not limited or typing.get_origin(kind) is not typing.Union:
        return typing.Annotated[(kind, *notes)]
    members = (m if m is types.NoneType else _annotated(m, notes) for m in typing.get_args(kind))
    return typing.Union[tuple(members)]  # noqa: UP007


def _schema_of(kind: Any) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def describe(other: Any) -> dict[str, Any]:
        if isinstance(other, _TriedUnion):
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
        # Lax mode is needed for numbers as keys. It also accepts "nan", and reads 20300131 as
        # seconds since 1970, so a result with a NaN or with a new date is refused.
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
    if not isinstance(kind, _TriedUnion):
        return kind(data)
    if type(data) in kind.members:
        return data
    # Of the members that accept the data, the one that drops the fewest keys wins.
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
