"""Stores that earlier releases wrote still open, and their suspended runs go on.

The sample of a format is written once, by `python -m tests.daemon.test_format`, and never again.
"""

import shutil
import tempfile
from pathlib import Path

import pytest

from loopl_actors import AgentConfig, Budget, Message, Prompt, events
from loopl_actors.storage.file import FORMAT
from tests.daemon.hosts import DELEGATED, GATED, office, sent
from tests.soak.kit import Inbox

CENTURY_S = 100 * 365 * 86400


def sample(number):
    return Path(__file__).with_name(f"format-{number}.db")


def write_sample(store):
    inbox = Inbox()
    with office(store, config=AgentConfig(approval_timeout=CENTURY_S)) as agent:
        agent('call send {"note": "old"}', conversation="finished", context={"user": "ops"})
        agent.replace_messages("finished", [Message("user", "A summary.")])
        agent("[1, 2]", conversation="finished", run_id="typed", output=list[int])
        for name, text, sign in [
            ("open call", 'call send_slowly {"note": "cut"}', events.ToolStarted),
            ("open call", "queued", events.Accepted),
            ("approval", GATED, events.ApprovalNeeded),
            ("sub-agent", DELEGATED, events.ApprovalNeeded),
        ]:
            agent.supervisor.tell(Prompt(text, name, inbox, budget=Budget(max_iterations=5)))
            inbox.take(sign)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_kept_store_opens_and_resumes(store, number):
    shutil.copy(sample(number), store)
    with office(store) as agent:
        first, typed = agent.runs("finished")
        assert (first.context, first.result.text) == ({"user": "ops"}, "sent")
        assert typed.result.output == [1, 2] and len(agent.history("finished")) == 7
        assert [m.text for m in agent.messages("finished")] == ["A summary.", "[1, 2]", "[1, 2]"]
        assert [run.state for run in agent.runs()] == ["finished"] * 2 + ["suspended"] * 5

        own, delegated = agent.approvals()
        assert agent.decide(own.approval_id, False) == "applied"
        assert agent.decide(delegated.approval_id, True) == "applied"
        cut, *others = (result.text for result in agent.resume())
    assert "may or may not have run" in cut and sent(store) == ["once"]
    assert others == ["queued", "Not run: it was denied.", "sent"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, sample(FORMAT).open("xb") as kept:
        write_sample(store := Path(folder, "agent.db"))
        kept.write(store.read_bytes())
