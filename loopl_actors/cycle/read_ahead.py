"""After an answer, lets an idle model read what the conversation's next prompt will start with."""

from msgspec.structs import replace

from loopl_actors.cycle import reduction, tool_search
from loopl_actors.cycle.linked_list import unroll
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.cycle.tokens import size_of

# The next run is expected to add as much as the last did, but no more than this share of the limit.
MOST_EXPECTED = 0.3


def after_run(ctx: StepContext) -> None:
    """Cut the window now if the next run would have to, and give the model a hint."""
    run, conversation = ctx.run, ctx.conversation
    answered = ctx.ending and ctx.ending.outcome == "answered"
    if not (ctx.may_hint and answered) or conversation.queue or run.spec.lineage:
        return
    limit, added = ctx.window_limit(), sum(map(size_of, unroll(run.added)))
    expected = min(added * conversation.estimate.rate, limit * MOST_EXPECTED)
    # The next prompt may choose a model that has room for more.
    longest = max(model.context_length for model in conversation.agent.models.values())
    manager = conversation.agent.pure_manager if ctx.model.context_length == longest else None
    if manager and ctx.window_tokens() + expected > limit:
        reduction.take_if_smaller(ctx, tuple(manager(reduction.window_of(ctx, limit))))
    if request := tool_search.next_request(ctx):
        ctx.hint(replace(request, output_schema=None, needs_vision=False))
