"""The top level of a scenario file."""

from typing import Literal

from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.model import DEFAULT_MODEL
from loopl_actors.testing.scenario.script import HookScript, ModelScript, ToolScript, Turn
from loopl_actors.testing.scenario.steps import Step
from loopl_actors.testing.scenario.trace import ANSWERS, KINDS, Entry, Pattern

# The kinds of entry that an empty `expect` is filled with.
USUAL = {"ApprovalNeeded", "ToolStarted", "ToolFinished", "Throttle", "LoopWarning"}
USUAL |= {"ContextReduced", *ANSWERS}


class ScenarioSpec(ModelScript, frozen=True, kw_only=True):
    loopl: int
    config: Literal["guarded"] | AgentConfig = AgentConfig()
    system_prompt: str = ""
    models: dict[str, ModelScript] = {}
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
        super().__post_init__()
        if DEFAULT_MODEL in self.models:
            raise ValueError("the default model's keys go at the top level, and not in models")

    def watched(self, entries: list[Entry]) -> list[Entry]:
        """The entries to compare: endings, and the kinds that `expect` or `watch` name."""
        kinds = {pattern.kind for pattern in self.expect} or USUAL
        kinds = {"Finished", "ForceStop", *kinds, *self.watch}
        return [entry for entry in entries if entry.kind in kinds or "all" in kinds]
