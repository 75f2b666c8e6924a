"""Prompts arriving, waiting, being stopped and ending."""

from msgspec.json import encode
from msgspec.structs import replace

from loopl_actors.cycle import model_call, results, tool_batch
from loopl_actors.cycle.effects import Answer, Cancel
from loopl_actors.cycle.inputs import OutOfTime, Submit, Wake
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import events, records
from loopl_actors.protocol.answers import Done, Refused
from loopl_actors.protocol.commands import ReplaceMessages, Stop
from loopl_actors.protocol.content import Message, history_fault
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.errors import RefusedError
from loopl_actors.protocol.records import Progress, QueuedRun, RunSpec
from loopl_actors.protocol.result import AgentResult


def submit(t: StepContext, message: Submit) -> None:
    task, conversation, run = message.spec, t.conversation, t.conversation.run
    if refusal := _refusal(t, message):
        _announce_end(t, task, result_of(t, task, refusal))
        return
    if message.if_busy == "replace":
        _stop(t, None, results.SUPERSEDED)
    wake(t, Wake())
    woken = [ticket.spec for ticket in conversation.queue[:1] if not ticket.progress.ending]
    host = run.spec if run else next(iter(woken), None)
    steers = bool(host and message.if_busy == "steer" and _can_steer(task, host))
    conversation.queue += (QueuedRun(task, steers=steers),)
    t.writes.append(records.AddRun(task))
    t.emit(events.Accepted(), task)


def _refusal(t: StepContext, message: Submit) -> AgentResult | None:
    task, conversation, limits = message.spec, t.conversation, t.config.limits
    if task.text is None and not (conversation.window or conversation.run or conversation.queue):
        return results.NOTHING_TO_CONTINUE
    if task.text is not None and not task.text.strip():
        return results.refused("empty", "its text is blank; write one, or pass None to continue")
    if unknown := [name for name in task.tools or () if name not in conversation.agent.tools]:
        known = list(conversation.agent.tools)
        return results.refused("unknown_tool", f"it names {unknown}, but the tools are {known}")
    if (conversation.run or conversation.queue) and message.if_busy == "reject":
        return results.refused("busy", "the conversation is busy; wait, or use if_busy='queue'")
    full = len(conversation.queue) >= limits.max_queued_prompts
    if full and message.if_busy != "replace":
        why = f"{len(conversation.queue)} prompts are waiting; wait, or raise max_queued_prompts"
        return results.refused("queue_full", why)
    return None


def _can_steer(guest: RunSpec, host: RunSpec) -> bool:
    """A prompt joins only a run with the same rights that will answer in the form it asked."""
    own = (guest.tools, guest.system_prompt, guest.output_schema, guest.budget)
    theirs = (host.tools, host.system_prompt, host.output_schema, host.budget)
    agrees = all(mine in (None, other) for mine, other in zip(own, theirs, strict=True))
    return guest.text is not None and guest.context == host.context and agrees


def wake(t: StepContext, message: Wake) -> None:
    conversation = t.conversation
    conversation.dormant = False
    if conversation.state is State.SUSPENDED:
        t.enter(State.IDLE, task=conversation.queue[0].spec)


def stop(t: StepContext, command: Stop) -> None:
    _stop(t, command.run_id, results.CANCELLED)


def _stop(t: StepContext, run_id: str | None, if_suspended: AgentResult) -> None:
    """End the prompt with this id, or all of them."""
    conversation = t.conversation
    if conversation.run and run_id in (None, conversation.run.spec.run_id):
        interrupt(t, results.CANCELLED)
    # A steering prompt that has joined a run ends with it, unless it is named.
    chosen = [
        ticket
        for ticket in conversation.queue
        if not ticket.closing
        and (ticket.spec.run_id == run_id if run_id else not ticket.progress.host)
    ]
    owe_history = if_suspended is results.SUPERSEDED or any(c.progress.started for c in chosen)
    if conversation.dormant and owe_history:
        _close_in_turn(t, chosen, if_suspended)
    elif chosen:
        _close_at_once(t, chosen)


def out_of_time(t: StepContext, message: OutOfTime) -> None:
    t.run.timer = None
    interrupt(t, results.out_of_budget(f"max_wall_time={t.run.config.budget.max_wall_time}"))


def interrupt(t: StepContext, ending: AgentResult) -> None:
    """Cut short whatever the run waits for. Hooks are left to finish."""
    if t.ending and not t.suspending:
        return
    state = t.conversation.state
    t.end(ending)
    t.save_progress()
    t.enter(State.CANCELLING)
    if state is State.CALLING_MODEL:
        model_call.cut_short(t, "cancelled")
    elif state is State.RUNNING_TOOLS:
        tool_batch.cut_short(t)
    elif state is not State.RUNNING_HOOKS and t.run.job:
        t.effects.append(Cancel(t.run.job))
        t.run.job = None


