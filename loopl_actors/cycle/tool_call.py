"""What one tool call does in each stage of `call_table.py`.

The two stages that wait for a command are in `approvals.py` and `late_results.py`.
"""

from typing import Any, Literal

from msgspec.json import encode
from msgspec.structs import replace

from loopl_actors.cycle import images, inputs, sub_agents, tool_search, tool_state
from loopl_actors.cycle.effects import Cancel, RunTool, Start, StopChild
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import events, hooks
from loopl_actors.protocol.content import ToolResult, ToolUse, clip, parse_arguments
from loopl_actors.protocol.records import Call, SaveCall, SaveResult, SaveToolState, Stage, Wait
from loopl_actors.protocol.tool import SubAgent, Tool

Outcome = (
    Literal["its turn", "hooks skipped", "needs approval", "allowed", "returned", "retry", "done"]
    | Literal["refused", "interrupted", "has a sub-agent", "owes hooks", "restarted"]
    | Literal["restarted, so its result is unknown", "restarted, and safe to start again"]
    | Literal["deferred", "restarted, with its result delivered"]
)
INTERRUPTED = "The process ended during this call, so it may or may not have run."
# How often an idempotent call is started, since it may be what ends the process each time.
MAX_ATTEMPTS = 5
# What the model is told of each reason for which a run ends.
CAUSES: dict[str | None, str] = {
    "cancelled": "the run was stopped",
    "superseded": "a new prompt took the run's place",
    "budget": "the run's budget is used up",
    "repeated_action": "the same call was repeated, and the run was halted",
    "content_filtered": "the reply was filtered",
    "hook_error": "a hook failed",
}


class CallContext:
    """One call during one step. `exception` and `refusal` are kept for its After hooks."""

    def __init__(self, ctx: StepContext, index: int) -> None:
        self.ctx, self.index, self.record = ctx, index, ctx.conversation.calls[index]
        self.exception: BaseException | None = None
        self.refusal: str | None = None

    def set(self, record: Call) -> None:
        self.record = self.ctx.conversation.calls[self.index] = record

    def update(self, **changes: Any) -> None:
        self.set(replace(self.record, **changes))

    def save(self) -> None:
        self.ctx.writes.append(SaveCall(self.index, self.record))

    def fail(self, why: str) -> None:
        self.update(result=ToolResult(self.record.use.id, why, "error"))

    def refuse(self, why: str) -> Outcome:
        """A call that a restart cut short may have run, whatever keeps it from running again."""
        restarted = self.record.attempts and self.record.stage is not Stage.RUNNING
        self.update(denial=INTERRUPTED if restarted and not self.has_run else why)
        return "refused"

    def cancel_job(self) -> None:
        assert self.record.job is not None
        self.ctx.effects.append(Cancel(self.record.job))

    def interrupt(self, why: str) -> Outcome:
        self.cancel_job()
        self.refuse(why)
        return "interrupted"

    @property
    def has_run(self) -> bool:
        """Whether all that is left is to take its late result, which nothing can deny."""
        return bool(self.record.deferral or self.record.delivered)

    @property
    def as_written(self) -> ToolUse:
        """The call as the model wrote it, before any hook changed it."""
        return self.ctx.conversation.window[-1].tool_uses[self.index]

    @property
    def needs_recheck(self) -> bool:
        return self.record.corrected is not None and not self.record.rechecked

    def take_delivered(self) -> Outcome:
        self.update(result=self.record.delivered)
        return "returned"

    def expect_result(self) -> None:
        """Let `Deliver` find this conversation by the call's id."""
        self.ctx.writes.append(Wait(self.record.use.id, self.ctx.conversation.id, "result"))


def _cause(ctx: StepContext) -> str:
    return CAUSES.get(ctx.ending.reason if ctx.ending else None, "the run ended")


def not_run(ctx: StepContext) -> str:
    return f"Not run: {_cause(ctx)}."


def not_awaited(ctx: StepContext) -> str:
    return f"No result, since {_cause(ctx)}. What the call started may still be going on."


def denied(why: bool | str) -> str:
    return f"Not run: it was denied. {why if isinstance(why, str) else ''}".rstrip()


def on_refuse(call: CallContext, message: inputs.Refuse) -> Outcome:
    """A delivered result is kept however the run ends, so it must still pass the hooks."""
    if call.has_run:
        gives_up = call.ctx.ending and not call.record.delivered
        return call.refuse(not_awaited(call.ctx)) if gives_up else "its turn"
    return call.refuse(INTERRUPTED if call.record.child else message.why)


def before(call: CallContext) -> Start:
    """Corrected arguments pass the hooks as if the model had written them."""
    ctx, use = call.ctx, call.record.use
    if call.record.corrected is not None:
        use = replace(call.as_written, input=call.record.corrected)
        call.update(rechecked=True)
    job = ctx.hooks(hooks.BeforeToolCallEvent(use, tool_search.tool_for(ctx, use.name)))
    return job if call.record.delivered else replace(job, skip_if_stopping=True)


