"""The stages of one tool call, and which follows which. Only this module changes a call's stage.

Rows read as those of `run_table.py` do, and a stage ignores a message that it has no handler for.
A call that is denied or stopped, or whose wait expires, gets its error result in `REFUSED`.

Each call is sent `Restart` when its run is resumed after a crash or a shutdown. One that was
`RUNNING` is "safe to start again" if it is a sub-agent, or `idempotent` with attempts left.
Otherwise, unless its result was delivered, it ends with an error and gets no `AFTER` hooks.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from loopl_actors.cycle import approvals, inputs, late_results, tool_call
from loopl_actors.cycle.effects import Start
from loopl_actors.cycle.inputs import HooksDone, Interrupt, Restart, ToolDone
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.cycle.tool_call import CallContext, Outcome
from loopl_actors.protocol.commands import Decide, Deliver
from loopl_actors.protocol.records import Stage


class Row(NamedTuple):
    """One stage. If it is `stored`, it is committed before its job starts.

    After a crash, a call is back in the last stored stage that it reached, or else in `WAITING`.
    """

    action: Callable[[CallContext], Outcome | Start | None] = lambda call: None
    on: Mapping[type, Callable[[CallContext, Any], Outcome | None]] = {}
    then: Mapping[Outcome, Stage] = {}
    stored: bool = False


STAGES = {
    Stage.WAITING: Row(
        on={inputs.Begin: lambda call, message: "its turn", inputs.Refuse: tool_call.on_refuse},
        then={"its turn": Stage.BEFORE, "refused": Stage.REFUSED},
    ),
    Stage.BEFORE: Row(
        tool_call.before,
        on={HooksDone: tool_call.on_before},
        then={
            "allowed": Stage.RUNNING,
            "needs approval": Stage.ASKING,
            "refused": Stage.REFUSED,
            "hooks skipped": Stage.WAITING,
            "deferred": Stage.DEFERRED,
        },
    ),
    Stage.ASKING: Row(
        approvals.ask,
        on={
            Decide: approvals.on_decided,
            inputs.ApprovalExpired: approvals.on_expired,
            Interrupt: approvals.on_interrupt,
            Restart: lambda call, message: "restarted",
        },
        then={
            "allowed": Stage.RUNNING,
            "refused": Stage.REFUSED,
            "interrupted": Stage.REFUSED,
            "restarted": Stage.WAITING,
        },
        stored=True,
    ),
    Stage.RUNNING: Row(
        tool_call.run,
        on={
            inputs.Streamed: tool_call.on_progress,
            ToolDone: tool_call.on_done,
            Interrupt: tool_call.on_interrupt,
            Restart: tool_call.on_restart,
        },
        then={
            "returned": Stage.AFTER,
            "deferred": Stage.DEFERRED,
            "refused": Stage.REFUSED,
            "interrupted": Stage.REFUSED,
            "restarted, so its result is unknown": Stage.DONE,
            "restarted, and safe to start again": Stage.WAITING,
            "restarted, with its result delivered": Stage.WAITING,
        },
        stored=True,
    ),
    Stage.DEFERRED: Row(
        late_results.wait,
        on={
            Deliver: late_results.on_delivered,
            inputs.ResultOverdue: late_results.on_overdue,
            Interrupt: late_results.on_interrupt,
            Restart: lambda call, message: "restarted",
        },
        then={
            "returned": Stage.AFTER,
            "refused": Stage.REFUSED,
            "interrupted": Stage.REFUSED,
            "restarted": Stage.WAITING,
        },
        stored=True,
    ),
    Stage.REFUSED: Row(
        tool_call.record_refusal,
        then={"has a sub-agent": Stage.STOPPING, "owes hooks": Stage.AFTER, "done": Stage.DONE},
    ),
    Stage.STOPPING: Row(
        tool_call.stop_child, on={ToolDone: tool_call.on_stopped}, then={"done": Stage.REFUSED}
    ),
    Stage.AFTER: Row(
        tool_call.after,
        on={HooksDone: tool_call.on_after},
        then={"done": Stage.DONE, "retry": Stage.WAITING},
    ),
    Stage.DONE: Row(tool_call.finish, stored=True),
}


def send(ctx: StepContext, index: int, message: object) -> None:
    """Give a message to one call, and take it through the stages that follow until it waits."""
    row = STAGES[ctx.conversation.calls[index].stage]
    handler, call = row.on.get(type(message)), CallContext(ctx, index)
    result: Outcome | Start | None = handler(call, message) if handler else None
    if result is None:
        return
    while isinstance(result, str):
        call.update(stage=row.then[result], job=None)
        row = STAGES[call.record.stage]
        result = row.action(call)
    if result:
        call.update(job=result.job)
        ctx.start(result, State.RUNNING_TOOLS)
    if row.stored:
        call.save()
