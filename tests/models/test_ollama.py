"""What `OllamaModel` sends, and what it makes of Ollama's answers."""

import pytest

from loopl_actors import (
    Agent,
    ModelThrottledError,
    ModelUnavailableError,
    OllamaModel,
    RequestRejectedError,
    Tool,
)
from tests.models.test_remote_models import drain
from tests.support.mock_api import Ollama, Refusal

PLACE = {"type": "object", "properties": {"city": {"anyOf": [{"type": "string"}]}}}


def test_a_call_and_its_reasoning_go_back_and_nothing_may_be_dropped(api):
    go = Tool("go", "Travels.", {"properties": {"to": PLACE}}, lambda to: "there")
    api.replies += [Ollama.call("go", {"to": {}}, thought="hm"), Ollama.say("ok")]
    params = {"think": True, "options": {"seed": 1}}
    model = Ollama.model(api, context_length=2048, max_tokens=9, temperature=0, params=params)
    with Agent(model, tools=[go], system_prompt="Be.") as agent:
        agent("hi")
    body = api.bodies[1]
    call = {"id": "call_1", "function": {"name": "go", "arguments": {"to": {}}}}
    assert body["messages"] == [
        {"role": "system", "content": "Be."},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "", "thinking": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "there", "tool_call_id": "call_1", "tool_name": "go"},
    ]
    assert body["options"] == {"num_ctx": 2048, "num_predict": 9, "temperature": 0, "seed": 1}
    assert (body["truncate"], body["shift"], body["think"]) == (False, False, True)
    assert body["tools"][0]["function"]["parameters"]["properties"] == {"to": PLACE}


@pytest.mark.parametrize(
    ("given", "modelfile", "trained", "used"),
    [
        (None, "", 40960, 8192),
        (None, "", 2048, 2048),
        (None, 'num_ctx    16384\nstop    "x"', 40960, 16384),
        (32768, "num_ctx    16384", 40960, 32768),
        (65536, "", 40960, 40960),
    ],
)
def test_the_context_is_set(api, given, modelfile, trained, used):
    info = {"general.architecture": "qwen3", "qwen3.context_length": trained}
    api.pages["/api/show"] = {"model_info": info, "parameters": modelfile}
    api.replies.append(Ollama.say("ok"))
    drain(model := Ollama.model(api, context_length=given))
    assert api.bodies[0]["options"]["num_ctx"] == model.context_length == used


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (Refusal(404, {"error": "model 'm' not found"}), ModelUnavailableError, "ollama pull"),
        (Refusal(400, {"error": "m does not support tools"}), RequestRejectedError, "tools"),
        (Refusal(503, {"error": "server busy"}), ModelThrottledError, "busy"),
        ([{"error": "model runner has unexpectedly stopped"}], ModelThrottledError, "runner"),
        (Refusal(200, {"choices": []}), ModelUnavailableError, "check base_url"),
        (["text"], ModelUnavailableError, "check base_url"),
        (Refusal(307, {}, {"location": "/elsewhere"}), ModelUnavailableError, "307"),
    ],
)
def test_errors_are_told_apart(api, reply, kind, words):
    api.replies.append(reply)
    with pytest.raises(kind, match=words):
        drain(Ollama.model(api))
    assert len(api.bodies) == 1


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        (":1234", "http://127.0.0.1:1234"),
        ("127.0.0.1", "http://127.0.0.1:11434"),
        ("http://127.0.0.1:1234/v1/", "http://127.0.0.1:1234"),
    ],
)
def test_the_server_is_found_as_ollama_finds_it(monkeypatch, host, url):
    """The model is only looked at. Nothing is sent."""
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert OllamaModel("m").base_url == url


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"params": {"options": {"num_ctx": 9}}}, "use context_length"),
        ({"base_url": "http://me:secret@127.0.0.1"}, "no password"),
        ({"base_url": "127.0.0.1:port"}, "base_url must"),
    ],
)
def test_bad_settings_are_refused_at_once(options, words):
    with pytest.raises(ValueError, match=words):
        OllamaModel("m", **{"base_url": "127.0.0.1:1"} | options)


def test_only_a_line_feed_ends_a_line(api):
    api.replies.append(Ollama.say("a\x85b\u2028c"))
    with Agent(Ollama.model(api)) as agent:
        assert agent("hi").text == "a\x85b\u2028c"
