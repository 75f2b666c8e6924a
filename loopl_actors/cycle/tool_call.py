"""One call, through its stages: waiting, before, perhaps asking, running, after, done.

A call that is refused or cut short after its sub-agent has started is `stopping` until that ends.
"""

from msgspec.structs import replace

from loopl_actors.cycle import sub_agents
from loopl_actors.cycle.assembler import parse_arguments
from loopl_actors.cycle.effects import Answer, Cancel, RunTool, Start, StartTimer, StopChild
from loopl_actors.cycle.inputs import ApprovalExpired, HooksDone, ToolDone
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import events, hooks, records
from loopl_actors.protocol.answers import Decided
from loopl_actors.protocol.commands import Decide
from loopl_actors.protocol.content import ToolResult, clip
from loopl_actors.protocol.events import RunRef
from loopl_actors.protocol.records import Call
from loopl_actors.protocol.tool import SubAgent, Tool

CAUSES: dict[str | None, str] = {
    "cancelled": "the run was stopped",
    "superseded": "a new prompt took the run's place",
    "budget": "the run's budget is used up",
    "repeated_action": "the same call was repeated, and the run was halted",
    "content_filtered": "the reply was filtered",
    "hook_error": "a hook failed",
}


def cause(t: StepContext) -> str:
    return CAUSES.get(t.ending.reason if t.ending else None, "the run ended")


def not_run(t: StepContext) -> str:
    return f"Not run: {cause(t)}."


def denied(why: bool | str) -> str:
    return f"Not run: it was denied. {why if isinstance(why, str) else ''}".rstrip()


def error(call: Call, why: str) -> ToolResult:
    return ToolResult(call.use.id, why, "error")


def begin(t: StepContext, index: int, call: Call) -> None:
    job = t.call_hooks(hooks.BeforeToolCallEvent(call.use, t.run.config.tools.get(call.use.name)))
    _update(t, index, replace(call, stage="before", job=job))


def on_before(t: StepContext, done: HooksDone, event: hooks.BeforeToolCallEvent) -> None:
    index, call = _waiting_for(t, done.job)
    if done.skipped:
        _update(t, index, replace(call, stage="waiting", job=None))
        return
    tool = event.selected_tool
    t.run.selected = {**t.run.selected, index: tool}
    # After a restart, the decision is still about the call that was put up for approval.
    use = call.approval.tool_use if call.approval else replace(event.tool_use, id=call.use.id)
    call = replace(call, use=use)
    if why := _obstacle(t, index, call, done, event):
        refuse(t, index, call, why)
    elif call.approval or event.needs_approval or (tool and tool.needs_approval is True):
        _ask(t, index, call)
    else:
        _start(t, index, call)


def _obstacle(
    t: StepContext, index: int, call: Call, done: HooksDone, event: hooks.BeforeToolCallEvent
) -> str | None:
    if done.error is not None:
        return f"Not run: a hook failed ({type(done.error).__name__})."
    if t.ending:
        return not_run(t)
    if event.cancel_tool:
        return denied(event.cancel_tool)
    if event.selected_tool is None or _is_withheld(t, index, event.selected_tool):
        offered = (name for name in t.run.config.tools if name not in t.run.progress.withheld)
        names = ", ".join(offered) or "none"
        return f"There is no tool named {call.use.name!r}. The tools are: {names}."
    if _out_of_calls(t, call):
        return f"Not run: {CAUSES['budget']}."
    if isinstance(call.use.input, str):
        fault = "the arguments are text"
        try:
            parse_arguments(call.use.input, t.config.limits.max_argument_depth)
        except ValueError as problem:
            fault = str(problem)
        return f"Not run: {fault}. Call it again with a plain JSON object."
    return None


def _is_withheld(t: StepContext, index: int, tool: Tool) -> bool:
    """A hook may send a call of an offered or an unknown name on, but not to get round a ban."""
    plan, withheld = t.run.config, t.run.progress.withheld
    asked = t.conversation.window[-1].tool_uses[index].name
    banned = {*plan.denied, *(name for name in withheld if name in plan.tools)}
    return asked in withheld and (asked in banned or tool.name in banned)


def _ask(t: StepContext, index: int, call: Call) -> None:
    if call.allowed is not None:
        _obey(t, index, call)
        return
    deadline = t.now + t.config.approval_timeout
    approval = call.approval or events.ApprovalNeeded(t.new_job(), call.use, deadline)
    t.emit(approval := replace(approval))
    job = t.new_job()
    t.effects.append(StartTimer(job, t.run.spec, approval.deadline, ApprovalExpired))
    _update(t, index, replace(call, stage="asking", job=job, approval=approval), save=True)


