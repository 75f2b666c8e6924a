"""Pydantic's constraints in `Annotated` types, such as `Field(ge=1)`, which msgspec would ignore.

Those that msgspec has a counterpart for are translated. Any other is applied by Pydantic itself,
which is imported only then.
"""

import contextlib
import dataclasses
import functools
import re
import typing
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern")


class Validated(type):
    """A type that Pydantic describes and checks, through the two methods that its models have."""

    adapter: Any

    def __instancecheck__(cls, instance: object) -> bool:
        return True

    def model_json_schema(cls) -> Any:
        return cls.adapter.json_schema()

    def model_validate_json(cls, data: bytes) -> Any:
        return cls.adapter.validate_json(data)


def validated(kind: Any) -> Validated:
    try:
        import pydantic

        return Validated("Validated", (), {"adapter": pydantic.TypeAdapter(kind)})
    except Exception as error:
        raise TypeError(
            f"the constraints in {kind} would not be applied; put them in a Pydantic model"
        ) from error


def is_field(note: Any) -> bool:
    return type(note).__name__ == "FieldInfo"


class Factory(functools.partial[Any]):
    """Makes a default that may differ from call to call, such as the time."""


def declared_default(kind: Any) -> Callable[[], Any] | None:
    """A function that gives the default of `Annotated[..., Field(default=...)]`, if any."""
    for note in reversed(getattr(kind, "__metadata__", ())):
        if is_field(note) and not note.is_required():
            return Factory(note.default_factory) if note.default_factory else note.get_default
    return None


def as_meta(note: Any) -> msgspec.Meta | None:
    """An item of `Annotated` as a `msgspec.Meta`, or `None` if msgspec cannot enforce it."""
    if isinstance(note, msgspec.Meta):
        return note
    found: dict[str, Any] = {}
    for part in _constraints(note):
        fields = dataclasses.fields(part) if dataclasses.is_dataclass(part) else ()
        settings = {f.name: getattr(part, f.name) for f in fields} or getattr(part, "__dict__", {})
        found |= {name: value for name, value in settings.items() if value is not None}
        if hasattr(part, "__get_pydantic_core_schema__") or found.keys() - LIMITS:
            return None
    words = getattr(note, "description", None) or getattr(note, "documentation", None)
    try:
        return msgspec.Meta(description=note if isinstance(note, str) else words, **found)
    except (TypeError, re.error):
        return None


def has_constrained_fields(kind: Any) -> bool:
    """Whether a class, such as a dataclass, or any class within it, has Pydantic's constraints."""
    return isinstance(kind, type) and any(_walk(kind, set()))


def _walk(kind: Any, seen: set[type]) -> Iterator[bool]:
    yield declared_default(kind) is not None
    yield any(_constraints(note) for note in getattr(kind, "__metadata__", ()))
    parts = [*typing.get_args(kind)]
    if isinstance(kind, type) and kind not in seen and not hasattr(kind, "model_json_schema"):
        seen.add(kind)
        yield hasattr(kind, "__pydantic_validator__")
        if dataclasses.is_dataclass(kind):
            yield any(is_field(field.default) for field in dataclasses.fields(kind))
        # msgspec reports a hint that cannot be resolved.
        with contextlib.suppress(NameError, TypeError):
            parts += typing.get_type_hints(kind, include_extras=True).values()
    for part in parts:
        yield from _walk(part, seen)


def _constraints(note: Any) -> list[Any]:
    if is_field(note):
        return list(note.metadata)
    foreign = type(note).__module__.partition(".")[0] in ("pydantic", "annotated_types")
    return [note] if foreign or hasattr(note, "__get_pydantic_core_schema__") else []
