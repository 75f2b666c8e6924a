"""The stage of a call that waits for approval, and the command that ends it."""

from typing import Any

from msgspec.structs import replace

from loopl_actors.cycle import inputs, tool_state
from loopl_actors.cycle.effects import Start, StartTimer
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.cycle.tool_call import CallContext, Outcome, denied, not_run
from loopl_actors.protocol import events
from loopl_actors.protocol.answers import Decision
from loopl_actors.protocol.commands import Decide
from loopl_actors.protocol.content import ToolUse
from loopl_actors.protocol.records import SaveCall, Stage


def ask(call: CallContext) -> Outcome | Start:
    """Ask for approval and wait until its deadline, unless the decision is stored already."""
    ctx, record, spec = call.ctx, call.record, call.ctx.run.spec
    if record.allowed is not None:
        return _apply_decision(call)
    deadline = ctx.now + float(ctx.config.approval_timeout)
    approval = record.approval or events.ApprovalNeeded(ctx.new_job(), record.use, deadline)
    ctx.emit(approval := replace(approval, sub_agent=spec.sub_agent, context=spec.context))
    call.update(approval=approval)
    return StartTimer(ctx.new_job(), ctx.run.spec, approval.deadline, inputs.ApprovalExpired)


def on_decided(call: CallContext, command: Decide) -> Outcome:
    call.cancel_job()
    return _apply_decision(call)


def _apply_decision(call: CallContext) -> Outcome:
    """A corrected call is closed as refused, so its hooks stay in pairs, and then starts anew."""
    if call.needs_recheck:
        return call.refuse("Not run with these arguments, since they were corrected.")
    return "allowed" if call.record.allowed else call.refuse(denied(call.record.denial))


def on_expired(call: CallContext, message: inputs.ApprovalExpired) -> Outcome:
    return call.refuse(denied("Nobody approved it in time."))


def on_interrupt(call: CallContext, message: inputs.Interrupt) -> Outcome:
    return call.interrupt(not_run(call.ctx))


def store_decision(ctx: StepContext, command: Decide) -> int | None:
    """Store a decision with its call, if that is still open, and return the call's index."""
    calls = ctx.conversation.calls
    for index, call in enumerate(calls):
        approval = call.approval
        if not approval or approval.approval_id != command.approval_id:
            continue
        is_open = call.allowed is None and call.stage in (Stage.WAITING, Stage.BEFORE, Stage.ASKING)
        if is_open and ctx.now < approval.deadline:
            corrected = _correction(command, approval.tool_use)
            calls[index] = replace(
                call, allowed=command.allow, denial=command.reason, corrected=corrected
            )
            about = approval.approval_id, approval.conversation, approval.run_id, approval.tool_use
            verdict = command.allow, command.reason, command.by, corrected
            ctx.writes.append(Decision(*about, *verdict, ctx.now))
            ctx.writes.append(SaveCall(index, replace(calls[index], stage=Stage.ASKING)))
            return index
    return None


def repeats(command: Decide, decision: Decision) -> bool:
    """Whether a command says just what a stored decision does, and is from the same person."""
    verdict = command.allow, command.reason, command.by, _correction(command, decision.tool_use)
    return verdict == (decision.allow, decision.reason, decision.by, decision.arguments)


def _correction(command: Decide, asked: ToolUse) -> dict[str, Any] | None:
    return None if tool_state.same(command.arguments, asked.input) else command.arguments
