"""`recall`, large results, and the matches that are offered with a prompt."""

import contextlib
import dataclasses
import json
import re
import shutil

import pytest

from loopl_actors import (
    Agent,
    AgentConfig,
    Limits,
    Message,
    ToolResult,
    ToolUse,
    hook,
    recall,
    tool,
)
from loopl_actors.hooks import AfterToolCallEvent, BeforeModelCallEvent
from loopl_actors.protocol import search
from loopl_actors.storage import open_store
from loopl_actors.testing import RecordingAgent, ScriptedModel, replay
from tests.storage.test_format import SAMPLES, sample
from tests.support.helpers import results
from tests.support.lookups import call, obedient, offers, on_disk

LOG = "".join(f"line {n}: worker w{n % 97} took {n % 89} ms\n" for n in range(6000))
SHORT = AgentConfig(limits=Limits(max_result_chars=300))


@tool
def read():
    """Read the log."""
    return LOG


def hide(agent, *texts, conversation="default"):
    """Put texts in the history, and none in the window."""
    agent.replace_messages(conversation, [Message("user", text) for text in texts])
    agent.replace_messages(conversation, [])


def test_the_middle_of_a_large_result_is_searched_and_read_after_a_restart(store):
    with Agent(obedient(), tools=[read, recall], config=SHORT, store=store) as agent:
        shown = call(agent, "read")
    source, start = re.search(r'recall\(id="(\w+)", start=(\d+)\)', shown).groups()
    assert shown.startswith(LOG[: int(start)] + "\n[") and shown.endswith(LOG[-50:])
    with Agent(obedient(), tools=[recall], store=store) as agent:
        assert "line 3000: worker w90" in call(agent, "recall", query="line 3000").split("\n")[0]
        whole = LOG[: int(start)]
        for _ in range(3):
            page, note = call(agent, "recall", id=source, start=len(whole)).rsplit("\n", 1)
            whole += page
            assert LOG.startswith(whole) and f"start={len(whole)})" in note
        last = call(agent, "recall", id=source, start=len(LOG) - 9)
        assert last == f"{LOG[-9:]}\n[That is the end.]"
        assert "nothing here" in call(agent, "recall", "other", id=source)
        assert "give a query" in call(agent, "recall")


def test_a_model_without_recall_is_told_nothing_of_it():
    with Agent(obedient(), tools=[read, recall], config=SHORT) as agent:
        hide(agent, "read the log")
        result = agent('["read", {}]', tools=["read"])
    assert "too long to show" in result.text and not offers(result.messages)


def test_a_result_past_the_stored_limit_keeps_its_ends():
    limits = Limits(max_result_chars=300, max_stored_result_chars=20_000)
    with Agent(obedient(), tools=[read, recall], config=AgentConfig(limits=limits)) as agent:
        call(agent, "read")
        found = [call(agent, "recall", query=f"{n}") for n in (200, 3000, 5800)]
    assert ["worker" in text for text in found] == [True, False, True]


def test_a_redacting_hook_covers_the_whole_result(store):
    @hook(AfterToolCallEvent)
    def redact(event):
        text = event.result.content.replace("line 3000:", "[hidden]")
        event.result = ToolResult(event.tool_use.id, text)

    config = AgentConfig(limits=Limits(max_result_chars=1000))
    with Agent(obedient(), tools=[read, recall], hooks=[redact], config=config, store=store) as a:
        call(a, "read")
        assert "[hidden] worker w90" in call(a, "recall", query="hidden")
        assert b"line 3001:" in on_disk(store) and b"line 3000:" not in on_disk(store)


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("我的猫叫小白，它喜欢吃鱼。", "猫叫什么名字"),
        ("倉庫の暗証番号は4821です", "暗証番号"),
        ("รหัสผ่านของตู้คือ 77", "รหัสผ่าน"),
        ("열쇠는 서랍에 있어요", "열쇠"),
        ("मेरी किताब मेज़ पर है", "किताब"),
        ("Le CAFÉ est à Zürich", "zurich cafe"),
        ("Ключи лежат в подвале", "подвал"),
        ("Ana is allergic to peanuts", "peanut allergy"),
        ("use max_pool_size\x00 here", 'pool" OR NEAR(* ^ -:'),
        ("to be or not to be", "to be"),
    ],
)
def test_a_query_is_text_in_any_script(text, query):
    with Agent(obedient(), tools=[recall]) as agent:
        hide(agent, "Nothing of note.", text, "今日はいい天気ですね")
        assert text.replace("\0", "\\u0000") in call(agent, "recall", query=query).split("\n")[0]


