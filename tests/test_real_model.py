"""The whole loop on real weights: SmolLM2-1.7B for tools, and the 135M for the rest."""

import threading
from datetime import datetime
from types import SimpleNamespace

import msgspec
import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    Budget,
    EventLoopError,
    LocalModel,
    Prompt,
    Tool,
    calculator,
    current_time,
    events,
)
from tests.support.helpers import Heard, results

QUESTION = "What time is it in Tokyo, and what is 3 * 17?"
BOUNDED = AgentConfig(budget=Budget(max_iterations=4))


@pytest.fixture(autouse=True)
def fixed_time(monkeypatch):
    """The model reads the same result on any day, so it gives the same answer."""
    stopped = SimpleNamespace(now=lambda zone=None: datetime(2027, 1, 2, 20, 27, tzinfo=zone))
    monkeypatch.setattr("loopl_actors.tools.builtin.datetime", stopped)


@pytest.fixture(scope="module")
def smol(smol_gguf):
    with LocalModel(smol_gguf, context_length=2048, temperature=0, seed=0) as model:
        yield model


def test_both_tools_are_called_and_the_first_prompt_is_cached(smol):
    with Agent(smol, config=BOUNDED, tools=[current_time, calculator]) as agent:
        seen = list(agent.stream(QUESTION))
    result = seen[-1].result
    clock, product = results(result.messages)
    assert (clock.content[-3:], product.content) == ("JST", "51")
    assert result.outcome == "answered" and "51" in result.text
    first, second = (e.usage for e in seen if isinstance(e, events.ModelResponded))
    assert second.cached_tokens >= first.input_tokens


def test_structured_output_after_a_call(smol):
    class Product(msgspec.Struct):
        value: int

    with Agent(smol, config=BOUNDED, tools=[current_time, calculator]) as agent:
        result = agent("Use the calculator to work out 123 * 457.", output=Product)
    assert result.output == Product(56211) and result.metrics.tool_calls == 1


def test_stop_during_a_tool(smol):
    started, release = threading.Event(), threading.Event()

    def hang(expression):
        started.set()
        release.wait()

    slow = Tool("calculator", calculator.description, calculator.input_schema, hang)
    heard = Heard()
    with Agent(smol, config=BOUNDED, tools=[current_time, slow]) as agent:
        agent.supervisor.tell(Prompt(QUESTION, reply_to=heard))
        assert started.wait(300)
        agent.stop()
        result = heard.until().result
        release.set()
        assert result.reason == "cancelled"
        assert "may still be running" in results(result.messages)[-1].content
        assert "Paris" in agent("Never mind. What is the capital of France?", tools=[]).text


@pytest.mark.parametrize("phase", ["prefill", "decoding"])
def test_stop_in_the_model(tiny_gguf, phase):
    heard = Heard()
    with Agent(model := LocalModel(tiny_gguf, temperature=0)) as agent:
        agent("Hello", conversation="warm")
        filler = "one two three four. " * 800 * (phase == "prefill")
        before = model.stats().prefilled_tokens
        agent.supervisor.tell(Prompt(f"{filler}Tell me a long story.", reply_to=heard))
        if phase == "decoding":
            heard.until(events.Text)
        while model.stats().prefilled_tokens == before:
            pass
        agent.stop()
        result = heard.until().result
        streamed = "".join(event.delta for event in heard.all if isinstance(event, events.Text))
        assert (result.reason, result.text) == ("cancelled", streamed)
        assert bool(streamed) == (phase == "decoding")
        assert [message.text for message in agent.messages()[1:]] == [streamed] * bool(streamed)
        assert "Paris" in agent("What is the capital of France?", conversation="next").text
        assert model.stats().prefilled_tokens < 4000
        if phase == "decoding":
            assert "Paris" in agent("Forget that. What is the capital of France?").text


def test_a_missing_model_suspends_its_run_and_a_rejected_request_does_not(tiny_gguf, tmp_path):
    broken = "{% for m in messages %}{{ m.content }}{{ 1 // (m.content != 'Fail.') }}{% endfor %}"
    models = {
        True: LocalModel(tmp_path / "missing.gguf"),
        False: LocalModel(tiny_gguf, context_length=256, threads=1, template=broken),
    }
    for suspended, model in models.items():
        with Agent(model) as agent, pytest.raises(EventLoopError) as raised:
            agent("Fail.")
        assert (raised.value.result.reason, raised.value.result.suspended) == (
            "model_error",
            suspended,
        )
