"""Caching, batching and drafting change no reply. Real llama.cpp, on tiny random weights."""

import random
from collections import Counter

import pytest

from loopl_actors.protocol.stream import Loading
from model_worker import llama
from model_worker.engine import engine, loading
from model_worker.engine.drafter import Drafter
from model_worker.engine.scheduler import Scheduler
from model_worker.speculative.costs import nominal
from tests.worker.rig import Rig, assert_as_cold, cold, raw, request, words
from tests.worker.toys import TEMPLATE, token_of

pytestmark = pytest.mark.usefixtures("layout")

SYSTEM = words(150, seed=99)


def test_the_toys_notice_a_change_far_back_in_the_prompt(any_toy):
    replies = {cold(any_toy, request(words(10, seed) + words(60))) for seed in range(4)}
    assert len(replies) > 1
    for wrong in replies - {cold(any_toy, asked := request(words(10) + words(60)))}:
        with pytest.raises(AssertionError):
            assert_as_cold(wrong, any_toy, asked)


def test_the_next_turn_evaluates_nothing_before_the_last_reply(any_toy):
    rig = Rig(any_toy)
    first = rig.ask(request(words(500)))
    turn = request(words(500), first.text, words(20, seed=1))
    second = rig.ask(turn)
    assert second.usage.cached_tokens >= first.usage.input_tokens
    assert_as_cold(second.text, any_toy, turn)


def test_an_empty_think_block_that_history_drops_costs_nothing_before_it(any_toy):
    block = "<think>\n\n</think>\n\n"
    rig = Rig(any_toy, template=TEMPLATE.replace("assistant\n{%", f"assistant\n{block}{{%"))
    first = rig.ask(request(words(300)))
    second = rig.ask(request(words(300), first.text, "go on"))
    assert 0 < first.usage.input_tokens - second.usage.cached_tokens < 2 * len(block)


def test_the_system_prompt_stays_cached_when_the_window_is_cut(any_toy):
    rig, texts = Rig(any_toy), [words(60, seed) for seed in range(5)]
    rig.ask(request(*texts[:3], system_prompt=SYSTEM))
    assert rig.ask(request(*texts[2:], system_prompt=SYSTEM)).usage.cached_tokens >= len(SYSTEM)


def test_a_rewritten_reply_is_resumed_from_the_end_of_the_prompt(any_toy):
    rig = Rig(any_toy)
    first = rig.ask(request(words(200)))
    turn = request(words(200), "0 something else", "go on")
    second = rig.ask(turn)
    assert second.usage.cached_tokens >= first.usage.input_tokens - 1
    assert_as_cold(second.text, any_toy, turn)


def test_a_prompt_that_parts_from_the_last_is_answered_as_by_a_fresh_worker(any_toy):
    rig = Rig(any_toy)
    rig.ask(request("A B C", system_prompt=SYSTEM))
    other = request("A B D", system_prompt=SYSTEM)
    answer = rig.ask(other)
    assert_as_cold(answer.text, any_toy, other)
    assert answer.usage.cached_tokens >= len(SYSTEM)


def test_an_edit_behind_an_overwritten_window_is_reported_as_a_miss(toys, tmp_path):
    """A saved state holds only the last 8 tokens of the window's layers."""
    rig, store = Rig(toys["gemma3"]), str(tmp_path / "db")
    rig.ask(request(words(40), store=store))
    rig.engine.shut_down()
    edited = request(words(40)[:36] + "EDIT" + words(30, seed=1), store=store)
    answer = Rig(toys["gemma3"]).ask(edited)
    assert_as_cold(answer.text, toys["gemma3"], edited)
    assert answer.usage.cached_tokens == 0


def test_an_edit_at_10_of_40_tokens_with_a_window_of_8(toys):
    rig = Rig(toys["gemma3"])
    rig.ask(request(words(40)))
    edited = request(words(40)[:3] + "E" + words(40)[4:])
    answer = rig.ask(edited)
    assert_as_cold(answer.text, toys["gemma3"], edited)
    assert answer.usage.cached_tokens <= 10


def test_a_crowd_shares_one_prefix_and_each_gets_its_own_reply(any_toy):
    crowd = [request(words(20, n), conversation=f"c{n}", system_prompt=SYSTEM) for n in range(16)]
    rig = Rig(any_toy, context_length=2048)
    answers = rig.ask_all(crowd)
    for answer, one in zip(answers, crowd, strict=True):
        assert_as_cold(answer.text, any_toy, one)
    assert rig.stats.prefilled_tokens < len(SYSTEM) + 20 + 16 * 42


