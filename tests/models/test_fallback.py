"""`FallbackModel` uses the first of its models that works."""

import itertools
import queue
import threading

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    ContextWindowOverflowError,
    EventLoopError,
    FallbackModel,
    Message,
    ModelCrashedError,
    ModelThrottledError,
    ModelUnavailableError,
    RequestRejectedError,
    Retry,
    SummarizingConversationManager,
    ToolUse,
    events,
)
from loopl_actors.testing import RecordingAgent, ScriptedModel, replay
from tests.models.test_remote_models import drain, over
from tests.soak.kit import PATIENCE_S
from tests.support.mock_api import DROP, STALL, WIRES, OpenAI

DOWN = ModelUnavailableError("gone")
LONG = [Message("user", "go"), Message("assistant", "word " * 500)] * 5


def small(request):
    fits = sum(len(message.text) for message in request.messages) < 4000
    return request.messages[-1].text if fits else ContextWindowOverflowError()


@pytest.fixture
def now(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("loopl_actors.models.fallback.monotonic", lambda: now[0])
    return now


def named(name, script, **options):
    model = ScriptedModel(script, **options)
    model.name = name
    return model


def told(seen):
    """What a client hears of the replies."""
    kinds = events.Text, events.Discarded, events.ModelFallback, events.Throttle
    words = (getattr(e, "delta", type(e).__name__) for e in seen if isinstance(e, kinds))
    return list(words)


@pytest.mark.parametrize("error", [DOWN, ModelThrottledError("gone"), ModelCrashedError("gone")])
def test_it_moves_on_at_once_and_discards_what_was_streamed(error):
    ran = []

    def pay():
        ran.append(1)

    first = named("a", [ToolUse("pay"), ["Half", ToolUse("pay"), error]])
    with Agent(FallbackModel(first, named("b", ["Paid."])), tools=[pay]) as agent:
        seen = list(agent.stream("go"))
    assert told(seen) == ["Half", "Discarded", "ModelFallback", "Paid."]
    (moved,) = (event for event in seen if isinstance(event, events.ModelFallback))
    assert (moved.name, moved.cause) == ("b", "a: gone")
    assert events.decode(events.encode(moved)) == moved
    assert (ran, seen[-1].result.messages[-1]) == ([1], Message("assistant", "Paid."))


@over(*WIRES)
def test_a_connection_that_drops_in_a_reply(wire, api):
    api.replies.append([*wire.say("Wr", "ong")[:3], DROP])
    with Agent(FallbackModel(wire.model(api), ScriptedModel(["Right"]))) as agent:
        assert told(agent.stream("go"))[-3:] == ["Discarded", "ModelFallback", "Right"]


@pytest.mark.parametrize(
    ("cooldown", "error", "then"),
    [
        (3600, DOWN, ["ModelFallback", "b"]),
        (0, DOWN, ["a"]),
        (0, ModelThrottledError(retry_after=3600), ["ModelFallback", "b"]),
    ],
)
def test_the_first_is_tried_again_later(cooldown, error, then):
    model = FallbackModel(ScriptedModel([error, "a"]), ScriptedModel(["b", "b"]), cooldown=cooldown)
    with Agent(model) as agent:
        assert [told(agent.stream("go")) for _ in range(2)] == [["ModelFallback", "b"], then]


def test_one_request_finds_out_whether_the_first_is_back(hang, now):
    def slowly():
        hang()
        yield "a"

    model = FallbackModel(ScriptedModel([DOWN, slowly(), "a"]), ScriptedModel(lambda _: "b"))
    with Agent(model) as agent:
        agent("go")
        now[0] = 61
        probe = threading.Thread(target=agent, args=["go"], kwargs={"conversation": "probe"})
        probe.start()
        hang.reached()
        assert agent("go").text == "b"
        hang.release()
        probe.join()
        assert agent("go").text == "a"


def test_when_all_fail_the_loop_backs_off_and_each_is_tried_again():
    first, second = named("a", [ModelThrottledError("busy", 7), "ok"]), named("b", [DOWN])
    config = AgentConfig(retry=Retry(initial_delay=0, max_delay=0))
    with Agent(FallbackModel(first, second), config=config) as agent:
        seen = list(agent.stream("go"))
    assert told(seen) == ["ModelFallback", "Throttle", "ok"]
    assert [e.cause for e in seen if isinstance(e, events.Throttle)] == ["a: busy; b: gone"]


def test_what_a_later_model_rejects_waits_for_the_first():
    second = ScriptedModel(lambda _: RequestRejectedError("no tools"))
    with Agent(FallbackModel(ScriptedModel([DOWN, "ok"]), second)) as agent:
        with pytest.raises(EventLoopError, match=r"gone.*no tools"):
            agent("go", run_id="r")
        assert agent("go", run_id="r").text == "ok"


@pytest.mark.parametrize(
    "error", [RequestRejectedError("bad top_p"), ContextWindowOverflowError(), KeyError()]
)
def test_no_other_error_sends_a_request_elsewhere(error):
    second = ScriptedModel(["b"])
    with pytest.raises(type(error)):
        drain(FallbackModel(ScriptedModel([error]), second))
    assert not second.requests


def test_the_window_is_cut_for_a_smaller_model_only_once_that_is_used():
    first = ScriptedModel([*["word " * 500] * 5, DOWN], context_length=100_000)
    model = FallbackModel(first, ScriptedModel(small, context_length=1000))
    with Agent(model) as agent:
        for _ in range(5):
            agent("go")
        assert (model.context_length, len(agent.messages())) == (100_000, 10)
        assert (agent("The task").text, model.context_length) == ("The task", 1000)


def test_an_outage_that_is_over_cuts_no_window(now):
    first = ScriptedModel([DOWN, "a"], context_length=100_000)
    with Agent(FallbackModel(first, ScriptedModel(small, context_length=1000))) as agent:
        agent.replace_messages("long", LONG)
        agent("go")
        now[0] = 61
        agent("go", conversation="long")
    assert len(first.requests[-1].messages) == len(LONG) + 1


def test_a_prompt_that_only_the_first_can_take_waits_for_it():
    first = ScriptedModel([ModelThrottledError(), DOWN, "a"], 100_000)
    model = FallbackModel(first, ScriptedModel(small, context_length=1000))
    with Agent(model, config=AgentConfig(retry=Retry(initial_delay=0, max_delay=0))) as agent:
        with pytest.raises(EventLoopError, match="gone"):
            agent("word " * 1000, run_id="r")
        assert agent("word " * 1000, run_id="r").text == "a"


def test_a_prompt_does_not_wait_for_a_model_that_has_no_more_room():
    model = FallbackModel(ScriptedModel(lambda _: DOWN), ScriptedModel(small))
    with Agent(model) as agent, pytest.raises(ContextWindowOverflowError):
        agent("word " * 1000)


def test_a_later_model_with_room_is_asked_before_the_window_is_cut():
    first, last = ScriptedModel([DOWN], context_length=100_000), ScriptedModel(["c"])
    with Agent(FallbackModel(first, ScriptedModel(small), last)) as agent:
        agent.replace_messages("default", LONG)
        assert agent("go").text == "c"
    assert len(last.requests[0].messages) == len(LONG) + 1


@over(*WIRES)
def test_the_window_is_cut_for_a_server_that_was_never_asked_before(wire, api):
    api.replies += [wire.overflow, wire.say("ok")]
    with Agent(FallbackModel(ScriptedModel([DOWN], 100_000), wire.model(api))) as agent:
        agent.replace_messages("default", LONG)
        assert agent("The task").text == "ok"
    assert len(str(api.bodies[1])) < len(str(api.bodies[0])) and "The task" in str(api.bodies[1])


def test_a_first_model_that_rejects_a_request_is_back(now):
    first = ScriptedModel([DOWN, RequestRejectedError("bad top_p"), "a"])
    with Agent(FallbackModel(first, ScriptedModel(lambda _: "b"))) as agent:
        agent("go")
        now[0] = 61
        with pytest.raises(EventLoopError, match="top_p"):
            agent("go")
        assert agent("go").text == "a"


class Reading(ScriptedModel):
    def prepare(self, request):
        pass


@pytest.mark.parametrize(
    ("kind", "down", "cut"),
    [(Reading, False, True), (Reading, True, False), (ScriptedModel, False, False)],
)
def test_a_window_is_cut_early_only_for_a_first_model_that_reads_ahead(kind, down, cut):
    reply = "word " * 200
    model = FallbackModel(kind([DOWN if down else reply], 1000), Reading([reply], 1000))
    with Agent(model) as agent:
        agent.replace_messages("default", [Message("user", "go"), Message("assistant", reply)])
        agent("go")
        assert (Message("assistant", reply) not in agent.messages()[:-1]) == cut


def test_a_later_model_reads_the_system_prompt_ahead_and_no_conversation():
    later, hints = Reading([]), queue.SimpleQueue()
    later.prepare = hints.put
    with Agent(FallbackModel(ScriptedModel(["Hello."]), later), system_prompt="Be brief.") as agent:
        hint = hints.get(timeout=60)
        agent("Hi")
    assert (hint.system_prompt, hint.messages, hints.empty()) == ("Be brief.", (), True)


def test_a_summary_holds_nothing_of_the_model_that_failed():
    writer = FallbackModel(
        ScriptedModel(lambda _: ["WRONG", DOWN]), ScriptedModel(lambda _: "NOTE")
    )
    config = AgentConfig(conversation_manager=SummarizingConversationManager(writer))
    with Agent(ScriptedModel(lambda _: "word " * 200, 1000), config=config) as agent:
        for _ in range(5):
            agent("go")
        window = str(agent.messages())
    assert "NOTE" in window and "WRONG" not in window


def test_stop_closes_the_stream_of_the_model_in_use(api, hang):
    closed = threading.Event()

    class Plain:
        def stream(self, request):
            try:
                for event in ScriptedModel([["a", ToolUse("f")]]).stream(request):
                    yield event
                    if hasattr(event, "delta"):
                        hang()
            finally:
                closed.set()

    api.replies.append([*OpenAI.say("a", "b")[:3], STALL])
    for second in (OpenAI.model(api), Plain()):
        with Agent(FallbackModel(ScriptedModel([DOWN]), second)) as agent:
            for event in agent.stream("go"):
                if isinstance(event, events.Text):
                    agent.stop()
            assert event.result.reason == "cancelled"
            if isinstance(second, Plain):
                hang.release()
            assert (closed if isinstance(second, Plain) else api.hung_up).wait(30)


def test_every_model_is_opened_told_to_forget_and_closed():
    calls = []

    class Noting(ScriptedModel):
        def open(self):
            calls.append("open")

        def forget(self, conversation, store):
            calls.append(conversation)

        def close(self):
            calls.append("close")
            raise OSError("stuck")

    with Agent(FallbackModel(Noting(["a"]), Noting([]))) as agent:
        agent("go", conversation="secret")
        agent.forget("secret")
    assert calls == ["open", "open", "secret", "secret", "close", "close"]


def test_a_recording_replays_the_fallback_and_the_reply_that_was_kept(tmp_path):
    model = FallbackModel(named("a", [["Half", DOWN]]), named("b", [DOWN]), named("c", ["Whole."]))
    with RecordingAgent(path := tmp_path / "run.yaml", model) as agent:
        agent("go")
    report = replay(path)
    assert report.passed and "Half" not in path.read_text()
    assert [e.fields["name"] for e in report.trace if e.kind == "ModelFallback"] == ["b", "c"]


def test_bad_settings_are_refused_at_once():
    model = ScriptedModel([])
    for models in ([model], [[model, model]], [model, "ollama:m"], [model, ScriptedModel]):
        with pytest.raises(TypeError, match=r"two or more models|is not a model"):
            FallbackModel(*models)
    with pytest.raises(ValueError, match="cooldown"):
        FallbackModel(model, model, cooldown=-1)


def test_a_stop_closes_an_endless_sync_model_that_is_being_read_ahead(start):
    closed = threading.Event()

    def endless():
        try:
            yield from itertools.repeat("more ")
        finally:
            closed.set()

    agent = start(FallbackModel(ScriptedModel(lambda request: endless()), ScriptedModel([])))
    for event in agent.stream("Go on."):
        if isinstance(event, events.Text):
            agent.stop()
    assert event.result.reason == "cancelled" and closed.wait(PATIENCE_S)
