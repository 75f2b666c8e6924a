"""What the loop may expect of every model: the local one on real weights, the others on mocks."""

import asyncio
import re

import pytest

from loopl_actors import (
    Agent,
    ContextWindowOverflowError,
    FallbackModel,
    LocalModel,
    MaxTokensReachedError,
    Message,
    ModelRequest,
    ModelUnavailableError,
    OllamaModel,
    events,
    tool,
)
from loopl_actors.testing import ScriptedModel
from tests.support.mock_api import STALL, WIRES, Anthropic

LETTERS = {
    "MessageStart": "<",
    "ContentBlockStart": "(",
    "ContentBlockDelta": "d",
    "ContentBlockStop": ")",
    "MessageStop": ">",
    "Metadata": "m",
    "Loading": "",
    "Fallback": "f",
}
MAX_TOKENS = 40


@tool
def weather(city: str) -> str:
    """The weather in a city now."""
    return "17 degrees"


@pytest.fixture(scope="module")
def local(smol_gguf):
    settings = {"context_length": 1024, "max_tokens": MAX_TOKENS, "temperature": 0, "seed": 0}
    with LocalModel(smol_gguf, **settings) as model:
        yield model


@pytest.fixture(params=["local", *WIRES, "fallback"])
def model_that(request, api):
    """Gives the model. A mock is told to reply as a real model does."""

    def prepare(script):
        if request.param == "local":
            return request.getfixturevalue("local")
        wire = Anthropic if request.param == "fallback" else request.param
        api.replies += script(wire)
        model = wire.model(api, context_length=1024, max_tokens=MAX_TOKENS)
        if request.param == "fallback":
            down = ScriptedModel(lambda _: ModelUnavailableError("gone"), model.context_length)
            return FallbackModel(down, model)
        return model

    return prepare


def test_the_events_of_a_reply_come_in_order(model_that):
    model = model_that(lambda wire: [wire.say("It is ", "Paris.")])
    request = ModelRequest("c", (Message("user", "What is the capital of France?"),), "Be brief.")

    async def collect():
        return [event async for event in model.stream(request)]

    seen = asyncio.run(collect())
    assert re.fullmatch(r"(<f)?<(\(d+\))+>m", "".join(LETTERS[type(e).__name__] for e in seen))
    assert "Paris" in "".join(getattr(event, "delta", "") for event in seen)
    assert seen[-2].stop_reason == "end_turn"
    usage = seen[-1].usage
    assert usage.input_tokens > usage.cached_tokens >= 0
    assert 0 < usage.output_tokens <= MAX_TOKENS


def test_a_tool_cycle(model_that):
    model = model_that(lambda w: [w.call("weather", {"city": "Oslo"}), w.say("It is 17 degrees.")])
    with Agent(model, tools=[weather]) as agent:
        result = agent("What is the weather in Oslo?")
    (use,) = result.messages[1].tool_uses
    assert (use.name, use.input) == ("weather", {"city": "Oslo"})
    assert "17" in result.text
    # Ollama does not report it.
    assert result.metrics.cached_tokens > 0 or isinstance(model, OllamaModel)


def test_structured_output(model_that):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    with Agent(model_that(lambda wire: [wire.say('{"city": "Paris"}')])) as agent:
        assert agent("What is the capital of France?", output=schema).output["city"] == "Paris"


def test_the_output_limit_is_reported_and_the_reply_can_be_continued(model_that):
    model = model_that(lambda w: [w.say("Once upon", stop=w.cut), w.say(" a time", stop=w.cut)])
    with Agent(model) as agent:
        for text in ("Write a long story about a lighthouse.", None):
            with pytest.raises(MaxTokensReachedError) as raised:
                agent(text)
            assert raised.value.result.text.strip()


def test_a_request_that_cannot_fit_is_an_overflow(model_that):
    with (
        Agent(model_that(lambda wire: [wire.overflow])) as agent,
        pytest.raises(ContextWindowOverflowError),
    ):
        agent("word " * 3000)


def test_stop_keeps_the_partial_text_and_the_model_serves_on(model_that):
    model = model_that(lambda wire: [[*wire.say("Once", " upon")[:3], STALL], wire.say("Paris.")])
    with Agent(model) as agent:
        for event in agent.stream("Tell me a very long story."):
            if isinstance(event, events.Text):
                agent.stop()
        assert event.result.reason == "cancelled"
        assert event.result.text
        assert "Paris" in agent("What is the capital of France?", conversation="next").text