@pytest.mark.parametrize("kv_tokens", [None, 600])
def test_conversations_that_overfill_the_pool_all_get_their_own_replies(
    any_toy, kv_tokens, tmp_path
):
    """Pausing, eviction, parking and the disk, with conversations that come and go."""
    settings = {"context_length": 512, "kv_tokens": kv_tokens, "max_tokens": 48}
    rig, chance = Rig(any_toy, **settings), random.Random(0)
    histories = {name: [] for name in "abcdef"}
    for _ in range(8):
        turns = []
        for name in chance.sample(sorted(histories), chance.choice([1, 1, 5])):
            histories[name] = [*histories[name][-4:], words(20, chance.random())]
            store = str(tmp_path / "db") if name < "d" else None
            fields = {"conversation": name, "system_prompt": SYSTEM[:70], "store": store}
            turns.append(request(*histories[name], **fields))
        for turn, answer in zip(turns, rig.ask_all(turns), strict=True):
            assert_as_cold(answer.text, any_toy, turn, **settings)
            histories[turn.conversation].append(answer.text)


@pytest.mark.parametrize("layout", ["cpu"], indirect=True)
def test_the_pool_grows_parks_and_repacks_without_losing_a_token(toy):
    rig = Rig(toy, context_length=8192, max_tokens=80)
    context, sizes = rig.engine.context, {"a": 3500, "b": 1500, "c": 30}
    starts = [request(words(size, size), conversation=name) for name, size in sizes.items()]
    assert context.cells < 4000
    firsts = rig.ask_all(starts)
    assert context.cells > 4000
    for start, first in reversed(list(zip(starts, firsts, strict=True))):
        turn = request(start.messages[0].text, first.text, "more", conversation=start.conversation)
        answer = rig.ask(turn)
        assert answer.usage.cached_tokens > first.usage.input_tokens
        assert_as_cold(answer.text, toy, turn, context_length=8192, max_tokens=80)


def count_work(toy):
    """What it takes to answer eight prompts of 900 tokens that share no text."""
    rig = Rig(toy, context_length=8192, max_tokens=32)
    engine, work = rig.engine, Counter()
    engine.drafter, decode = Drafter(), engine.context.decode

    def counting(runs):
        width = sum(len(tokens) for _, _, tokens, _ in runs)
        work.update(tokens=width, visits=width * engine.context._high_water, steps=1)
        work["until_first"] += width * (not any(answer.done for answer in rig.answers.values()))
        decode(runs)

    engine.context.decode = counting
    rig.ask_all([request(words(881, n), conversation=f"c{n}") for n in range(8)])
    return work["until_first"], work["tokens"], work["visits"], engine.context.cells, work["steps"]


@pytest.mark.parametrize("layout", ["cpu"], indirect=True)
def test_long_prompts_in_turn_answer_sooner_and_visit_fewer_cells(toy, monkeypatch):
    monkeypatch.setattr(loading, "_CPU_WIDTHS", loading._PLAIN_WIDTHS)
    assert count_work(toy) == (1855, 7405, pytest.approx(9.9e6, abs=5e4), 3072, 153)
    monkeypatch.setattr(Scheduler, "_too_dense", lambda *arguments: False)
    assert count_work(toy) == (7377, 7406, pytest.approx(28.3e6, abs=5e4), 8192, 63)


def test_a_cancel_in_the_second_slice_stops_the_third(toy):
    rig = Rig(toy, context_length=8192)
    id = rig.start(request(words(4096)))
    rig.engine.step()
    rig.engine.step()
    rig.engine.cancel(id)
    assert not rig.engine.busy and rig.stats.steps == 2
    turn = request(words(4096)[: 3 * rig.engine.scheduler.width])
    answer = rig.ask(turn)
    assert answer.usage.cached_tokens == rig.engine.scheduler.width * 2
    assert_as_cold(answer.text, toy, turn, context_length=8192)


def test_a_cancel_while_decoding_leaves_the_others_alone(any_toy):
    rig = Rig(any_toy)
    kept = request("kept", conversation="kept")
    gone, id = rig.start(request("gone")), rig.start(kept)
    while not rig.answers[gone].text:
        rig.engine.step()
    rig.engine.cancel(gone)
    rig.finish()
    assert not rig.answers[gone].done
    assert_as_cold(rig.answers[id].text, any_toy, kept)


