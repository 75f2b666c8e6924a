"""The phases at a run's two ends, and those that lead from one cycle to the next.

A cycle is one model call together with the tool calls that it asks for.
"""

from msgspec.structs import replace

from loopl_actors.cycle import budget, images, queue, read_ahead, recall, results, tool_batch
from loopl_actors.cycle.effects import Cancel, Start, StartTimer
from loopl_actors.cycle.inputs import HooksDone, Interrupt, OutOfTime, Restart
from loopl_actors.cycle.linked_list import linked, unroll
from loopl_actors.cycle.state import Outcome, State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import events, hooks, records, vision
from loopl_actors.protocol.content import Message, TextBlock
from loopl_actors.protocol.errors import NoVisionError
from loopl_actors.protocol.records import Progress, QueuedRun, RunSpec
from loopl_actors.protocol.result import AgentResult


def open_run(ctx: StepContext) -> Start:
    """Start the run's clock and its BeforeInvocation hooks. A resumed run is rebuilt first."""
    run = ctx.run
    if run.progress.started:
        _recover(ctx)
    if ctx.ending and ctx.ending.outcome != "answered":
        ctx.enter(State.CANCELLING)
    elif limit := run.config.budget.max_wall_time:
        run.timer = ctx.new_job()
        ctx.effects.append(StartTimer(run.timer, run.spec, run.began + limit, OutOfTime))
    return _open(ctx, run.spec, None if run.progress.started else run.spec.text)


def _recover(ctx: StepContext) -> None:
    """Rebuild what a suspended run held only in memory."""
    run, added = ctx.run, ctx.conversation.added
    run.added, ctx.conversation.added = linked(added), ()
    if owed := run.progress.unannounced:
        run.unannounced = tuple((message, run.spec) for message in added[-owed:])
    tool_batch.send_all(ctx, Restart())
    replied = added and added[-1].role == "assistant" and not added[-1].tool_uses
    if replied and (not ctx.ending or ctx.ending.outcome == "answered"):
        run.progress.ending = None
        ctx.answer(added[-1].text, "end_turn")


def _open(ctx: StepContext, spec: RunSpec, text: str | None) -> Start:
    ctx.run.opened += (spec,)
    messages = [] if text is None else [Message("user", [*(spec.images or ()), TextBlock(text)])]
    return ctx.hooks(hooks.BeforeInvocationEvent(messages), spec)


def on_opened(ctx: StepContext, done: HooksDone[hooks.BeforeInvocationEvent]) -> Outcome:
    run, messages = ctx.run, done.event.messages
    replied = ctx.conversation.calls or (run.added and run.added.last.role == "assistant")
    if not run.progress.started:
        run.spec = _keep_only_what_passed(ctx, messages)
    if not ctx.hooks_refused(done, done.event.cancel):
        if messages and not run.progress.started:
            ctx.conversation.pinned = ()
        run.progress.started = True
        # Nothing may come between the open calls of a resumed run and their results.
        _append_pinned(ctx, run.spec, [] if ctx.conversation.calls else messages)
        if not ctx.conversation.window:
            ctx.end(results.NOTHING_TO_CONTINUE)
    return "resumed at a reply" if replied else "done"


def _keep_only_what_passed(ctx: StepContext, messages: list[Message]) -> RunSpec:
    """The prompt that was opened last. What its hooks took out of it also leaves the store."""
    *earlier, given = ctx.run.opened
    spec = given
    if spec.text is not None and not any(spec.text in message.text for message in messages):
        said = [message.text for message in messages if message.role == "user"]
        spec = replace(spec, text="\n".join(said) or None)
    if spec.images and not set(spec.images) <= (shown := set(vision.images_in(messages))):
        kept = [image for image in spec.images if image in shown]
        spec = images.store_prompt(ctx.writes, replace(spec, images=kept))
    if spec is given:
        return spec
    ctx.run.opened = (*earlier, spec)
    ctx.writes.append(records.SaveSpec(spec))
    return spec


def _append_pinned(ctx: StepContext, sender: RunSpec, messages: list[Message]) -> None:
    for message in messages:
        ctx.conversation.pinned += (len(ctx.conversation.window),)
        ctx.append(message, sender)


def steer(ctx: StepContext) -> Start:
    """Start the BeforeInvocation hooks of the first prompt that wants to join the run."""
    steering = next(queued for queued in ctx.conversation.queue if queued.steers)
    queue.update(ctx, replace(steering, steers=False))
    return _open(ctx, steering.spec, steering.spec.text)


