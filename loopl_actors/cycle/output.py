"""The phase that checks an answer against the output type, and lets the model correct it."""

from msgspec.structs import replace

from loopl_actors.cycle import results
from loopl_actors.cycle.effects import CheckOutput, Start
from loopl_actors.cycle.inputs import OutputChecked
from loopl_actors.cycle.state import Outcome
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol.content import Message, TextBlock, clip
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.output import json_in
from loopl_actors.protocol.result import AgentResult

MAX_CORRECTIONS = 2


def check(ctx: StepContext) -> Start:
    return CheckOutput(ctx.new_job(), ctx.run.spec, json_in(ctx.run.text))


def on_checked(ctx: StepContext, reply: OutputChecked) -> Outcome:
    run = ctx.run
    if reply.error is None:
        run.output = reply.output
        ctx.end(AgentResult("answered"))
    elif run.corrections < MAX_CORRECTIONS:
        run.corrections += 1
        fault = clip(describe(reply.error), 1000)
        text = f"That reply does not fit the schema ({fault}). Reply with corrected JSON alone."
        ctx.append(Message("user", [TextBlock(text)]))
        return "ask again"
    else:
        what = "The model's answer never fitted the output type, so simplify or describe it"
        ctx.end(results.failed("invalid_output", what, reply.error), reply.error)
    return "ending"


def with_output(result: AgentResult, parsed: OutputChecked) -> AgentResult:
    """A finished run's result, once its answer has been parsed as a sender's output type."""
    if parsed.error is None:
        return replace(result, output=parsed.output)
    what = "The stored answer does not fit the output type"
    return results.failed("invalid_output", what, parsed.error)
