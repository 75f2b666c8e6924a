"""What every `Store` must do. A new kind of store is one more entry in `LOCATIONS`."""

import contextlib
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from loopl_actors import AgentResult, Message, StoreError, ToolUse
from loopl_actors.protocol import queries as q, records as r, search
from loopl_actors.protocol.events import ApprovalNeeded, RunRef
from loopl_actors.storage import erase, open_store, reads
from loopl_actors.storage.postgres import ownership  # noqa: F401 (it adds answers)
from loopl_actors.storage.search import updates
from tests.support.pictures import BLUE, RED

LOCATIONS = {
    "file": lambda request: request.getfixturevalue("tmp_path") / "agent.db",
    "memory": lambda request: None,
    "postgres": lambda request: request.getfixturevalue("postgres_url"),
}
NO_PINS = r.SaveWindowState((), r.TokenEstimate())


@pytest.fixture(params=LOCATIONS)
def location(request):
    return LOCATIONS[request.param](request)


@pytest.fixture
def store(location):
    with contextlib.closing(open_store(location)) as opened:
        yield opened


def batch(name, revision, *writes, time=0.0):
    return r.Batch(name, revision, time, (*writes, NO_PINS))


def snapshot(store, name="c"):
    return store.read(q.Load(name))[0]


def commit(store, name, *writes, time=0.0):
    following = batch(name, snapshot(store, name).revision + 1, *writes, time=time)
    assert store.commit([following]) == ["applied"]


def start(run_id, parent=None):
    lineage = r.Lineage(RunRef(parent, "r"), (), ()) if parent else None
    return r.AddRun(r.RunSpec(run_id, lineage=lineage))


def say(text, run_id="r"):
    return r.AddMessage(run_id, Message("user", text))


def end(run_id, **result):
    return r.EndRun(run_id, AgentResult("answered", **{"run_id": run_id} | result))


def texts(messages):
    return [message.text for message in messages]


def ids(runs):
    return [run.run_id for run in runs]


def names(store, *since):
    return [info.conversation for info in store.read(q.FindConversations(*since))]


def test_each_query_is_answered_with_the_type_that_it_names():
    def leaves(kind):
        return [leaf for each in kind.__subclasses__() for leaf in leaves(each) or [each]]

    assert q.FindRuns in leaves(q.Query)
    assert set(leaves(q.Update)) <= updates.step.registry.keys()
    for query in set(leaves(q.Query)) - set(leaves(q.Update)):
        (named,) = typing.get_args(query.__orig_bases__[0])
        assert typing.get_type_hints(reads.answer.registry[query])["return"] == named


def test_a_commit_is_applied_or_a_duplicate_or_a_conflict(store):
    first = batch("c", 1, start("a"), say("once"))
    assert store.commit([first, first]) == ["applied", "duplicate"]
    before = snapshot(store), store.read(q.FindConversations())
    losers = [batch("c", 1, start("b"), time=9), batch("c", 3, start("c")), batch("new", 2)]
    assert store.commit([*losers, first]) == ["conflict"] * 3 + ["duplicate"]
    assert (snapshot(store), store.read(q.FindConversations())) == before
    assert ids(store.read(q.FindRuns())) == ["a"] and texts(snapshot(store).window) == ["once"]


def test_a_conflict_does_not_hold_back_the_batches_beside_it(store):
    batches = [batch("a", 1), batch("a", 1), batch("b", 1)]
    assert store.commit(batches) == ["applied", "conflict", "applied"]
    assert names(store) == ["a", "b"]


def test_a_commit_that_fails_leaves_nothing_behind(store):
    with pytest.raises(StoreError):
        store.commit([batch("a", 1, say("lost")), batch("b", 1, start("same"), start("same"))])
    assert names(store) == []
    commit(store, "a", say("kept"))
    assert texts(store.read(q.ReadHistory("a"))) == ["kept"]


def test_an_unknown_conversation_reads_as_empty(store):
    assert store.read(q.Load("c", "r")) == (r.Snapshot(), None)
    for query in (q.ReadHistory, q.ReadWindow, q.FindRuns, q.FindUnfinished):
        assert store.read(query("c")) == ()


