"""The prompts that wait in a conversation, and how each leaves the queue: to run, or to end."""

from msgspec.structs import replace

from loopl_actors.cycle import results
from loopl_actors.cycle.agent_spec import config_for
from loopl_actors.cycle.state import Run, State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import events, records
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.records import Progress, QueuedRun, RunSpec
from loopl_actors.protocol.result import AgentResult


def take_next(ctx: StepContext) -> bool:
    """With no run under way, deal with the first prompt. Returns whether there was one."""
    conversation = ctx.conversation
    if not conversation.queue:
        conversation.dormant = False
    if conversation.state is State.SUSPENDED or not conversation.queue:
        return False
    first = conversation.queue[0]
    spec, progress = first.spec, replace(first.progress)
    if conversation.dormant and not first.closing:
        ctx.enter(State.SUSPENDED, spec=spec)
    elif progress.ending and not progress.started and progress.ending.reason != "superseded":
        close(ctx, spec, result_of(ctx, spec, progress.ending, progress))
    else:
        config, began = config_for(conversation.agent, spec), ctx.now - progress.wall_s
        origin = (conversation.window, conversation.pinned)
        ctx.run = conversation.run = Run(spec, config, progress, began, origin, progress.cycles)
        conversation.queue = conversation.queue[1:]
    return True


def update(ctx: StepContext, *changed: QueuedRun) -> None:
    """Put these in the places of the queued prompts with the same ids."""
    by_id, queue = {each.spec.run_id: each for each in changed}, ctx.conversation.queue
    ctx.conversation.queue = tuple(by_id.get(each.spec.run_id, each) for each in queue)


def close_in_turn(ctx: StepContext, chosen: list[QueuedRun], ending: AgentResult) -> None:
    """Mark suspended runs to be resumed only to end, which runs their hooks and stops children."""
    closing = []
    for queued in chosen:
        progress = replace(queued.progress, ending=queued.progress.ending or ending)
        closing.append(QueuedRun(queued.spec, progress, closing=True))
        ctx.writes.append(records.SaveProgress(queued.spec.run_id, progress))
    update(ctx, *closing)
    if ctx.conversation.state is State.SUSPENDED:
        ctx.enter(State.IDLE, spec=chosen[0].spec)


def close_at_once(ctx: StepContext, chosen: list[QueuedRun]) -> None:
    """End prompts that have added nothing of their own to the history."""
    conversation = ctx.conversation
    joined = _dequeue(ctx, [queued.spec for queued in chosen])
    if not conversation.queue and conversation.state is State.SUSPENDED:
        conversation.dormant = False
        ctx.enter(State.IDLE, spec=chosen[-1].spec)
    for queued in chosen:
        spec, progress = queued.spec, queued.progress
        result = result_of(ctx, spec, progress.ending or results.CANCELLED, progress)
        _end(ctx, [spec, *joined[spec.run_id]], result)


def _dequeue(ctx: StepContext, specs: list[RunSpec]) -> dict[str, list[RunSpec]]:
    """Take prompts off the queue, and those that joined their runs, which are returned."""
    joined: dict[str, list[RunSpec]] = {spec.run_id: [] for spec in specs}
    staying = []
    for queued in ctx.conversation.queue:
        if queued.progress.host in joined:
            joined[queued.progress.host].append(queued.spec)
        elif queued.spec.run_id not in joined:
            staying.append(queued)
    ctx.conversation.queue = tuple(staying)
    return joined


def suspend(ctx: StepContext, result: AgentResult) -> None:
    """Put the run back at the head of the queue, and give every prompt an end that is not final."""
    conversation, run = ctx.conversation, ctx.run
    progress = ctx.save_progress()
    ctx.enter(State.SUSPENDED)
    announce_end(ctx, run.spec, result, run.cause)
    ending = AgentResult(result.outcome, result.reason, result.summary, suspended=True)
    for queued in conversation.queue:
        announce_end(ctx, queued.spec, result if queued.progress.host else ending, run.cause)
    waiting = (replace(queued, closing=False) for queued in conversation.queue)
    conversation.queue = (QueuedRun(run.spec, progress), *waiting)
    conversation.added, conversation.dormant = result.messages, True


def result_of(
    ctx: StepContext,
    spec: RunSpec,
    ending: AgentResult,
    progress: Progress | None = None,
    messages: tuple[Message, ...] = (),
) -> AgentResult:
    metrics = (progress or Progress()).metrics()
    names = {"conversation": ctx.conversation.id, "run_id": spec.run_id}
    return replace(ending, messages=messages, metrics=metrics, **names)


def close(
    ctx: StepContext, spec: RunSpec, result: AgentResult, cause: BaseException | None = None
) -> None:
    """End a prompt, and with it those that joined its run."""
    _end(ctx, [spec, *_dequeue(ctx, [spec])[spec.run_id]], result, cause)


def _end(
    ctx: StepContext, specs: list[RunSpec], result: AgentResult, cause: BaseException | None = None
) -> None:
    for each in specs:
        ctx.writes.append(records.EndRun(each.run_id, result))
        announce_end(ctx, each, result, cause)


def announce_end(
    ctx: StepContext, spec: RunSpec, result: AgentResult, cause: BaseException | None = None
) -> None:
    run = events.RunRef(ctx.conversation.id, spec.run_id)
    ctx.effects.append(events.terminal(result, run, spec.parent, cause))
