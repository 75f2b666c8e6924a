"""What the remote models send, and what they make of each kind of answer."""

import asyncio
import email.utils
import logging
import resource
import socket
import threading
import time
import traceback

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    ContentBlockDelta,
    ContextWindowOverflowError,
    EventLoopError,
    Message,
    Model,
    ModelRequest,
    ModelThrottledError,
    ModelUnavailableError,
    ReasoningBlock,
    RequestRejectedError,
    Retry,
    Tool,
    ToolResult,
    ToolUse,
    events,
)
from loopl_actors.models.remote.anthropic import AnthropicModel
from loopl_actors.models.remote.openai import OpenAIModel
from tests.support.mock_api import DROP, STALL, WIRES, Anthropic, Ollama, OpenAI, Refusal, Responses

KEY = "sk-very-secret-0123456789"
AT_ONCE = AgentConfig(retry=Retry(initial_delay=0))
HI = Message("user", "hi")
ECHO = Tool("my.echo", "Says it back.", {"type": "object"}, lambda text: text)


@pytest.fixture(params=[OpenAI, Anthropic])
def wire(request):
    return request.param


def over(*wires):
    return pytest.mark.parametrize("wire", wires)


def drain(model, *messages, **fields):
    async def collect():
        return [e async for e in model.stream(ModelRequest("c", messages or (HI,), **fields))]

    return asyncio.run(collect())


def error(status, message, headers=None, **fields):
    return Refusal(status, {"error": {"message": message, **fields}}, headers or {})


def test_reasoning_and_a_dotted_name_make_the_round_trip_across_a_restart(wire, api, tmp_path):
    async def answer(body):
        if len(api.bodies) > 1:
            return wire.say("done")
        tool = body["tools"][0]
        return wire.call(tool.get("function", tool)["name"], {"text": "é"}, thought="hm")

    api.answer, model = answer, wire.model(api, temperature=0, params={"top_p": 0.5})
    for text in ("go", "again"):
        with Agent(model, tools=[ECHO], system_prompt="Be.", store=tmp_path / "db") as agent:
            assert agent(text).metrics.cached_tokens in (20, 40)
            assert agent.messages()[1].tool_uses[0].name == "my.echo"
    body, name = api.bodies[-1], api.bodies[-1]["tools"][0]
    assert (body["model"], body["temperature"], body["top_p"]) == ("m", 0, 0.5)
    if wire is OpenAI:
        call = {"name": name["function"]["name"], "arguments": '{"text":"é"}'}
        assert api.paths[-1] == "/v1/chat/completions"
        assert body["messages"][:4] == [
            {"role": "system", "content": "Be."},
            {"role": "user", "content": "go"},
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "hm",
                "tool_calls": [{"id": "call_1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "call_1", "content": "é"},
        ]
    else:
        assert (api.paths[-1], body["system"]) == ("/v1/messages", "Be.")
        assert [message["content"] for message in body["messages"][1:3]] == [
            [
                {"type": "thinking", "thinking": "hm", "signature": "seal"},
                {"type": "tool_use", "id": "call_1", "name": name["name"], "input": {"text": "é"}},
            ],
            [{"type": "tool_result", "tool_use_id": "call_1", "content": "é", "is_error": False}],
        ]
    assert "my.echo" not in str(body)
    assert api.connections == 2


def test_a_history_that_servers_would_refuse_is_made_fit(wire, api):
    api.replies.append(wire.say("ok"))
    drain(
        wire.model(api),
        HI,
        HI,
        Message("assistant", [ReasoningBlock("foreign"), ToolUse("f", '{"a', "c1")]),
        Message("user", [ToolResult("c1", "bad", "error")]),
        Message("assistant", "So far"),
    )
    messages = api.bodies[0]["messages"]
    assert "foreign" not in str(messages)
    assert "invalid_json" in str(messages)
    assert messages[-1]["role"] == "user"
    if wire is OpenAI:
        assert (messages[0]["content"], messages[2]["content"]) == ("hi\n\nhi", "Error: bad")
    else:
        assert messages[3]["content"][0]["is_error"]


def test_a_schema_is_enforced_only_where_it_cannot_rule_out_calls(api):
    schema = {"type": "object", "required": ["city"]}
    for tools in ((), (ECHO.spec,)):
        api.replies.append(OpenAI.say("{}"))
        drain(OpenAI.model(api), output_schema=schema, tools=tools)
        assert '"required":["city"]' in api.bodies[-1]["messages"][0]["content"]
        assert ("response_format" in api.bodies[-1]) == (not tools)


def piece(index, arguments, name=None, id=None):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": id, "function": function}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [piece(0, '{"n"', "a", "1"), piece(1, '{"n"', "b", "2"), piece(0, ":1}"), piece(1, ":2}")],
        [piece(0, '{"n":1}', "a", "1"), {"content": "\n"}, piece(0, '{"n":2}', "b", "2")],
        [piece(None, {"n": 1}, "a", "1"), piece(None, {"n": 2}, "b", "2")],
        [piece(0, '{"n"', "a", "1"), piece(0, ":1}", "a", "1"), piece(1, '{"n":2}', "b")],
    ],
    ids=["interleaved", "one index", "objects", "repeated name"],
)
def test_parallel_calls_as_servers_send_them(api, deltas):
    api.replies += [OpenAI.chunks({"reasoning": "hm"}, *deltas), OpenAI.say("ok")]
    with Agent(OpenAI.model(api)) as agent:
        reply = agent("go").messages[1]
    assert [(use.name, use.input) for use in reply.tool_uses] == [("a", {"n": 1}), ("b", {"n": 2})]
    assert api.bodies[1]["messages"][1]["reasoning"] == "hm"


