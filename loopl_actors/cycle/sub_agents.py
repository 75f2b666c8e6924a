"""Turns a call of a sub-agent into the run of another conversation."""

import math

from loopl_actors.cycle import budget
from loopl_actors.cycle.effects import Delegate
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol.content import ToolUse
from loopl_actors.protocol.events import RunRef
from loopl_actors.protocol.records import Call, Lineage, RunSpec
from loopl_actors.protocol.tool import SubAgent, Tool


def refusal(ctx: StepContext, tool: Tool, use: ToolUse) -> str | None:
    """Why this call cannot start a sub-agent, in words for the model."""
    if len(_path(ctx)) >= (deepest := ctx.config.limits.max_agent_depth):
        return f"agents may nest {deepest} deep. Do this task yourself"
    # After a restart the child finds its tools by name, so a hook cannot bring in another agent.
    if ctx.run.config.tools.get(tool.name) is not tool:
        return f"the sub-agent {tool.name} is not a tool of this run"
    if not (isinstance(use.input, dict) and isinstance(use.input.get("task"), str)):
        return 'give the task as text, as in {"task": "..."}'
    return None


def delegate(ctx: StepContext, job: str, tool: Tool, call: Call) -> Delegate:
    run, agent = ctx.run, tool.handler
    assert call.child and isinstance(agent, SubAgent) and isinstance(call.use.input, dict)
    asked = (run.config.tools.get(other.use.name) for other in ctx.conversation.calls)
    children = sum(1 for other in asked if other and isinstance(other.handler, SubAgent))
    parent = RunRef(ctx.conversation.id, run.spec.run_id)
    child = RunSpec(
        call.child.run_id,
        call.use.input["task"],
        budget=budget.share(agent.budget, run.config.budget, run.progress, max(children, 1)),
        system_prompt=agent.system_prompt,
        context=run.spec.context,
        priority=ctx.priority(),
        model=run.spec.model if agent.model is None else agent.model,
        lineage=Lineage(parent, (*_path(ctx), tool.name), run.config.denied),
    )
    assert call.delegated is not None
    deadline = call.delegated + (tool.timeout or math.inf)
    return Delegate(job, run.spec, call.use, call.child.conversation, child, tool.timeout, deadline)


def _path(ctx: StepContext) -> tuple[str, ...]:
    return ctx.run.spec.lineage.path if ctx.run.spec.lineage else ()
