"""Loading a scenario file."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import Node

from loopl_actors.testing.scenario.migration import is_early_recording, migrate
from loopl_actors.testing.scenario.spec import ScenarioSpec
from loopl_actors.testing.scenario.yaml_reader import Reader, ScenarioError

VERSION = 2
MAX_BYTES = 10_000_000


@dataclass(frozen=True)
class Scenario:
    """`text` is the file as it was read, with `\\n` for its line ends."""

    path: Path
    text: str
    root: Node
    spec: ScenarioSpec
    migrated: bool = False
    version: int = VERSION


def load(path: str | os.PathLike[str]) -> Scenario:
    """Raises `ScenarioError`, which names the line, or `OSError`."""
    path = Path(path)
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ScenarioError(f"{path}:1: {size} bytes is over the limit of {MAX_BYTES}; split it")
    try:
        return parse(path, path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ScenarioError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None


def parse(path: Path, text: str) -> Scenario:
    try:
        reader = Reader(path, text)
        if reader.root is None:
            reader.fail(1, f"the file is empty; a scenario starts with `loopl: {VERSION}`")
        version = _check_version(reader, reader.root)
        spec = reader.struct(reader.root, ScenarioSpec, "a scenario")
        early = is_early_recording(spec, [key.value for key, _ in reader.root.value])
        return Scenario(path, text, reader.root, migrate(spec) if early else spec, early, version)
    except RecursionError:
        raise ScenarioError(f"{path}:1: values nest too deeply, or hold themselves") from None


def _check_version(reader: Reader, root: Node) -> int:
    """Comes before the rest is read, or the keys of a newer format would be reported as typos."""
    values: dict[str, Any] = {key.value: value for key, value in reader.pairs(root, "a scenario")}
    if "loopl" not in values:
        reader.fail(root, f"this is not a scenario, which has the line `loopl: {VERSION}`")
    if (version := reader.read(values["loopl"], int, "loopl")) not in (1, VERSION):
        why = f"this is format {version}, but only 1 and {VERSION} are known; upgrade loopl-actors"
        reader.fail(values["loopl"], why)
    return int(version)