def test_a_hint_is_evaluated_ahead_and_shared(any_toy):
    rig = Rig(any_toy)
    rig.prepare(request(conversation="", system_prompt=SYSTEM))
    turn = request("hi", system_prompt=SYSTEM)
    answer = rig.ask(turn)
    assert answer.usage.cached_tokens > len(SYSTEM)
    assert_as_cold(answer.text, any_toy, turn)


def test_a_late_hint_costs_and_evicts_nothing(any_toy):
    rig = Rig(any_toy)
    rig.ask(request(words(100), "a reply", "and then"))
    steps = rig.stats.steps
    rig.prepare(request(words(100), "a reply"))
    assert rig.stats.steps == steps


def test_a_request_overtakes_a_hint(toy):
    rig = Rig(toy)
    rig.engine.prepare(raw(request(words(900), conversation="later")))
    rig.engine.start_idle_prefill()
    rig.engine.step()
    answer = rig.ask(request("now"))
    assert rig.stats.prefilled_tokens <= rig.engine.scheduler.width + answer.usage.input_tokens
    assert list(rig.engine.idle_prefill.pending) == [("later", None)]


def test_drafts_save_steps_and_change_nothing(toy):
    rig = Rig(toy, max_tokens=200)
    rig.engine.drafter.costs = nominal()
    for name in "ab":
        answer = rig.ask(request("repeat", conversation=name))
        assert_as_cold(answer.text, toy, request("repeat"), max_tokens=200)
    assert rig.stats.accepted_tokens > 100 and rig.stats.steps < 300


class Oracle(Drafter):
    """Drafts a known reply, with its last token wrong, and every fifth before it."""

    def __init__(self, reply):
        self.reply = list(map(token_of, reply))
        self.reply[::-5] = [token + 1 for token in self.reply[::-5]]

    def propose(self, generations, width, room):
        return [(g, token) for g in generations for token in self.reply[len(g.reply) :][:room]]


@pytest.mark.parametrize("length", range(20, 23))
def test_a_hybrid_takes_back_a_wrong_draft_even_at_the_end_of_a_reply(toys, length, monkeypatch):
    monkeypatch.setattr(loading, "_ROLLBACK_SHARE", 100)
    path, asked = toys["lfm2"], request(words(40))
    rig, reply = Rig(path, max_tokens=length), cold(path, asked, max_tokens=length)
    assert type(rig.engine.drafter) is not Drafter
    rig.engine.drafter = Oracle(reply)
    assert rig.ask(asked).text == reply
    assert rig.stats.drafted_tokens > rig.stats.accepted_tokens > 10
    # A reply that is taken up again depends most on the state that the last draft left.
    rig.engine.drafter, more = Drafter(), request(words(40), reply)
    answer = rig.ask(more)
    assert answer.usage.cached_tokens == answer.usage.input_tokens - 1
    assert_as_cold(answer.text, path, more, max_tokens=length)


def test_a_hybrid_with_a_large_state_gets_no_drafts(toys, monkeypatch):
    monkeypatch.setattr(llama.Weights, "recurrent_state_bytes", lambda self: self.size / 20)
    assert type(Rig(toys["lfm2"]).engine.drafter) is Drafter


def test_only_a_slow_prompt_reports_its_progress(toy, monkeypatch):
    def progress(seconds):
        monkeypatch.setattr(engine, "_SLOW_READ_S", seconds)
        events = Rig(toy, context_length=4096).ask(request(words(2000))).events
        return [(e.stage, e.fraction) for e in events if isinstance(e, Loading)]

    assert not progress(3600)
    reports = progress(0)
    assert len(reports) > 3 and reports == sorted(set(reports)) and reports[-1] == ("read", 1)


def test_the_reply_may_use_the_room_that_is_left_and_no_more(toy):
    rig = Rig(toy, context_length=128, max_tokens=None)
    answer = rig.ask(request(words(60)))
    assert answer.usage.input_tokens + answer.usage.output_tokens == 128
    assert answer.stop_reason == "max_tokens"
    id = rig.start(request(words(120)))
    assert rig.failures[id].kind == "overflow" and "128" in rig.failures[id].message


def test_a_bad_request_fails_alone(toy):
    rig = Rig(toy)
    good = rig.start(request("good"))
    bad = rig.start({"conversation": "bad", "messages": 3})
    rig.finish()
    assert list(rig.failures) == [bad] and rig.answers[good].done
