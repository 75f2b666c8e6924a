"""`loopl copy`."""

import contextlib
import shutil
import sqlite3
import tracemalloc

import pytest

from loopl_actors import StoreError
from loopl_actors.protocol import queries
from loopl_actors.storage import copy, open_store, read_store
from loopl_actors.storage.copy import copy_store
from loopl_actors.storage.postgres import format
from tests.cli.harness import exported, loopl
from tests.storage import full_sample
from tests.storage.test_contract import commit, say
from tests.storage.test_format import SAMPLES, sample
from tests.support.hosts import office

TABLES = copy.TABLES.split()


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        # How far a collection is indexed may be written in more than one way.
        db.execute(copy.LAST_INDEXED)
        found = {table: db.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES}
    return {table: sorted(map(repr, each)) for table, each in found.items()}


@pytest.fixture
def full(store):
    return shutil.copy(full_sample.sample(3), store)


@pytest.fixture(params=["file", "postgres"])
def target(request, tmp_path):
    is_file = request.param == "file"
    return tmp_path / "target.db" if is_file else request.getfixturevalue("postgres_url")


def test_every_table_is_copied():
    with contextlib.closing(open_store(None)) as store:
        sql = """SELECT name FROM sqlite_master WHERE type = 'table'
            AND name NOT GLOB 'sqlite_*' AND name NOT GLOB 'passage_terms_*'"""
        assert {name for (name,) in store.db.execute(sql)} == set(TABLES)


def test_a_store_goes_there_and_back_whole(full, target, tmp_path):
    counts, back = copy_store(full, target), tmp_path / "back.db"
    assert all(counts.values()) and copy_store(target, back) == counts
    assert rows(back) == rows(full)
    for store in (target, back):
        full_sample.check(store)


@pytest.mark.parametrize("number", SAMPLES)
def test_the_runs_of_an_old_store_go_on_in_postgres(store, postgres_url, number):
    copy_store(shutil.copy(sample(number), store), postgres_url)
    with office(store) as agent:
        before = agent.runs(), agent.approvals(), agent.conversations(), agent.messages("finished")
    with office(postgres_url) as agent:
        now = agent.runs(), agent.approvals(), agent.conversations(), agent.messages("finished")
        assert now == before
        for approval in agent.approvals():
            agent.decide(approval.approval_id, False)
        assert [result.text for result in agent.resume()][1:] == [
            "queued",
            *["Not run: it was denied."] * 2,
        ]


def test_a_target_that_is_not_empty_or_a_store_in_use_is_refused(
    start, full, target, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(format, "IN_USE_TIMEOUT_S", 0.5)
        with start(store=target) as agent:
            for ends in ((full, target), (target, tmp_path / "other.db")):
                with pytest.raises(StoreError, match="is in use"):
                    copy_store(*ends)
            agent("mine")
        with pytest.raises(StoreError, match="is in use"):
            copy_store(target, target)
    with pytest.raises(StoreError, match="not empty"):
        copy_store(full, target)
    assert [run.text for run in read_store(target, queries.FindRuns())] == ["mine"]


def test_a_missing_source_is_not_created(store, target):
    with pytest.raises(StoreError, match="there is no store"):
        copy_store(target, store)
    with pytest.raises(StoreError, match="there is no store"):
        read_store(target, queries.Barrier())
    assert not store.exists()


def test_an_interrupted_copy_leaves_the_target_empty(full, target, monkeypatch):
    def interrupted(source, target, table):
        if table == TABLES[-1]:
            raise KeyboardInterrupt
        return copy_table(source, target, table)

    copy_table = copy._copy_table
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(copy, "_copy_table", interrupted)
        copy_store(full, target)
    assert read_store(target, queries.FindConversations()) == ()
    assert all(copy_store(full, target).values())


def test_memory_does_not_grow_with_the_store(store, postgres_url, tmp_path):
    with contextlib.closing(open_store(store)) as opened:
        commit(opened, "c", *[say("." * 100_000)] * 200)
    tracemalloc.start()
    try:
        copy_store(store, postgres_url)
        assert copy_store(postgres_url, tmp_path / "back.db")["messages"] == 200
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_the_commands_copy_and_read_without_showing_the_password(
    full, postgres_server, postgres_url
):
    first, again = (loopl("copy", full, postgres_url) for _ in range(2))
    assert first.returncode == 0 and "conversations: 6" in first.stdout
    assert again.returncode == 1 and "not empty" in again.stderr
    assert exported(postgres_url, "long") == exported(full, "long") != []
    missing = loopl("history", "nobody", "--store", postgres_url)
    assert "no conversation 'nobody'" in missing.stderr
    assert postgres_server.password not in first.stdout + again.stderr + missing.stderr
