"""The store as a file: who may open it, who may read it, and what happens when it fails."""

import contextlib
import os
import random
import resource
import sqlite3

import pytest

from loopl_actors import EventLoopError, Prompt, RefusedError, StoreError, events, hook, sub_agent
from loopl_actors.hooks import BeforeToolCallEvent
from loopl_actors.protocol import queries
from loopl_actors.storage import read_store, reads
from tests.soak.kit import Inbox, first_result


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@contextlib.contextmanager
def reading(path):
    """A reader that keeps its view of the store. It gives a function that reads the history."""
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        db.execute("BEGIN")
        yield lambda: reads.answer(queries.ReadHistory("default"), db)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("Dear diary,\n" * 100),
        lambda path: path.write_text("x"),
        lambda path: sql(path, "CREATE TABLE messages (text); INSERT INTO messages VALUES ('hi')"),
        lambda path: sql(path, "PRAGMA journal_mode = WAL; CREATE TABLE messages (text)"),
    ],
    ids=["text", "one byte", "database", "database with a log"],
)
def test_a_foreign_file_is_refused_and_left_alone(start, store, make):
    make(store)
    before, mode = files(store.parent), store.stat().st_mode
    with pytest.raises(StoreError, match="not a loopl store"):
        start(store=store)
    assert (files(store.parent), store.stat().st_mode) == (before, mode)


def test_a_newer_store_is_refused_and_left_alone(start, store):
    start(store=store).shutdown()
    sql(store, "PRAGMA user_version = 99")
    before = files(store.parent)
    with pytest.raises(StoreError, match=r"format 99.*upgrade"):
        start(store=store)
    assert files(store.parent) == before


def test_a_damaged_store_says_so(start, store):
    with start(store=store) as agent:
        agent("hello")
    store.write_bytes(store.read_bytes()[:4096] + b"\xff" * (store.stat().st_size - 4096))
    with pytest.raises((StoreError, EventLoopError), match="restore it from a backup"):
        start(store=store)("again")


def test_a_folder_is_refused(start, tmp_path):
    with pytest.raises(StoreError, match=tmp_path.name):
        start(store=tmp_path)


@pytest.mark.parametrize("made_empty_first", [False, True])
def test_the_store_and_its_side_files_are_private(start, store, made_empty_first):
    umask = os.umask(0)
    try:
        if made_empty_first:
            store.touch()
        start(store=store)("a secret")
    finally:
        os.umask(umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in store.parent.iterdir()}
    assert modes == {f"agent.db{side}": 0o600 for side in ("", "-wal", "-shm", "-lock", "-socket")}


def test_a_second_writer_is_refused_by_name_until_the_first_dies(start, host, store):
    first = host("run", store, "hello")
    assert first.stdout.readline() == "hello\n"
    (link := store.with_name("link.db")).symlink_to(store)
    for path in (store, link):
        with pytest.raises(StoreError, match=rf"in use by process {first.pid} \(hosts.py\)"):
            start(store=path)
    assert len(read_store(store, queries.ReadHistory("default"))) == 2
    first.kill()
    first.wait()
    assert len(start(store=store).history()) == 2


def test_a_second_writer_in_one_process_is_refused_and_the_first_keeps_its_lock(start, host, store):
    first = start(store=store)
    with pytest.raises(StoreError, match="a supervisor of this process"):
        start(store=store)
    assert host("run", store, "hello").stdout.readline() == ""
    assert first("hello").text == "hello"


def test_a_reader_holds_up_no_run(start, store):
    agent = start(store=store)
    agent("one")
    with reading(store) as history:
        seen = history()
        assert agent("two").text == "two"
        assert history() == seen


class Disk:
    """Fills up at one point of a run. To SQLite, a limit on file size is a write that fails."""

    def __init__(self, store):
        self.store, self.full_at, self.calls = store, None, 0
        self._limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def reach(self, point):
        if point == self.full_at:
            size = os.path.getsize(f"{self.store}-wal")
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 100, self._limits[1]))

    def clear(self):
        self.full_at = None
        resource.setrlimit(resource.RLIMIT_FSIZE, self._limits)

    @hook(BeforeToolCallEvent)
    def before(self, event):
        self.reach("before the tool")

    def act(self) -> str:
        """Act."""
        self.calls += 1
        self.reach("in the tool")
        return "acted"


