"""The core's one entry point, which hands each message to whoever it is for."""

from loopl_actors.cycle import call_table, queue, run_table
from loopl_actors.cycle.commands import COMMANDS
from loopl_actors.cycle.effects import Dropped, Effect
from loopl_actors.cycle.inputs import Input, Reply
from loopl_actors.cycle.state import Conversation
from loopl_actors.cycle.step_context import StepContext


def step(
    conversation: Conversation, message: Input, now: float
) -> tuple[Conversation, tuple[Effect, ...]]:
    """The conversation after a message, and the effects to perform. The one given is unchanged.

    A step goes on through phases and queued prompts until there is a job to wait for.
    """
    if isinstance(message, Reply) and not conversation.awaits(message.job):
        return conversation, (Dropped(message, "stale"),)
    ctx = StepContext(conversation, now)
    _deliver(ctx, message)
    while ctx.inbox or (run_table.advance(ctx) if ctx.conversation.run else queue.take_next(ctx)):
        if ctx.inbox:
            _deliver(ctx, ctx.inbox.popleft())
    return ctx.done()


def _deliver(ctx: StepContext, message: Input) -> None:
    if handler := COMMANDS.get(type(message)):
        handler(ctx, message)
    elif isinstance(message, Reply) and message.job != ctx.run.job:
        jobs = [call.job for call in ctx.conversation.calls]
        call_table.send(ctx, jobs.index(message.job), message)
    else:
        run_table.send(ctx, message)
