"""The phases of a run, and which follows which. Only this module changes a run's phase.

A phase's `action` returns an outcome, a job to wait for, or `None` to be called again after the
next message. A handler in `on` takes a message, and returns an outcome or `None` to go on waiting.
Both get a `StepContext`, whose `emit` sends an event and whose `end` sets the run's ending.
`then` gives the next phase for each outcome.

On a `Stop`, a prompt that replaces the run, or the end of its time, `commands.py` sets the run's
ending and then sends `Interrupt`. A phase with no handler for it lets its hooks finish.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from loopl_actors.cycle import (
    inputs,
    model_call,
    output,
    recall,
    reduction,
    run,
    tool_batch,
    tool_search,
)
from loopl_actors.cycle.effects import Start
from loopl_actors.cycle.inputs import HooksDone, Interrupt
from loopl_actors.cycle.state import Outcome, Phase, State
from loopl_actors.cycle.step_context import StepContext


class Row(NamedTuple):
    """One phase. `state` is what subscribers are told while it waits for its job."""

    action: Callable[[StepContext], Outcome | Start | None]
    on: Mapping[type, Callable[[StepContext, Any], Outcome | None]] = {}
    then: Mapping[Outcome, Phase] = {}
    state: State = State.RUNNING_HOOKS


PHASES = {
    Phase.OPENING: Row(
        run.open_run,
        on={HooksDone: run.on_opened},
        then={"done": Phase.ANNOUNCING_INPUT, "resumed at a reply": Phase.ANNOUNCING_REPLY},
    ),
    Phase.STEERING: Row(
        run.steer, on={HooksDone: run.on_steered}, then={"done": Phase.ANNOUNCING_INPUT}
    ),
    Phase.ANNOUNCING_INPUT: Row(
        run.announce,
        on={HooksDone: run.on_announced},
        then={"next": Phase.ANNOUNCING_INPUT, "done": Phase.PREPARING},
    ),
    Phase.PREPARING: Row(
        run.prepare,
        then={
            "done": Phase.BEFORE_MODEL,
            "steered": Phase.STEERING,
            "too large": Phase.REDUCING,
            "may have matches": Phase.OFFERING,
            "ending": Phase.CLOSING,
        },
    ),
    Phase.REDUCING: Row(
        reduction.reduce,
        on={inputs.Reduced: reduction.on_reduced, Interrupt: run.cancel_job},
        then={
            "done": Phase.PREPARING,
            "throttled": Phase.BACKING_OFF,
            "ending": Phase.CLOSING,
            "interrupted": Phase.CLOSING,
        },
        state=State.REDUCING_CONTEXT,
    ),
    Phase.OFFERING: Row(
        recall.find_matches,
        on={inputs.MatchesFound: recall.on_found, Interrupt: run.cancel_job},
        then={"done": Phase.ANNOUNCING_INPUT, "interrupted": Phase.CLOSING},
        state=State.SEARCHING,
    ),
    Phase.BEFORE_MODEL: Row(
        model_call.before,
        on={HooksDone: model_call.on_before},
        then={"done": Phase.CHOOSING_TOOLS, "ending": Phase.AFTER_MODEL},
    ),
    Phase.CHOOSING_TOOLS: Row(
        tool_search.choose,
        on={inputs.ToolsChosen: tool_search.on_chosen, Interrupt: run.cancel_job},
        then={
            "done": Phase.CALLING_MODEL,
            "ending": Phase.AFTER_MODEL,
            "interrupted": Phase.AFTER_MODEL,
        },
        state=State.CHOOSING_TOOLS,
    ),
    Phase.CALLING_MODEL: Row(
        model_call.call,
        on={
            inputs.Streamed: model_call.on_streamed,
            inputs.ModelEnded: model_call.on_ended,
            Interrupt: model_call.on_interrupt,
        },
        then={"done": Phase.AFTER_MODEL, "interrupted": Phase.AFTER_MODEL},
        state=State.CALLING_MODEL,
    ),
    Phase.AFTER_MODEL: Row(
        model_call.after,
        on={HooksDone: model_call.on_after},
        then={
            "replied": Phase.ANNOUNCING_REPLY,
            "ask again": Phase.PREPARING,
            "too large": Phase.REDUCING,
            "throttled": Phase.BACKING_OFF,
            "ending": Phase.CLOSING,
        },
    ),
    Phase.BACKING_OFF: Row(
        model_call.back_off,
        on={inputs.BackoffOver: lambda ctx, message: "done", Interrupt: run.cancel_job},
        then={"done": Phase.PREPARING, "interrupted": Phase.CLOSING},
        state=State.BACKING_OFF,
    ),
    Phase.ANNOUNCING_REPLY: Row(
        run.announce_reply,
        on={HooksDone: run.on_announced},
        then={
            "next": Phase.ANNOUNCING_REPLY,
            "calls": Phase.BEFORE_TOOLS,
            "typed answer": Phase.CHECKING_OUTPUT,
            "ending": Phase.CLOSING,
        },
    ),
    Phase.CHECKING_OUTPUT: Row(
        output.check,
        on={inputs.OutputChecked: output.on_checked, Interrupt: run.cancel_job},
        then={
            "ask again": Phase.ANNOUNCING_INPUT,
            "ending": Phase.CLOSING,
            "interrupted": Phase.CLOSING,
        },
        state=State.CHECKING_OUTPUT,
    ),
    Phase.BEFORE_TOOLS: Row(
        tool_batch.before,
        on={HooksDone: tool_batch.on_before},
        then={"done": Phase.RUNNING_TOOLS, "ending": Phase.SKIPPING_TOOLS},
    ),
    # In these two the calls have the jobs, and each call follows `call_table.STAGES`.
    Phase.RUNNING_TOOLS: Row(
        tool_batch.advance,
        on={Interrupt: tool_batch.on_interrupt},
        then={"done": Phase.ANNOUNCING_RESULTS},
        state=State.RUNNING_TOOLS,
    ),
    Phase.SKIPPING_TOOLS: Row(
        tool_batch.advance, then={"done": Phase.ANNOUNCING_INPUT}, state=State.RUNNING_TOOLS
    ),
    Phase.ANNOUNCING_RESULTS: Row(
        run.announce,
        on={HooksDone: run.on_announced},
        then={"next": Phase.ANNOUNCING_RESULTS, "done": Phase.AFTER_TOOLS},
    ),
    Phase.AFTER_TOOLS: Row(
        tool_batch.after,
        on={HooksDone: tool_batch.on_after},
        then={"done": Phase.PREPARING, "replied": Phase.ANNOUNCING_REPLY},
    ),
    Phase.CLOSING: Row(
        run.close,
        on={HooksDone: run.on_closed},
        then={"next": Phase.CLOSING, "done": Phase.ENDED},
    ),
    Phase.ENDED: Row(run.release),
}


def advance(ctx: StepContext) -> bool:
    """Go through the phases until one has to wait. Returns whether the step has more to do."""
    run = ctx.run
    if run.job:
        return False
    while isinstance(result := (row := PHASES[run.phase]).action(ctx), str):
        run.phase = row.then[result]
    if result:
        run.job, run.since = result.job, ctx.now
        ctx.start(result, row.state)
    return bool(ctx.inbox or not ctx.conversation.run)


def send(ctx: StepContext, message: object) -> None:
    """Give a message to the phase's handler for it, if there is one."""
    row = PHASES[ctx.run.phase]
    if (handler := row.on.get(type(message))) and (outcome := handler(ctx, message)):
        ctx.run.phase, ctx.run.job = row.then[outcome], None
