"""Whatever is done to the files of a live store, what was acknowledged is found again."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
import threading

import pytest

from loopl_actors import (
    Decide,
    EventLoopError,
    GetApprovals,
    GetMessages,
    Prompt,
    StoreError,
    ToolContext,
    events,
    sub_agent,
)
from loopl_actors.protocol import queries
from loopl_actors.storage import read_store
from loopl_actors.storage.sqlite.store import SQLiteStore
from tests.soak import meddling
from tests.soak.kit import PATIENCE_S, Inbox, until_parked
from tests.soak.senders import DELETIONS
from tests.support.hosts import GATED, office, sent


def texts_after_a_kill(store):
    return [run.text for run in read_store(meddling.as_after_a_kill(store), queries.FindRuns())]


def test_a_tool_that_reads_the_files_and_a_backup_lose_nothing(start, store, caplog):
    def search() -> None:
        meddling.read_files(store.parent)

    agent = start(store=store, tools=[search])
    agent("call search")
    meddling.back_up(store)
    agent("after")
    assert texts_after_a_kill(store) == ["call search", "after"]
    assert "store_files_deleted" not in caplog.text


@pytest.mark.parametrize("fate", ["read", "deleted"])
def test_a_second_writer_is_refused_whatever_became_of_the_lock_file(start, host, store, fate):
    first = start(store=store)
    meddling.read_files(store.parent) if fate == "read" else meddling.delete(store, "-lock")
    second = host("run", store, "hello", stderr=subprocess.PIPE)
    assert "a store has one writer" in second.stderr.read()
    with pytest.raises(StoreError, match="one writer"):
        start(store=store)
    assert first("hello").text == "hello"


def test_a_forked_child_does_not_keep_the_lock_of_a_parent_that_died(start, store):
    program = """import os, sys
from loopl_actors.storage import open_store
store = open_store(sys.argv[1])
if os.fork() == 0:
    print(flush=True)
    sys.stdin.read()
os._exit(0)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, store], **pipes) as parent:
        parent.stdout.readline()
        parent.wait()
        assert start(store=store)("hello").text == "hello"


@pytest.mark.parametrize("suffixes", DELETIONS, ids="|".join)
@pytest.mark.parametrize("then", ["a prompt", "shutdown"])
def test_deleted_files_are_written_again(start, store, suffixes, then):
    agent = start(store=store)
    agent("before")
    meddling.delete(store, *suffixes)
    agent("after") if then == "a prompt" else agent.shutdown()
    assert texts_after_a_kill(store) == ["before", "after"][: 1 + (then == "a prompt")]


def test_a_store_whose_folder_is_gone_acknowledges_nothing(start, tmp_path):
    agent = start(store=tmp_path / "data" / "agent.db")
    # It is moved first, or the daemon could make its socket again as the folder is emptied.
    shutil.rmtree((tmp_path / "data").rename(tmp_path / "trash"))
    with pytest.raises(EventLoopError) as raised:
        agent("hello")
    assert raised.value.result.reason == "store_error" and not raised.value.result.final


@pytest.mark.parametrize("put", [shutil.move, shutil.copy], ids=["moved over", "copied over"])
def test_a_store_that_is_replaced_stops_the_writing_and_the_new_file_stays_whole(start, store, put):
    agent = start(store=store)
    agent("backed up")
    backup = meddling.back_up(store)
    agent("later")
    put(backup, store)
    with pytest.raises(EventLoopError, match="was replaced while in use"):
        agent("refused")
    assert "was replaced" in agent.status().store_error
    agent.shutdown()
    assert [run.text for run in start(store=store).runs()] == ["backed up"]
    if put is shutil.move:
        (rescued,) = store.parent.glob("agent.db-replaced-*")
        assert [run.text for run in start(store=rescued).runs()] == ["backed up", "later"]


def upkeep(store, statement):
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute(statement).fetchall()


@pytest.mark.parametrize("source", ["cp", "VACUUM INTO", "another store", "a restored backup"])
def test_a_file_of_the_same_size_and_tables_is_noticed_when_copied_over(start, store, source):
    other = store.with_name("other.db")
    with start(store=other if source == "another store" else store) as agent:
        agent("first")
    if source == "cp":
        shutil.copy(store, other)
    elif source == "VACUUM INTO":
        upkeep(store, f"VACUUM INTO '{other}'")
    elif source == "a restored backup":
        shutil.copy(other := meddling.back_up(store), store)
    agent = start(store=store)
    agent("later")
    if source == "cp":  # Until a checkpoint, the copy has the very bytes of the store.
        upkeep(store, "PRAGMA wal_checkpoint(TRUNCATE)")
        agent("latest")
    shutil.copy(other, store)
    with pytest.raises(EventLoopError, match="was replaced while in use"):
        agent("refused")
    agent.shutdown()
    assert [run.text for run in start(store=store).runs()] == ["first"]