def test_a_snapshot_has_the_latest_of_everything(store):
    commit(store, "c", start("old"), say("earlier", "old"), end("old"), start("r"), start("next"))
    call, progress = r.Call(ToolUse("act")), r.Progress(started=True, cycles=2)
    commit(store, "c", say("now"), r.SaveCall(1, call), r.SaveCall(0, call))
    spec, running = r.RunSpec("r", "edited"), replace(call, stage=r.Stage.RUNNING)
    state = r.SaveWindowState((1,), r.TokenEstimate(tokens=7))
    writes = (r.SaveSpec(spec), r.SaveProgress("r", progress), r.SaveCall(1, running), state)
    store.commit([r.Batch("c", 3, 0, writes)])

    found = snapshot(store)
    assert (found.revision, found.pinned, found.estimate) == (3, (1,), state.estimate)
    assert (texts(found.window), texts(found.added)) == (["earlier", "now"], ["now"])
    assert found.queue == (r.QueuedRun(spec, progress), r.QueuedRun(r.RunSpec("next")))
    assert found.calls == {0: call, 1: running}
    commit(store, "c", say("the results"))
    assert snapshot(store).calls == {}


def test_the_window_changes_and_the_history_only_grows(store):
    commit(store, "c", say("a"), say("b", "other"), say("c"))
    for summary in ("first", "second"):
        window = (Message("user", summary), Message("user", "c"))
        commit(store, "c", r.KeepMessages(window), r.SetWindow(window))
    commit(store, "c", say("d"))
    assert texts(store.read(q.ReadWindow("c"))) == ["second", "c", "d"]
    assert texts(store.read(q.ReadHistory("c"))) == ["a", "b", "c", "first", "second", "d"]
    assert texts(store.read(q.ReadHistory("c", 1, 3))) == ["b", "c"]
    assert texts(store.read(q.ReadHistory("c", run_id="r"))) == ["a", "c", "d"]


def test_the_writes_of_one_commit_take_effect_in_their_order(store):
    kept = (Message("user", "kept"),)
    first = start("a"), say("1", "a"), end("a"), start("b"), say("2", "b")
    commit(store, "c", *first, r.KeepMessages(kept), r.SetWindow(kept), say("3", "b"), end("b"))
    commit(store, "c", say("4", "a"))
    assert texts(store.read(q.ReadHistory("c"))) == ["1", "2", "kept", "3", "4"]
    assert texts(store.read(q.ReadWindow("c"))) == ["kept", "3", "4"]
    assert [texts(store.read(q.Load("c", run))[1].messages) for run in "ab"] == [["1"], ["2", "3"]]


def test_a_result_comes_back_whole_and_a_steering_prompt_has_its_hosts(store):
    commit(store, "c", start("r"), start("steer"), say("a"))
    assert store.read(q.Load("c", "r", with_snapshot=False)) == (None, None)
    ending = end("r", text="Here: [1]", output=(1,))
    commit(store, "c", ending, r.EndRun("steer", ending.result), say("later", "next"))
    result = store.read(q.Load("c", "r"))[1]
    assert (texts(result.messages), result.output) == (["a"], [1])
    assert store.read(q.Load("c", "steer"))[1] == result


def test_runs_are_filtered_and_limited_to_the_newest(store):
    commit(store, "a", start("1"), end("1"))
    commit(store, "b", start("1"))
    commit(store, "a", start("2"), start("3"))
    assert [run.state for run in store.read(q.FindRuns())] == ["finished"] + ["suspended"] * 3
    assert ids(store.read(q.FindRuns("a", limit=2))) == ["2", "3"]
    assert [run.conversation for run in store.read(q.FindRuns(run_id="1"))] == ["a", "b"]


def test_a_family_is_resumed_from_its_top_and_ages_as_one(store):
    commit(store, "top", start("r"), time=1)
    commit(store, "other", start("o"), time=2)
    commit(store, "child", start("c", parent="top"), time=3)
    commit(store, "grandchild", start("g", parent="child"), time=4)
    commit(store, "grandchild", time=5)
    commit(store, "child", time=3)  # A clock that was set back makes nothing older.
    assert ids(store.read(q.FindUnfinished())) == ["r", "o"]
    assert ids(store.read(q.FindUnfinished("grandchild"))) == ["r"]
    assert names(store, 4.5) == ["other"]
    assert names(store, 5) == ["other", "child", "grandchild", "top"]


