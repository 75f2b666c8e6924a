"""The messages that a conversation takes in any phase, and with no run at all."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.json import encode

from loopl_actors.cycle import (
    approvals,
    call_table,
    images,
    late_results,
    queue,
    results,
    run_table,
)
from loopl_actors.cycle.effects import Answer
from loopl_actors.cycle.inputs import Interrupt, OutOfTime, ScheduleChange, Submit, Wake
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import events, records
from loopl_actors.protocol.answers import Decided, Delivered, Done, Refused
from loopl_actors.protocol.commands import Decide, Deliver, ReplaceMessages, Stop
from loopl_actors.protocol.config import RunOptions
from loopl_actors.protocol.content import clip, history_fault
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.errors import NoVisionError, RefusedError
from loopl_actors.protocol.records import QueuedRun, RunSpec
from loopl_actors.protocol.result import AgentResult


def submit(ctx: StepContext, message: Submit) -> None:
    """Refuse a prompt, or put it in the queue as its `if_busy` says."""
    spec, conversation, run = message.spec, ctx.conversation, ctx.conversation.run
    if refusal := _refusal(ctx, message):
        queue.announce_end(ctx, spec, queue.result_of(ctx, spec, refusal))
        return
    if message.if_busy == "replace":
        _stop(ctx, None, results.SUPERSEDED)
    wake(ctx, Wake())
    woken = [queued.spec for queued in conversation.queue[:1] if not queued.progress.ending]
    host = run.spec if run else next(iter(woken), None)
    steers = bool(host and message.if_busy == "steer" and _can_steer(ctx, spec, host))
    spec = images.store_prompt(ctx.writes, spec)
    conversation.queue += (QueuedRun(spec, steers=steers),)
    ctx.writes.append(records.AddRun(spec))
    ctx.emit(events.Accepted(spec.sub_agent), spec)


def _refusal(ctx: StepContext, message: Submit) -> AgentResult | None:
    spec, conversation, limits = message.spec, ctx.conversation, ctx.config.limits
    if spec.text is None and not (conversation.window or conversation.run or conversation.queue):
        return results.NOTHING_TO_CONTINUE
    if spec.text is not None and not spec.text.strip():
        return results.refused("empty", "its text is blank; write one, or pass None to continue")
    if unknown := [name for name in spec.tools or () if name not in conversation.agent.tools]:
        known = clip(str(list(conversation.agent.tools)), 1000)
        return results.refused("unknown_tool", f"it names {unknown}, but the tools are {known}")
    # A tick whose model has gone is accepted, to be suspended like any other stored run.
    if not (model := conversation.agent.models.get(spec.model_name)) and not message.is_tick:
        return results.unknown_model(spec.model_name, conversation.agent.models)
    if spec.images and model and not model.vision:
        return results.no_vision(NoVisionError())
    if (count := len(spec.images or ())) > limits.max_images:
        why = f"it has {count} images, and max_images is {limits.max_images}; send fewer"
        return results.refused("too_large", why)
    if (conversation.run or conversation.queue) and message.if_busy == "reject":
        return results.refused("busy", "the conversation is busy; wait, or use if_busy='queue'")
    full = len(conversation.queue) >= limits.max_queued_prompts
    if full and message.if_busy != "replace":
        why = f"{len(conversation.queue)} prompts are waiting; wait, or raise max_queued_prompts"
        return results.refused("queue_full", why)
    return None


def _can_steer(ctx: StepContext, steering: RunSpec, host: RunSpec) -> bool:
    """A prompt may join a run only if both have the same context, and no setting differs."""
    names = {*RunOptions.__struct_fields__, "output_schema"} - {"priority", "images"}
    model = ctx.conversation.agent.models.get(host.model_name)
    if steering.images and not (model and model.vision):
        return False
    agrees = all(getattr(steering, name) in (None, getattr(host, name)) for name in names)
    return steering.text is not None and steering.context == host.context and agrees


def wake(ctx: StepContext, message: Wake) -> None:
    conversation = ctx.conversation
    conversation.dormant = False
    if conversation.state is State.SUSPENDED:
        ctx.enter(State.IDLE, spec=conversation.queue[0].spec)


def stop(ctx: StepContext, command: Stop) -> None:
    _stop(ctx, command.run_id, results.CANCELLED)


def _stop(ctx: StepContext, run_id: str | None, if_suspended: AgentResult) -> None:
    """End the prompt with this id, or all of them. Suspended runs get the ending `if_suspended`."""
    conversation = ctx.conversation
    if conversation.run and run_id in (None, conversation.run.spec.run_id):
        _interrupt(ctx, results.CANCELLED)
    # A steering prompt that has joined a run ends with it, unless it is named.
    chosen = [
        queued
        for queued in conversation.queue
        if not queued.closing
        and (queued.spec.run_id == run_id if run_id else not queued.progress.host)
    ]
    owe_history = if_suspended is results.SUPERSEDED or any(c.progress.started for c in chosen)
    if conversation.dormant and owe_history:
        queue.close_in_turn(ctx, chosen, if_suspended)
    elif chosen:
        queue.close_at_once(ctx, chosen)


def out_of_time(ctx: StepContext, message: OutOfTime) -> None:
    ctx.run.timer = None
    _interrupt(ctx, results.out_of_budget(f"max_wall_time={ctx.run.config.budget.max_wall_time}"))


def _interrupt(ctx: StepContext, ending: AgentResult) -> None:
    """Give the run its ending, unless it has one, and let its phase cut short what it can."""
    if not ctx.ending or ctx.suspending:
        ctx.end(ending)
        ctx.save_progress()
        ctx.enter(State.CANCELLING)
        run_table.send(ctx, Interrupt())


def decide(ctx: StepContext, command: Decide) -> None:
    index = approvals.store_decision(ctx, command)
    _pass_on(ctx, command, index, partial(Decided, command.approval_id))


def deliver(ctx: StepContext, command: Deliver) -> None:
    index = late_results.store_result(ctx, command)
    _pass_on(ctx, command, index, partial(Delivered, command.tool_use_id))


def _pass_on(
    ctx: StepContext, command: Decide | Deliver, index: int | None, answer: Callable[..., object]
) -> None:
    """Answer, and tell the call that took the command. A suspended one acts when it is resumed."""
    ctx.effects.append(Answer(command, answer("expired" if index is None else "applied")))
    if index is not None and ctx.conversation.run:
        call_table.send(ctx, index, command)


def replace_messages(ctx: StepContext, command: ReplaceMessages) -> None:
    conversation, messages = ctx.conversation, tuple(map(detached, command.messages))
    fault = history_fault(messages)
    if conversation.state is not State.IDLE:
        fault = f"the conversation is {conversation.state}; let its runs finish, or send Stop"
    if fault:
        error = RefusedError(f"the messages were not replaced: {fault}")
        ctx.effects.append(Answer(command, Refused(command, error)))
        return
    messages = images.store_messages(ctx.writes, messages)
    # The window may hold clipped or summarised messages, which are no part of the history.
    shown = set(map(encode, conversation.window))
    new = tuple(message for message in messages if encode(message) not in shown)
    ctx.writes.append(records.KeepMessages(new))
    asks = [
        i for i, m in enumerate(messages) if m.role == "user" and not (m.tool_results or m.is_offer)
    ]
    ctx.set_window(messages, tuple(asks[-1:]))
    ctx.effects.append(Answer(command, Done(command)))


def change_schedule(ctx: StepContext, change: ScheduleChange) -> None:
    """A schedule is refused for what would refuse each of its ticks."""
    if change.is_new and (refusal := _refusal(ctx, Submit(change.new.spec, "replace"))):
        refused = Refused(change.command, RefusedError(refusal.summary))
        ctx.effects.append(Answer(change.command, refused))
        return
    if change.run_id:
        submit(ctx, change.prompt)
    ctx.writes.append(change.new)
    ctx.effects.append(Answer(change.command, change))


COMMANDS: dict[type, Callable[[StepContext, Any], None]] = {
    Submit: submit,
    Wake: wake,
    ScheduleChange: change_schedule,
    Stop: stop,
    OutOfTime: out_of_time,
    Decide: decide,
    Deliver: deliver,
    ReplaceMessages: replace_messages,
}
