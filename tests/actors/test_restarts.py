"""What a daemon finds after it was killed, and what it can do about it."""

import pytest

from loopl_actors import Prompt, ToolUse, events, sub_agent, tool
from loopl_actors.protocol.content import history_fault
from loopl_actors.testing import ScriptedModel, VirtualClock
from tests.soak.kit import first_result, until
from tests.support.hosts import DELEGATED, GATED, office, sent


def killed_after_a_line(process):
    line = process.stdout.readline()
    process.kill()
    process.wait()
    return line


@pytest.mark.parametrize("text", [GATED, DELEGATED], ids=["own call", "sub-agent's call"])
@pytest.mark.parametrize("decided_first", [False, True], ids=["resume first", "decide first"])
@pytest.mark.parametrize("allow", [True, False], ids=["allowed", "denied"])
def test_a_pending_approval_survives_a_kill(host, store, text, decided_first, allow):
    approval_id, deadline = killed_after_a_line(host("wait_for_approval", store, text)).split()
    with office(store) as agent:
        (pending,) = agent.approvals()
        assert (pending.approval_id, pending.deadline) == (approval_id, float(deadline))
        if not decided_first:
            agent.resume(wait=False)
            until(lambda: set(agent.status().states) == {"RunningTools"})
        assert sent(store) == []
        assert agent.decide(approval_id, allow, "Not today.") == "applied"
        agent.resume(wait=False)
        result = until(lambda: agent.runs("default")[0].result)
        assert result.text == ("sent" if allow else "Not run: it was denied. Not today.")
    with office(store) as agent:
        assert agent.decide(approval_id, True) == "expired"
        assert agent.resume() == agent.approvals() == []
    assert sent(store) == ["once"] * allow


@pytest.mark.parametrize("text", ["something else", ""], ids=["superseded", "stopped"])
def test_a_kill_between_a_parents_end_and_its_childs_leaves_no_orphan(host, store, text):
    approval_id, _ = killed_after_a_line(host("wait_for_approval", store, DELEGATED)).split()
    host("die_after_one_commit", store, text).wait()
    with office(store) as agent:
        agent.resume()
        until(lambda: not agent.status().states)
        assert agent.approvals() == [] and agent.decide(approval_id, True) == "expired"
        assert {run.state for run in agent.runs()} == {"finished"}
    assert sent(store) == []


def test_an_approval_whose_deadline_passed_while_down_is_a_denial(start, store, inbox):
    calls = []
    gated = tool(name="gated", needs_approval=True)(lambda: calls.append(1))
    with start(store=store, tools=[gated], clock=VirtualClock()) as agent:
        agent.supervisor.tell(Prompt("call gated", reply_to=inbox))
        asked = inbox.take(events.ApprovalNeeded)
    agent = start(store=store, tools=[gated], clock=VirtualClock(asked.deadline + 1))
    assert agent.approvals() == []
    assert agent.decide(asked.approval_id, True) == "expired"
    agent.resume()
    assert "Nobody approved it in time" in agent.history()[-1].text and not calls


@pytest.mark.parametrize("resumed", [True, False], ids=["resumed", "superseded"])
def test_a_call_cut_by_a_kill_gets_one_result_and_is_not_rerun(host, store, resumed):
    assert killed_after_a_line(host("run", store, 'call send_slowly {"note": "once"}')) == "sent\n"
    for _ in range(2):
        with office(store) as agent:
            assert [run.state for run in agent.runs()] == ["suspended"]
            assert agent.status().running == 0 and len(agent.history()) == 2
    for _ in range(2):
        with office(store) as agent:
            agent.resume() if resumed else agent("something else", if_busy="replace")
            history, first = agent.history(), agent.runs()[0].result
    (result,) = (result for message in history for result in message.tool_results)
    assert result.status == "error" and "may or may not have run" in result.content
    assert first.reason == (None if resumed else "superseded")
    assert sent(store) == ["once"] and history_fault(history) is None


def test_an_answer_that_was_missed_can_be_fetched_and_is_not_made_again(host, store):
    assert killed_after_a_line(host("run", store, 'call send {"note": "once"}')) == "sent\n"
    with office(store) as agent:
        (run,) = agent.runs()
        assert (run.state, run.result.text) == ("finished", "sent")
        assert first_result(agent(run.text, run_id=run.run_id)).content == "sent"
    assert sent(store) == ["once"]


def test_a_trimmed_window_keeps_its_task_across_a_restart(start, store):
    def look(page: int) -> str:
        """List a page of files."""
        return "file.txt " * 40

    turns = [*(ToolUse("look", {"page": page}) for page in range(30)), "1200"]
    model = ScriptedModel(turns, context_length=1000)
    with start(model, store=store, tools=[look]) as agent:
        assert agent("count files").text == "1200"
        window, history = agent.messages(), agent.history()
    for request in model.requests:
        assert request.messages[0].text == "count files" and not history_fault(request.messages)
        assert sum(len(r.content) for m in request.messages for r in m.tool_results) < 3000
    agent = start(store=store)
    assert (agent.messages(), agent.history()) == (window, history)
    assert len(window) < len(history) == 62


def test_conversations_are_listed_by_idle_time(start, store):
    with start(store=store) as agent:
        for name in ("a", "b", "a"):
            agent("hello", conversation=name)
    agent = start(store=store)
    listed = [(info.conversation, info.messages) for info in agent.conversations()]
    assert listed == [("b", 2), ("a", 4)] and agent.conversations(idle_for=3600) == []


def test_200_parents_that_wait_on_a_child_all_finish(start, store, inbox, stuck, hang):
    helper = sub_agent("helper", "Help.", tools=[stuck])
    agent = start(store=store, tools=[helper])
    for number in range(200):
        agent.supervisor.tell(Prompt('call helper {"task": "call stuck"}', f"p{number}", inbox))
    until(lambda: agent.status().states == {"RunningTools": 400})
    hang.release()
    assert [inbox.result().text for _ in range(200)] == ["released"] * 200
