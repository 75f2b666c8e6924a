"""The calls of one reply, taken together: which may start, and their results in order."""

from msgspec.structs import replace

from loopl_actors.cycle import loop_detector, results, tool_call
from loopl_actors.cycle.effects import Cancel, Prepare
from loopl_actors.cycle.inputs import HooksDone
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import hooks
from loopl_actors.protocol.content import Message, TextBlock
from loopl_actors.protocol.records import Call

INTERRUPTED = "The process ended during this call, so it may or may not have run."


def begin(t: StepContext) -> None:
    run, reply, detector = t.run, t.conversation.window[-1], t.run.config.detector
    if detector and not t.ending:
        run.streaks, warning = loop_detector.watch(run.streaks, reply.tool_uses, detector.threshold)
        if warning:
            t.emit(warning)
            if detector.halt:
                t.end(results.repeated(warning))
    if t.ending:
        run.in_tools, run.tools_hooked, run.since, run.selected = True, False, t.now, {}
    else:
        t.hooks(hooks.BeforeToolsEvent(reply))


def on_before(t: StepContext, done: HooksDone, event: hooks.BeforeToolsEvent) -> None:
    run, most = t.run, t.config.limits.max_calls_per_reply
    run.in_tools, run.tools_hooked, run.since, run.selected = True, True, t.now, {}
    if t.hooks_refused(done) or t.ending:
        return
    if event.cancel:
        _refuse_waiting(t, tool_call.denied(event.cancel))
        return
    _refuse_waiting(t, f"Not run: one reply may make at most {most} calls.", first=most)
    t.enter(State.RUNNING_TOOLS)
    # A hook may redact the request, so the model gets nothing that has not passed it.
    if hooks.BeforeModelCallEvent not in run.config.hooks:
        t.effects.append(Prepare(t.request()))


def advance(t: StepContext) -> bool:
    """Open the calls that may start or, when all are done, append their results."""
    run = t.run
    if t.ending and any(call.stage == "waiting" for call in t.conversation.calls):
        _refuse_waiting(t, tool_call.not_run(t))
        return True
    unfinished = [(i, call) for i, call in enumerate(t.conversation.calls) if call.stage != "done"]
    if not unfinished:
        run.progress.tool_s += max(t.now - run.since, 0)
        results = _results(t)
        run.in_tools, run.results = False, results if run.tools_hooked else None
        t.append(results)
        return True
    if t.config.tool_executor == "sequential":
        del unfinished[1:]
    waiting = [(index, call) for index, call in unfinished if call.stage == "waiting"]
    for index, call in waiting:
        tool_call.begin(t, index, call)
    return bool(waiting)


def on_after(t: StepContext, done: HooksDone, event: hooks.AfterToolsEvent) -> None:
    t.run.results = None
    if t.hooks_refused(done) or t.ending or not event.end_turn:
        return
    if isinstance(event.end_turn, str):
        answer = Message("assistant", [TextBlock(event.end_turn)])
        t.run.text, t.run.stop_reason = answer.text, "end_turn"
        t.append(answer)
        t.answer()
    else:
        t.end(results.by_hook(True))


def cut_short(t: StepContext) -> None:
    """Give up on the calls that run or await approval. Those in their hooks come back later."""
    for index, call in enumerate(t.conversation.calls):
        if call.job and call.stage in ("running", "asking"):
            t.effects.append(Cancel(call.job))
            why = tool_call.not_run(t) if call.stage == "asking" else _cut(t, index, call)
            tool_call.refuse(t, index, call, why)


def _cut(t: StepContext, index: int, call: Call) -> str:
    tool = t.run.selected[index]
    if call.child or (tool and tool.is_async):
        why = tool_call.cause(t)
        return f"Cancelled while it ran, since {why}. It may have done part of its work."
    return f"Abandoned, since {tool_call.cause(t)}. It may still be running."


def recover(t: StepContext) -> None:
    """Pick up stored calls. One that had started is never rerun; a sub-agent is rejoined."""
    for index, call in enumerate(t.conversation.calls):
        if call.stage == "asking" or call.child:
            t.conversation.calls[index] = replace(call, stage="waiting", job=None)
        elif call.stage == "running":
            tool_call.finish(t, index, call, tool_call.error(call, INTERRUPTED))


def _refuse_waiting(t: StepContext, why: str, first: int = 0) -> None:
    for index, call in enumerate(t.conversation.calls):
        if index >= first and call.stage == "waiting":
            tool_call.refuse(t, index, call, INTERRUPTED if call.child else why)


def _results(t: StepContext) -> Message:
    return Message("user", [call.result for call in t.conversation.calls if call.result])
