"""Stores that earlier releases wrote still open, and their suspended runs go on.

The sample of a format is written once, by `python -m tests.storage.test_format`, and never again.
The newest format gets its sample when it is released.
"""

import contextlib
import json
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

from loopl_actors import AgentConfig, Budget, Message, Prompt, StoreError, events
from loopl_actors.protocol import queries
from loopl_actors.storage import open_store, read_store
from loopl_actors.storage.sqlite import file, format
from loopl_actors.storage.sqlite.format import FORMAT
from tests.soak import meddling
from tests.soak.kit import Inbox
from tests.storage import full_sample
from tests.support import postgres
from tests.support.hosts import DELEGATED, GATED, office, sent

CENTURY_S = 100 * 365 * 86400


def sample(number):
    return Path(__file__).with_name(f"format-{number}.db")


SAMPLES = [n for n in range(1, FORMAT + 1) if n < FORMAT or sample(n).exists()]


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


@pytest.mark.parametrize("number", SAMPLES)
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


@pytest.mark.parametrize("number", full_sample.formats(3))
def test_all_that_a_file_holds_is_kept(store, number):
    full_sample.check(shutil.copy(full_sample.sample(number), store))


@pytest.mark.parametrize("number", full_sample.formats(4, ".sql"))
def test_all_that_postgres_holds_is_kept_and_laid_out_like_a_new_store(
    postgres_server, postgres_url, number
):
    postgres.execute(postgres_url, full_sample.sample(number, ".sql").read_text("utf-8"))
    full_sample.check(postgres_url)
    open_store(new := postgres_server.new_database()).close()
    assert postgres.dump(postgres_url, "--schema-only") == postgres.dump(new, "--schema-only")
    postgres_server.drop_database(new)


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("context", [{"user": ["ana"]}, "ana", True, 2**64 - 1, 0.1 + 0.2])
def test_an_old_approval_gets_the_context_of_its_prompt(store, number, context):
    shutil.copy(sample(number), store)
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        change = f"json_set(task, '$.context', json('{json.dumps(context)}'))"
        db.execute(f"UPDATE runs SET task = {change} WHERE conversation = 'approval'")
    with office(store) as agent:
        assert repr([each.context for each in agent.approvals()]) == repr([context, None])


def layout(path):
    """Tables by their columns and keys, since their text depends on how they came to be."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        query = "SELECT name, iif(type = 'table', '', sql) FROM sqlite_master"
        parts = ("table_xinfo", "index_xinfo", "foreign_key_list")
        return db.execute("PRAGMA user_version").fetchone(), {
            name: [text, *(db.execute(f"PRAGMA {part}({name})").fetchall() for part in parts)]
            for name, text in db.execute(query).fetchall()
        }


def contents(path):
    """Opens the store as its writer, and so migrates it."""
    with contextlib.closing(open_store(path)) as opened:
        assert opened.db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return list(opened.db.iterdump())


@pytest.mark.parametrize("number", SAMPLES)
def test_a_migrated_store_is_like_a_new_one(store, number):
    shutil.copy(sample(number), store)
    names = [info.conversation for info in read_store(store, queries.FindConversations())]
    before = {name: read_store(store, queries.ReadHistory(name)) for name in names}
    office(new := store.with_name("new.db")).shutdown()
    with office(store) as agent:
        assert {name: tuple(agent.history(name)) for name in before} == before and len(before) == 5
        assert agent.status().dormant == 4
        # Old messages are found by their digests, and so are not added again.
        agent.replace_messages("finished", before["finished"][:4])
        assert tuple(agent.history("finished")) == before["finished"]
    assert layout(store) == layout(new)


def test_migration_makes_a_conversation_as_new_as_its_sub_agents(store):
    shutil.copy(sample(1), store)
    with contextlib.closing(sqlite3.connect(store)) as db, db:
        db.execute("UPDATE conversations SET updated = iif(parent IS NULL, 1, 2)")
    open_store(store).close()
    old = read_store(store, queries.FindConversations(1))
    assert [info.conversation for info in old] == ["approval", "finished", "open call"]


@pytest.fixture
def next_format(monkeypatch):
    """One more format, of two scripts and a step, that is too large for SQLite's cache."""

    def fill(db):
        db.execute("PRAGMA cache_size = 1")
        db.execute("INSERT INTO copies SELECT printf('%.9999c', '.') || message FROM messages")
        db.execute("UPDATE runs SET copied = 1")

    scripts = ["CREATE TABLE copies (text TEXT); -- A comment.", "ALTER TABLE runs ADD copied INT;"]
    monkeypatch.setattr(format, "FORMAT", number := FORMAT + 1)
    monkeypatch.setattr(format, "SCRIPTS", format.SCRIPTS + [(number, each) for each in scripts])
    monkeypatch.setattr(format, "PYTHON_STEPS", [*format.PYTHON_STEPS, (number, fill)])


@pytest.mark.parametrize("number", SAMPLES)
def test_a_kill_at_any_statement_of_a_migration_loses_nothing(
    store, monkeypatch, next_format, number
):
    killed, migrate = [], format.migrate

    def kill(statement):
        copy = meddling.as_after_a_kill(store)
        killed.append(store.with_name(f"{len(killed)}.db"))
        for suffix in ("", "-wal"):
            with contextlib.suppress(FileNotFoundError):
                shutil.move(f"{copy}{suffix}", f"{killed[-1]}{suffix}")

    def watched(db):
        db.set_trace_callback(kill)
        migrate(db).set_trace_callback(None)

    shutil.copy(sample(number), store)
    with monkeypatch.context() as patch:
        patch.setattr(file, "migrate", watched)
        whole = contents(store)
    assert len(killed) > 8 and any(line.startswith('INSERT INTO "copies"') for line in whole)
    for copy in killed:
        assert contents(copy) == whole


def test_a_migration_that_fails_leaves_the_format_before(store, next_format):
    shutil.copy(sample(1), store)
    format.PYTHON_STEPS.append((FORMAT + 1, lambda db: db.execute("DELETE FROM no_such_table")))
    with pytest.raises(StoreError, match="no_such_table"):
        open_store(store)
    version, tables = layout(store)
    assert version == (FORMAT,) and "copies" not in tables
    format.PYTHON_STEPS.pop()
    assert contents(store) == contents(shutil.copy(sample(1), store.with_name("again.db")))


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