def test_an_orphan_is_an_unfinished_sub_agent_that_no_call_awaits(store):
    call = r.Call(ToolUse("helper"), child=RunRef("awaited", "r"))
    commit(store, "top", start("r"), r.SaveCall(0, call))
    for name in ("awaited", "orphan", "ended"):
        commit(store, name, start("r", parent="top"))
    commit(store, "ended", end("r"))
    assert store.read(q.FindOrphans()) == ("orphan",)


def test_open_approvals_are_listed_and_closed_ones_are_still_located(store):
    def asking(approval_id, deadline, **fields):
        asked = ApprovalNeeded(approval_id=approval_id, tool_use=ToolUse("act"), deadline=deadline)
        return r.Call(asked.tool_use, r.Stage.ASKING, approval=asked, **fields)

    calls = asking("late", 9), asking("soon", 6), asking("past", 5), asking("no", 9, allowed=False)
    commit(store, "c", *(r.SaveCall(*each) for each in enumerate(calls)))
    assert [each.approval_id for each in store.read(q.FindApprovals(5))] == ["soon", "late"]
    commit(store, "c", r.SaveCall(0, asking("brief", 9)), say("the results"))
    assert store.read(q.FindApprovals(5)) == ()
    assert [store.read(q.LocateWait(each)) for each in ("late", "brief", "?")] == ["c", "c", None]


def test_waits_are_read_in_pages_by_deadline(store):
    deadlines = {"b": 5.0, "a": 5.0, "first": 1.0, "moved": 2.0}
    commit(store, "c", *(r.Wait(name, "c", "result", time) for name, time in deadlines.items()))
    commit(store, "c", r.Wait("moved", "c", "result", 9.0), r.Wait("over", "c", "approval"))
    assert [wait.id for wait in store.read(q.FindWaits((0, ""), 2))] == ["first", "a"]
    assert [wait.id for wait in store.read(q.FindWaits((5, "b"), 9))] == ["b", "moved"]
    assert store.read(q.LocateWait("over")) == "c"


def test_a_family_is_erased_whole_once_none_of_it_runs(store):
    commit(store, "top", start("r"), say("secret"), end("r"))
    commit(store, "child", start("r", parent="top"))
    commit(store, "kept", start("r"), say("kept"), end("r"))
    assert store.read(q.FindErasable(("top", "child", "never"))) == ("never",)
    with pytest.raises(StoreError, match="got a prompt"):
        list(store.erase(["top", "child"]))
    commit(store, "child", end("r"))
    assert store.read(q.FindErasable(("child",))) == ("child",)
    assert store.read(q.FindErasable(("top",))) == ("top", "child")
    for _ in range(2):
        list(store.erase(["top", "child"]))
        list(store.scrub())
        assert names(store) == ["kept"] and len(store.read(q.FindRuns())) == 1
    assert store.read(q.ReadHistory("top")) == () and snapshot(store, "top") == r.Snapshot()
    assert store.commit([batch("top", 2)]) == ["conflict"]


def test_others_commit_between_the_steps_of_an_erasure(store):
    commit(store, "large", *[say("." * erase.STEP_BYTES)] * 3)
    for _ in store.erase(["large"]):
        assert snapshot(store, "large").window == ()
        commit(store, "c", say("between"))
    assert names(store) == ["c"] and len(store.read(q.ReadHistory("c"))) > 2


def test_text_is_never_taken_for_sql(store):
    name = "it's 100% ? %s $1 _ \\ é"
    commit(store, name, start(name), say(f"{name}\0", name))
    assert texts(store.read(q.ReadHistory(name, run_id=name))) == [f"{name}\0"]
    assert ids(store.read(q.FindUnfinished(name))) == [name]


def test_nul_is_kept_wherever_a_model_can_put_it(store):
    sources = ["\0", "\1", "\1\1", "\0\2", "\1\0"]
    commit(store, "c", *(r.SaveResult(each, each, f"of {each}") for each in sources))
    for each in sources:
        found = store.read(search.ReadPassages(search.history_of("c"), each, limit=9))
        assert found == (search.Passage(each, 0, f"{each} returned", f"of {each}"),)
    with pytest.raises(StoreError, match="surrogates"):
        store.read(q.LocateWait("\ud800"))


