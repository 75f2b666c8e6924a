"""Converts arguments to the types that their schema asks for, where the meaning is clear.

Models quote numbers and lists, and write `null` for what they mean to leave out. A value that the
schema allows as it stands is never changed, so a string stays one wherever a string may be.
"""

import contextlib
from typing import Any

import msgspec

from loopl_actors.protocol.content import MAX_DEPTH, nests_deeper
from loopl_actors.protocol.schema import TYPE_NAMES, TYPES, Schema, forms, member


def coerce(data: Any, schema: Schema, defaults: bool = False) -> Any:
    """`data`, converted. What cannot be converted is left as it is, for validation to refuse.

    An optional property that is null and may not be is left out or, with `defaults`, gets the
    default that the schema states.
    """
    return _Coercer(schema, defaults).read(data, forms(schema, schema))


class _Coercer:
    def __init__(self, root: Schema, defaults: bool) -> None:
        self._root, self._defaults = root, defaults

    def read(self, value: Any, options: list[Schema]) -> Any:
        if options and not _allowing(value, options):
            value = _converted(value, options)
        if isinstance(value, dict) and (objects := _allowing(value, options)):
            return self._object(value, objects)
        if isinstance(value, list) and (arrays := _allowing(value, options)):
            return [
                self.read(v, self._forms(_item(a, n) for a in arrays)) for n, v in enumerate(value)
            ]
        return value

    def _object(self, given: dict[str, Any], options: list[Schema]) -> dict[str, Any]:
        complete = [o for o in options if all(name in given for name in _required(o))]
        options, result = complete or options, {}
        for name, value in given.items():
            allowed = self._forms(_property(option, name) for option in options)
            value = self.read(value, allowed)
            optional = value is None and any(name not in _required(o) for o in options)
            if not (optional and allowed) or _allowing(None, allowed):
                result[name] = value
            elif self._defaults and allowed[0].get("default") is not None:
                result[name] = msgspec.json.decode(msgspec.json.encode(allowed[0]["default"]))
        return result

    def _forms(self, schemas: Any) -> list[Schema]:
        return [form for schema in schemas for form in forms(schema, self._root)]


def _required(option: Schema) -> list[str]:
    return [name for name in member(option, "required", list) if isinstance(name, str)]


def _property(option: Schema, name: str) -> Any:
    others = "patternProperties" in option or option.get("additionalProperties", True)
    return member(option, "properties", dict).get(name, others)


def _item(option: Schema, index: int) -> Any:
    places = member(option, "prefixItems", list) or member(option, "items", list)
    return places[index] if index < len(places) else option.get("items", True)


def _allowing(value: Any, options: list[Schema]) -> list[Schema]:
    """The options that allow a value of this type."""
    names = ("integer", "number") if type(value) is int else (TYPE_NAMES.get(type(value)),)
    return [option for option in options if any(name in _types(option) for name in names)]


def _types(option: Schema) -> list[Any]:
    if declared := option.get("type"):
        return declared if isinstance(declared, list) else [declared]
    values = [option["const"]] if "const" in option else member(option, "enum", list)
    return [TYPE_NAMES.get(type(value)) for value in values] or list(TYPES)


def _converted(given: Any, options: list[Schema]) -> Any:
    value = given
    if isinstance(given, str):
        text = given.strip()
        with contextlib.suppress(ValueError, RecursionError):
            if not nests_deeper(text.encode(), MAX_DEPTH // 2):
                value = msgspec.json.decode(text.lower() if text.isalpha() else text)
    readings = [value]
    if isinstance(value, float) and value.is_integer():
        readings.append(int(value))
    if type(value) is int and value in (0, 1):
        readings.append(bool(value))
    if isinstance(value, str):
        return given
    return next((each for each in readings if each is None or _allowing(each, options)), given)
