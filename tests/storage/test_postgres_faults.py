"""A server that restarts or falls silent, a connection that is cut, and other writers."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopl_actors import Decide, Prompt, StoreError, events, memory
from loopl_actors.protocol import queries as q, records as r, search
from loopl_actors.storage import erase, open_store, writes
from loopl_actors.storage.postgres import database, outage
from loopl_actors.storage.search import updates
from tests.soak.kit import PATIENCE_S, until
from tests.storage.test_contract import batch, commit, end, names, say, start as add_run, texts
from tests.support.pictures import RED
from tests.support.postgres import cut_connections, execute
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(postgres_server, postgres_url):
    with Proxy(postgres_server, postgres_url) as proxy:
        yield proxy


@pytest.fixture
def writer(postgres_url):
    """Opens the store once more, as another process would."""
    with contextlib.ExitStack() as stack:
        yield lambda url=postgres_url: stack.enter_context(contextlib.closing(open_store(url)))


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(outage, "SHUTDOWN_WAIT_S", 0.1)
    monkeypatch.setattr(outage, "SILENCE_S", 0.1)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_run_waits_for_a_restart(start, postgres_server, postgres_url, inbox, mode):
    def act() -> str:
        """Stop the database."""
        ran.append(postgres_server.stop(mode))
        return "acted"

    ran, agent = [], start(store=postgres_url, tools=[act])
    agent.supervisor.tell(Prompt("call act", reply_to=inbox))
    problem = until(lambda: agent.status().store_error)
    assert (
        f"127.0.0.1:{postgres_server.port}" in problem and postgres_server.password not in problem
    )
    postgres_server.start()
    assert inbox.result().text == "acted" and len(ran) == 1
    assert agent.status().store_error is None and len(agent.history()) == 4


def test_a_connection_that_was_cut_while_idle_goes_unnoticed(start, postgres_url, caplog):
    agent = start(store=postgres_url)
    assert cut_connections(postgres_url)
    assert agent("hello").text == "hello" and "store_unreachable" not in caplog.text


def test_every_commit_whose_answer_is_lost_takes_effect_once(start, proxy):
    def act() -> str:
        """Count."""
        return str(next(calls))

    calls, commits = itertools.count(1), itertools.count()
    agent = start(store=proxy.url, tools=[act, *memory(lambda context: "all")])
    proxy.to_client = lambda chunk: None if b"COMMIT" in chunk and next(commits) % 2 == 0 else chunk
    assert [agent("call act").text for _ in range(2)] == ["1", "2"]
    agent('call keep_note {"text": "A zebra."}', conversation="notes")
    assert (
        agent('call find_notes {"query": "zebra"}', conversation="notes").text.count("zebra") == 1
    )
    agent.schedule("tick", every=1000)
    assert (len(agent.history()), len(agent.runs()), len(agent.schedules())) == (8, 4, 1)
    agent.forget("default", "notes")
    assert agent.conversations() == [] and next(commits) > 20


@pytest.mark.parametrize("fault", ["cut", "silent", "frozen"])
def test_shutdown_ends_the_wait(start, postgres_url, proxy, inbox, hang, little_patience, fault):
    agent = start(store=proxy.url)
    proxy.to_server = lambda chunk: None if fault == "cut" else b""
    if fault == "frozen":  # Not even the end of a session gets through.
        proxy.to_client = hang
    for command in [Prompt("hello", name, inbox) for name in "abc"] + [Decide("id", True)]:
        agent.supervisor.tell(command)
    until(lambda: agent.status().store_error)
    (stopping := threading.Thread(target=agent.shutdown, daemon=True)).start()
    stopping.join(PATIENCE_S)
    assert not stopping.is_alive() and not inbox.all(events.Accepted)
    assert [event.result.final for event in inbox.all(events.Terminal)] == [False] * 3


def test_the_wait_has_an_end_and_the_store_works_again_afterwards(start, proxy, monkeypatch):
    monkeypatch.setattr(outage, "WAIT_S", 0.1)
    agent, working = start(store=proxy.url), proxy.to_server
    proxy.to_server = lambda chunk: None
    result = agent.supervisor.ask(Prompt("hello", run_id="r")).result
    assert (result.reason, result.final) == ("store_error", False)
    proxy.to_server = working
    assert agent("hello", run_id="r").text == "hello" and agent.status().store_error is None


def test_a_commit_takes_one_round_trip(writer, proxy):
    store, sent = writer(proxy.url), []
    proxy.to_server = lambda chunk: sent.append(chunk) or chunk
    assert store.commit([batch(name, 1, say("hello")) for name in "ab"]) == ["applied"] * 2
    assert len(sent) == 1


def test_a_connection_that_swallows_a_commit_is_replaced(writer, proxy, monkeypatch):
    store, chunks = writer(proxy.url), itertools.count()
    monkeypatch.setattr(database.LimitedConnection, "patience", 1)
    proxy.to_server = lambda chunk: chunk if next(chunks) else b""
    assert store.commit([batch("c", 1, say("once"))]) == ["applied"]


def test_the_server_ends_the_transactions_of_frozen_writers(writer, proxy, hang, threads):
    """One freezes between two statements, and the other in the middle of sending a large one."""
    sent, working = itertools.count(), proxy.to_server
    between, within, other = writer(), writer(proxy.url), writer()
    proxy.to_server = lambda chunk: hang() if b"." * 99 in chunk and next(sent) else chunk

    def freeze(db):
        result = writes.apply(db, batch("a", 1, say("frozen")))
        hang()
        return [result]

    late = [
        threads.submit(between.transact, freeze),
        threads.submit(within.commit, [batch("b", 1, add_run("r"), say("." * 2**18))]),
    ]
    try:
        hang.reached(2)
        assert other.commit([batch(name, 1, say("other")) for name in "ab"]) == ["applied"] * 2
    finally:
        proxy.to_server = working
        hang.release()
    assert [each.result() for each in late] == [["conflict"]] * 2
    assert [texts(other.read(q.ReadHistory(name))) for name in "ab"] == [["other"]] * 2


def test_a_deadlock_is_resolved_and_both_commit(writer, postgres_url, threads):
    url, barrier = f"{postgres_url}?options=-cdeadlock_timeout%3D20", threading.Barrier(2)
    commit(store := writer(), "a")
    commit(store, "b")

    def work(order):
        attempts = itertools.count()

        def both(db):
            for name in order:
                sql = "UPDATE conversations SET revision = revision + 1 WHERE id = ?"
                assert db.execute(sql, (name,)).rowcount
                if not next(attempts):
                    barrier.wait(PATIENCE_S)

        writer(url).transact(both)

    list(threads.map(work, ["ab", "ba"]))
    assert [store.read(q.Load(name))[0].revision for name in "ab"] == [3, 3]


@pytest.fixture
def race(writer, postgres_url, threads):
    """The second piece of work starts after the first is done, but before that is committed."""

    def race(first, second):
        def both(db):
            first(db)
            db.sync()
            later.append(threads.submit(other.transact, second))
            until(lambda: execute(postgres_url, "SELECT FROM pg_locks WHERE NOT granted"))

        later, other = [], writer()
        writer().transact(both)
        return later[0].result()

    return race


def applying(*arguments):
    return lambda db: writes.apply(db, batch(*arguments))


def erasing(name):
    return lambda db: erase.delete_some(db, [name], erase.STEP_BYTES)


def updating(update):
    return lambda db: updates.step(update, db)


@pytest.mark.parametrize("revision", [1, 2])
def test_of_two_commits_to_one_revision_only_the_first_is_applied(writer, race, revision):
    writer().commit([batch("c", 1)][: revision - 1])
    assert race(applying("c", revision, say("a")), applying("c", revision, say("b"))) == "conflict"
    assert texts(writer().read(q.ReadHistory("c"))) == ["a"]


@pytest.mark.parametrize("order", [1, -1])
def test_an_image_outlasts_the_erasure_of_its_other_user(writer, race, order):
    commit(store := writer(), "old", keep := r.KeepImages((RED,)))
    race(*[erasing("old"), applying("new", 1, keep)][::order])
    assert [image.data for image in store.read(q.ReadImages((RED.id,)))] == [RED.data]


def test_an_image_goes_when_its_last_two_users_are_erased_together(writer, race):
    (store := writer()).commit([batch(name, 1, r.KeepImages((RED,))) for name in "ab"])
    race(erasing("a"), erasing("b"))
    assert store.read(q.ReadImages((RED.id,))) == ()


def test_an_erasure_sees_a_prompt_that_was_being_committed(writer, race):
    commit(store := writer(), "c", add_run("old"), end("old"))
    with pytest.raises(StoreError, match="got a prompt"):
        race(applying("c", 2, add_run("new")), erasing("c"))
    assert names(store) == ["c"] and len(store.read(q.FindRuns())) == 2


@pytest.mark.parametrize("earlier", [[], ["zebra zero"]])
@pytest.mark.parametrize("second", ["zebra one", "zebra two"])
def test_notes_from_two_writers_are_each_kept_and_indexed_once(writer, race, earlier, second):
    store = writer()
    for text in earlier:
        list(store.update(search.KeepNote("s", text)))
    race(*(updating(search.KeepNote("s", text)) for text in ("zebra one", second)))
    found = [match.passage for match in store.read(search.Search(search.notes_of("s"), "zebra"))]
    assert sorted(each.text for each in found) == sorted({*earlier, "zebra one", second})
    assert len({each.source for each in found}) == len(found)


def test_a_history_is_indexed_once_and_not_after_its_erasure(writer, race, postgres_url):
    commit(store := writer(), "c", say("zebra"))
    race(index := updating(search.IndexHistory("c")), index)
    assert len(store.read(search.Search(search.history_of("c"), "zebra"))) == 1
    race(erasing("c"), index)
    assert execute(postgres_url, "SELECT * FROM loopl.collections") == []


def test_a_name_too_long_for_an_index_fails_alone_and_clearly(start, postgres_url):
    agent = start(store=postgres_url)
    name = "".join(chr(0x4E00 + n * 7919 % 20000) for n in range(1000))
    assert "2,500 bytes" in agent.supervisor.ask(Prompt("hello", name)).result.summary
    assert agent("hello", conversation=name[:500], run_id="r" * 1000).text == "hello"
