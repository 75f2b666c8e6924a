"""The stage of a call whose tool has returned `Deferred`, and the command that ends it."""

from msgspec.structs import replace

from loopl_actors.cycle import inputs, tool_call
from loopl_actors.cycle.effects import Start, StartTimer
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.cycle.tool_call import CallContext, Outcome
from loopl_actors.protocol.commands import Deliver
from loopl_actors.protocol.content import clip
from loopl_actors.protocol.records import Call, SaveCall, Stage


def wait(call: CallContext) -> Outcome | Start:
    """Ask for the result and wait until its deadline, unless it has been delivered already."""
    ctx, needed = call.ctx, call.record.deferral
    if call.record.delivered:
        return call.take_delivered()
    if ctx.ending:
        return call.refuse(tool_call.not_awaited(ctx))
    assert needed is not None
    ctx.emit(needed := replace(needed))
    call.update(deferral=needed)
    return StartTimer(ctx.new_job(), ctx.run.spec, needed.deadline, inputs.ResultOverdue)


def on_delivered(call: CallContext, command: Deliver) -> Outcome:
    call.cancel_job()
    return call.take_delivered()


def on_overdue(call: CallContext, message: inputs.ResultOverdue) -> Outcome:
    why = "No result: none was delivered in time. What the call started may still be going on."
    call.fail(why)
    call.exception = TimeoutError(why)
    return "returned"


def on_interrupt(call: CallContext, message: inputs.Interrupt) -> Outcome:
    return call.interrupt(tool_call.not_awaited(call.ctx))


def store_result(ctx: StepContext, command: Deliver) -> int | None:
    """Store a result with its call, if that is still open, and return the call's index.

    The supervisor's inbox has made the result a `ToolResult`. Its images stay in the call until
    hooks have passed them.
    """
    calls = ctx.conversation.calls
    for index, call in enumerate(calls):
        if call.use.id == command.tool_use_id and _takes_result(call, ctx.now):
            limits, result = ctx.config.limits, command.result
            most = max(limits.max_stored_result_chars, limits.max_result_chars)
            result = replace(result, content=clip(result.content, most))
            calls[index] = call = replace(call, delivered=result)
            stage = Stage.DEFERRED if call.deferral else Stage.RUNNING
            ctx.writes.append(SaveCall(index, replace(call, stage=stage)))
            return index
    return None


def _takes_result(call: Call, now: float) -> bool:
    """It may come before the tool has returned, or while a resumed call passes its hooks again."""
    if call.delivered or call.child or call.result or call.stage in (Stage.REFUSED, Stage.STOPPING):
        return False
    if call.deferral:
        return now < call.deferral.deadline
    return call.stage is Stage.RUNNING or call.attempts > 0