def _close_in_turn(t: StepContext, tickets: list[QueuedRun], ending: AgentResult) -> None:
    """Have suspended runs taken up just to end, so that their hooks and sub-agents hear of it."""
    conversation, closing = t.conversation, {}
    for ticket in tickets:
        progress = replace(ticket.progress, ending=ticket.progress.ending or ending)
        closing[ticket.spec.run_id] = QueuedRun(ticket.spec, progress, closing=True)
        t.writes.append(records.SaveProgress(ticket.spec.run_id, progress))
    conversation.queue = tuple(closing.get(each.spec.run_id, each) for each in conversation.queue)
    if conversation.state is State.SUSPENDED:
        t.enter(State.IDLE, task=tickets[0].spec)


def _close_at_once(t: StepContext, tickets: list[QueuedRun]) -> None:
    """End prompts that have added nothing of their own to the history."""
    conversation = t.conversation
    guests = _dequeue(t, [ticket.spec for ticket in tickets])
    if not conversation.queue and conversation.state is State.SUSPENDED:
        conversation.dormant = False
        t.enter(State.IDLE, task=tickets[-1].spec)
    for ticket in tickets:
        task, progress = ticket.spec, ticket.progress
        result = result_of(t, task, progress.ending or results.CANCELLED, progress)
        _end(t, [task, *guests[task.run_id]], result)


def _dequeue(t: StepContext, tasks: list[RunSpec]) -> dict[str, list[RunSpec]]:
    """Take prompts off the queue, and those that joined their runs, which are returned."""
    guests: dict[str, list[RunSpec]] = {task.run_id: [] for task in tasks}
    staying = []
    for ticket in t.conversation.queue:
        if ticket.progress.host in guests:
            guests[ticket.progress.host].append(ticket.spec)
        elif ticket.spec.run_id not in guests:
            staying.append(ticket)
    t.conversation.queue = tuple(staying)
    return guests


def suspend(t: StepContext, result: AgentResult) -> None:
    """Put the run back at the head of the queue, and tell everyone who waits to come again."""
    conversation, run = t.conversation, t.run
    progress = t.save_progress()
    t.enter(State.SUSPENDED)
    _announce_end(t, run.spec, result, run.cause)
    ending = AgentResult(result.outcome, result.reason, result.summary, suspended=True)
    for ticket in conversation.queue:
        _announce_end(t, ticket.spec, result if ticket.progress.host else ending, run.cause)
    waiting = (replace(ticket, closing=False) for ticket in conversation.queue)
    conversation.queue = (QueuedRun(run.spec, progress), *waiting)
    conversation.run, conversation.added, conversation.dormant = None, result.messages, True


def result_of(
    t: StepContext,
    task: RunSpec,
    ending: AgentResult,
    progress: Progress | None = None,
    messages: tuple[Message, ...] = (),
) -> AgentResult:
    metrics = (progress or Progress()).metrics()
    names = {"conversation": t.conversation.id, "run_id": task.run_id}
    return replace(ending, messages=messages, metrics=metrics, **names)


def close(
    t: StepContext, task: RunSpec, result: AgentResult, cause: BaseException | None = None
) -> None:
    """End a prompt, and with it those that joined its run."""
    _end(t, [task, *_dequeue(t, [task])[task.run_id]], result, cause)


def _end(
    t: StepContext, tasks: list[RunSpec], result: AgentResult, cause: BaseException | None = None
) -> None:
    for each in tasks:
        t.writes.append(records.EndRun(each.run_id, result))
        _announce_end(t, each, result, cause)


def _announce_end(
    t: StepContext, task: RunSpec, result: AgentResult, cause: BaseException | None = None
) -> None:
    run = events.RunRef(t.conversation.id, task.run_id)
    t.effects.append(events.terminal(result, run, task.parent, cause))


def replace_messages(t: StepContext, command: ReplaceMessages) -> None:
    conversation, messages = t.conversation, tuple(map(detached, command.messages))
    fault = history_fault(messages)
    if conversation.state is not State.IDLE:
        fault = f"the conversation is {conversation.state}; let its runs finish, or send Stop"
    if fault:
        error = RefusedError(f"the messages were not replaced: {fault}")
        t.effects.append(Answer(command, Refused(command, error)))
        return
    # The window may hold clipped or summarised messages, which are no part of the history.
    shown = set(map(encode, conversation.window))
    new = tuple(message for message in messages if encode(message) not in shown)
    t.writes.append(records.KeepMessages(new))
    asks = [i for i, m in enumerate(messages) if m.role == "user" and not m.tool_results]
    t.set_window(messages, tuple(asks[-1:]))
    t.effects.append(Answer(command, Done(command)))
