"""Spans, as OpenTelemetry's SDK exports them."""

import contextlib
import json
import sqlite3
import threading

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.trace import SpanKind, StatusCode

from loopl_actors import (
    Agent,
    AgentConfig,
    EventLoopError,
    ModelThrottledError,
    Retry,
    ToolUse,
    Usage,
    events,
    memory,
    sub_agent,
    tool,
)
from loopl_actors.testing import ScriptedModel
from loopl_actors.tracing import trace
from tests.support.mock_api import OpenAI


class Spans(SpanProcessor):
    def __init__(self):
        self.started, self.ended = [], []
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.tracer = self.provider.get_tracer("test")

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def on_end(self, span):
        self.ended.append(span)

    def tree(self, parent=None):
        """Each span in order of its start: its name, then any error, then any children."""
        assert len(self.ended) == len(self.started)
        nodes = []
        for span in self.started:
            if (span.parent and span.parent.span_id) == parent:
                error = span.attributes.get("error.type")
                assert (span.status.status_code is StatusCode.ERROR) == bool(error)
                nodes.append(f"{span.name}: {error}" if error else span.name)
                nodes += filter(None, [self.tree(span.context.span_id)])
        return nodes

    @contextlib.contextmanager
    def agent(self, model, content=False, **options):
        with Agent(model, **options) as agent:
            trace(agent, model, tracer_provider=self.provider, content=content)
            yield agent


@pytest.fixture
def spans():
    return Spans()


@tool
def shout(text: str) -> str:
    """Louder."""
    return text.upper()


def test_a_run_is_a_child_of_the_callers_span_and_follows_the_conventions(spans, api):
    api.replies += [OpenAI.call("shout", {"text": "secret"}), OpenAI.say("secret")]
    with (
        spans.agent(OpenAI.model(api), tools=[shout]) as agent,
        spans.tracer.start_as_current_span("request"),
    ):
        (use,) = agent("secret", conversation="ops").messages[1].tool_uses
    assert spans.tree() == ["request", ["invoke_agent", ["chat m", "execute_tool shout", "chat m"]]]
    _, run, chat, call, _ = spans.started
    assert chat.kind is SpanKind.CLIENT
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.conversation.id": "ops",
        "gen_ai.response.finish_reasons": ("tool_use",),
        "gen_ai.usage.input_tokens": 30,
        "gen_ai.usage.cache_read.input_tokens": 20,
        "gen_ai.usage.output_tokens": 5,
    }
    assert call.attributes["gen_ai.tool.call.id"] == use.id
    assert run.attributes["gen_ai.usage.input_tokens"] == 60
    assert "secret" not in "".join(span.to_json() for span in spans.ended).lower()


def test_content_is_recorded_on_request(spans):
    model = ScriptedModel([ToolUse("shout", {"text": "hi"}), ["done", Usage(3, 1)]])
    with spans.agent(model, content=True, tools=[shout]) as agent:
        agent("go")
    run, _, call, _ = (span.attributes for span in spans.started)
    assert json.loads(run["gen_ai.input.messages"])[0]["parts"][0]["content"] == "go"
    assert json.loads(run["gen_ai.output.messages"])[0]["parts"][0]["content"] == "done"
    assert call["gen_ai.tool.call.arguments"] == '{"text":"hi"}'
    assert call["gen_ai.tool.call.result"] == "HI"


def test_what_a_tool_or_a_sub_agent_does_lies_under_its_call(spans):
    async def fetch() -> None:
        spans.tracer.start_span("GET").end()

    helper = sub_agent("helper", "Helps.", tools=[fetch])
    model = ScriptedModel([ToolUse("helper", {"task": "go"}), ToolUse("fetch"), "done", "done"])
    with spans.agent(model, tools=[helper]) as agent:
        agent("go")
    child = ["invoke_agent", ["chat", "execute_tool fetch", ["GET"], "chat"]]
    assert spans.tree() == ["invoke_agent", ["chat", "execute_tool helper", child, "chat"]]


def test_each_failure_is_named_without_its_text(spans):
    script = [ModelThrottledError("secret"), ToolUse("secret"), ValueError("secret")]
    config = AgentConfig(retry=Retry(initial_delay=0))
    with spans.agent(ScriptedModel(script), config=config) as agent, pytest.raises(EventLoopError):
        agent("go")
    assert spans.tree() == [
        "invoke_agent: model_error",
        ["chat: throttled", "chat", "execute_tool unknown: tool_error", "chat: model_error"],
    ]
    assert "secret" not in "".join(span.to_json() for span in spans.ended)


def test_shutdown_ends_the_spans_and_a_resumed_run_has_new_ones(spans, tmp_path):
    options = {"tools": [tool(shout.handler, needs_approval=True)], "store": tmp_path / "db"}
    with spans.agent(ScriptedModel([ToolUse("shout", {"text": ""})]), **options) as agent:
        for event in agent.stream("go"):
            if isinstance(event, events.ApprovalNeeded):
                approval = event.approval_id
                agent.shutdown()
    with spans.agent(ScriptedModel(["done"]), **options) as agent:
        agent.decide(approval, True)
        agent.resume()
    assert spans.tree() == [
        "invoke_agent",
        ["chat", f"execute_tool shout: {event.result.reason}"],
        "invoke_agent",
        ["execute_tool shout", "chat"],
    ]


def test_a_store_failure_ends_the_spans(spans, tmp_path):
    def sabotage() -> None:
        with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
            database.execute("ALTER TABLE messages RENAME TO gone")

    model = ScriptedModel([ToolUse("sabotage"), "done"])
    with (
        spans.agent(model, tools=[sabotage], store=tmp_path / "db") as agent,
        pytest.raises(EventLoopError) as raised,
    ):
        agent("go")
    assert spans.tree()[0] == f"invoke_agent: {raised.value.result.reason}"


def test_runs_at_once_keep_their_own_parents(spans):
    together = threading.Barrier(8)

    def script(request):
        together.wait(30)
        return "done"

    def ask(name):
        with spans.tracer.start_as_current_span(name):
            agent("go", conversation=name)

    with spans.agent(ScriptedModel(script)) as agent:
        askers = [threading.Thread(target=ask, args=[str(n)]) for n in range(8)]
        for asker in askers:
            asker.start()
        for asker in askers:
            asker.join()
    names = {span.context.span_id: span.name for span in spans.ended}
    runs = [span for span in spans.ended if span.name == "invoke_agent"]
    assert len(runs) == 8
    assert all(names[r.parent.span_id] == r.attributes["gen_ai.conversation.id"] for r in runs)


def test_a_broken_processor_fails_no_run(spans):
    spans.on_start = lambda *args, **kwargs: 1 / 0
    with spans.agent(ScriptedModel(["done"])) as agent:
        assert agent("go").text == "done"


def test_tracing_does_not_turn_offers_off():
    model = ScriptedModel([ToolUse("keep_note", {"text": "The code is 4821."}), "Kept.", "4821"])
    with Spans().agent(model, tools=memory("ana")) as agent:
        agent("Keep it.", conversation="first")
        assert agent("What is the code?").messages[1].is_offer
