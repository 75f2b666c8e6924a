"""No text crosses conversations or scopes, not even as a ranking, and none outlasts its erasure."""

import contextlib
import itertools
import re
import sqlite3
import tempfile
from pathlib import Path

from hypothesis import given, settings, strategies as st

from loopl_actors import Agent, AgentConfig, Limits, Message, memory, recall
from loopl_actors.protocol import records, search
from loopl_actors.storage import open_store
from loopl_actors.storage.search import text
from tests.support.lookups import call, obedient, on_disk

# Names that a careless key, pattern or index would take for one another.
NAMES = ["a", "A", "a ", "%", "notes:a", "history:a", "a' OR '1'='1", "*"]
names = st.sampled_from(NAMES)
texts = st.lists(
    st.sampled_from(["red", "fox", "猫", "OR", '"', "*", "NEAR(", "\n", "terms:"])
    | st.text(max_size=4),
    min_size=1,
    max_size=6,
).map(" ".join)
ACTIONS = ["say", "read", "note", "recall", "find", "drop", "forget", "forget notes"]


@given(st.text(st.sampled_from("ab .\n猫。") | st.characters(), max_size=1500))
def test_a_text_is_the_sum_of_its_passages(whole):
    for start, part in (parts := list(text.passages(whole))):
        assert 0 < len(part) <= text.PASSAGE_CHARS and whole.startswith(part, start)
    assert "".join(part for _, part in parts) == whole


@given(st.lists(st.tuples(names, st.booleans(), texts), max_size=25), names, texts)
def test_a_search_gives_the_same_as_in_a_store_with_nothing_else(written, name, query):
    def found(rows):
        with contextlib.closing(open_store(None)) as store:
            revisions = {each: itertools.count(1) for each in NAMES}
            for owner, is_note, words in rows:
                if not is_note:
                    add = records.AddMessage("run", Message("user", words))
                    store.commit([records.Batch(owner, next(revisions[owner]), 0, (add,))])
                update = search.KeepNote(owner, words) if is_note else search.IndexHistory(owner)
                list(store.update(update))
            kinds = search.history_of, search.notes_of
            return [store.read(search.Search(kind(name), query)) for kind in kinds]

    history, notes = found(written)
    assert history == found(row for row in written if row[:2] == (name, False))[0]
    assert notes == found(row for row in written if row[:2] == (name, True))[1]


@settings(max_examples=12)
@given(
    st.lists(names, min_size=2, max_size=2, unique=True),
    st.lists(
        st.tuples(st.sampled_from(ACTIONS), st.integers(0, 1), texts), min_size=6, max_size=20
    ),
)
def test_marked_text_stays_with_its_owner_and_goes_when_it_is_forgotten(owners, actions):
    """Each owner has a conversation, and a scope whose notes are handled in passing ones."""

    def read(mark: str):
        return f"{'filler ' * 100}{mark} {'filler ' * 100}"

    tools = [read, recall, *memory(lambda context: context)]
    config = AgentConfig(limits=Limits(max_result_chars=600))
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "agent.db")
        with Agent(obedient(1500), tools=tools, store=store, config=config) as agent:
            for action, who, words in actions:
                name, said, noted = owners[who], f"zebra{who}said", f"zebra{who}noted"
                query = f"{words} zebra0said zebra1said zebra0noted zebra1noted".upper()
                if action == "say":
                    agent(f"{said} {words}", conversation=name)
                elif action == "read":
                    call(agent, "read", name, mark=f"{said} {words}")
                    assert said in call(agent, "recall", name, query=said.upper())
                elif action == "recall":
                    call(agent, "recall", name, query=query)
                elif action == "note":
                    call(agent, "keep_note", "passing", name, text=f"{noted} {words}")
                    assert noted in call(agent, "find_notes", "passing", name, query=noted.upper())
                elif action == "find":
                    call(agent, "find_notes", "passing", name, query=query)
                elif action == "drop":
                    call(agent, "drop_note", "passing", name, id="note_1")
                assert set(re.findall(r"zebra\d[a-z]+", repr(agent.history(name)))) <= {said}
                assert set(re.findall(r"zebra\d[a-z]+", repr(agent.history("passing")))) <= {noted}
                agent.forget("passing")
                if action == "forget":
                    traces = [said, *index_of(store, search.history_of(name))]
                    agent.forget(name)
                elif action == "forget notes":
                    traces = [noted, *index_of(store, search.notes_of(name))]
                    agent.forget_notes(name)
                else:
                    continue
                left = on_disk(store)
                assert not [trace for trace in traces if trace.encode() in left]


def index_of(store, collection):
    """A collection's salt, and the ends of its terms, since FTS5 shares their beginnings."""
    with contextlib.closing(sqlite3.connect(store)) as db:
        sql = """SELECT salt, terms FROM collections JOIN passages ON collection = id
            JOIN passage_terms ON passage_terms.rowid = number WHERE name = ?"""
        rows = db.execute(sql, (collection,)).fetchall()
    return {each[-9:] for salt, terms in rows for each in (salt, *terms.split())}
