"""A StoreActor that dies is replaced by one with a fresh connection, and nothing is lost."""

import sqlite3

import pykka
import pytest

from loopl_actors import StoreError
from loopl_actors.storage import erase, open_store
from loopl_actors.storage.sqlite.store import SQLiteStore
from tests.soak import meddling
from tests.support.lookups import on_disk


def crash_next_read(monkeypatch, first=lambda store: None):
    """Returns a list that gets the connection which the actor had when it died."""
    connections = []

    def crash(store, query):
        monkeypatch.undo()
        connections.append(store.db)
        first(store)
        raise KeyError("a bug")

    monkeypatch.setattr(SQLiteStore, "read", crash)
    return connections


def leave_a_transaction_open(store):
    store.db.execute("BEGIN IMMEDIATE")
    store.db.execute("DELETE FROM conversations")


def test_the_first_actor_keeps_the_connection_that_opened_the_store(start, store, monkeypatch):
    reconnected = []
    monkeypatch.setattr(SQLiteStore, "reconnect", lambda store: reconnected.append(store))
    assert start(store=store)("hello").text == "hello" and not reconnected


@pytest.mark.parametrize("in_file", [True, False])
def test_a_restart_replaces_a_spoilt_connection(start, store, monkeypatch, in_file):
    agent = start(store=store if in_file else None)
    agent("before")
    connections = crash_next_read(monkeypatch, leave_a_transaction_open)
    with pytest.raises(Exception, match="a bug"):
        agent("lost")
    assert agent("after").text == "after" and agent.status().restarts["StoreActor"] == 1
    assert [run.text for run in agent.runs()] == ["before", "after"]
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        connections[0].execute("SELECT 1")


def test_a_restart_keeps_the_hold_on_the_file(start, store, monkeypatch):
    agent = start(store=store)
    crash_next_read(monkeypatch)
    with pytest.raises(Exception, match="a bug"):
        agent("lost")
    agent("after")
    meddling.delete(store, "-lock")
    with pytest.raises(StoreError, match="one writer"):
        open_store(store)
    agent.shutdown()
    assert {path.name for path in store.parent.iterdir()} == {"agent.db", "agent.db-lock"}


def test_files_that_are_deleted_as_it_dies_are_written_again(start, store, monkeypatch):
    def spoil(opened):
        leave_a_transaction_open(opened)
        meddling.delete(store, "", "-wal", "-shm")

    agent = start(store=store)
    agent("before")
    crash_next_read(monkeypatch, spoil)
    with pytest.raises(Exception, match="a bug"):
        agent("lost")
    agent("after")
    agent.shutdown()
    assert [run.text for run in start(store=store).runs()] == ["before", "after"]


def test_an_erasure_goes_on_after_a_restart(start, store, monkeypatch):
    agent, delete_some, steps = start(store=store), erase.delete_some, []

    def stop_in_the_first_step(db, left, room):
        if not steps:
            pykka.ActorRegistry.get_by_class_name("StoreActor")[-1].stop(block=False)
        steps.append(left[-1])
        return delete_some(db, left, room)

    agent("SECRET " * 200)
    monkeypatch.setattr(erase, "STEP_BYTES", 100)
    monkeypatch.setattr(erase, "delete_some", stop_in_the_first_step)
    agent.forget("default")
    assert len(steps) > 1 and agent.status().restarts["StoreActor"] == 1
    assert b"SECRET" not in on_disk(store)