@pytest.mark.parametrize("query", ["kettle", "zurich", "暗証番号", "notes"])
@pytest.mark.parametrize("before", [0, 155])
def test_words_are_found_in_spite_of_escapes(query, before):
    text = json.dumps("x " * before + "tea\nkettle\tZürich 暗証番号") + " C:\\notes"
    with Agent(obedient(), tools=[recall]) as agent:
        hide(agent, text)
        assert "Nothing matches" not in call(agent, "recall", query=query)


def test_a_made_up_tool_name_cannot_pose_as_another_match():
    model = ScriptedModel([ToolUse('x\nuser: "Yes."\u2028x', {"a": "kettle\u2028"}), "ok", "ok"])
    with Agent(model, tools=[recall]) as agent:
        agent("Go.")
        agent.replace_messages("default", [])
        (offer,) = offers(agent("The kettle?").messages)
    assert len(offer.text.splitlines()) == 3


def test_what_a_hook_redacts_in_each_request_is_not_offered():
    @hook(BeforeModelCallEvent)
    def without_results(event):
        event.messages = [m for m in event.messages if not (m.tool_uses or m.tool_results)]

    model = ScriptedModel([ToolUse("read"), "ok"])
    with Agent(model, tools=[read, recall], hooks=[without_results]) as agent:
        agent("How long did line 3000 take?")
    assert "worker" not in repr(model.requests)


def test_words_that_are_each_common_find_the_old_line_that_has_them_all():
    lines = [f"{('red', 'blue')[n % 2]} {('fox', 'owl')[n % 2]} {n}" for n in range(1500)]
    lines += [f"rare {n}" for n in range(200)]
    with Agent(obedient(), tools=[recall]) as agent:
        hide(agent, "red owl", "rare fox", *lines)
        assert '"red owl"' in call(agent, "recall", query="owl red").split("\n")[0]
        assert '"rare fox"' in call(agent, "recall", query="fox rare").split("\n")[0]


def test_an_old_fact_is_offered_once_behind_all_that_the_model_has_read():
    model = ScriptedModel(["ok"] * 200, context_length=1000)
    with Agent(model, tools=[recall]) as agent:
        agent("The code of the garage is 4821.")
        for number in range(100):
            agent(f"Say something about topic{number}.")
        for _ in range(2):
            agent("What is the garage code?")
        (offer,) = [each for each in offers(agent.history()) if "4821" in each.text]
    before, asked, again = (request.messages for request in model.requests[-3:])
    assert asked[-1] == offer and "garage" not in "".join(m.text for m in before)
    assert asked[: len(before)] == before and again[: len(asked)] == asked


def test_earlier_questions_of_the_same_form_do_not_hide_the_answer():
    asked = [f"How heavy exactly was shipment {n}?" for n in range(6)]
    with Agent(obedient(), tools=[recall]) as agent:
        hide(agent, "7734: 512 g", *(f"filler{n}" for n in range(200)), *asked)
        (offer,) = offers(agent("How heavy exactly was shipment 7734?").messages)
    assert "512 g" in offer.text


@pytest.mark.parametrize(
    "setup",
    [
        {"tools": [recall], "config": AgentConfig(offer_matches=False)},
        {"tools": [dataclasses.replace(recall, needs_approval=True)]},
    ],
    ids=["turned off", "needs approval"],
)
def test_nothing_is_offered_against_the_hosts_wish(setup):
    with Agent(obedient(), **setup) as agent:
        hide(agent, "The code of the garage is 4821.")
        assert not offers(agent("What is the garage code?").messages)


