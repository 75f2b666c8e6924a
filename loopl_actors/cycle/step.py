"""The transition table: what each state does with each message.

A handler reacts to its message and no more. Then `run.advance` takes the run onward until it has
something to wait for. A pair that has no row, or a reply that nothing waits for, is dropped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from loopl_actors.cycle import inputs as on
from loopl_actors.cycle import model_call, output, queue, reduction, run, tool_batch, tool_call
from loopl_actors.cycle.effects import Dropped, Effect
from loopl_actors.cycle.state import Conversation, State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol import hooks
from loopl_actors.protocol.commands import Decide, ReplaceMessages, Stop

IDLE, SUSPENDED, HOOKS, MODEL, BACKOFF, REDUCING, TOOLS, CHECKING, CANCELLING = State
BUSY = (HOOKS, MODEL, BACKOFF, REDUCING, TOOLS, CHECKING)
# Where a run goes for its next model call: the window is cut first if it has to be.
ONWARD = (MODEL, REDUCING, IDLE)

AFTER_HOOKS: dict[type[hooks.HookEvent], Callable[[StepContext, on.HooksDone, Any], None]] = {
    hooks.BeforeInvocationEvent: run.on_opened,
    hooks.MessageAddedEvent: run.on_announced,
    hooks.BeforeModelCallEvent: model_call.on_before,
    hooks.AfterModelCallEvent: model_call.on_after,
    hooks.BeforeToolsEvent: tool_batch.on_before,
    hooks.BeforeToolCallEvent: tool_call.on_before,
    hooks.AfterToolCallEvent: tool_call.on_after,
    hooks.AfterToolsEvent: tool_batch.on_after,
    hooks.AfterInvocationEvent: run.on_closed,
}


def after_hooks(t: StepContext, done: on.HooksDone) -> None:
    if t.run.job == done.job:
        t.run.job = None
    AFTER_HOOKS[type(done.event)](t, done, done.event)


class Row(NamedTuple):
    """`to` lists the other states that can come next. `RunningHooks` may come before any."""

    states: tuple[State, ...]
    message: type
    handler: Callable[[StepContext, Any], None]
    to: tuple[State, ...] = ()


ROWS = (
    # Commands
    Row((IDLE,), on.Submit, queue.submit, ONWARD),
    Row((SUSPENDED,), on.Submit, queue.submit, (IDLE,)),
    Row((*BUSY, CANCELLING), on.Submit, queue.submit, (CANCELLING,)),
    Row((SUSPENDED,), on.Wake, queue.wake, (IDLE,)),
    Row((*BUSY, CANCELLING), on.Wake, queue.wake),
    Row((SUSPENDED,), Stop, queue.stop, (IDLE, CANCELLING)),
    Row((*BUSY, CANCELLING), Stop, queue.stop, (CANCELLING,)),
    Row((TOOLS,), Decide, tool_call.on_decide, ONWARD),
    Row(tuple(state for state in State if state is not TOOLS), Decide, tool_call.on_decide),
    Row(tuple(State), ReplaceMessages, queue.replace_messages),
    # The cycle
    Row((MODEL,), on.Streamed, model_call.on_streamed),
    Row((MODEL,), on.ModelEnded, model_call.on_ended, (TOOLS, BACKOFF, REDUCING, CHECKING, IDLE)),
    Row((BACKOFF,), on.BackoffOver, model_call.on_backoff_over, ONWARD),
    Row((REDUCING,), on.Reduced, reduction.on_reduced, ONWARD),
    Row((TOOLS,), on.ToolDone, tool_call.on_done, ONWARD),
    Row((CANCELLING,), on.ToolDone, tool_call.on_done, (IDLE,)),
    Row((TOOLS,), on.ApprovalExpired, tool_call.on_expired, ONWARD),
    Row((CHECKING,), on.OutputChecked, output.on_checked, ONWARD),
    Row((*BUSY, CANCELLING), on.OutOfTime, queue.out_of_time, (CANCELLING,)),
    # Hooks
    Row((HOOKS,), on.HooksDone, after_hooks, (*BUSY, IDLE)),
    Row((TOOLS,), on.HooksDone, after_hooks, ONWARD),
    Row((CANCELLING,), on.HooksDone, after_hooks, (IDLE,)),
)
TRANSITIONS = {(state, row.message): row for row in ROWS for state in row.states}


def step(
    conversation: Conversation, message: on.Input, now: float
) -> tuple[Conversation, tuple[Effect, ...]]:
    """The conversation after a message, and what to do about it. The one given is unchanged."""
    if isinstance(message, on.Reply) and not conversation.awaits(message.job):
        return conversation, (Dropped(message, "stale"),)
    row = TRANSITIONS.get((conversation.state, type(message)))
    if row is None:
        return conversation, (Dropped(message, f"nothing to do in {conversation.state}"),)
    t = StepContext(conversation, now)
    row.handler(t, message)
    while t.unhooked or run.advance(t):
        if t.unhooked:
            after_hooks(t, t.unhooked.popleft())
    return t.done()