def test_upkeep_in_several_parts_is_not_taken_for_a_replacement(start, store):
    agent = start(store=store)
    for text in ("first", "second"):
        for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)", "VACUUM"):
            upkeep(store, statement)
        assert agent(text).text == text


def test_upkeep_by_another_program_is_not_taken_for_a_replacement(start, store):
    agent = start(store=store)
    agent("word " * 1000, conversation="gone")
    agent.forget("gone")
    for statement in ("VACUUM", "ANALYZE", "PRAGMA wal_checkpoint(TRUNCATE)"):
        upkeep(store, statement)
        assert agent(statement).text == statement


NEXT_REVISION = "UPDATE conversations SET revision = revision + 1"


def test_a_conflict_fails_its_run_before_its_tool_and_no_other(store, inbox):
    class Meddler:
        """Writes from the supervisor's thread, so before the commit that would park the run."""

        def tell(self, event):
            if isinstance(event, events.ApprovalNeeded):
                upkeep(store, NEXT_REVISION)
            inbox.tell(event)

    with office(store) as agent:
        agent.supervisor.tell(Prompt(GATED, reply_to=Meddler()))
        asked = inbox.take(events.ApprovalNeeded)
        with pytest.raises(StoreError, match="another program changed"):
            agent.decide(asked.approval_id, True)
        assert inbox.result().reason == "store_error" and sent(store) == []
        assert agent("hello", conversation="other").text == "hello"


@pytest.mark.parametrize("allow", [True, False])
def test_a_parked_run_that_another_program_has_changed_is_suspended(store, inbox, allow):
    with office(store) as agent:
        agent.supervisor.tell(Prompt(GATED, reply_to=inbox))
        asked = inbox.take(events.ApprovalNeeded)
        until_parked(agent)
        upkeep(store, NEXT_REVISION)
        upkeep(store, "DELETE FROM parked")  # As the commit of another supervisor does.
        assert agent.decide(asked.approval_id, allow) == "applied"
        result = inbox.result()
        assert result.reason == "store_error" and "another program changed" in result.summary
        assert [run.state for run in agent.runs()] == ["suspended"] and sent(store) == []
        assert agent.resume()[0].outcome == "answered" and sent(store) == ["once"] * allow


@pytest.mark.parametrize("allow", [True, False])
def test_a_parked_run_goes_on_from_a_new_revision_that_left_it_whole(store, inbox, allow):
    with office(store) as agent:
        agent.supervisor.tell(Prompt(GATED, reply_to=inbox))
        asked = inbox.take(events.ApprovalNeeded)
        until_parked(agent)
        upkeep(store, NEXT_REVISION)
        assert agent.decide(asked.approval_id, allow) == "applied"
        assert inbox.result().outcome == "answered" and sent(store) == ["once"] * allow


@pytest.mark.parametrize(
    "ahead", [GetApprovals(), Decide("unknown", True), GetMessages("slow"), Prompt("next", "slow")]
)
@pytest.mark.parametrize("text", ["call wait", 'call helper {"task": "call wait"}'])
def test_stop_cuts_a_tool_short_behind_a_command_that_waits_for_the_store(
    start, store, inbox, ahead, text
):
    started, cancelled = threading.Event(), threading.Event()

    def wait(call: ToolContext) -> None:
        started.set()
        call.cancelled.wait(PATIENCE_S)
        cancelled.set()

    agent = start(store=store, tools=[wait, sub_agent("helper", "Help.", tools=[wait])])
    agent.supervisor.tell(Prompt(text, "slow", inbox))
    started.wait(PATIENCE_S)
    with meddling.locked(store):
        agent.supervisor.tell(Prompt("blocked", "other", blocked := Inbox()))
        while not agent.status().running > 1 + ("helper" in text):
            pass
        agent.supervisor.tell(ahead)
        agent.stop("slow")
        assert cancelled.wait(PATIENCE_S) and not blocked.seen
    assert inbox.result().reason == "cancelled" and blocked.result().text == "blocked"


def test_a_long_query_holds_up_no_run(start, store, hang, inbox, monkeypatch):
    agent = start(store=store)
    monkeypatch.setattr(SQLiteStore, "read_concurrently", lambda store, query: hang() or ())
    agent.supervisor.tell(GetApprovals(inbox))
    hang.reached()
    assert agent("hello").text == "hello" and not inbox.seen
    hang.release()
    assert inbox.take().approvals == ()


def test_memory_as_a_name_makes_no_file_and_a_url_is_refused(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert start(store=":memory:")("hello").text == "hello"
    for url in ("sqlite:///agent.db", "file::memory:?cache=shared"):
        with pytest.raises(StoreError, match="not a URL"):
            start(store=url)
    assert not list(tmp_path.iterdir())
