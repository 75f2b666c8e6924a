"""The phases of one model call: its hooks, its stream, and what its end or its error leads to."""

from msgspec.structs import astuple, replace

from loopl_actors.cycle import assembler, results, tokens, tool_search
from loopl_actors.cycle.effects import CallModel, Start, StartTimer
from loopl_actors.cycle.inputs import BackoffOver, HooksDone, Interrupt, ModelEnded, Streamed
from loopl_actors.cycle.state import Outcome
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import errors, events, hooks
from loopl_actors.protocol.config import Retry
from loopl_actors.protocol.content import Message, ToolUse
from loopl_actors.protocol.stream import Fallback, Loading, StopReason, StreamEvent

# How many replies in a row may hold neither text nor a call before the run halts.
MAX_EMPTY_REPLIES = 2


def before(ctx: StepContext) -> Start:
    run = ctx.run
    run.request, run.partial, run.response = ctx.request(), assembler.PartialMessage(), None
    run.tries += 1
    return ctx.hooks(hooks.BeforeModelCallEvent.about(run.request, ctx.request_tokens()))


def on_before(ctx: StepContext, done: HooksDone[hooks.BeforeModelCallEvent]) -> Outcome:
    if hooks.BeforeModelCallEvent in ctx.run.config.hooks:
        ctx.run.request = done.event.applied_to(ctx.run.request)
    ctx.run.allowed = ctx.run.request.tools
    return "ending" if ctx.hooks_refused(done, done.event.cancel) or ctx.ending else "done"


def call(ctx: StepContext) -> Start:
    return CallModel(ctx.new_job(), ctx.run.spec, *ctx.outgoing(ctx.run.request))


def on_streamed(ctx: StepContext, message: Streamed[StreamEvent | Loading]) -> Outcome | None:
    run, longest = ctx.run, ctx.config.limits.max_reply_chars
    for event in message.events:
        if isinstance(event, Loading):
            if event.stage != "read":
                run.since = ctx.now  # Loading is not model time.
            ctx.emit(events.ModelLoading(*astuple(event)))
            continue
        if isinstance(event, Fallback):
            if run.partial.chars:
                ctx.emit(events.Discarded())
            ctx.emit(events.ModelFallback(event.name, event.cause))
        run.partial, delta = assembler.fold(run.partial, event, longest)
        if delta:
            ctx.emit(delta, run.spec)
        if run.partial.chars > longest:
            ctx.cancel_job()
            _responded(ctx, "max_tokens")
            return "done"
    return None


def on_interrupt(ctx: StepContext, message: Interrupt) -> Outcome:
    """Stop the stream, and take what has come so far as the reply."""
    ctx.cancel_job()
    _responded(ctx, "cancelled")
    return "interrupted"


def on_ended(ctx: StepContext, message: ModelEnded) -> Outcome:
    run = ctx.run
    if run.partial.stop_reason and message.error is None:
        _responded(ctx, run.partial.stop_reason)
    else:
        run.progress.model_s += max(ctx.now - run.since, 0)
        unfinished = ValueError("its stream ended without a MessageStop")
        run.error = unfinished if message.error is None else message.error
    return "done"


def _responded(ctx: StepContext, stop_reason: StopReason) -> None:
    """Assemble the reply, count what it cost, and correct the token estimate by it."""
    run, progress, conversation = ctx.run, ctx.run.progress, ctx.conversation
    message = assembler.assemble(run.partial, ctx.config.limits.max_argument_depth)
    run.response = hooks.ModelStopResponse(message, stop_reason)
    usage, duration = run.partial.metadata.usage, run.partial.metadata.latency_s
    if duration is None:
        duration = max(ctx.now - run.since, 0)
    progress.model_s += duration
    progress.count(usage, run.partial.chars * conversation.estimate.rate)
    if usage:
        progress.timed_tokens += usage.output_tokens
        progress.timed_s += duration
    if usage and usage.input_tokens:
        size = run.fixed_size + conversation.size
        new = tokens.calibrate(conversation.estimate, size, usage.input_tokens, ctx.image_tokens())
        conversation.estimates = {**conversation.estimates, run.spec.model_name: new}
    ctx.emit(events.ModelResponded(stop_reason, usage, duration))


def after(ctx: StepContext) -> Start:
    return ctx.hooks(hooks.AfterModelCallEvent(ctx.run.response, ctx.run.error, ctx.run.tries))


