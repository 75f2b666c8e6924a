"""OpenAI's Responses API, and the choice between it and Chat Completions."""

import pytest
from openai.types.responses import FunctionToolParam, ResponseInputParam
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from loopl_actors import (
    Agent,
    ContextWindowOverflowError,
    MaxTokensReachedError,
    ModelThrottledError,
    OpenAIModel,
    RequestRejectedError,
    events,
)
from tests.models.test_remote_models import ECHO, drain, error
from tests.support.mock_api import OpenAI, Responses

REASONING = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": "hm"}],
    "encrypted_content": "seal",
}
CALL = {"type": "function_call", "call_id": "call_1", "name": "f", "arguments": "{}"}


def f():
    return "green"


@pytest.fixture
def at_openai(api):
    """The class, with the mock in place of the vendor's address."""
    return type("Model", (OpenAIModel,), {"vendor_url": f"{api.url}/v1"})


def test_the_api_follows_the_address_unless_it_is_given():
    """The models are only looked at. Nothing is sent."""
    elsewhere = "http://127.0.0.1:1/v1"
    assert OpenAIModel("m", api_key="k").api == "responses"
    assert OpenAIModel("m", api_key="k", api="chat").api == "chat"
    assert OpenAIModel("m", base_url=elsewhere).api == "chat"
    assert OpenAIModel("m", base_url=elsewhere, api="responses").api == "responses"
    with pytest.raises(ValueError, match='"responses" or "chat"'):
        OpenAIModel("m", base_url=elsewhere, api="completions")


@pytest.mark.parametrize(("kind", "wire"), [(None, Responses), ("chat", OpenAI)])
def test_openai_stores_nothing_unless_asked_to(api, at_openai, kind, wire):
    for params in ({}, {"store": True}):
        api.replies.append(wire.say("ok"))
        drain(at_openai("m", api=kind, api_key="k", params=params))
    assert [body["store"] for body in api.bodies] == [False, True]
    assert set(api.paths) == {"/v1/chat/completions" if kind else "/v1/responses"}
    assert not api.asked


def test_the_items_of_a_reply_go_back_as_they_came_over_a_restart(api, tmp_path):
    first = [
        *Responses.reasoning(0, "hm"),
        *Responses.message(1, "I will ", "look.", phase="commentary"),
        *Responses.function(2, "f", {}),
    ]
    answer = Responses.message(0, "Green.", phase="final_answer")
    api.replies += [Responses.chunks(*first), Responses.chunks(*answer), Responses.say("ok")]
    model = Responses.model(api, max_tokens=99, params={"reasoning_effort": "low"})
    seen = []
    for text in ("go", "again"):
        with Agent(model, tools=[f], system_prompt="Be.", store=tmp_path / "db") as agent:
            seen += agent.stream(text)
    assert [event.delta for event in seen if isinstance(event, events.Reasoning)] == ["hm"]
    body = api.bodies[-1]
    said = {"type": "message", "role": "assistant"}
    parts = [{"type": "output_text", "text": "I will look.", "annotations": []}]
    assert body["input"] == [
        {"type": "message", "role": "user", "content": "go"},
        REASONING,
        said | {"id": "msg_1", "status": "completed", "phase": "commentary", "content": parts},
        CALL | {"id": "fc_1"},
        {"type": "function_call_output", "call_id": "call_1", "output": "green"},
        said | {"phase": "final_answer", "content": "Green."},
        {"type": "message", "role": "user", "content": "again"},
    ]
    assert (body["instructions"], body["max_output_tokens"]) == ("Be.", 99)
    assert (body["reasoning"], body["tools"][0]["strict"]) == ({"effort": "low"}, False)
    assert body.keys() <= ResponseCreateParamsStreaming.__annotations__.keys()
    assert len(TypeAdapter(ResponseInputParam).validate_python(body["input"])) == 7
    assert TypeAdapter(FunctionToolParam).validate_python(body["tools"][0])["name"] == "f"


