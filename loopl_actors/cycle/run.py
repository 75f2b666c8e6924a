"""The course of a run: what comes next whenever it waits for nothing."""

from copy import copy

from msgspec.structs import replace

from loopl_actors.cycle import budget, model_call, output, queue, reduction, results, tool_batch
from loopl_actors.cycle.agent_spec import config_for
from loopl_actors.cycle.effects import Cancel, StartTimer
from loopl_actors.cycle.inputs import HooksDone, OutOfTime
from loopl_actors.cycle.linked_list import Link, unroll
from loopl_actors.cycle.state import Run, State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import events, hooks, records
from loopl_actors.protocol.content import Message, TextBlock
from loopl_actors.protocol.records import Progress, QueuedRun, RunSpec
from loopl_actors.protocol.result import AgentResult


def advance(t: StepContext) -> bool:
    """Take the next step, if there is one that waits for nothing."""
    conversation, run = t.conversation, t.conversation.run
    if run is None:
        return _take_next(t)
    if run.job:
        return False
    if run.in_tools:
        return tool_batch.advance(t)
    if conversation.unannounced:
        message, sender = conversation.unannounced[0]
        t.hooks(hooks.MessageAddedEvent(message), sender)
    elif run.results:
        t.hooks(hooks.AfterToolsEvent(run.results))
    elif conversation.calls:
        tool_batch.begin(t)
    elif t.ending:
        _finish(t)
    elif run.unchecked:
        output.check(t)
    else:
        _approach_model(t)
    return True


def _approach_model(t: StepContext) -> None:
    run = t.run
    between_cycles = run.progress.cycles and not run.in_cycle
    if between_cycles and (limit := budget.exhausted(run.config.budget, run.progress)):
        t.end(results.out_of_budget(limit))
    elif guest := next((ticket for ticket in t.conversation.queue if ticket.steers), None):
        _requeue(t, replace(guest, steers=False))
        _open(t, guest.spec, guest.spec.text)
    elif not run.in_cycle:
        run.in_cycle, run.attempts = True, 0
        run.progress.cycles += 1
        t.emit(events.CycleStarted(run.progress.cycles))
    elif not run.fitted and t.window_tokens() > t.window_limit():
        reduction.reduce(t, overflowed=False)
    else:
        model_call.begin(t)


def _take_next(t: StepContext) -> bool:
    conversation = t.conversation
    if not conversation.queue:
        conversation.dormant = False
    if conversation.state is State.SUSPENDED or not conversation.queue:
        return False
    ticket = conversation.queue[0]
    progress = ticket.progress
    if conversation.dormant and not ticket.closing:
        t.enter(State.SUSPENDED, task=ticket.spec)
    elif progress.ending and not progress.started and progress.ending.reason != "superseded":
        queue.close(t, ticket.spec, queue.result_of(t, ticket.spec, progress.ending, progress))
    else:
        _begin(t, ticket)
    return True


def _begin(t: StepContext, ticket: QueuedRun) -> None:
    conversation, task, progress = t.conversation, ticket.spec, copy(ticket.progress)
    conversation.queue = conversation.queue[1:]
    plan = config_for(conversation.agent, task)
    origin = (conversation.window, conversation.pinned)
    run = conversation.run = Run(task, plan, progress, t.now - progress.wall_s, origin)
    if progress.started:
        _recover(t)
    if t.ending and t.ending.outcome != "answered":
        t.enter(State.CANCELLING)
    elif limit := plan.budget.max_wall_time:
        run.timer = t.new_job()
        t.effects.append(StartTimer(run.timer, task, run.began + limit, OutOfTime))
    _open(t, task, None if progress.started else task.text)


def _recover(t: StepContext) -> None:
    """Rebuild what a suspended run held only in memory."""
    run, added = t.run, t.conversation.added
    t.conversation.added = ()
    for message in added:
        run.added = Link(message, run.added)
    if owed := run.progress.unannounced:
        t.conversation.unannounced = tuple((message, run.spec) for message in added[-owed:])
    tool_batch.recover(t)
    replied = added and added[-1].role == "assistant" and not added[-1].tool_uses
    if replied and (not t.ending or t.ending.outcome == "answered"):
        run.text, run.stop_reason = added[-1].text, "end_turn"
        run.progress.ending = None
        t.answer()


