"""The phase that narrows a request's tools, if they are too many to show."""

from collections.abc import Container, Sequence

from msgspec.json import encode
from msgspec.structs import replace

from loopl_actors.cycle import results
from loopl_actors.cycle.agent_spec import AgentSpec, too_many
from loopl_actors.cycle.effects import ChooseTools, Start
from loopl_actors.cycle.inputs import ToolsChosen
from loopl_actors.cycle.state import Outcome
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol.content import ToolSpec
from loopl_actors.protocol.found_tools import FIND_TOOLS, unused_name
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.tool import Tool

_QUERY = {"type": "string", "description": "What the tool should do, in a few words."}


def finder(taken: Container[str]) -> Tool:
    """The tool to find more. Its search is made for the next request, among the tools of that."""
    return Tool(
        unused_name(FIND_TOOLS, taken),
        "Search for more tools, if none of those shown fits the task.",
        {"type": "object", "properties": {"query": _QUERY}, "required": ["query"]},
        lambda query, **others: "The tools were searched.",
        idempotent=True,
    )


def first_specs(agent: AgentSpec, model: str) -> tuple[ToolSpec, ...]:
    """The tools that every request to this model will list first, whatever its prompt."""
    specs = tuple(tool.spec for tool in agent.tools.values())
    if not too_many(agent, agent.model(model), len(encode(specs))):
        return specs
    always = (tool.spec for tool in agent.tools.values() if tool.always_shown)
    return (*always, finder(agent.tools).spec)


def tool_for(ctx: StepContext, name: str) -> Tool | None:
    """The run's tool of this name, or else the finder if the latest request offered it."""
    tools = ctx.run.config.tools
    if name == unused_name(FIND_TOOLS, tools) and name not in ctx.run.progress.withheld:
        return finder(tools)
    return tools.get(name)


def no_such_tool(ctx: StepContext, name: str) -> str:
    """What the model reads after calling a tool that its request did not offer."""
    tools, withheld = ctx.run.config.tools, set(ctx.run.progress.withheld)
    allowed = [tool.spec for tool in tools.values() if tool.name not in withheld]
    if is_due(ctx, allowed):
        return f"Not run: no tool named {name!r} was shown. Use {finder(tools).name} to find one."
    offered = ", ".join(spec.name for spec in allowed)
    return f"There is no tool named {name!r}. The tools are: {offered or 'none'}."


def is_due(ctx: StepContext, specs: Sequence[ToolSpec]) -> bool:
    """Whether these are too many to show. The size of the run's own tools is known already."""
    config = ctx.run.config
    size = config.tools_size if specs is config.specs else len(encode(specs))
    return too_many(ctx.conversation.agent, ctx.model, size)


def choose(ctx: StepContext) -> Outcome | Start:
    """Hooks have seen all of the run's tools, so the choice is among those that they left."""
    run, config = ctx.run, ctx.run.config
    if not is_due(ctx, run.allowed):
        if run.chosen_size or is_due(ctx, config.specs):
            _count_shown(ctx)
        return "done"
    names = {spec.name for spec in run.allowed}
    always = {n for n in names if n not in config.tools or config.tools[n].always_shown}
    search, length = finder(names | config.tools.keys()).spec, ctx.model.context_length
    return ChooseTools(ctx.new_job(), run.spec, run.request, search, always, length)


def on_chosen(ctx: StepContext, chosen: ToolsChosen) -> Outcome:
    if chosen.request is None:
        assert chosen.error is not None
        ctx.end(results.failed("internal_error", "The tools could not be searched", chosen.error))
        return "ending"
    ctx.run.request = chosen.request
    _count_shown(ctx)
    return "done"


def _count_shown(ctx: StepContext) -> None:
    """Size the rest of the request by the tools that it really has."""
    run = ctx.run
    fixed = run.config.system_prompt, run.request.tools, run.spec.output_schema
    run.chosen_size = len(encode(fixed))


def next_request(ctx: StepContext) -> ModelRequest | None:
    """How the request after this reply will start, if that is known without a search."""
    run, window = ctx.run, ctx.conversation.window
    if run.request.found is not None and len(window) == len(run.request.messages) + 1:
        return replace(run.request, messages=(*run.request.messages, window[-1]))
    return None if is_due(ctx, run.config.specs) else ctx.request()
