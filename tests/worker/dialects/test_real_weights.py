"""SmolLM2's wording, on the weights that it was chosen for."""

import asyncio
import json

import numpy as np
import pytest

from loopl_actors import LocalModel, calculator, current_time
from loopl_actors.protocol.content import Message, ToolResult, ToolUse
from loopl_actors.protocol.stream import Loading
from model_worker.llama import Vocabulary
from model_worker.prompt.chat_format import ChatFormat
from tests.worker.dialects.families import assemble, request, tool, use

TOOLS = (calculator.spec, current_time.spec)
QUESTION = Message("user", "What time is it in Tokyo, and what is 3 * 17?")
CALLS = [
    ToolUse("current_time", {"timezone": "Asia/Tokyo"}),
    ToolUse("calculator", {"expression": "3 * 17"}),
]


@pytest.fixture(scope="module")
def ask(smol_gguf):
    async def collect(request):
        return [event async for event in model.stream(request) if not isinstance(event, Loading)]

    def ask(*messages, **fields):
        _, *events, metadata = asyncio.run(collect(request(*messages, tools=TOOLS, **fields)))
        return Message("assistant", assemble(events)[0]), metadata.usage

    with LocalModel(smol_gguf, temperature=0, seed=0, max_tokens=100) as model:
        yield ask


def answered(time):
    results = [ToolResult(CALLS[0].id, f"{time} JST"), ToolResult(CALLS[1].id, "51")]
    return QUESTION, Message("assistant", CALLS), Message("user", results)


def test_both_tools_are_called_and_the_next_prompt_reuses_what_the_model_wrote(ask):
    reply, first = ask(QUESTION)
    assert reply.content == tuple(use(call.name, call.input) for call in CALLS)
    _, second = ask(*answered("Saturday 2027-01-02 20:27"))
    # The reply ends once its closing tag is certain, before that tag has been evaluated.
    assert second.cached_tokens >= first.input_tokens + first.output_tokens - 7


@pytest.mark.parametrize("time", ["Monday 2027-03-08 03:05", "Friday 2028-11-17 12:41"])
def test_the_answer_holds_both_results(ask, time):
    reply, _ = ask(*answered(time))
    assert not reply.tool_uses
    assert time[-3:] in reply.text
    assert "51" in reply.text


def test_a_structured_answer_follows_results(ask):
    schema = tool("", time={"type": "string"}, product={"type": "integer"}).input_schema
    reply, _ = ask(*answered("Monday 2027-03-08 03:05"), output_schema=schema)
    assert json.loads(reply.text)["product"] == 51


def test_plain_chat_is_answered_without_a_call(ask):
    reply, _ = ask(Message("user", "What is the capital of France?"))
    assert not reply.tool_uses
    assert "Paris" in reply.text
    assert "function" not in reply.text


@pytest.mark.parametrize("question", ["What time is it in Paris?", "What is 12 * 34?"])
def test_a_short_question_that_a_tool_can_answer_gets_a_call(ask, question):
    assert ask(Message("user", question))[0].tool_uses


@pytest.mark.parametrize(
    ("messages", "bias"),
    [
        ((QUESTION,), np.float32(2.2)),
        ((Message("user", "Explain the calculator."),), 0),
        (answered("12:00"), 0),
        ((*answered("12:00"), Message("assistant", "51."), Message("user", "Hello.")), 0),
    ],
)
def test_a_call_is_favoured_until_the_model_has_made_one(smol_gguf, messages, bias):
    vocabulary = Vocabulary.from_file(smol_gguf)
    logits = np.zeros(vocabulary.size, np.float32)
    ChatFormat(vocabulary).start(request(*messages, tools=TOOLS)).decoder.bias(logits)
    assert logits[vocabulary.tokenize("<tool_call>", special=False)[0]] == logits.sum() == bias
