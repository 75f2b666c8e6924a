"""With no file, a run's writes wait. Nobody who reads or resumes can tell."""

import threading

import pytest

from loopl_actors import Agent, EventLoopError, ToolUse, tool
from loopl_actors.cycle import table
from loopl_actors.cycle.inputs import ToolDone
from loopl_actors.testing import ScriptedModel
from tests.core.helpers import results


@pytest.mark.parametrize("cycles", [3, 400])
def test_a_read_in_the_middle_of_a_run_sees_every_message(cycles):
    seen = []

    def look(n: int) -> None:
        if n == cycles - 1:
            seen.append(len(agent.history()))
        elif n == cycles - 2:
            seen.append(agent.conversations()[0].messages)

    script = [*(ToolUse("look", {"n": n}) for n in range(cycles)), "Done."]
    with Agent(ScriptedModel(script, 10**6), tools=[look]) as agent:
        assert list(agent("Go").messages) == agent.history()
    assert seen == [2 * cycles - 2, 2 * cycles]


def test_a_fault_of_ours_loses_no_message_and_repeats_no_call(monkeypatch):
    ran, broken = [], threading.Event()

    @tool
    def act(n: int) -> None:
        ran.append(n)

    def step(conversation, message, now):
        if isinstance(message, ToolDone) and len(ran) == 2 and not broken.is_set():
            broken.set()
            raise KeyError("a bug")
        return table.step(conversation, message, now)

    monkeypatch.setattr("loopl_actors.actors.session.step", step)
    script = [ToolUse("act", {"n": 1}), ToolUse("act", {"n": 2}), "Done."]
    with Agent(ScriptedModel(script), tools=[act]) as agent:
        with pytest.raises(EventLoopError):
            agent("Go")
        assert [result.text for result in agent.resume()] == ["Done."]
        assert [result.status for result in results(agent.history())] == ["success", "error"]
    assert ran == [1, 2]