@pytest.mark.parametrize("rest", [[], Responses.function(1, "f", {})[:2]], ids=["alone", "call"])
def test_reasoning_does_not_go_back_without_what_followed_it(api, rest):
    api.replies += [
        Responses.chunks(*Responses.reasoning(0, "hm"), *rest, stop=Responses.cut),
        Responses.say("ok"),
    ]
    with Agent(Responses.model(api), tools=[f]) as agent:
        with pytest.raises(MaxTokensReachedError):
            agent("go")
        agent()
    assert {item["type"] for item in api.bodies[1]["input"]} == {"message"}


def test_reasoning_that_is_only_an_id_does_not_go_back(api):
    bare = Responses.item(0, {"type": "reasoning", "id": "rs_1", "summary": []}, "", [])
    api.replies += [Responses.chunks(*bare, *Responses.function(1, "f", {})), Responses.say("ok")]
    with Agent(Responses.model(api), tools=[f]) as agent:
        agent("go")
    assert api.bodies[1]["input"][1:-1] == [CALL]


def test_reasoning_that_cannot_be_decrypted_is_left_out_from_then_on(api):
    stale = error(400, "It could not be verified.", code="invalid_encrypted_content")
    api.replies += [Responses.call("f", {}, "hm"), stale, Responses.say("a"), Responses.say("b")]
    with Agent(Responses.model(api), tools=[f]) as agent:
        assert [agent(text).text for text in ("go", "again")] == ["a", "b"]
    assert [REASONING in body["input"] for body in api.bodies] == [False, True, False, False]
    assert api.bodies[-1]["input"][1] == CALL


def test_items_that_overlap_come_whole_or_are_unknown(api):
    text, call = Responses.message(0, "a", "b"), Responses.function(1, "f", {})
    search = Responses.item(2, {"type": "web_search_call", "id": "ws_1"}, "", [])
    whole = Responses.function(3, "g", {"n": 1})[-1]
    api.replies += [
        Responses.chunks(*text[:2], *call[:-1], *text[2:], call[-1], *search, whole),
        Responses.say("ok"),
    ]
    with Agent(Responses.model(api)) as agent:
        reply = agent("go").messages[1]
    assert reply.text == "ab"
    assert [(use.name, use.input) for use in reply.tool_uses] == [("f", {}), ("g", {"n": 1})]


def test_a_schema_is_enforced_beside_other_settings_for_text(api):
    model = Responses.model(api, params={"text": {"verbosity": "low"}})
    for tools in ((), (ECHO.spec,)):
        api.replies.append(Responses.say("{}"))
        drain(model, output_schema={"type": "object"}, tools=tools)
    assert [set(body["text"]) for body in api.bodies] == [{"format", "verbosity"}, {"verbosity"}]


def failed(code):
    return {"type": "response.failed", "response": {"error": {"code": code, "message": "No."}}}


@pytest.mark.parametrize(
    ("event", "kind"),
    [
        (failed("server_error"), ModelThrottledError),
        (failed("rate_limit_exceeded"), ModelThrottledError),
        (failed("invalid_prompt"), RequestRejectedError),
        (failed("context_length_exceeded"), ContextWindowOverflowError),
        ({"type": "error", "code": "server_error", "message": "No."}, ModelThrottledError),
    ],
)
def test_an_error_within_the_stream(api, event, kind):
    api.replies.append([*Responses.say("a")[:3], event])
    with pytest.raises(kind, match=r"No\."):
        drain(Responses.model(api))


def test_a_refusal_or_a_policy_halts_the_run(api):
    refusal = Responses.message(0)
    refusal[-1]["item"]["content"] = [{"type": "refusal", "refusal": "I will not."}]
    api.replies += [Responses.chunks(*refusal), [failed("bio_policy")]]
    with Agent(Responses.model(api)) as agent:
        assert [agent("go").reason for _ in range(2)] == ["content_filtered"] * 2