def on_steered(ctx: StepContext, done: HooksDone[hooks.BeforeInvocationEvent]) -> Outcome:
    """Let the prompt join, unless it was stopped meanwhile. If hooks refuse it, it ends alone."""
    spec = _keep_only_what_passed(ctx, done.event.messages)
    if steering := next((q for q in ctx.conversation.queue if q.spec.run_id == spec.run_id), None):
        if refusal := results.hooks_refusal(done, done.event.cancel):
            queue.close(ctx, spec, queue.result_of(ctx, spec, refusal), done.error)
        elif ctx.ending:
            queue.update(ctx, replace(steering, spec=spec))
        else:
            joined = Progress(host=ctx.run.spec.run_id)
            queue.update(ctx, QueuedRun(spec, joined))
            ctx.writes.append(records.SaveProgress(spec.run_id, joined))
            _append_pinned(ctx, spec, done.event.messages)
    return "done"


def announce(ctx: StepContext) -> Outcome | Start:
    """Start the MessageAdded hooks of the oldest message that has not had them."""
    if not ctx.run.unannounced:
        return "done"
    message, sender = ctx.run.unannounced[0]
    return ctx.hooks(hooks.MessageAddedEvent(message), sender)


def announce_reply(ctx: StepContext) -> Outcome | Start:
    if ctx.run.unannounced:
        return announce(ctx)
    if ctx.conversation.calls:
        return "calls"
    return "ending" if ctx.ending else "typed answer"


def on_announced(ctx: StepContext, done: HooksDone[hooks.MessageAddedEvent]) -> Outcome:
    ctx.run.unannounced = ctx.run.unannounced[1:]
    ctx.hooks_refused(done)
    ctx.save_progress()
    return "next"


def prepare(ctx: StepContext) -> Outcome:
    """Decide what has to happen before the next model call, and count a new cycle."""
    run, progress = ctx.run, ctx.run.progress
    between_cycles = progress.cycles == run.finished_cycles
    if run.spec.model_name not in ctx.conversation.agent.models:
        ctx.end(results.model_gone(run.spec.model_name))
    if ctx.ending:
        return "ending"
    limit = budget.exhausted(run.config.budget, progress)
    if limit and between_cycles and progress.cycles:
        ctx.end(results.out_of_budget(limit))
        return "ending"
    if any(queued.steers for queued in ctx.conversation.queue):
        return "steered"
    if between_cycles:
        progress.cycles, run.throttles = progress.cycles + 1, 0
        ctx.emit(events.CycleStarted(progress.cycles))
    if not ctx.model.vision and any(spec.images for spec in run.opened):
        ctx.withdraw(results.no_vision(NoVisionError()))
        return "ending"
    run.error = None
    # How many of the tools are shown depends on the model's context length.
    resized = run.config.agent.model(run.spec.model_name).context_length != ctx.model.context_length
    changed = run.config.agent.tools is not ctx.conversation.agent.tools
    if (resized or changed) and not run.spec.lineage:
        ctx.renew_tools()
    uncut = ctx.conversation.window is not run.reduced
    if uncut and ctx.window_tokens() > ctx.window_limit():
        return "too large"
    return "may have matches" if recall.offer_due(ctx) else "done"


def cancel_job(ctx: StepContext, message: Interrupt) -> Outcome:
    ctx.cancel_job()
    return "interrupted"


def close(ctx: StepContext) -> Outcome | Start:
    """Start the AfterInvocation hooks of each prompt that was opened, the newest first."""
    run = ctx.run
    if run.timer:
        ctx.effects.append(Cancel(run.timer))
        run.timer = None
    if not run.opened:
        return "done"
    return ctx.hooks(hooks.AfterInvocationEvent(_result(ctx)), run.opened[-1])


def on_closed(ctx: StepContext, done: HooksDone[hooks.AfterInvocationEvent]) -> Outcome:
    ctx.run.opened = ctx.run.opened[:-1]
    ctx.hooks_refused(done)
    return "next"


def release(ctx: StepContext) -> None:
    """Send the run's terminal event, and free the conversation for the next prompt."""
    conversation, run = ctx.conversation, ctx.run
    # Steering that came too late for its run waits its turn like any other prompt.
    conversation.queue = tuple(replace(other, steers=False) for other in conversation.queue)
    read_ahead.after_run(ctx)
    ctx.enter(State.IDLE)
    if ctx.suspending:
        queue.suspend(ctx, _result(ctx))
    else:
        queue.close(ctx, run.spec, _result(ctx), run.cause)
    conversation.run = None


def _result(ctx: StepContext) -> AgentResult:
    run = ctx.run
    assert ctx.ending is not None
    run.progress.wall_s = max(ctx.now - run.began, 0)
    ending = replace(ctx.ending, output=run.output)
    return queue.result_of(ctx, run.spec, ending, run.progress, unroll(run.added))