def test_anthropic_blocks_that_overlap_are_redacted_or_are_unknown(api):
    text = Anthropic.block(0, {"type": "text", "text": ""}, {"text": "a"}, {"text": "b"})
    use = Anthropic.block(1, {"type": "tool_use", "id": "1", "name": "f"}, {"partial_json": "{}"})
    hidden = Anthropic.block(2, {"type": "redacted_thinking", "data": "xyz"})
    other = Anthropic.block(3, {"type": "server_tool_use"}, {"partial_json": "{}"})
    api.replies += [
        Anthropic.chunks(*text[:2], *use, *text[2:], *hidden, *other),
        Anthropic.say("ok"),
    ]
    with Agent(Anthropic.model(api)) as agent:
        agent("go")
    assert api.bodies[1]["messages"][1]["content"] == [
        {"type": "text", "text": "ab"},
        {"type": "tool_use", "id": "1", "name": "f", "input": {}},
        {"type": "redacted_thinking", "data": "xyz"},
    ]


def test_reasoning_that_anthropic_no_longer_takes_is_left_out(api):
    stale = error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    api.replies += [Anthropic.call("f", {}, thought="hm"), stale, Anthropic.say("ok")]
    with Agent(Anthropic.model(api)) as agent:
        assert agent("go").text == "ok"
    assert ["seal" in str(body) for body in api.bodies] == [False, True, False]


@over(OpenAI, Responses, Anthropic)
def test_filtering_halts_the_run(wire, api):
    api.replies += [wire.say("So", stop=wire.filtered), error(400, "No.", code="content_filter")]
    if wire is OpenAI:
        api.replies.append(OpenAI.chunks({"refusal": "I will not."}))
    with Agent(wire.model(api)) as agent:
        while api.replies:
            assert agent("go").reason == "content_filtered"