def test_names_sort_as_in_python_and_numbers_keep_every_digit(store):
    every, time = sorted(["a", "B", "_c", "a-b", "ab", "é", "10", "9", "猫"]), 1e9 + 0.1 + 0.2
    for name in reversed(every):
        commit(store, name, r.Wait(name, name, "result", time), time=time)
    assert names(store) == every and store.read(q.FindConversations())[0].updated == time
    waits = store.read(q.FindWaits((time, "a"), 2**40))
    assert [(wait.id, wait.deadline) for wait in waits] == [(n, time) for n in every if n >= "a"]
    assert store.read(q.ReadHistory("a", 2**40)) == ()


def test_many_runs_are_read_whole_or_in_part(store):
    every = [str(number) for number in range(700)]
    commit(store, "c", *map(start, every), *map(end, every[1::2]), time=5)
    assert ids(store.read(q.FindRuns())) == every
    newest = store.read(q.FindRuns(state="suspended", since=5, limit=20))
    earlier = store.read(q.FindRuns(state="suspended", since=5, before=newest[0].cursor))
    assert ids(earlier + newest) == every[::2] and len(newest) == 20
    assert ids(store.read(q.FindUnfinished(after=earlier[0].cursor, limit=2))) == ["2", "4"]


def test_an_image_is_kept_for_as_long_as_it_is_used(store):
    def kept():
        return [image.data for image in store.read(q.ReadImages((RED.id, BLUE.id)))]

    commit(store, "a", r.KeepImages((RED, BLUE), "r"))
    commit(store, "b", r.KeepImages((RED,)))
    assert kept() == [RED.data, BLUE.data]
    commit(store, "a", r.KeepImages((), "r"))
    assert kept() == [RED.data]
    list(store.erase(["b"]))
    assert kept() == []


def test_a_rare_word_is_found_among_common_ones_in_its_own_collection(store):
    lines = ["red fox zebra", *(f"red fox {number}" for number in range(400))]
    commit(store, "c", *map(say, lines))
    commit(store, "other", say("red zebra"))
    for update in map(search.IndexHistory, ["c", "other", "c"]):
        list(store.update(update))
    best, *rest = store.read(find := search.Search(search.history_of("c"), "zebra red fox"))
    assert best.passage.text == lines[0] and best.words == {"zebra", "red", "fox"}
    assert {match.passage.text for match in rest} == set(lines[-len(rest) :])
    list(store.erase(["c"]))
    assert store.read(find) == ()


def test_notes_are_kept_once_and_dropped_or_erased(store):
    def after(*changes):
        for update in changes:
            list(store.update(update))
        return [(note.source, note.text) for note in store.read(search.ListNotes("s", 9))]

    kept = after(*(search.KeepNote("s", text) for text in "aba"), search.KeepNote("other", "c"))
    assert kept == [("note_2", "b"), ("note_1", "a")]
    assert after(search.DropNote("s", "note_2")) == [("note_1", "a")]
    assert after(search.EraseNotes("s")) == [] and store.read(search.ListNotes("other", 9))


def test_a_fresh_connection_has_every_commit(store):
    store.commit([first := batch("c", 1, start("r"), say("a"), end("r"))])
    store.reconnect()
    assert store.commit([first, batch("c", 2, say("b"))]) == ["duplicate", "applied"]
    assert texts(store.read(q.ReadHistory("c"))) == ["a", "b"]
    list(store.erase(["c"]))
    assert store.read(q.ReadHistory("c")) == ()


@pytest.mark.parametrize("location", sorted(LOCATIONS.keys() - {"memory"}), indirect=True)
def test_a_commit_is_seen_by_other_threads_and_by_the_next_writer(store, location):
    commit(store, "c", say("a"))
    with ThreadPoolExecutor() as threads:
        assert texts(threads.submit(store.read_concurrently, q.ReadHistory("c")).result()) == ["a"]
    store.close()
    with contextlib.closing(open_store(location)) as reopened:
        assert texts(snapshot(reopened).window) == ["a"]
