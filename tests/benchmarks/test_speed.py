"""The timed workloads' inputs, checks and arithmetic. The runs themselves stay out of the suite."""

import asyncio
from argparse import Namespace
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import pytest

from benchmarks import host, levers, report, speed, texts, turns
from benchmarks.measure import Measurement
from benchmarks.plan import Plan, Reply
from benchmarks.task_format import Step
from benchmarks.tuning import TUNED
from benchmarks.workloads import WORKLOADS, drawn


def measured(seconds, right=True, calls=()):
    reply = Reply("Done.", False, list(calls), seconds)
    return Measurement(seconds, 1, 1, 1, 1, [True], [right], [reply])


@pytest.mark.parametrize("name", WORKLOADS)
def test_inputs_follow_the_seed(name):
    make = WORKLOADS[name]
    assert make("1 1", 1) == make("1 1", 1) != make("1 2", 1)
    assert make("1 1", 0.01).tasks and name in TUNED


def test_the_workloads_have_their_stated_sizes_and_avoid_the_row_of_cold():
    made = {name: make("0 1", 1) for name, make in WORKLOADS.items()}
    assert (len(turns.kit()), len(drawn("0"))) == (20, 68)
    assert len({task.step.conversation for task in made["crowd"].tasks}) == 16
    assert len({step.conversation for step in made["busy"].background}) == 8
    later = {task.row for work in made.values() if work.after_cold for task in work.tasks}
    assert made["cold"].tasks[0].row not in later


def test_a_turn_is_passed_by_its_own_right_calls_and_an_answer():
    for turn in drawn("0"):
        right = [call for call, _ in turn.recorded().calls]
        assert turn.passed("Done.", right)
        assert not turn.passed("Done.", []) and not turn.passed(" ", right)


def test_recorded_asks_what_work_asks_after_the_earlier_turns():
    live, recorded = (WORKLOADS[name]("0 1", 2).tasks for name in ("work", "recorded"))
    assert [turn.step.prompt for turn in live] == [turn.step.prompt for turn in recorded]
    for turn in recorded:
        earlier = turns.rows()[turn.row].prompts[: turn.number]
        assert [exchange.prompt for exchange in turn.history] == earlier


def test_an_edit_needs_the_whole_file_with_its_one_change():
    for edit in texts.edits(Random(0), 10):
        right = edit.text.replace(edit.old, edit.new)
        assert edit.text.count(edit.old) == 1
        passed = [
            edit.passed("Saved.", [("write_file", {"content": text})])
            for text in (right, edit.text, right[:-20])
        ]
        assert passed == [True, False, False]


def test_the_interactive_prompt_is_timed_while_the_background_runs(monkeypatch):
    class Side:
        async def ask(self, conversation, prompt, background):
            asked.append((prompt, background))
            if background:
                await asyncio.Event().wait()
            return "Done.", False

        async def idle(self, seconds):
            pass

        def totals(self):
            return len(asked), 0

    asked = []
    monkeypatch.setattr(host, "BACKGROUND_LEAD_S", 0)
    warm_up, behind, timed = ([Step(text, text)] for text in ("hello", "behind", "timed"))
    plan = Plan("", "", 1, warm_up=warm_up, background=behind, prompts=timed)
    outcome = asyncio.run(host.drive(plan, nullcontext(Side()), defaultdict(list)))
    assert asked == [("hello", False), ("behind", True), ("timed", False)]
    assert (len(outcome.replies), outcome.prefilled) == (1, 2)


def test_the_mean_needs_every_workload_and_shows_its_spread():
    sides = {
        "ours": {1: measured(10), 2: measured(10)},
        "default": {1: measured(10), 2: measured(40)},
        "tuned": {1: measured(9), 2: measured(9)},
    }
    results = dict.fromkeys(WORKLOADS, sides)
    text = report.ratios(results)
    assert "| cold | 2.00× (1.00 to 4.00) | 1.5×, met | 0.90× (0.90 to 0.90) | 1×, missed |" in text
    assert "mean of all** | 2.00× (1.00 to 4.00) |  | 0.90× (0.90 to 0.90) | 2×, missed |" in text
    bars = ElementTree.fromstring(report.chart(results)).findall("{*}rect[@x='75']")
    assert [bar.get("width") for bar in bars[:3]] == ["200", "500", "180"]
    del results["chat"]
    assert "mean" not in report.ratios(results)


def test_a_quick_failure_meets_no_target():
    results = {"work": {"ours": {1: measured(1, right=False)}, "default": {1: measured(10)}}}
    assert "| 2×, quicker but did less |" in report.ratios(results)


def test_turns_with_other_calls_are_left_out_of_the_like_for_like_table():
    one, other = [("f", {"n": 1})], [("f", {"n": 2})]
    ours = {1: measured(2, calls=one), 2: measured(1, calls=one)}
    peer = {1: measured(6, calls=one), 2: measured(50, calls=other)}
    assert "| work | 3.00×, in 1 |" in report.same_calls({"work": {"ours": ours, "default": peer}})


def test_saved_results_are_not_made_again_and_a_variant_is_a_side_of_its_own(tmp_path, monkeypatch):
    def measure(work, gguf, threads, peer, folder, options, off):
        found.append(sorted(path.name for path in folder.glob("cache/*")))
        (folder / "cache").mkdir(exist_ok=True)
        (folder / "cache" / "prefix").touch()
        return measured(3 if off else 2)

    found = []
    monkeypatch.setattr(speed, "measure", measure)
    settings = {"gguf": Path("m.gguf"), "threads": 1, "scale": 1, "seed": None, "runs": 1}
    options = Namespace(out=tmp_path, sides=["ours"], off=[], option=[], peer_flags="", **settings)
    options.seed = speed.settle_seed(options)
    for _ in range(2):
        speed.run(["cold", "restart"], options)
    assert found == [[], ["prefix"]]
    options.off = ["drafts"]
    assert "| ours without drafts |  | 1.50× (one run) |" in speed.run(["restart"], options)
    assert found[2:] == [[], ["prefix"]]
    options.scale = 2
    with pytest.raises(SystemExit, match="another --out"):
        speed.settle_seed(options)


@pytest.mark.parametrize("lever", levers.LEVERS)
def test_a_lever_names_something_that_the_worker_has(lever):
    with levers.switch_off(lever) as replacement:
        assert replacement is levers.LEVERS[lever][1]
