"""The SQL by which replicas claim conversations, and which keeps any other from committing."""

import contextlib

import pytest

from loopl_actors.protocol.events import RunRef
from loopl_actors.protocol.ownership import NOBODY, Claim, FindLost, Poll, Release
from loopl_actors.protocol.queries import FindConversations
from loopl_actors.protocol.records import AddRun, Batch, Lineage, RunSpec
from loopl_actors.storage import open_channel, open_store


@pytest.fixture
def shared(postgres_url):
    with contextlib.closing(open_store(postgres_url)) as store:
        yield store


@pytest.fixture
def live(postgres_url, shared):
    """The addresses of two replicas that are alive."""
    with contextlib.ExitStack() as stack:
        channels = [open_channel(postgres_url, daemon=True) for _ in range(2)]
        for channel in channels:
            channel.start(lambda notice: None)
            stack.callback(channel.close)
        yield [channel.address for channel in channels]


def commit(store, name, owner, *writes, revision=1, release=False):
    return store.commit([Batch(name, revision, 0, writes, owner=owner, release=release)])[0]


def test_only_the_owner_commits_even_if_the_revision_follows(shared, live):
    assert shared.read(Claim("c", "frozen")) == "frozen"
    assert shared.read(Claim("c", live[0])) == shared.read(Claim("c", live[1])) == live[0]
    assert commit(shared, "c", "frozen") == "conflict" and not shared.read(FindConversations())
    assert commit(shared, "c", live[0], release=True) == "applied"
    assert commit(shared, "c", live[0], revision=2) == "conflict"
    assert shared.read(Claim("c", live[1])) == live[1]


def test_a_claim_takes_the_whole_family_from_the_dead_and_none_of_it_from_the_living(shared, live):
    child = RunSpec("r", "Go.", lineage=Lineage(RunRef("parent", "r"), ("helper",), ()))
    shared.read(Claim("parent", "frozen"))
    shared.read(Claim("child", "frozen", "parent"))
    assert commit(shared, "child", "frozen", AddRun(child)) == "applied"
    assert shared.read(Claim("child", live[0])) == shared.read(Claim("parent", live[1])) == live[0]
    assert shared.read(FindLost(("parent", "child"), "frozen")) == ("parent", "child")
    assert shared.read(Poll(live[0], takes_over=True)).dead == {NOBODY}


def test_a_replica_that_is_dead_or_was_not_asked_takes_nothing(shared, live):
    shared.read(Claim("c", "frozen"))
    assert shared.read(Claim("c", "cut off")) == "frozen"
    assert shared.read(Claim("c", live[0], only_if_ours=True)) == NOBODY
    shared.read(Release("c", live[0], hand_over=False))
    assert shared.read(FindLost(("c",), "frozen")) == ()


def test_erasing_a_conversation_erases_its_claim(shared, live):
    shared.read(Claim("c", live[0]))
    list(shared.erase(["c"]))
    assert commit(shared, "c", live[0]) == "conflict"
