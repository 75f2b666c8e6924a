"""Python values as JSON."""

import json
import os
from collections import deque
from collections.abc import Mapping, Set, ValuesView
from typing import Any

import msgspec


def to_json(value: Any) -> str:
    """A tool's result as JSON. Raises `TypeError` or `RecursionError`."""
    return json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | deque | range | Set | ValuesView):
        return [_plain(each) for each in value]
    return msgspec.to_builtins(value, enc_hook=encode_other, str_keys=True)


def encode_other(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")
