"""A scenario file: one story, and the trace that it must give."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml.nodes import Node

from loopl_actors.protocol.config import AgentConfig
from loopl_actors.testing.reading import Part, Reader, ScenarioError
from loopl_actors.testing.script import HookScript, ToolScript, Turn
from loopl_actors.testing.steps import Step
from loopl_actors.testing.trace import KINDS, Entry, Pattern

VERSION = 1
MAX_BYTES = 10_000_000
# What an empty `expect` is filled with: the kinds that a user of the agent sees and relies on.
USUAL = frozenset(
    {"ApprovalNeeded", "ToolStarted", "ToolFinished", "Throttle", "LoopWarning", "ContextReduced"}
    | {"Refused", "Decided", "Messages", "Runs", "Approvals", "Conversations", "Status"}
)


class Story(Part, frozen=True):
    loopl: int
    config: Literal["guarded"] | AgentConfig = AgentConfig()
    system_prompt: str = ""
    context_length: int = 8192
    tools: dict[str, ToolScript] = {}
    hooks: list[HookScript] = []
    model: list[Turn] = []
    actors: bool = False
    steps: list[Step] = []
    watch: list[Literal[("all", *KINDS)]] = []  # type: ignore[valid-type]
    expect: list[Pattern] = []

    def __post_init__(self) -> None:
        if not (self.steps or self.actors):
            raise ValueError("nothing happens here; add `steps: [prompt: Hello]`")
        if not self.context_length:
            raise ValueError("context_length must be above 0")

    def watched(self, entries: list[Entry]) -> list[Entry]:
        """The entries to compare: endings, and the kinds that `expect` or `watch` name."""
        kinds = {pattern.kind for pattern in self.expect} or USUAL
        kinds = {"Finished", "ForceStop", *kinds, *self.watch}
        return [entry for entry in entries if entry.kind in kinds or "all" in kinds]


@dataclass(frozen=True)
class Scenario:
    """`text` is the file as it was read, with `\\n` for its line ends."""

    path: Path
    text: str
    root: Node
    story: Story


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
        _check_version(reader, reader.root)
        return Scenario(path, text, reader.root, reader.struct(reader.root, Story, "a scenario"))
    except RecursionError:
        raise ScenarioError(f"{path}:1: values nest too deeply, or hold themselves") from None


def _check_version(reader: Reader, root: Node) -> None:
    """First of all, since the keys of a newer format would pass for typos."""
    values: dict[str, Any] = {key.value: value for key, value in reader.pairs(root, "a scenario")}
    if "loopl" not in values:
        reader.fail(root, f"this is not a scenario, which has the line `loopl: {VERSION}`")
    if (version := reader.read(values["loopl"], int, "loopl")) != VERSION:
        why = f"this is format {version}, but only {VERSION} is known here; upgrade loopl-actors"
        reader.fail(values["loopl"], why)