def on_decide(t: StepContext, command: Decide) -> None:
    """A suspended run keeps the decision until it is resumed."""
    for index, call in enumerate(t.conversation.calls):
        approval = call.approval
        undecided = call.allowed is None and call.stage in ("waiting", "before", "asking")
        if approval and approval.approval_id == command.approval_id and undecided:
            if t.now >= approval.deadline:
                break
            call = replace(call, allowed=command.allow, denial=command.reason)
            t.writes.append(records.SaveCall(index, replace(call, stage="asking")))
            t.effects.append(Answer(command, Decided(command.approval_id, "applied")))
            _update(t, index, call)
            if t.conversation.state is State.RUNNING_TOOLS and call.stage == "asking" and call.job:
                t.effects.append(Cancel(call.job))
                _obey(t, index, call)
            return
    t.effects.append(Answer(command, Decided(command.approval_id, "expired")))


def on_expired(t: StepContext, message: ApprovalExpired) -> None:
    refuse(t, *_waiting_for(t, message.job), denied("Nobody approved it in time."))


def _obey(t: StepContext, index: int, call: Call) -> None:
    if call.allowed:
        _start(t, index, call)
    else:
        refuse(t, index, call, denied(call.denial))


def _out_of_calls(t: StepContext, call: Call) -> bool:
    most = t.run.config.budget.max_tool_calls
    return most is not None and t.run.progress.tool_calls >= most and not call.child


def _start(t: StepContext, index: int, call: Call) -> None:
    run, tool, job = t.run, t.run.selected[index], t.new_job()
    assert tool is not None
    if _out_of_calls(t, call):
        refuse(t, index, call, f"Not run: {CAUSES['budget']}.")
        return
    run.progress.tool_calls += not call.child
    effect: Start = RunTool(job, run.spec, tool, call.use, index)
    if isinstance(tool.handler, SubAgent):
        if why := sub_agents.obstacle(t, tool, call.use):
            refuse(t, index, call, f"Not run: {why}.")
            return
        call = replace(call, child=call.child or RunRef(f"{tool.name}/{job}", job))
        effect = sub_agents.delegate(t, job, tool, call)
    _update(t, index, replace(call, stage="running", job=job), save=True)
    t.emit(events.ToolStarted(call.use))
    t.effects.append(effect)


def on_done(t: StepContext, message: ToolDone) -> None:
    index, call = _waiting_for(t, message.job)
    call = replace(call, child=None, spent=message.spent)
    if call.stage == "stopping":
        refuse(t, index, call, call.denial)
        return
    result = ToolResult(call.use.id, message.content, "error" if message.failed else "success")
    event = hooks.AfterToolCallEvent(call.use, t.run.selected[index], result, message.error)
    _update(t, index, replace(call, stage="after", job=t.call_hooks(event)))


def refuse(t: StepContext, index: int, call: Call, why: str) -> None:
    """End a call with an error: after its sub-agent, and by way of the After hooks it is owed."""
    if call.child:
        t.enter(State.RUNNING_TOOLS)
        t.effects.append(StopChild(job := t.new_job(), t.run.spec, call.child))
        _update(t, index, replace(call, stage="stopping", job=job, denial=why))
    elif index in t.run.selected:
        tool = t.run.selected[index]
        event = hooks.AfterToolCallEvent(call.use, tool, error(call, why), cancel_message=why)
        _update(t, index, replace(call, stage="after", job=t.call_hooks(event)))
    else:
        finish(t, index, call, error(call, why))


def on_after(t: StepContext, done: HooksDone, event: hooks.AfterToolCallEvent) -> None:
    index, call = _waiting_for(t, done.job)
    if done.error is not None:
        why = f"A hook failed ({type(done.error).__name__}), so the result is withheld."
        finish(t, index, call, error(call, why))
    elif event.retry and not (t.ending or event.cancel_message):
        _charge(t, call)
        t.run.selected = {i: tool for i, tool in t.run.selected.items() if i != index}
        _update(t, index, Call(t.conversation.window[-1].tool_uses[index]), save=bool(call.spent))
    else:
        finish(t, index, call, event.result)


def finish(t: StepContext, index: int, call: Call, result: ToolResult) -> None:
    _charge(t, call)
    content = clip(result.content, t.config.limits.max_result_chars)
    result = ToolResult(call.use.id, content, result.status)
    _update(t, index, Call(call.use, "done", result=result), save=True)
    t.emit(events.ToolFinished(call.use, result))


def _charge(t: StepContext, call: Call) -> None:
    """In the commit that lets go of the sub-agent, or a restart would count it again."""
    if call.spent:
        t.run.progress.charge(call.spent)


def _waiting_for(t: StepContext, job: str) -> tuple[int, Call]:
    return next((i, call) for i, call in enumerate(t.conversation.calls) if call.job == job)


def _update(t: StepContext, index: int, call: Call, save: bool = False) -> None:
    t.conversation.calls[index] = call
    if save:
        t.writes.append(records.SaveCall(index, call))