def _open(t: StepContext, task: RunSpec, text: str | None) -> None:
    t.run.opened += (task,)
    messages = [] if text is None else [Message("user", [TextBlock(text)])]
    t.hooks(hooks.BeforeInvocationEvent(messages), task)


def on_opened(t: StepContext, done: HooksDone, event: hooks.BeforeInvocationEvent) -> None:
    run, task = t.run, t.run.opened[-1]
    task = _keep_only_what_passed(t, task, event.messages)
    if task.run_id != run.spec.run_id:
        _join(t, task, done, event)
    elif not t.hooks_refused(done, event.cancel):
        if event.messages:
            t.conversation.pinned = ()
        run.progress.started = True
        _add_to_task(t, task, event.messages)
        if not t.conversation.window:
            t.end(results.NOTHING_TO_CONTINUE)


def _keep_only_what_passed(t: StepContext, task: RunSpec, messages: list[Message]) -> RunSpec:
    """Overwrite a stored prompt whose hooks took something out of it."""
    run = t.run
    resumed = task.run_id == run.spec.run_id and run.progress.started
    if resumed or task.text is None or any(task.text in message.text for message in messages):
        return task
    said = [message.text for message in messages if message.role == "user"]
    task = replace(task, text="\n".join(said) or None)
    run.opened = (*run.opened[:-1], task)
    if task.run_id == run.spec.run_id:
        run.spec = task
    elif ticket := next((q for q in t.conversation.queue if q.spec.run_id == task.run_id), None):
        _requeue(t, replace(ticket, task=task))
    t.writes.append(records.SaveSpec(task))
    return task


def _join(
    t: StepContext, task: RunSpec, done: HooksDone, event: hooks.BeforeInvocationEvent
) -> None:
    """Let a steering prompt in. If its hooks refuse it, it ends alone."""
    if not any(ticket.spec.run_id == task.run_id for ticket in t.conversation.queue):
        return
    if done.error is not None or event.cancel:
        ending = results.by_hook(event.cancel)
        if done.error is not None:
            ending = results.hook_failed(event, done.error)
        queue.close(t, task, queue.result_of(t, task, ending), done.error)
    elif not t.ending:
        joined = Progress(host=t.run.spec.run_id)
        _requeue(t, QueuedRun(task, joined))
        t.writes.append(records.SaveProgress(task.run_id, joined))
        _add_to_task(t, task, event.messages)


def _add_to_task(t: StepContext, sender: RunSpec, messages: list[Message]) -> None:
    for message in messages:
        t.conversation.pinned += (len(t.conversation.window),)
        t.append(message, sender)


def _requeue(t: StepContext, changed: QueuedRun) -> None:
    t.conversation.queue = tuple(
        changed if ticket.spec.run_id == changed.spec.run_id else ticket
        for ticket in t.conversation.queue
    )


def on_announced(t: StepContext, done: HooksDone, event: hooks.MessageAddedEvent) -> None:
    t.conversation.unannounced = t.conversation.unannounced[1:]
    t.hooks_refused(done)
    t.save_progress()


def _finish(t: StepContext) -> None:
    run = t.run
    if run.timer:
        t.effects.append(Cancel(run.timer))
        run.timer = None
    if run.opened:
        t.hooks(hooks.AfterInvocationEvent(_result(t)), run.opened[-1])
        return
    # Steering that came too late for its run waits its turn like any other prompt.
    t.conversation.queue = tuple(replace(other, steers=False) for other in t.conversation.queue)
    t.enter(State.IDLE)
    if t.suspending:
        queue.suspend(t, _result(t))
        return
    queue.close(t, run.spec, _result(t), run.cause)
    t.conversation.run = None


def on_closed(t: StepContext, done: HooksDone, event: hooks.AfterInvocationEvent) -> None:
    t.run.opened = t.run.opened[:-1]
    t.hooks_refused(done)


def _result(t: StepContext) -> AgentResult:
    run = t.run
    assert t.ending is not None
    run.progress.wall_s = max(t.now - run.began, 0)
    ending = replace(t.ending, output=run.output)
    return queue.result_of(t, run.spec, ending, run.progress, unroll(run.added))