@pytest.mark.parametrize(
    ("point", "promises", "calls", "resumed"),
    [
        ("before the prompt", 0, 0, []),
        ("before the tool", 1, 0, ["acted"]),
        ("in the tool", 2, 1, ["may or may not have run"]),
    ],
)
def test_a_full_disk_fails_the_run_and_promises_nothing(
    start, store, inbox, point, promises, calls, resumed
):
    disk = Disk(store)
    agent = start(store=store, tools=[disk.act], hooks=[disk])
    agent("hello")
    try:
        disk.full_at = point
        disk.reach("before the prompt")
        agent.supervisor.tell(Prompt("call act", reply_to=inbox))
        result = inbox.result()
    finally:
        disk.clear()
    assert (result.outcome, result.reason, disk.calls) == ("failed", "store_error", calls)
    assert str(store) in result.summary and "disk" in agent.status().store_error
    assert len(inbox.all(events.Accepted | events.ToolStarted | events.ToolFinished)) == promises

    for words, result in zip(resumed, agent.resume(), strict=True):
        assert words in first_result(result).content and disk.calls == 1
    assert agent("again").text == "again" and agent.status().store_error is None


def test_a_locked_store_fails_the_run_before_its_tool_starts(start, store, inbox):
    other, calls = Inbox(), []

    @hook(BeforeToolCallEvent)
    def lock(event):
        if not other.seen:
            db.execute("BEGIN IMMEDIATE")
            other.tell("locked")

    def act() -> None:
        """Act."""
        calls.append(1)

    agent = start(store=store, tools=[act], hooks=[lock])
    with contextlib.closing(sqlite3.connect(store, check_same_thread=False)) as db:
        agent.supervisor.tell(Prompt("call act", reply_to=inbox))
        other.take()
        assert agent.status().running == 1
        result = inbox.result()
    assert result.reason == "store_error" and "another program" in result.summary and not calls
    assert [result.outcome for result in agent.resume()] == ["answered"] and calls == [1]


def test_forget_leaves_no_byte_of_a_conversation(start, store, inbox):
    """Rows of mixed sizes, interleaved, so that SQLite moves them between pages as it grows."""
    chance, agent = random.Random(1), start(store=store, tools=[sub_agent("helper", "Help.")])
    for _ in range(1500):
        number = chance.randrange(40)
        text = f"SAID{number:02}. " * chance.choice([1, 1, 1, 1, 3, 10, 40, 600])
        if chance.random() < 0.05:
            text = f'call helper {{"task": "{text}"}}'
        context = {"who": f"WHO{number:02}."}
        agent.supervisor.tell(Prompt(text, f"NAME{number:02}.", inbox, context=context))
    assert all(inbox.result().outcome == "answered" for _ in range(1500))
    for number in range(0, 40, 2):
        agent.forget(f"NAME{number:02}.")
    data = b"".join(files(store.parent).values())
    for mark in (b"SAID", b"NAME", b"WHO"):
        assert [n for n in range(40) if b"%s%02d." % (mark, n) in data] == list(range(1, 40, 2))
    assert agent.history("NAME00.") == [] and agent.runs("NAME00.") == []
    assert len(agent("anew", conversation="NAME00.").messages) == len(agent.history("NAME00."))


def test_forget_says_so_when_a_reader_keeps_a_copy_alive(start, store):
    agent = start(store=store)
    agent("a secret")
    with reading(store) as history:
        history()
        with pytest.raises(StoreError, match="close that reader"):
            agent.forget("default")
    agent.forget("default")
    assert b"a secret" not in b"".join(files(store.parent).values())


def test_forget_refuses_a_running_conversation(start, stuck, hang, inbox):
    agent = start(tools=[stuck])
    agent.supervisor.tell(Prompt("call stuck", reply_to=inbox))
    hang.reached()
    with pytest.raises(RefusedError, match="send Stop"):
        agent.forget("default")
    hang.release()
    assert inbox.result().text == "released"