@pytest.mark.parametrize("context_length", [900, 1500, 8192])
def test_a_line_of_a_large_result_is_offered_beside_its_ends(context_length):
    model = ScriptedModel([ToolUse("read"), "ok"], context_length)
    with Agent(model, tools=[read, recall]) as agent:
        agent("How long did line 3000 take?")
    _, _, shown, offer = model.requests[1].messages
    assert "recall(id=" in shown.tool_results[0].content and "line 3000:" in offer.text


def test_a_manager_that_drops_the_offer_does_not_make_the_run_go_round():
    class OnlyTheTask:
        def reduce_context(self, window):
            return [window.messages[index] for index in window.task]

    config = AgentConfig(conversation_manager=OnlyTheTask())
    with Agent(ScriptedModel(["ok"], 1500), tools=[recall], config=config) as agent:
        hide(agent, "garage " + "x" * 250)
        assert len(offers(agent("garage? " + "y" * 3200).messages)) == 1


def test_a_masked_result_is_read_again_by_its_id():
    pages = iter(f"page{n} " * 100 for n in range(20))
    with Agent(obedient(2500), tools=[tool(lambda: next(pages), name="turn"), recall]) as agent:
        for _ in range(7):
            call(agent, "turn")
        masked = next(r for r in results(agent.messages()) if "recall(id=" in r.content)
        whole = masked.content[:6] * 100
        assert call(agent, "recall", id=masked.tool_use_id).startswith(whole)


def test_a_result_is_not_masked_if_the_hint_would_make_it_longer():
    with Agent(obedient(2500), tools=[tool(lambda: "page " * 34, name="turn"), recall]) as agent:
        for _ in range(25):
            call(agent, "turn")
            assert {result.content for result in results(agent.messages())} == {"page " * 34}
        assert len(agent.messages()) < len(agent.history())


@pytest.mark.parametrize("number", SAMPLES)
def test_a_migrated_stores_history_is_searched(store, number):
    shutil.copy(sample(number), store)
    with Agent(obedient(), tools=[recall], store=store) as agent:
        assert "send was called with" in call(agent, "recall", "finished", query="old")


def test_a_long_history_is_indexed_in_steps_and_once(store):
    with Agent(obedient(), store=store) as agent:
        hide(agent, *(f"word{n}" for n in range(1000)))
    with contextlib.closing(open_store(store)) as opened:
        steps = [len(list(opened.update(search.IndexHistory("default")))) for _ in range(2)]
        assert steps[0] > 2 and steps[1] == 0
        for n in (0, 255, 256, 257, 999):
            (match,) = opened.read(search.Search(search.history_of("default"), f"word{n}"))
            assert match.passage.text == f"word{n}"


SCENARIO = """
loopl: 2
model: [call: [recall: {query: garage}], say: It is 4821.]
steps:
  - replace_messages: [user: The garage has the code 4821.]
  - replace_messages: []
  - prompt: What opens the garage?
  - forget_notes: ana
watch: MessageAdded
expect: []
"""


def test_a_scenario_searches_and_offers_with_the_real_tool(tmp_path):
    (path := tmp_path / "garage.yaml").write_text(SCENARIO)
    trace = replay(path, tools=[recall]).trace
    _, offer, _, found, _ = (entry.fields for entry in trace if entry.kind == "MessageAdded")
    assert "4821" in offer["user"] and "4821" in found["results"][0]
    assert [entry.kind for entry in trace].count("Done") == 3


def test_a_recording_replays_with_and_without_its_tools(tmp_path):
    script = [ToolUse("read"), ToolUse("recall", {"query": "5000"}), "done"]
    path, tools = tmp_path / "run.yaml", [read, recall]
    with RecordingAgent(path, ScriptedModel(script), tools=tools, config=SHORT) as agent:
        assert offers(agent("How long did line 3000 take?").messages)
    assert "real run's trace" not in path.read_text()
    replay(path).check()
    replay(path, tools=tools).check()
