"""The phases that deal with all the calls of one reply: which may start, and their results."""

from loopl_actors.cycle import call_table, loop_detector, recall, results, tool_call, tool_search
from loopl_actors.cycle.effects import Start
from loopl_actors.cycle.inputs import Begin, HooksDone, Interrupt, Refuse
from loopl_actors.cycle.state import Outcome, State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import hooks
from loopl_actors.protocol.content import Message, TextBlock
from loopl_actors.protocol.records import Stage


def send_all(ctx: StepContext, message: object, first: int = 0) -> None:
    """Give a message to each call, from the `first` on."""
    for index in range(first, len(ctx.conversation.calls)):
        call_table.send(ctx, index, message)


def before(ctx: StepContext) -> Outcome | Start:
    run, reply, detector = ctx.run, ctx.conversation.window[-1], ctx.run.config.detector
    if detector and not ctx.ending:
        run.streaks, warning = loop_detector.watch(run.streaks, reply.tool_uses, detector.threshold)
        if warning:
            ctx.emit(warning)
            if detector.halt:
                ctx.end(results.repeated(warning))
    run.since, run.selected = ctx.now, {}
    return "ending" if ctx.ending else ctx.hooks(hooks.BeforeToolsEvent(reply))


def on_before(ctx: StepContext, done: HooksDone[hooks.BeforeToolsEvent]) -> Outcome:
    ctx.run.since, most = ctx.now, ctx.config.limits.max_calls_per_reply
    if ctx.hooks_refused(done) or ctx.ending:
        return "done"
    if done.event.cancel:
        send_all(ctx, Refuse(tool_call.denied(done.event.cancel)))
        return "done"
    if len(ctx.conversation.calls) > most:
        send_all(ctx, Refuse(f"Not run: one reply may make at most {most} calls."), first=most)
    ctx.enter(State.RUNNING_TOOLS)
    if ctx.may_hint and (request := tool_search.next_request(ctx)):
        ctx.hint(request)
    return "done"


def advance(ctx: StepContext) -> Outcome | None:
    """Begin the calls whose turn has come or, when all are done, append their results."""
    calls = ctx.conversation.calls
    if ctx.ending:
        send_all(ctx, Refuse(tool_call.not_run(ctx)))
    if unfinished := [index for index, call in enumerate(calls) if call.stage is not Stage.DONE]:
        for index in unfinished[: 1 if ctx.config.tool_executor == "sequential" else None]:
            if calls[index].stage is Stage.WAITING and not _needs_earlier_state(ctx, index):
                call_table.send(ctx, index, Begin())
        return None
    ctx.run.progress.tool_s += max(ctx.now - ctx.run.since, 0)
    message = Message("user", [call.result for call in calls if call.result])
    ctx.append(recall.hinter(ctx)(message))
    return "done"


def _needs_earlier_state(ctx: StepContext, index: int) -> bool:
    """An exclusive tool sees what its earlier calls did to the state, so they must be done."""
    calls = ctx.conversation.calls
    tool = ctx.run.config.tools.get(calls[index].use.name)
    if not (tool and tool.exclusive and tool.context_parameter):
        return False
    earlier = (call for call in calls[:index] if call.use.name == tool.name)
    return any(call.stage is not Stage.DONE and not call.deferral for call in earlier)


def on_interrupt(ctx: StepContext, message: Interrupt) -> None:
    """Cut the calls short. The phase lasts until each has its result."""
    send_all(ctx, message)


def after(ctx: StepContext) -> Start:
    return ctx.hooks(hooks.AfterToolsEvent(ctx.conversation.window[-1]))


def on_after(ctx: StepContext, done: HooksDone[hooks.AfterToolsEvent]) -> Outcome:
    end_turn = done.event.end_turn
    if ctx.hooks_refused(done) or ctx.ending or not end_turn:
        return "done"
    if not isinstance(end_turn, str):
        ctx.end(results.by_hook(True))
        return "done"
    ctx.append(answer := Message("assistant", [TextBlock(end_turn)]))
    ctx.answer(answer.text, "end_turn")
    return "replied"
