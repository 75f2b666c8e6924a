"""The limits that a server states take the place of our guesses."""

import asyncio

import pytest

from loopl_actors import (
    Agent,
    AnthropicModel,
    ContextWindowOverflowError,
    Message,
    ModelRequest,
    ModelThrottledError,
    ModelUnavailableError,
    Tool,
    events,
)
from tests.models.test_remote_models import HI, drain, error, over
from tests.support.mock_api import Anthropic, OpenAI, Refusal, Responses

LLAMA_SERVER = {"id": "a.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 4000, "n_ctx_train": 9}}


def lists(api, **fields):
    api.pages["/v1/models"] = {"data": [{"id": "other", "max_model_len": 7}, {"id": "m", **fields}]}


@over(OpenAI, Responses, Anthropic)
@pytest.mark.parametrize(
    ("listing", "length"),
    [
        ({"data": [LLAMA_SERVER]}, 4000),
        ({"data": [{"id": "m", "owned_by": "llamacpp", "context_length": 40960}]}, 8192),
        ({"data": [{"id": "n", "max_model_len": 7}, {"id": "m", "max_model_len": 32768}]}, 32768),
        ({"data": [{"id": "m-1", "aliases": ["m"], "max_context_length": 32768}]}, 32768),
        ([{"id": "m", "context_length": 32768}], 32768),
        ({"data": [{"id": "other", "max_model_len": 7}]}, 8192),
        ({"data": [{"id": "m", "max_model_len": "many", "context_length": 0}]}, 8192),
        ("<html>", 8192),
        (Refusal(403), 8192),
    ],
)
def test_the_context_length_is_asked_for_once(wire, api, listing, length):
    api.pages["/v1/models"], model = listing, wire.model(api)
    for _ in range(2):
        api.replies.append(wire.say("ok"))
        drain(model)
    assert (model.context_length, api.asked) == (length, ["/v1/models"])


@pytest.mark.parametrize(("given", "used"), [(2000, 2000), (9000, 4000)])
def test_a_given_length_is_lowered_but_never_raised(api, given, used):
    lists(api, max_model_len=4000)
    api.replies.append(OpenAI.say("ok"))
    drain(model := OpenAI.model(api, context_length=given))
    assert model.context_length == used


@pytest.mark.parametrize(("stated", "sent"), [(128_000, 128_000), (4096, 4096), (None, 16_384)])
def test_anthropic_states_both_limits(api, stated, sent):
    api.pages["/v1/models/m"] = {"id": "m-1", "max_input_tokens": 10**6, "max_tokens": stated}
    api.replies.append(Anthropic.say("ok"))
    drain(model := type("Model", (AnthropicModel,), {"vendor_url": api.url})("m", api_key="k"))
    assert (model.context_length, api.bodies[0]["max_tokens"]) == (10**6, sent)


def test_no_guess_cuts_a_stored_window_before_the_server_is_asked(api):
    lists(api, max_model_len=200_000)
    api.replies.append(OpenAI.say("ok"))
    with Agent(OpenAI.model(api)) as agent:
        agent.replace_messages("default", [HI, Message("assistant", "word " * 8000)] * 3)
        seen = list(agent.stream("go"))
    assert not any(isinstance(event, events.ContextReduced) for event in seen)
    assert len(api.bodies[0]["messages"]) == 7


def test_a_server_that_was_not_ready_or_has_changed_is_asked_again(api):
    api.pages["/v1/models"], model = error(503, "Loading model"), OpenAI.model(api)
    api.replies += [error(503, "Loading model"), OpenAI.overflow, OpenAI.say("ok")]
    with pytest.raises(ModelThrottledError):
        drain(model)
    lists(api, max_model_len=32768)
    with pytest.raises(ContextWindowOverflowError):
        drain(model)
    assert model.context_length == 32768
    lists(api, max_model_len=2048)
    drain(model)
    assert model.context_length == 2048


def test_requests_that_start_together_share_one_question(api):
    api.replies += [OpenAI.say("ok")] * 5
    model = OpenAI.model(api)

    async def ask():
        return [event async for event in model.stream(ModelRequest("c", (HI,)))]

    async def main():
        await asyncio.gather(*(ask() for _ in range(5)))

    asyncio.run(main())
    assert len(api.asked) == 1


@pytest.mark.parametrize("slow", [False, True], ids=["busy", "silent"])
def test_one_unanswered_question_costs_no_window(api, monkeypatch, slow):
    async def silence():
        raise TimeoutError

    api.pages["/v1/models"], model = error(503, "Busy"), OpenAI.model(api)
    api.replies += [OpenAI.say("ok")] * 2
    with Agent(model) as agent:
        agent.replace_messages("default", [HI, Message("assistant", "word " * 20_000)] * 3)
        with monkeypatch.context() as patch:
            if slow:
                patch.setattr(model, "_fetch_limits", silence)
            agent("go")
        lists(api, max_model_len=200_000)
        agent("go")
    assert (model.context_length, len(api.bodies[1]["messages"])) == (200_000, 9)


def test_a_question_that_is_never_answered_is_given_up(api):
    api.pages["/v1/models"], model = error(500, "Broken"), OpenAI.model(api)
    for _ in range(5):
        api.replies.append(OpenAI.say("ok"))
        drain(model)
    assert (model.context_length, len(api.asked)) == (8192, 3)


def test_a_model_that_was_not_there_yet_is_asked_about_again(api):
    api.replies += [error(404, "No such model"), OpenAI.say("ok")]
    with pytest.raises(ModelUnavailableError):
        drain(model := OpenAI.model(api))
    lists(api, max_model_len=32768)
    drain(model)
    assert model.context_length == 32768


MANY = [Tool(f"tool_{n}", "Does a thing. " * 20, {}, lambda: "done") for n in range(200)]


def test_a_first_request_that_is_refused_for_its_many_tools_is_sent_with_fewer(api):
    api.replies += [error(400, "Invalid 'tools': array too long."), OpenAI.say("ok")]
    with Agent(OpenAI.model(api), tools=MANY) as agent:
        assert agent("go").text == "ok"
    assert len(api.bodies[1]["tools"]) < 10


def test_tools_that_are_no_longer_shown_take_no_room_from_the_window(api):
    call = OpenAI.call("tool_1", {})
    api.replies += [[chunk for chunk in call if "usage" not in chunk], OpenAI.say("ok")]
    with Agent(OpenAI.model(api), tools=MANY) as agent:
        agent.replace_messages("default", [HI, Message("assistant", "word " * 100)] * 3)
        assert not any(isinstance(event, events.ContextReduced) for event in agent.stream("go"))
