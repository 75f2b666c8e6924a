"""Structured output: the answer is checked, and the model may correct it."""

from loopl_actors.cycle import results
from loopl_actors.cycle.effects import CheckOutput
from loopl_actors.cycle.inputs import OutputChecked
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol.content import Message, TextBlock, clip
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.output import json_in
from loopl_actors.protocol.result import AgentResult

MAX_CORRECTIONS = 2


def check(t: StepContext) -> None:
    t.run.unchecked = False
    t.wait(State.CHECKING_OUTPUT, CheckOutput(t.new_job(), t.run.spec, json_in(t.run.text)))


def on_checked(t: StepContext, reply: OutputChecked) -> None:
    run = t.run
    run.job = None
    if reply.error is None:
        run.output = reply.output
        t.end(AgentResult("answered"))
    elif run.corrections < MAX_CORRECTIONS:
        run.corrections += 1
        fault = clip(describe(reply.error), 1000)
        text = f"That reply does not fit the schema ({fault}). Reply with corrected JSON alone."
        t.append(Message("user", [TextBlock(text)]))
    else:
        what = "The model's answer never fitted the output type, so simplify or describe it"
        t.end(results.failed("invalid_output", what, reply.error), reply.error)
