"""The course of a run: what comes next whenever it waits for nothing."""

from copy import copy

from msgspec.structs import replace

from loopl_actors.cycle import batch, context, endings, guards, model_call, output, prompts
from loopl_actors.cycle.chain import Link, unroll
from loopl_actors.cycle.effects import Cancel, StartTimer
from loopl_actors.cycle.inputs import HooksDone, OutOfTime
from loopl_actors.cycle.setup import plan_for
from loopl_actors.cycle.state import Run, State
from loopl_actors.cycle.transition import Transition
from loopl_actors.protocol import events, hooks, records
from loopl_actors.protocol.content import Message, TextBlock
from loopl_actors.protocol.records import Progress, Task, Ticket
from loopl_actors.protocol.result import AgentResult


def advance(t: Transition) -> bool:
    """Take the next step, if there is one that waits for nothing."""
    conversation, run = t.conversation, t.conversation.run
    if run is None:
        if conversation.state is State.SUSPENDED or not conversation.queue:
            return False
        _begin(t, conversation.queue[0])
    elif run.job:
        return False
    elif run.in_tools:
        return batch.advance(t)
    elif conversation.unannounced:
        message, conversation.unannounced = (
            conversation.unannounced[0],
            conversation.unannounced[1:],
        )
        t.hooks(hooks.MessageAddedEvent(message))
    elif run.results:
        t.hooks(hooks.AfterToolsEvent(run.results))
    elif conversation.calls:
        batch.begin(t)
    elif t.ending:
        _finish(t)
    elif run.unchecked:
        output.check(t)
    else:
        _approach_model(t)
    return True


def _approach_model(t: Transition) -> None:
    run = t.run
    between_cycles = run.progress.cycles and not run.in_cycle
    if between_cycles and (limit := guards.exhausted(run.plan.budget, run.progress)):
        t.end(endings.out_of_budget(limit))
    elif guest := next((ticket for ticket in t.conversation.queue if ticket.steers), None):
        _requeue(t, replace(guest, steers=False))
        _open(t, guest.task, guest.task.text)
    elif not run.in_cycle:
        run.in_cycle, run.attempts = True, 0
        run.progress.cycles += 1
        t.emit(events.CycleStarted(run.progress.cycles))
    elif not run.fitted and t.window_tokens() > t.window_limit():
        context.reduce(t, overflowed=False)
    else:
        model_call.begin(t)


def _begin(t: Transition, ticket: Ticket) -> None:
    conversation, task, progress = t.conversation, ticket.task, copy(ticket.progress)
    # Steering that came too late for its run waits its turn like any other prompt.
    conversation.queue = tuple(replace(other, steers=False) for other in conversation.queue[1:])
    plan = plan_for(conversation.setup, task)
    origin = (conversation.window, conversation.task)
    run = conversation.run = Run(task, plan, progress, t.now - progress.wall_s, origin)
    if progress.started:
        _recover(t)
    if limit := plan.budget.max_wall_time:
        run.timer = t.new_job()
        t.effects.append(StartTimer(run.timer, task, limit - progress.wall_s, OutOfTime))
    _open(t, task, None if progress.started else task.text)


def _recover(t: Transition) -> None:
    """Rebuild what a suspended run held only in memory."""
    run, added = t.run, t.conversation.added
    t.conversation.added = ()
    for message in added:
        run.added = Link(message, run.added)
    batch.recover(t)
    replied = added and added[-1].role == "assistant" and not added[-1].tool_uses
    if replied and (not t.ending or t.ending.outcome == "answered"):
        run.text, run.stop_reason = added[-1].text, "end_turn"
        run.progress.ending = None
        t.answer()


def _open(t: Transition, task: Task, text: str | None) -> None:
    t.run.opened += (task,)
    messages = [] if text is None else [Message("user", [TextBlock(text)])]
    t.hooks(hooks.BeforeInvocationEvent(messages), task)


def on_opened(t: Transition, done: HooksDone, event: hooks.BeforeInvocationEvent) -> None:
    run, task = t.run, t.run.opened[-1]
    if task.run_id != run.task.run_id:
        _join(t, task, done, event)
    elif not t.hooks_refused(done, event.cancel):
        if event.messages:
            t.conversation.task = ()
        run.progress.started = True
        _add_to_task(t, event.messages)
        if not t.conversation.window:
            t.end(endings.NOTHING_TO_CONTINUE)


def _join(t: Transition, task: Task, done: HooksDone, event: hooks.BeforeInvocationEvent) -> None:
    """Let a steering prompt in. If its hooks refuse it, it ends alone."""
    if not any(ticket.task.run_id == task.run_id for ticket in t.conversation.queue):
        return
    if done.error or event.cancel:
        ending = endings.by_hook(event.cancel)
        if done.error:
            ending = endings.hook_failed(event, done.error)
        prompts.close(t, task, prompts.result_of(t, task, ending), done.error)
    elif not t.ending:
        joined = Progress(host=t.run.task.run_id)
        _requeue(t, Ticket(task, joined))
        t.writes.append(records.SaveProgress(task.run_id, joined))
        _add_to_task(t, event.messages)


def _add_to_task(t: Transition, messages: list[Message]) -> None:
    for message in messages:
        t.conversation.task += (len(t.conversation.window),)
        t.append(message)


def _requeue(t: Transition, changed: Ticket) -> None:
    t.conversation.queue = tuple(
        changed if ticket.task.run_id == changed.task.run_id else ticket
        for ticket in t.conversation.queue
    )


def on_announced(t: Transition, done: HooksDone, event: hooks.MessageAddedEvent) -> None:
    t.hooks_refused(done)


def _finish(t: Transition) -> None:
    run = t.run
    if run.timer:
        t.effects.append(Cancel(run.timer))
        run.timer = None
    if run.opened:
        t.hooks(hooks.AfterInvocationEvent(_result(t)), run.opened[-1])
        return
    t.enter(State.IDLE)
    prompts.close(t, run.task, _result(t), run.cause)
    t.conversation.run = None


def on_closed(t: Transition, done: HooksDone, event: hooks.AfterInvocationEvent) -> None:
    t.run.opened = t.run.opened[:-1]
    t.hooks_refused(done)


def _result(t: Transition) -> AgentResult:
    run = t.run
    assert t.ending is not None
    run.progress.wall_s = max(t.now - run.began, 0)
    ending = replace(t.ending, output=run.output)
    return prompts.result_of(t, run.task, ending, run.progress, unroll(run.added))
