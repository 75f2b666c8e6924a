"""Structured output: the answer is checked, and the model may correct it."""

import re

from loopl_actors.cycle import results
from loopl_actors.cycle.effects import CheckOutput
from loopl_actors.cycle.inputs import OutputChecked
from loopl_actors.cycle.state import State
from loopl_actors.cycle.step_context import StepContext
from loopl_actors.protocol.content import Message, TextBlock, clip
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.result import AgentResult

MAX_CORRECTIONS = 2
_FENCE = re.compile(r"```+|~~~+")
_LANGUAGE = re.compile(r"\A[ \t]*(?:json[5c]?|[a-z]+(?=[ \t]*\r?\n[ \t\r\n]*\S))", re.IGNORECASE)
_LEAD_IN = re.compile(r"[^{}\[\]]*:\s*(?=[{\[])")


def json_in(text: str) -> str:
    """The JSON of a reply: all of it, its one code block, or what follows a lead-in and a colon."""
    text = text.removeprefix("\ufeff").strip()
    if text.startswith(("{", "[", '"')):
        return text
    if opening := _FENCE.search(text):
        code = text[opening.end() :].rpartition(opening[0])[0]
        return _LANGUAGE.sub("", code)
    lead_in = _LEAD_IN.match(text)
    return text[lead_in.end() :] if lead_in else text.strip("`")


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
