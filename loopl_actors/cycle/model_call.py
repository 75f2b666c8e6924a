"""One model call: its hooks, its stream, and what its stop reason or error leads to."""

from msgspec.structs import astuple, replace

from loopl_actors.cycle import assembler, reduction, results, retry, tokens
from loopl_actors.cycle.effects import CallModel, Cancel, StartTimer
from loopl_actors.cycle.inputs import BackoffOver, HooksDone, ModelEnded, Streamed
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import events, hooks
from loopl_actors.protocol.content import Message, ToolUse
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    ModelThrottledError,
    ModelUnavailableError,
    RequestRejectedError,
    describe,
)
from loopl_actors.protocol.stream import Loading, StopReason

# How many replies in a row may hold neither text nor a call before the run halts.
MAX_EMPTY_REPLIES = 2


def begin(t: StepContext) -> None:
    plan, window = t.run.config, t.conversation.window
    t.run.draft, t.run.streamed_text = assembler.PartialMessage(), ""
    t.run.tries += 1
    t.hooks(
        hooks.BeforeModelCallEvent(
            list(window), plan.system_prompt, list(plan.specs), t.request_tokens()
        )
    )


def on_before(t: StepContext, done: HooksDone, event: hooks.BeforeModelCallEvent) -> None:
    if t.hooks_refused(done, event.cancel) or t.ending:
        _after(t, None)
        return
    request = replace(
        t.request(),
        messages=tuple(event.messages),
        system_prompt=event.system_prompt,
        tools=tuple(event.tools),
    )
    t.run.offered = frozenset(spec.name for spec in event.tools)
    t.run.sent = t.run.config.size + t.conversation.size
    t.wait(State.CALLING_MODEL, CallModel(t.new_job(), t.run.spec, request))


def on_streamed(t: StepContext, message: Streamed) -> None:
    run, longest = t.run, t.config.limits.max_reply_chars
    for event in message.events:
        if isinstance(event, Loading):
            run.since = t.now  # Loading is not model time.
            t.emit(events.ModelLoading(*astuple(event)))
            continue
        run.draft, delta = assembler.fold(run.draft, event, longest)
        if delta:
            t.emit(delta, run.spec)
        if run.draft.chars > longest:
            cut_short(t, "max_tokens")
            return


def cut_short(t: StepContext, stop_reason: StopReason) -> None:
    assert t.run.job is not None
    t.effects.append(Cancel(t.run.job))
    _responded(t, stop_reason)


def on_ended(t: StepContext, message: ModelEnded) -> None:
    if t.run.draft.stop_reason and message.error is None:
        _responded(t, t.run.draft.stop_reason)
        return
    t.run.progress.model_s += max(t.now - t.run.since, 0)
    unfinished = ValueError("its stream ended without a MessageStop")
    _after(t, None, unfinished if message.error is None else message.error)


def _responded(t: StepContext, stop_reason: StopReason) -> None:
    run, progress = t.run, t.run.progress
    message = assembler.assemble(run.draft, t.config.limits.max_argument_depth)
    run.streamed_text = message.text
    usage, duration = run.draft.metadata.usage, run.draft.metadata.latency_s
    if duration is None:
        duration = max(t.now - run.since, 0)
    progress.model_s += duration
    if usage:
        progress.input_tokens += usage.input_tokens
        progress.cached_tokens += usage.cached_tokens
        progress.output_tokens += usage.output_tokens
        progress.timed_tokens += usage.output_tokens
        progress.timed_s += duration
        if usage.input_tokens:
            gauge = t.conversation.estimate
            t.conversation.estimate = tokens.calibrate(gauge, run.sent, usage.input_tokens)
    else:
        progress.unreported_tokens += round(run.draft.chars * t.conversation.estimate.rate)
    t.emit(events.ModelResponded(stop_reason, usage, duration))
    _after(t, hooks.ModelStopResponse(message, stop_reason))


def _after(
    t: StepContext, response: hooks.ModelStopResponse | None, error: BaseException | None = None
) -> None:
    t.hooks(hooks.AfterModelCallEvent(response, error, t.run.tries))


def on_after(t: StepContext, done: HooksDone, event: hooks.AfterModelCallEvent) -> None:
    failed, response = t.hooks_refused(done), event.stop_response
    if response and not (failed or event.retry):
        if not _is_empty(response):
            _correct_deltas(t, response.message)
            _keep(t, response.message, response.stop_reason)
            return
        t.run.empty_replies += 1
        if t.run.empty_replies >= MAX_EMPTY_REPLIES:
            t.run.text, t.run.stop_reason = "", response.stop_reason
            t.end(results.NO_ANSWER)
    if t.run.draft.chars:
        t.emit(events.Discarded())
    if t.ending:
        return
    if event.exception is not None and not event.retry:
        _recover(t, event.exception)
    else:
        # Asking again is a cycle of its own, so that a budget can end it.
        t.run.in_cycle = False


def _is_empty(response: hooks.ModelStopResponse) -> bool:
    finished = response.stop_reason in ("end_turn", "stop_sequence", "tool_use")
    return finished and not (response.message.tool_uses or response.message.text.strip())


def _correct_deltas(t: StepContext, kept: Message) -> None:
    """Whoever shows the deltas must end up with the text that the hooks left."""
    if kept.text != t.run.streamed_text:
        t.emit(events.Discarded())
        if kept.text:
            t.emit(events.Text(kept.text))


def _keep(t: StepContext, message: Message, stop_reason: StopReason) -> None:
    run = t.run
    run.in_cycle, run.tries, run.empty_replies = False, 0, 0
    run.text, run.stop_reason = message.text, stop_reason
    known = {*run.config.tools, *(use.name for use in message.tool_uses)}
    run.progress.withheld = tuple(sorted(known - run.offered))
    if t.ending:
        run.progress.ending = replace(t.ending, text=run.text)
    if stop_reason == "max_tokens":
        message = assembler.recovered(message)
        t.end(results.OUTPUT_LIMIT)
    elif stop_reason == "cancelled":
        message = Message("assistant", [b for b in message.content if not isinstance(b, ToolUse)])
        t.end(results.CANCELLED)
    elif stop_reason == "content_filtered":
        t.end(results.FILTERED)
    elif not message.tool_uses:
        t.answer()
    if message.content:
        t.append(message)


def _recover(t: StepContext, error: BaseException) -> None:
    run, policy = t.run, t.config.retry
    if isinstance(error, ContextWindowOverflowError):
        run.cause = error
        reduction.reduce(t, overflowed=True)
    elif isinstance(error, ModelUnavailableError) and not isinstance(error, RequestRejectedError):
        t.end(results.outage("model_error", "The model failed", error), error)
    elif not isinstance(error, ModelThrottledError):
        t.end(results.failed("model_error", "The model failed", error), error)
    elif run.attempts + 1 >= policy.max_attempts:
        what = f"The model failed {policy.max_attempts} times in a row, so try again later"
        t.end(results.outage("throttled", what, error), error)
    else:
        run.attempts += 1
        delay = retry.backoff(policy, run.attempts, error.retry_after)
        t.emit(events.Throttle(delay, describe(error)))
        t.wait(State.BACKING_OFF, StartTimer(t.new_job(), run.spec, t.now + delay, BackoffOver))


def on_backoff_over(t: StepContext, message: BackoffOver) -> None:
    t.run.job = None
