"""Writes a value as one line of YAML, and replaces a file atomically."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from loopl_actors.testing.scenario.yaml_reader import Exact

PLAIN = re.compile(r"(?!(?:true|false|null)$)[A-Za-z_][\w./-]*(?: [\w./-]+)*", re.I | re.A)


def flow(value: Any) -> str:
    """JSON data in YAML's flow style. Characters that are not printable are escaped."""
    if isinstance(value, Exact):
        return f"!exact {flow(str(value))}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)}: {flow(v)}" for key, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(flow, value)) + "]"
    if isinstance(value, str) and PLAIN.fullmatch(value):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else "".join(map(_escaped, text))


def _key(key: str) -> str:
    # YAML allows a key of more than 1024 characters only after a question mark.
    return f"? {text}" if len(text := flow(key)) > 1000 else text


def _escaped(character: str) -> str:
    if character.isprintable():
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def save(path: Path, data: bytes) -> None:
    """Replace a file in one step. It keeps its permissions, and a link stays a link."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.touch(0o600)
        temporary.write_bytes(data)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
