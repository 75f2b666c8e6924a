"""Stores that earlier releases wrote still open, and their suspended runs go on.

The sample of a format is written once, by `python -m tests.storage.test_format`, and never again.
"""

import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

from loopl_actors import AgentConfig, Budget, Message, Prompt, events
from loopl_actors.storage.sqlite.format import FORMAT
from loopl_actors.storage.sqlite.reader import Reader
from tests.soak.kit import Inbox
from tests.support.hosts import DELEGATED, GATED, office, sent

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


def layout(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        objects = db.execute("SELECT type, name FROM sqlite_master ORDER BY name").fetchall()
        columns = [db.execute(f"PRAGMA {kind}_info({name})").fetchall() for kind, name in objects]
        return db.execute("PRAGMA user_version").fetchone(), objects, columns


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_migrated_store_is_like_a_new_one(store, number):
    shutil.copy(sample(number), store)
    with Reader.open(store) as reader:
        before = {
            c.conversation: reader.history(c.conversation) for c in reader.conversations(1e99)
        }
    office(new := store.with_name("new.db")).shutdown()
    with office(store) as agent:
        assert {name: tuple(agent.history(name)) for name in before} == before and len(before) == 5
        assert agent.status().dormant == 4
        # Old messages are found by their digests, and so are not added again.
        agent.replace_messages("finished", before["finished"][:4])
        assert tuple(agent.history("finished")) == before["finished"]
    assert layout(store) == layout(new)


def test_migration_leaves_no_deleted_text_in_free_pages(store):
    shutil.copy(sample(1), store)
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = OFF")
        db.execute("REPLACE INTO heads VALUES ('approval', ?)", ["LEFTOVER " * 20_000])
        db.execute("DELETE FROM heads WHERE conversation = 'approval'")
    assert b"LEFTOVER" in store.read_bytes()
    with office(store) as agent:
        agent.forget("finished")
    assert b"LEFTOVER" not in store.read_bytes()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, sample(FORMAT).open("xb") as kept:
        write_sample(store := Path(folder, "agent.db"))
        kept.write(store.read_bytes())
