"""The phase that cuts the window, when it seems too large or the model has said that it is."""

from msgspec.structs import replace

from loopl_actors.cycle import budget, model_call, recall, results
from loopl_actors.cycle.effects import ReduceContext, Start
from loopl_actors.cycle.inputs import Reduced
from loopl_actors.cycle.state import Outcome
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.cycle.tokens import image_tokens, size_of
from loopl_actors.protocol.config import Window
from loopl_actors.protocol.content import Message, history_fault
from loopl_actors.protocol.errors import ContextWindowOverflowError
from loopl_actors.protocol.events import ContextReduced
from loopl_actors.protocol.hooks import BeforeModelCallEvent

# After an overflow the estimate is known to be wrong, so the limit is set from the window itself.
AFTER_OVERFLOW = 0.7


def reduce(ctx: StepContext) -> Start:
    run, limit = ctx.run, ctx.window_limit()
    if run.error is not None:
        limit = min(limit, int(ctx.window_tokens() * AFTER_OVERFLOW))
    left = budget.tokens_left(run.config.budget, run.progress)
    spec = replace(run.spec, priority=ctx.priority())
    return ReduceContext(ctx.new_job(), spec, window_of(ctx, limit), run.config.hooks, left)


def window_of(ctx: StepContext, limit: int) -> Window:
    conversation, rate = ctx.conversation, ctx.conversation.estimate.rate
    hinted, sees = recall.hinter(ctx), ctx.model.vision
    return Window(
        conversation.window,
        conversation.pinned,
        limit,
        lambda m: size_of(hinted(m)) * rate + (image_tokens(m) if sees else 0),
        ctx.run.error is not None,
        conversation.id,
        ctx.model.context_length,
        hooked=BeforeModelCallEvent in ctx.run.config.hooks,
    )


def on_reduced(ctx: StepContext, reply: Reduced) -> Outcome:
    """Take the manager's window if it is valid and smaller. If it is invalid, the run fails."""
    run, conversation = ctx.run, ctx.conversation
    run.progress.charge(reply.spent)
    run.progress.unreported_tokens += reply.unreported_tokens
    if reply.refusal:
        ctx.end(reply.refusal, reply.error)
        return "done"
    if (left := budget.tokens_left(run.config.budget, run.progress)) is not None and left <= 0:
        most = run.config.budget.max_generated_tokens
        ctx.end(results.out_of_budget(f"max_generated_tokens={most}"))
    fault = history_fault(reply.messages)
    if len(_find_pinned(ctx, reply.messages)) < len(conversation.pinned) or not reply.messages:
        fault = "it dropped the user's task; keep the messages at window.task"
    error = ValueError(fault) if fault and reply.error is None else reply.error
    if error is not None:
        ctx.end(results.failed("manager_error", "The conversation manager failed", error), error)
    elif not take_if_smaller(ctx, reply.messages) and run.error is not None:
        if isinstance(run.error, ContextWindowOverflowError) and run.error.outage:
            run.reduced, run.error = conversation.window, run.error.outage
            return model_call.on_failure(ctx, run.error)
        ctx.withdraw(results.OVERFLOW, run.error)
    run.reduced = conversation.window
    return "done"


def take_if_smaller(ctx: StepContext, messages: tuple[Message, ...]) -> bool:
    """Smaller in tokens, since a summary may have more bytes than the images that it replaces."""
    hinted = tuple(map(recall.hinter(ctx), messages))
    text = sum(map(size_of, hinted)) * ctx.conversation.estimate.rate
    images = sum(map(image_tokens, hinted)) if ctx.model.vision else 0
    if smaller := text + images < ctx.window_tokens():
        before = ctx.request_tokens()
        ctx.set_window(hinted, _find_pinned(ctx, messages))
        recall.index_history(ctx)
        ctx.emit(ContextReduced(before, ctx.request_tokens()))
    return smaller


def _find_pinned(ctx: StepContext, messages: tuple[Message, ...]) -> tuple[int, ...]:
    """Where the pinned messages stand, in their order and as late as possible."""
    wanted = [ctx.conversation.window[index] for index in ctx.conversation.pinned]
    found: list[int] = []
    for index in reversed(range(len(messages))):
        if len(found) < len(wanted) and messages[index] == wanted[-1 - len(found)]:
            found.append(index)
    return tuple(reversed(found))
