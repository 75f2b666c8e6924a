"""A supervisor's settings, tools and hooks, and those of them that apply to one run."""

from collections.abc import Callable, Mapping, Sequence

import msgspec

from loopl_actors.protocol.config import AgentConfig, Budget, LoopDetector, Window
from loopl_actors.protocol.content import Message, ToolSpec
from loopl_actors.protocol.hooks import (
    BeforeModelCallEvent,
    BeforeToolCallEvent,
    BeforeToolsEvent,
    Hook,
    HookEvent,
)
from loopl_actors.protocol.model import DEFAULT_MODEL
from loopl_actors.protocol.records import RunSpec, TokenEstimate
from loopl_actors.protocol.tool import SubAgent, Tool

# Tools that take more than this share of the context are searched instead of shown, unless they
# are so small that a search would save nothing. All that searches bring may take the larger share.
TOOLS_SHARE, MAX_SHOWN_SHARE, MIN_SEARCHED_BYTES = 0.25, 0.4, 1500


class ModelSpec(msgspec.Struct, frozen=True):
    """What the cycle knows of a model."""

    context_length: int = 8192
    vision: bool = False
    takes_hints: bool = False


class AgentSpec(msgspec.Struct, frozen=True):
    """What a supervisor was started with.

    `durable` is whether its store outlasts the process. `state_path` is the file beside which
    models may save a conversation's state, and reaches them as `ModelRequest.store`.
    `pure_manager` is the default conversation manager, if that is in use: `step` may call it.
    """

    config: AgentConfig = AgentConfig()
    system_prompt: str = ""
    tools: Mapping[str, Tool] = {}
    hooks: Mapping[type[HookEvent], tuple[Hook, ...]] = {}
    durable: bool = False
    state_path: str | None = None
    models: Mapping[str, ModelSpec] = msgspec.field(
        default_factory=lambda: {DEFAULT_MODEL: ModelSpec()}
    )
    pure_manager: Callable[[Window], Sequence[Message]] | None = None

    def model(self, name: str = DEFAULT_MODEL) -> ModelSpec:
        return self.models.get(name) or self.models[DEFAULT_MODEL]


class RunConfig(msgspec.Struct, frozen=True):
    """What stays fixed for a run, until the agent's tools change.

    `size` is the bytes of a request without its window, and `tools_size` those of all `specs`.
    """

    system_prompt: str
    tools: Mapping[str, Tool]
    specs: tuple[ToolSpec, ...]
    denied: tuple[str, ...]
    hooks: Mapping[type[HookEvent], tuple[Hook, ...]]
    budget: Budget
    detector: LoopDetector | None
    size: int
    tools_size: int
    agent: AgentSpec
    # The tools that offer their best matches with a prompt.
    offering: tuple[Tool, ...] = ()


def bytes_in(context_length: int, share: float) -> int:
    """By the rate before any calibration, so that a choice of tools does not change with it."""
    return int(context_length * share / TokenEstimate().rate)


def too_many(agent: AgentSpec, model: ModelSpec, tools_size: int) -> bool:
    most = max(bytes_in(model.context_length, TOOLS_SHARE), MIN_SEARCHED_BYTES)
    return agent.config.tool_search and tools_size > most


def _may_offer(agent: AgentSpec) -> bool:
    """An offer is not a call, so it would go round a hook that denies calls or redacts results."""
    if agent.config.offer_matches is not None:
        return agent.config.offer_matches
    guarding = BeforeModelCallEvent, BeforeToolsEvent, BeforeToolCallEvent
    hooks = (hook for event in guarding for hook in agent.hooks.get(event, ()))
    return all(getattr(hook, "only_observes", False) for hook in hooks)


def config_for(agent: AgentSpec, spec: RunSpec) -> RunConfig:
    """The agent's settings, or its sub-agent's, with the prompt's own in their place."""
    tools, system_prompt = agent.tools, agent.system_prompt
    detector, denied = agent.config.loop_detector, set()
    if spec.lineage:
        detector = AgentConfig.guarded().loop_detector
        denied = set(spec.lineage.denied)
        for name in spec.lineage.path:
            child = tools[name].handler if name in tools else None
            tools = {tool.name: tool for tool in child.tools} if isinstance(child, SubAgent) else {}
    if spec.tools is not None:
        denied |= tools.keys() - spec.tools
    if spec.system_prompt is not None:
        system_prompt = spec.system_prompt
    tools = {name: tool for name, tool in tools.items() if name not in denied}
    specs = tuple(tool.spec for tool in tools.values())
    # Nobody could be asked to approve an offer.
    offering = tuple(tool for tool in tools.values() if tool.offer and not tool.needs_approval)
    shown = tools_size = len(msgspec.json.encode(specs))
    if too_many(agent, model := agent.model(spec.model_name), tools_size):
        shown = min(tools_size, bytes_in(model.context_length, MAX_SHOWN_SHARE))
    return RunConfig(
        system_prompt,
        tools,
        specs,
        tuple(sorted(denied)),
        agent.hooks,
        spec.budget or agent.config.budget,
        detector,
        len(msgspec.json.encode((system_prompt, spec.output_schema))) + 1 + shown,
        tools_size,
        agent,
        offering if _may_offer(agent) else (),
    )
