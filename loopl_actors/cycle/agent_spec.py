"""What a supervisor was started with, and what that comes to for one prompt."""

from collections.abc import Mapping

import msgspec

from loopl_actors.protocol.config import AgentConfig, Budget, LoopDetector
from loopl_actors.protocol.content import ToolSpec
from loopl_actors.protocol.hooks import Hook, HookEvent
from loopl_actors.protocol.records import RunSpec
from loopl_actors.protocol.tool import SubAgent, Tool


class AgentSpec(msgspec.Struct, frozen=True):
    config: AgentConfig = AgentConfig()
    system_prompt: str = ""
    tools: Mapping[str, Tool] = {}
    hooks: Mapping[type[HookEvent], tuple[Hook, ...]] = {}
    store: str | None = None
    context_length: int = 8192


class RunConfig(msgspec.Struct, frozen=True):
    """Fixed for a whole run. `size` is that of what every request holds besides the window."""

    system_prompt: str
    tools: Mapping[str, Tool]
    specs: tuple[ToolSpec, ...]
    denied: tuple[str, ...]
    hooks: Mapping[type[HookEvent], tuple[Hook, ...]]
    budget: Budget
    detector: LoopDetector | None
    size: int


def config_for(setup: AgentSpec, spec: RunSpec) -> RunConfig:
    tools, system_prompt = setup.tools, setup.system_prompt
    detector, denied = setup.config.loop_detector, set()
    if spec.lineage:
        detector = AgentConfig.guarded().loop_detector
        denied = set(spec.lineage.denied)
        for name in spec.lineage.path:
            agent = tools[name].handler if name in tools else None
            tools = {tool.name: tool for tool in agent.tools} if isinstance(agent, SubAgent) else {}
    if spec.tools is not None:
        denied |= tools.keys() - spec.tools
    if spec.system_prompt is not None:
        system_prompt = spec.system_prompt
    tools = {name: tool for name, tool in tools.items() if name not in denied}
    specs = tuple(tool.spec for tool in tools.values())
    return RunConfig(
        system_prompt,
        tools,
        specs,
        tuple(sorted(denied)),
        setup.hooks,
        spec.budget or setup.config.budget,
        detector,
        len(msgspec.json.encode((system_prompt, specs, spec.output_schema))),
    )