@pytest.mark.parametrize(
    ("refusal", "kind", "words"),
    [
        (error(429, "Slow down: context length too large a minute"), ModelThrottledError, "Slow"),
        (error(529, "Overloaded"), ModelThrottledError, "529: Overloaded"),
        (Refusal(502, "<html>"), ModelThrottledError, "502: <html>"),
        (error(429, "Pay.", code="insufficient_quota"), ModelUnavailableError, "Pay"),
        (error(400, "Your credit balance is too low."), ModelUnavailableError, "credit"),
        (error(401, "Who?"), ModelUnavailableError, "pass one as api_key"),
        (error(404, "No model m"), ModelUnavailableError, "No model m; check the model's name"),
        (error(400, "Bad top_p"), ModelUnavailableError, "Bad top_p"),
        (Refusal(200, {"choices": []}), ModelUnavailableError, "not a stream"),
        (Refusal(307, None, {"location": "/elsewhere"}), ModelUnavailableError, "307"),
        (error(413, "Large"), ContextWindowOverflowError, "Large"),
        (error(400, "", type="exceed_context_size_error"), ContextWindowOverflowError, "400"),
        (
            Refusal(400, {"object": "error", "message": "This model's maximum context length is"}),
            ContextWindowOverflowError,
            "maximum",
        ),
    ],
)
@over(OpenAI, Responses, Anthropic)
def test_errors_are_told_apart_and_the_sdk_never_retries(wire, api, refusal, kind, words):
    api.replies.append(refusal)
    with pytest.raises(kind, match=words) as raised:
        drain(wire.model(api))
    assert isinstance(raised.value, RequestRejectedError) == (words == "Bad top_p")
    assert len(api.bodies) == 1


@over(*WIRES)
def test_retry_after(wire, api):
    def wait(**headers):
        api.replies.append(error(429, "", {k.replace("_", "-"): v for k, v in headers.items()}))
        with pytest.raises(ModelThrottledError) as raised:
            drain(wire.model(api))
        return raised.value.retry_after

    assert wait(retry_after=7) == 7
    assert wait(retry_after=2, retry_after_ms=1500) == 1.5
    assert 900 < wait(retry_after=email.utils.formatdate(time.time() + 1000, usegmt=True)) <= 1000
    assert [wait(retry_after=value) for value in ("soon", "nan", -1)] == [None] * 3


@pytest.mark.parametrize("ending", ["ends early", "drops", "falls silent", "error event"])
@over(*WIRES)
def test_a_reply_that_breaks_off_is_discarded_and_tried_again(wire, api, ending):
    failure = "overloaded" if wire is Ollama else {"type": "overloaded_error"}
    last = {"drops": [DROP], "falls silent": [STALL]}
    last["error event"] = [{"type": "error", "error": failure}]
    api.replies += [[*wire.say("Wr", "ong")[:3], *last.get(ending, ())], wire.say("Right")]
    remote = wire.model(api)

    class Impatient(Model):
        """Only the silence after the first piece is short, so a slow machine causes no other."""

        async def stream(self, request):
            remote.timeout = 600
            async for event in remote.stream(request):
                if ending == "falls silent" and event == ContentBlockDelta("Wr"):
                    remote.timeout = 0.01
                yield event

    with Agent(Impatient(), config=AT_ONCE) as agent:
        seen = list(agent.stream("go"))
    assert any(isinstance(event, events.Discarded) for event in seen)
    assert seen[-1].result.text == "Right"


@over(*WIRES)
def test_a_server_that_is_down_is_named(wire, api):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        api.url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ModelThrottledError, match=r"connection to 127\.0\.0\.1:\d+ failed"):
            drain(wire.model(api))


@over(*WIRES)
def test_stop_closes_the_stream(wire, api):
    api.replies.append([*wire.say("a", "b")[:3], STALL])
    with Agent(wire.model(api)) as agent:
        for event in agent.stream("go"):
            if isinstance(event, events.Text):
                agent.stop()
        assert api.hung_up.wait(30)


@pytest.mark.parametrize("steps", range(4))
@over(*WIRES)
def test_a_cancellation_at_any_step_of_closing_still_closes_the_connection(wire, api, steps):
    api.replies.append([*wire.say("too long", "b")[:3], STALL])

    async def cancel(task):
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()

    async def read(tasks):
        async for event in wire.model(api).stream(ModelRequest("c", (HI,), max_reply_chars=5)):
            if isinstance(event, ContentBlockDelta):
                tasks.create_task(cancel(asyncio.current_task()))

    async def main():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(read(tasks))
        assert await asyncio.to_thread(api.hung_up.wait, 30)

    asyncio.run(main())