def on_before(call: CallContext, done: inputs.HooksDone[hooks.BeforeToolCallEvent]) -> Outcome:
    if done.skipped:
        return "hooks skipped"
    run, event, approval = call.ctx.run, done.event, call.record.approval
    run.selected = {**run.selected, call.index: (tool := event.selected_tool)}
    if call.has_run:
        return "deferred"
    use = replace(event.tool_use, id=call.record.use.id)
    if approval and not call.record.rechecked:
        use = approval.tool_use  # After a restart, the decision is still about that call.
    elif approval and use.name != approval.tool_use.name:
        return call.refuse(denied(f"It was approved as a call of {approval.tool_use.name}."))
    if not call.record.attempts:
        call.update(use=use)
    if why := _refusal(call, done):
        return call.refuse(why)
    gated = approval or event.needs_approval or (tool and tool.needs_approval is True)
    return "needs approval" if gated else "allowed"


def _refusal(call: CallContext, done: inputs.HooksDone[hooks.BeforeToolCallEvent]) -> str | None:
    """Why the call may not run, in words for the model."""
    ctx, run, use, tool = call.ctx, call.ctx.run, call.record.use, done.event.selected_tool
    if done.error is not None:
        return f"Not run: a hook failed ({type(done.error).__name__})."
    if ctx.ending:
        return not_run(ctx)
    if done.event.cancel_tool:
        return denied(done.event.cancel_tool)
    if tool is None or (run.progress.withheld and _is_withheld(call, tool)):
        return tool_search.no_such_tool(ctx, use.name)
    if call.record.attempts and not tool.idempotent:
        return INTERRUPTED
    if _out_of_calls(call):
        return f"Not run: {CAUSES['budget']}."
    if isinstance(use.input, str):
        fault = "the arguments are text"
        try:
            parse_arguments(use.input, ctx.config.limits.max_argument_depth)
        except ValueError as problem:
            fault = str(problem)
        return f"Not run: {fault}. Call it again with a plain JSON object."
    return None


def _is_withheld(call: CallContext, tool: Tool) -> bool:
    """Whether the call uses a tool that was not offered, even if a hook has redirected it."""
    config, withheld = call.ctx.run.config, call.ctx.run.progress.withheld
    asked = call.as_written.name
    banned = {*config.denied, *(name for name in withheld if name in config.tools)}
    return asked in withheld and (asked in banned or tool.name in banned)


def _out_of_calls(call: CallContext) -> bool:
    run = call.ctx.run
    most = run.config.budget.max_tool_calls
    return most is not None and run.progress.tool_calls >= most and not _is_counted(call)


def _is_counted(call: CallContext) -> bool:
    """Whether the call had started before a restart, and so counts as made."""
    return bool(call.record.child or call.record.attempts)


def run(call: CallContext) -> Outcome | Start:
    """Start the tool, or start or rejoin its sub-agent."""
    ctx, use, child = call.ctx, call.record.use, call.record.child
    tool, job = ctx.run.selected[call.index], ctx.new_job()
    assert tool is not None
    if _out_of_calls(call):
        return call.refuse(f"Not run: {CAUSES['budget']}.")
    ctx.run.progress.tool_calls += not _is_counted(call)
    if tool.idempotent and not isinstance(tool.handler, SubAgent):
        call.update(attempts=call.record.attempts + 1)
    effect: Start = RunTool(job, ctx.run.spec, tool, use, call.index, ctx.conversation.tool_state)
    if isinstance(tool.handler, SubAgent):
        if why := sub_agents.refusal(ctx, tool, use):
            return call.refuse(f"Not run: {why}.")
        call.update(child=child or events.RunRef(f"{tool.name}/{job}", job))
        if call.record.delegated is None:
            call.update(delegated=ctx.now)
        effect = sub_agents.delegate(ctx, job, tool, call.record)
    elif tool.may_defer:
        call.expect_result()
    ctx.emit(events.ToolStarted(use))
    return effect


def on_progress(call: CallContext, message: inputs.Streamed[events.ToolProgress]) -> None:
    for event in message.events:
        call.ctx.emit(event)


def on_done(call: CallContext, message: inputs.ToolDone) -> Outcome:
    status: Literal["error", "success"] = "error" if message.failed else "success"
    result = ToolResult(call.record.use.id, message.content, status, message.images)
    call.update(child=None, spent=message.spent, result=result, changes=message.changes)
    if delivered := call.record.delivered:
        if message.failed or message.deferred_s:
            call.update(result=delivered)
        else:
            both = f"{result.content}\n\nAlso delivered for this call: {delivered.marked}"
            shown = (*result.images, *delivered.images)
            call.update(result=replace(result, content=both, images=shown))
        # The store has this result already, so the state must not wait for the After hooks.
        _keep_changes(call)
        return "returned"
    if message.deferred_s and not message.failed:
        return _defer(call, message.deferred_s)
    call.exception = message.error
    return "returned"


