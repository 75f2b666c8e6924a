"""Approvals and sub-agents, apart and together."""

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    Budget,
    Limits,
    Prompt,
    ToolContext,
    ToolUse,
    events,
    sub_agent,
    tool,
)
from loopl_actors.testing import ScriptedModel
from tests.support.helpers import Heard, call_then_echo


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool(needs_approval=lambda arguments, context: arguments["n"] == 1 and context != "admin")
    def send(call: ToolContext, n: int = 1):
        sent.append((n, call.context))
        return "sent"

    return send


def family(*child_calls):
    """The parent delegates, the child makes these calls, and each echoes its results."""

    def script(request):
        calls = child_calls if request.system_prompt else [ToolUse("helper", {"task": "Do it"})]
        return call_then_echo(*calls)(request)

    return ScriptedModel(script)


def helper(*tools, **options):
    return sub_agent("helper", "Helps.", system_prompt="You help.", tools=tools, **options)


@pytest.mark.parametrize("arguments", [{"n": 1}, {"n": "1"}, {}])
def test_the_test_sees_arguments_as_the_tool_would(send, sent, arguments):
    model = ScriptedModel(call_then_echo(ToolUse("send", arguments), ToolUse("send", {"n": 2})))
    heard = Heard()
    with Agent(model, tools=[send]) as agent:
        agent.supervisor.tell(Prompt("Send", reply_to=heard))
        either = events.ApprovalNeeded | events.ToolFinished  # The two calls go on side by side.
        both = {type(event): event for event in (heard.until(either), heard.until(either))}
        asked = both[events.ApprovalNeeded]
        assert sent == [(2, None)] and agent.approvals() == [asked]
        assert agent.decide(asked.approval_id, False, "Not today.") == "applied"
        assert heard.until().result.text == "Not run: it was denied. Not today. | sent"
        assert agent.decide(asked.approval_id, True) == "expired"
        assert agent.decide("made-up", True) == "unknown"
        assert agent("Send", context="admin").text == "sent | sent"


@pytest.mark.parametrize("allow", [True, False])
@pytest.mark.parametrize("restart", [False, True])
def test_a_childs_call_waits_for_the_parents_listener(send, sent, allow, restart, tmp_path):
    def start():
        return Agent(family(ToolUse("send")), tools=[helper(send)], store=tmp_path / "agent.db")

    heard, agent = Heard(), start()
    agent.supervisor.tell(Prompt("Go", reply_to=heard, run_id="top", context="guest"))
    asked = heard.until(events.ApprovalNeeded)
    assert asked.parent == events.RunRef("default", "top") and not sent
    if restart:
        agent.shutdown()
        agent = start()
    with agent:
        assert agent.approvals() == [asked]
        assert agent.decide(asked.approval_id, allow) == "applied"
        result = agent.resume()[0] if restart else heard.until().result
        assert (result.run_id, result.metrics.tool_calls) == ("top", 1 + allow)
        assert len(agent.conversations()) == 2
        agent.forget("default")
        assert agent.conversations() == []
    assert sent == [(1, "guest")] * allow
    assert result.text == ("sent" if allow else "Not run: it was denied.")


@pytest.mark.parametrize("restart", [False, True])
def test_stopping_the_parent_stops_the_child(send, sent, restart, tmp_path):
    def start():
        return Agent(family(ToolUse("send")), tools=[helper(send)], store=tmp_path / "agent.db")

    heard, everything, agent = Heard(), Heard(), start()
    agent.supervisor.tell(Prompt("Go", reply_to=heard))
    asked = heard.until(events.ApprovalNeeded)
    if restart:
        agent.shutdown()
        agent = start()
    with agent:
        agent.subscribe(everything)
        agent.stop()
        assert [everything.until().result.reason for _ in "ab"] == ["cancelled"] * 2
        assert agent.decide(asked.approval_id, True) == "expired"
        assert agent.resume() == [] and not sent


def test_a_child_never_gets_a_tool_that_its_parent_was_denied(send, sent):
    with Agent(family(ToolUse("send", {"n": 2})), tools=[send, helper(send)]) as agent:
        assert "no tool named 'send'" in agent("Go", tools=["helper"]).text
        assert not sent and agent("Go").text == "sent"


def test_the_parents_budget_binds_the_child_and_a_halt_is_an_error(send, sent):
    calls = [ToolUse("send", {"n": n}) for n in (2, 3, 4)]
    with Agent(family(*calls), tools=[helper(send)]) as agent:
        result = agent("Go", budget=Budget(max_tool_calls=3))
    (reported,) = result.messages[-1].tool_results
    assert (result.reason, len(sent), reported.status) == ("budget", 2, "error")
    assert reported.content.startswith("The sub-agent halted (budget)")


def test_depth_is_limited():
    model = family(ToolUse("helper", {"task": "Deeper"}))
    config = AgentConfig(limits=Limits(max_agent_depth=2))
    with Agent(model, tools=[helper(helper(helper()))], config=config) as agent:
        assert "may nest 2 deep" in agent("Go").text
        assert len(agent.conversations()) == 3


def test_nobody_is_asked_about_a_call_that_could_not_run():
    gated = tool(lambda: "ran", name="gated", needs_approval=True)
    with Agent(ScriptedModel(call_then_echo(ToolUse("gated", {"x": 1}))), tools=[gated]) as agent:
        assert "Bad arguments" in agent("Go").text
    with Agent(ScriptedModel(call_then_echo(ToolUse("gated"))), tools=[gated]) as agent:
        assert agent("Go", budget=Budget(max_tool_calls=0)).reason == "budget"
