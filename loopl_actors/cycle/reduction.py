"""Reducing the window: before it is too large, or after the model has said that it is."""

from loopl_actors.cycle import budget, results
from loopl_actors.cycle.effects import ReduceContext
from loopl_actors.cycle.inputs import Reduced
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.cycle.tokens import size_of
from loopl_actors.protocol.config import Window
from loopl_actors.protocol.content import Message, history_fault
from loopl_actors.protocol.events import ContextReduced

# After an overflow the estimate is known to be wrong, so the limit is set from the window itself.
AFTER_OVERFLOW = 0.7


def reduce(t: StepContext, overflowed: bool) -> None:
    conversation, limit = t.conversation, t.window_limit()
    if overflowed:
        limit = min(limit, int(t.window_tokens() * AFTER_OVERFLOW))
    rate = conversation.estimate.rate
    window = Window(
        conversation.window,
        conversation.pinned,
        limit,
        lambda m: size_of(m) * rate,
        overflowed,
        conversation.id,
        conversation.agent.context_length,
    )
    run = t.run
    run.overflowed, left = overflowed, budget.tokens_left(run.config.budget, run.progress)
    order = ReduceContext(t.new_job(), run.spec, window, run.config.hooks, left)
    t.wait(State.REDUCING_CONTEXT, order)


def on_reduced(t: StepContext, reply: Reduced) -> None:
    run, conversation = t.run, t.conversation
    run.job, run.fitted = None, True
    run.progress.charge(reply.spent)
    run.progress.unreported_tokens += reply.unreported_tokens
    if reply.refusal:
        t.end(reply.refusal, reply.error)
        return
    if (left := budget.tokens_left(run.config.budget, run.progress)) is not None and left <= 0:
        most = run.config.budget.max_generated_tokens
        t.end(results.out_of_budget(f"max_generated_tokens={most}"))
    task = _find([conversation.window[index] for index in conversation.pinned], reply.messages)
    fault = history_fault(reply.messages)
    if len(task) < len(conversation.pinned) or not reply.messages:
        fault = "it dropped the user's task; keep the messages at window.task"
    error = ValueError(fault) if fault and reply.error is None else reply.error
    if error is not None:
        t.end(results.failed("manager_error", "The conversation manager failed", error), error)
    elif sum(map(size_of, reply.messages)) < conversation.size:
        before = t.request_tokens()
        t.set_window(reply.messages, task)
        t.emit(ContextReduced(before, t.request_tokens()))
    elif run.overflowed:
        t.end(results.OVERFLOW, run.cause)
        if run.progress.cycles == 1 and run.spec.text is not None:
            # A prompt that can never fit should not cost the conversation its window.
            t.set_window(*run.origin)


def _find(wanted: list[Message], messages: tuple[Message, ...]) -> tuple[int, ...]:
    """Where the wanted messages stand, in their order and as late as possible."""
    found: list[int] = []
    for index in reversed(range(len(messages))):
        if len(found) < len(wanted) and messages[index] == wanted[-1 - len(found)]:
            found.append(index)
    return tuple(reversed(found))