def on_after(ctx: StepContext, done: HooksDone[hooks.AfterModelCallEvent]) -> Outcome:
    run, event = ctx.run, done.event
    failed, response = ctx.hooks_refused(done), event.stop_response
    if response and not (failed or event.retry):
        if not _is_empty(response):
            _correct_deltas(ctx, response.message)
            _keep(ctx, response.message, response.stop_reason)
            return "replied"
        run.empty_replies += 1
        if run.empty_replies >= MAX_EMPTY_REPLIES:
            run.text, run.stop_reason = "", response.stop_reason
            ctx.end(results.NO_ANSWER)
    if run.partial.chars:
        ctx.emit(events.Discarded())
    if ctx.ending:
        return "ending"
    if run.error is not None and not event.retry:
        return _on_error(ctx, run.error)
    # Asking again is a cycle of its own, so that a budget can end it.
    run.finished_cycles += 1
    return "ask again"


def _is_empty(response: hooks.ModelStopResponse) -> bool:
    finished = response.stop_reason in ("end_turn", "stop_sequence", "tool_use")
    return finished and not (response.message.tool_uses or response.message.text.strip())


def _correct_deltas(ctx: StepContext, kept: Message) -> None:
    """If hooks changed the reply's text, tell those who showed its deltas."""
    streamed = ctx.run.response.message if ctx.run.response else Message("assistant", ())
    if kept is not streamed and kept.text != streamed.text:
        ctx.emit(events.Discarded())
        if kept.text:
            ctx.emit(events.Text(kept.text))


def _keep(ctx: StepContext, message: Message, stop_reason: StopReason) -> None:
    """Add the reply to the history, and set the run's ending if the reply brings one."""
    run = ctx.run
    run.finished_cycles, run.tries, run.empty_replies = run.progress.cycles, 0, 0
    run.text, run.stop_reason = message.text, stop_reason
    uses = message.tool_uses
    denied = run.config.tools.keys() - {spec.name for spec in run.allowed}
    unshown = {use.name for use in uses} - {spec.name for spec in run.request.tools}
    run.progress.withheld = tuple(sorted(denied | unshown))
    if ctx.ending:
        run.progress.ending = replace(ctx.ending, text=run.text)
    if stop_reason == "max_tokens":
        message = assembler.without_cut_calls(message)
        ctx.end(results.OUTPUT_LIMIT)
    elif stop_reason == "cancelled":
        message = Message("assistant", [b for b in message.content if not isinstance(b, ToolUse)])
        ctx.end(results.CANCELLED)
    elif stop_reason == "content_filtered":
        ctx.end(results.FILTERED)
    elif not uses:
        ctx.answer(message.text, stop_reason)
    if message.content:
        ctx.append(message)


def _on_error(ctx: StepContext, error: BaseException) -> Outcome:
    request, overflowed = ctx.run.request, isinstance(error, errors.ContextWindowOverflowError)
    refused = overflowed or isinstance(error, errors.RequestRejectedError)
    # A server's context length may be known only once it has refused a request.
    if refused and request.found is None and tool_search.is_due(ctx, request.tools):
        ctx.renew_tools()
        return "ask again"
    return "too large" if overflowed else on_failure(ctx, error)


def on_failure(ctx: StepContext, error: BaseException) -> Outcome:
    """Back off, suspend the run or end it, for an error that no shorter request would mend."""
    most, rejected = ctx.config.retry.max_attempts, isinstance(error, errors.RequestRejectedError)
    if isinstance(error, errors.NoVisionError):
        ctx.withdraw(results.no_vision(error), error)
    elif isinstance(error, errors.ModelUnavailableError) and not rejected:
        ctx.end(results.outage("model_error", "The model failed", error), error)
    elif not isinstance(error, errors.ModelThrottledError):
        ctx.end(results.failed("model_error", "The model failed", error), error)
    elif ctx.run.throttles + 1 >= most:
        what = f"The model failed {most} times in a row, so try again later"
        ctx.end(results.outage("throttled", what, error), error)
    return "ending" if ctx.ending else "throttled"


def back_off(ctx: StepContext) -> Start:
    run = ctx.run
    assert isinstance(run.error, errors.ModelThrottledError)
    run.throttles += 1
    delay = _delay(ctx.config.retry, run.throttles, run.error.retry_after)
    ctx.emit(events.Throttle(delay, errors.describe(run.error)))
    return StartTimer(ctx.new_job(), run.spec, ctx.now + delay, BackoffOver)


def _delay(retry: Retry, failures: int, retry_after: float | None) -> float:
    """Seconds to wait: double for each failure, or what the provider asked for, up to the cap."""
    delay: float = retry.initial_delay * 2 ** min(failures - 1, 64)
    asked = retry_after if isinstance(retry_after, int | float) else 0
    return min(max(delay, asked), retry.max_delay)
