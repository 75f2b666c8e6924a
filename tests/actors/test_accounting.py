"""Times on runs and messages, pages of runs, and usage by model."""

import shutil
from datetime import UTC, datetime

import pytest

from loopl_actors import (
    FallbackModel,
    GetRuns,
    Message,
    ModelThrottledError,
    Prompt,
    ToolUse,
    Usage,
    events,
    sub_agent,
)
from loopl_actors.testing import ScriptedModel, VirtualClock
from tests.storage.test_format import SAMPLES, sample
from tests.support.hosts import office


def texts(runs):
    return [run.text for run in runs]


def test_runs_and_messages_have_the_times_of_their_commits(start, stuck, hang, inbox):
    agent = start(tools=[stuck], clock=(clock := VirtualClock(100)))
    agent.supervisor.tell(Prompt("call stuck", reply_to=inbox))
    hang.reached()
    clock.advance(5)
    assert [(run.created, run.ended) for run in agent.runs()] == [(100, None)]
    hang.release()
    result = inbox.result()
    assert [(run.created, run.ended) for run in agent.runs()] == [(100, 105)]
    history = agent.history()
    assert [message.time for message in history] == [100, 100, 105, 105]
    assert history == list(result.messages) and list(result.messages) == history
    assert history[0] in {Message("user", "call stuck")} and history[0] != history[3]
    assert not history[0] != result.messages[0]  # noqa: SIM202


@pytest.mark.parametrize("conversation", [None, "default"])
def test_runs_are_filtered_by_state(start, store, stuck, hang, inbox, conversation):
    with start(tools=[stuck], store=store) as agent:
        agent("done")
        agent.supervisor.tell(Prompt("call stuck {}"))
        agent.supervisor.tell(Prompt("next", reply_to=inbox))
        inbox.take(events.Accepted)
        hang.reached()
        states = "finished", "running", "queued", "suspended"
        found = [texts(agent.runs(conversation, limit=1, state=state)) for state in states]
        assert found == [["done"], ["call stuck {}"], ["next"], []]
    agent = start(tools=[stuck], store=store)
    assert texts(agent.runs(conversation, state="suspended")) == ["call stuck {}", "next"]
    assert agent.runs(conversation, state="running") == []


def test_since_is_inclusive_and_until_is_not(start):
    agent = start(clock=(clock := VirtualClock(10)))
    for text in "abcd":
        agent(text)
        clock.advance(10)
    assert texts(agent.runs(since=20, until=datetime.fromtimestamp(40, UTC))) == ["b", "c"]
    assert texts(agent.runs("default", until=20)) == ["a"]
    assert texts(agent.runs(until=30, before=agent.runs()[-1].cursor)) == ["a", "b"]


@pytest.mark.parametrize("filters", [{}, {"since": 0}, {"until": 99, "state": "finished"}])
def test_pages_skip_and_repeat_nothing_while_runs_come_and_go(start, store, filters):
    agent = start(store=store, clock=(clock := VirtualClock(10)))
    for number in range(8):
        agent(str(number), conversation=str(number))
        clock.advance(number % 3 == 0)
    seen, before = [], None
    while page := agent.runs(limit=3, before=before, **filters):
        seen, before = texts(page) + seen, page[0].cursor
        agent("new", conversation="new")
        agent.forget(page[0].conversation)
    assert seen == list("01234567")


@pytest.mark.parametrize("number", [number for number in SAMPLES if number < 3])
def test_the_rows_of_an_old_store_list_without_times(store, number):
    shutil.copy(sample(number), store)
    with office(store) as agent:
        old = agent.runs()
        agent("new", conversation="finished")
        assert {(run.created, run.ended) for run in old} == {(None, None)}
        assert agent.runs(before=agent.runs(limit=1)[0].cursor) == old
        assert agent.runs(before=old[2].cursor) == old[:2]
        assert texts(agent.runs(since=0)) == ["new"]
        assert [bool(m.time) for m in agent.history("finished")] == [False] * 7 + [True] * 2


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"since": datetime(2030, 1, 1)}, "no time zone; give it a tzinfo"),
        ({"until": "yesterday"}, "must be a datetime or seconds"),
        ({"until": float("nan")}, "no date"),
        ({"state": "done"}, "must be one of .*finished"),
        ({"before": "7"}, "the `cursor` of a listed run"),
        ({"before": 7}, "the `cursor` of a listed run"),
    ],
)
def test_a_bad_filter_raises_where_it_is_made(given, words):
    with pytest.raises((ValueError, TypeError), match=words):
        GetRuns(**given)


def test_usage_names_the_model_that_a_fallback_turned_to(start):
    first = ScriptedModel([[ToolUse("none"), Usage(5, 1)], ModelThrottledError("busy")])
    second = ScriptedModel([["Done.", Usage(7, 2)]])
    first.name, second.name = "first", "second"
    usage = start(FallbackModel(first, second))("Start.").metrics.usage
    assert usage == (Usage(5, 1, 0, "first"), Usage(7, 2, 0, "second"))


def test_usage_is_added_up_by_model_with_that_of_sub_agents(start):
    model = ScriptedModel(
        [
            [ToolUse("helper", {"task": "Go."}), Usage(10, 1, 2)],
            ["Gone.", Usage(100, 20, model="spare")],
            ["Done.", Usage(30, 3, 10)],
        ]
    )
    model.name = "main"
    agent = start(model, tools=[sub_agent("helper", "Helps.")])
    seen = list(agent.stream("Start."))
    used = [e.usage.model for e in seen if isinstance(e, events.ModelResponded)]
    assert used == ["main", "main"]
    expected = (Usage(40, 4, 12, "main"), Usage(100, 20, 0, "spare"))
    assert seen[-1].result.metrics.usage == expected
    assert [run.result.metrics.usage for run in agent.runs()] == [expected, expected[1:]]