@over(*WIRES)
def test_shutdown_closes_idle_connections(wire, api):
    api.replies.append(wire.say("a"))
    with Agent(wire.model(api)) as agent:
        agent("go")
        assert not api.hung_up.is_set()
    assert api.hung_up.wait(30)


@over(OpenAI, Anthropic, Ollama)
def test_nothing_from_the_environment_goes_to_another_address(wire, api, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
        for vendor in ("OPENAI", "ANTHROPIC", "OLLAMA"):
            monkeypatch.setenv(f"{vendor}_{name}", KEY)
            monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", f"Authorization: {KEY}\nX-Key: {KEY}")
            monkeypatch.setenv(f"{vendor}_BASE_URL", f"{api.url}/v1/")
    monkeypatch.setenv("OLLAMA_HOST", api.url.removeprefix("http://"))
    kind = type(wire.model(api))
    for model in (wire.model(api), kind("m"), wire.model(api, api_key="mine\n")):
        api.replies.append(wire.say("ok"))
        drain(model)
    assert KEY not in str(api.headers)
    assert [headers.get("authorization") for headers in api.headers] == [None, None, "Bearer mine"]
    assert len(set(api.paths)) == 1


@pytest.mark.parametrize(
    ("kind", "host"), [(OpenAIModel, "api.openai.com"), (AnthropicModel, "api.anthropic.com")]
)
def test_the_vendors_address_gets_the_key_from_the_environment(kind, host, monkeypatch):
    """The client is only looked at. Nothing is sent."""

    async def client_of(model):
        client = model._client()
        return client.base_url.host, client.api_key, client.max_retries

    with pytest.raises(ModelUnavailableError, match=f"set {kind.provider.upper()}_API_KEY"):
        kind("m")
    monkeypatch.setenv(f"{kind.provider.upper()}_API_KEY", KEY)
    assert asyncio.run(client_of(kind("m"))) == (host, KEY, 0)
    for lookalike in (f"http://{host}", f"https://{host}.invalid", f"https://{host}:8443"):
        assert asyncio.run(client_of(kind("m", base_url=lookalike)))[1] != KEY


@over(*WIRES)
def test_a_key_that_the_server_echoes_reaches_no_log_event_or_store(wire, api, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    api.replies += [error(429, f"{KEY} is busy"), error(401, f"Not {KEY}, nor sk-very****6789.")]
    seen = []
    with (
        Agent(wire.model(api, api_key=KEY), store=tmp_path / "db", config=AT_ONCE) as agent,
        pytest.raises(EventLoopError, match=r"Not \[key\], nor \[key\]; check the key") as raised,
    ):
        for event in agent.stream("go"):
            seen.append(event)
    assert raised.value.__cause__.__context__ is None
    stored = [file.read_bytes() for file in tmp_path.iterdir() if file.is_file()]
    assert "sk-very" not in str(
        [seen, caplog.text, stored, traceback.format_exception(raised.value)]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:8080"},
        {"base_url": f"http://me:{KEY}@127.0.0.1"},
        {"base_url": "http://127.0.0.1:port"},
        {"api_key": f"{KEY}\nx"},
        {"context_length": 0},
        {"temperature": "hot"},
        {"params": {"x": object()}},
    ],
)
def test_bad_settings_are_refused_at_once(options):
    with pytest.raises(
        ValueError, match=r"(?i)base_url|key|context_length|temper|params"
    ) as raised:
        OpenAIModel("m", **{"base_url": "http://127.0.0.1"} | options)
    assert KEY not in str(raised.value)


def test_500_conversations_are_under_way_at_once_on_a_few_threads(api):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    everyone, threads = asyncio.Barrier(500), set()

    async def answer(body):
        await everyone.wait()
        threads.add(threading.active_count())
        return OpenAI.say(body["messages"][0]["content"])

    async def main():
        async with Agent(OpenAI.model(api)) as agent:
            runs = [agent.invoke_async(str(n), conversation=str(n)) for n in range(500)]
            return await asyncio.gather(*runs)

    api.answer, before = answer, threading.active_count()
    assert [result.text for result in asyncio.run(main())] == [str(n) for n in range(500)]
    assert max(threads) - before < 50
