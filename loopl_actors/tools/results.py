"""Turns a tool's result, or any Python value, into text or JSON for a model.

The types of pandas, NumPy and their like are recognised by their methods, so none is imported.
"""

import dataclasses
import datetime
import itertools
import json
import os
from collections import deque
from collections.abc import Iterable, Mapping, Set, ValuesView
from typing import Any

import msgspec

from loopl_actors.protocol.content import ToolResult, checked
from loopl_actors.protocol.image import Image

BYTES = (bytes, bytearray, memoryview)
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_result(value: Any) -> ToolResult:
    """What a tool returned, with no call's id. Raises as `to_json` does, or `ValueError`."""
    if isinstance(value, ToolResult):
        images = checked(value.images, tuple[Image, ...], "images") if value.images else ()
        return ToolResult("", value.content, value.status, images)
    parts = value if isinstance(value, list | tuple) else [value]
    if not (images := [part for part in parts if isinstance(part, Image)]):
        return ToolResult("", to_text(value))
    texts = [None if isinstance(part, Image) else to_text(part) for part in parts]
    return ToolResult("", "\n".join(number_images(texts)), images=images)


def number_images(parts: list[str | None]) -> list[str]:
    """`None` stands for an image. Where several stand among text, each leaves its number."""
    numbered, numbers = 1 < parts.count(None) < len(parts), itertools.count(1)
    kept = (part for part in parts if numbered or part is not None)
    return [f"[image {next(numbers)}]" if part is None else part for part in kept]


def to_text(value: Any) -> str:
    """A tool's result as the model is shown it. Raises as `to_json` does."""
    if isinstance(value, BYTES):
        return _bytes(bytes(value))
    return value if isinstance(value, str) else to_json(value)


def to_json(value: Any) -> str:
    """Raises `TypeError` or `RecursionError`. A nested value with no JSON form becomes a note."""
    return _dumps(_plain(value))


def unshown(label: str, size: int) -> str:
    return f"[{label}, {size} bytes: only text can be shown]"


def encode_other(value: Any) -> Any:
    """msgspec's `enc_hook`."""
    if hasattr(value, "model_dump"):
        try:
            return value.model_dump(mode="json")
        except ValueError:  # It holds binary data, or a type that Pydantic does not know.
            return _plain(value.model_dump())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__.partition(".")[0] == "pandas":
        return _pandas(value)
    if hasattr(value, "dtype") and hasattr(value, "tolist"):
        return _array(value)
    # These are polars' tables, Arrow's, and any kind of column.
    for method in ("to_dicts", "to_pylist", "tolist", "to_list"):
        if hasattr(value, method):
            return _plain(getattr(value, method)())
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return _labelled((key, value[key]) for key in value.keys())  # noqa: SIM118
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, BYTES):
        return _bytes(bytes(value))
    if isinstance(value, Image):
        return "[an image, which is shown only if a tool returns it alone or in a list]"
    if isinstance(value, Mapping):
        return _labelled(value.items())
    if hasattr(type(value), "_asdict"):
        return _labelled(value._asdict().items())
    if isinstance(value, list | tuple | deque | range | Set | ValuesView):
        return [_part(each) for each in value]
    if dataclasses.is_dataclass(type(value)):
        fields = (
            (f.name, getattr(value, f.name, msgspec.UNSET)) for f in dataclasses.fields(value)
        )
        return _labelled(pair for pair in fields if pair[1] is not msgspec.UNSET)
    return _plain(msgspec.to_builtins(value, enc_hook=encode_other, builtin_types=BYTES))


def _part(value: Any) -> Any:
    try:
        return _plain(value)
    except TypeError:
        return f"[{type(value).__name__} has no JSON form]"


def _labelled(items: Iterable[tuple[Any, Any]]) -> Any:
    """An object or, where two labels are alike and one would be lost, a list of pairs."""
    pairs = [(_part(label), _part(value)) for label, value in items]
    members = {label if type(label) is str else _dumps(label): value for label, value in pairs}
    return members if len(members) == len(pairs) else pairs


def _bytes(data: bytes) -> str:
    """Text, even with a few broken characters, or else a note of what the data is."""
    text = data.decode(errors="replace")
    if "\0" not in text and text.count("\ufffd") * 10 <= len(text):
        return text
    import filetype

    return unshown(filetype.guess_mime(data) or "binary", len(data))


def _array(array: Any) -> Any:
    if getattr(array.dtype, "kind", None) in ("M", "m"):
        # NumPy would give its finer times as bare counts of nanoseconds.
        return array.astype(str).tolist()
    if names := getattr(array.dtype, "names", None):
        if array.ndim:
            return [_array(record) for record in array]
        return _labelled((name, array[name]) for name in names)
    return _plain(array.tolist())


def _pandas(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if hasattr(value, "itertuples"):
        return _rows(value)
    if hasattr(value, "items") and _has_labels(value):
        return _labelled(value.items())
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ in ("Period", "Interval"):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _rows(table: Any) -> Any:
    if not len(table):
        return _labelled((column, []) for column in table.columns)
    if _has_labels(table):
        table = table.reset_index(allow_duplicates=True)
    rows = table.itertuples(index=False, name=None)
    return [_labelled(zip(table.columns, row, strict=True)) for row in rows]


def _has_labels(table: Any) -> bool:
    """Whether the index says more than the order of the rows does."""
    index = table.index
    return type(index).__name__ != "RangeIndex" or bool(
        index.name or index.start or index.step != 1
    )