def _defer(call: CallContext, seconds: float) -> Outcome:
    """The call's changes to the state are committed with its wait, for other calls to see."""
    if not _keep_changes(call):
        return "returned"
    spec, deadline = call.ctx.run.spec, call.ctx.now + float(seconds)
    needed = events.ResultNeeded(call.record.use, deadline, spec.sub_agent, spec.context)
    call.update(deferral=needed, result=None)
    call.expect_result()
    return "deferred"


def on_interrupt(call: CallContext, message: inputs.Interrupt) -> Outcome:
    if call.record.delivered:
        call.cancel_job()
        return call.take_delivered()
    tool, why = call.ctx.run.selected[call.index], _cause(call.ctx)
    if call.record.child or (tool and tool.is_async):
        fate = f"Cancelled while it ran, since {why}. It may have done part of its work."
    else:
        fate = f"Abandoned, since {why}. It may still be running."
    return call.interrupt(fate)


def on_restart(call: CallContext, message: inputs.Restart) -> Outcome:
    """Only an idempotent tool is run again. A sub-agent has its own record to go on from."""
    if call.record.delivered:
        return "restarted, with its result delivered"
    if call.record.child or 0 < call.record.attempts < MAX_ATTEMPTS:
        return "restarted, and safe to start again"
    call.fail(INTERRUPTED)
    return "restarted, so its result is unknown"


def record_refusal(call: CallContext) -> Outcome:
    """Give a refused call its error result, once any sub-agent that it started has ended."""
    if call.record.child:
        return "has a sub-agent"
    call.refusal = call.record.denial
    call.fail(call.refusal)
    return "owes hooks" if call.index in call.ctx.run.selected else "done"


def stop_child(call: CallContext) -> Start:
    assert call.record.child is not None
    return StopChild(call.ctx.new_job(), call.ctx.run.spec, call.record.child)


def on_stopped(call: CallContext, message: inputs.ToolDone) -> Outcome:
    call.update(child=None, spent=message.spent)
    return "done"


def after(call: CallContext) -> Start:
    use, result, tool = call.record.use, call.record.result, call.ctx.run.selected[call.index]
    assert result is not None
    return call.ctx.hooks(hooks.AfterToolCallEvent(use, tool, result, call.exception, call.refusal))


def on_after(call: CallContext, done: inputs.HooksDone[hooks.AfterToolCallEvent]) -> Outcome:
    ctx, event, spent = call.ctx, done.event, call.record.spent
    if done.error is not None:
        call.fail(f"A hook failed ({type(done.error).__name__}), so the result is withheld.")
        return "done"
    if ctx.ending or not (call.needs_recheck or (event.retry and not event.cancel_message)):
        call.update(result=event.result)
        return "done"
    ctx.run.selected = {i: tool for i, tool in ctx.run.selected.items() if i != call.index}
    if call.needs_recheck:
        call.update(result=None, denial="")
    else:
        call.set(Call(call.as_written))
        if spent:
            # The charge is committed with the sub-agent's release, or a restart would repeat it.
            ctx.run.progress.charge(spent)
            call.save()
    return "retry"


def _keep_changes(call: CallContext) -> bool:
    """Put the call's changes to the state in this step's commit, or fail it and return False."""
    conversation, record = call.ctx.conversation, call.record
    if not record.changes:
        return True
    assert record.result is not None
    call.update(changes=())
    most = call.ctx.config.limits.max_state_bytes
    try:
        conversation.tool_state = state = tool_state.applied(
            conversation.tool_state, record.changes, most
        )
    except ValueError as error:
        call.fail(tool_state.not_kept(error, record.result.content))
        return False
    call.ctx.writes.append(SaveToolState(state))
    return True


def _correction(record: Call) -> str:
    """Tells the model what the approver changed, and nothing that a hook had put in."""
    if not (record.approval and record.corrected is not None and record.rechecked):
        return ""
    old, new = record.approval.tool_use.input, record.corrected
    assert isinstance(old, dict)
    changed = {k: v for k, v in new.items() if k not in old or not tool_state.same(old[k], v)}
    removed = "".join(f", and removed {name}" for name in old if name not in new)
    return f"[The approver corrected the arguments: set {encode(changed).decode()}{removed}.]\n"


def finish(call: CallContext) -> None:
    _keep_changes(call)
    ctx, record = call.ctx, call.record
    assert record.result is not None
    if record.spent:
        ctx.run.progress.charge(record.spent)
    whole, limits = _correction(record) + record.result.content, ctx.config.limits
    content = clip(whole, limits.max_result_chars)
    if limits.max_result_chars < min(len(whole), limits.max_stored_result_chars):
        stored = clip(whole, limits.max_stored_result_chars)
        ctx.writes.append(SaveResult(record.use.id, record.use.name, stored))
    shown, most = record.result.images, limits.max_images
    if len(shown) > most:
        content += f"\n[Only the first {most} of {len(shown)} images are shown.]"
    result = ToolResult(record.use.id, content, record.result.status, shown[:most])
    result = images.store_result(ctx.writes, result)
    call.set(Call(record.use, Stage.DONE, result=result))
    ctx.emit(events.ToolFinished(record.use, result))
