"""The benchmarks' inputs, checks and arithmetic. The runs themselves stay out of the suite."""

from random import Random
from xml.etree import ElementTree

import pytest

from benchmarks import held_out, report, thirty_tasks, workload_tools
from benchmarks.measure import Measurement
from benchmarks.task_format import Task
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("make", WORKLOADS.values())
def test_inputs_follow_the_seed(make):
    assert make(Random(1), 1) == make(Random(1), 1) != make(Random(2), 1)
    assert make(Random(1), 0.01).tasks


def test_the_workloads_have_their_stated_sizes():
    made = {name: make(Random(0), 1) for name, make in WORKLOADS.items()}
    assert (len(made["long"].tasks), len(made["crowd"].tasks)) == (40, 16)
    before, after = (f["limits.txt"].split("\n") for f in (made["edit"].files, made["edit"].edited))
    assert len(before) == 40
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 1


def test_the_right_calls_give_what_the_answer_must_say():
    tools = {tool.name: tool.function for tool in workload_tools.KITS["desk"]}
    for task in WORKLOADS["crowd"](Random(0), 1).tasks:
        [(name, arguments)] = task.calls
        assert task.passed(tools[name](**arguments), task.calls)


@pytest.mark.parametrize(
    ("module", "direct", "chained"), [(thirty_tasks, 20, 10), (held_out, 4, 6)]
)
def test_a_chained_task_depends_on_a_result(module, direct, chained):
    kinds = [task.chained for tasks in module.TASKS.values() for task in tasks]
    assert (kinds.count(False), kinds.count(True)) == (direct, chained)
    for kit, tasks in module.TASKS.items():
        tools = {tool.name: tool.function for tool in module.KITS[kit]}
        for task in (task for task in tasks if task.chained):
            (name, arguments), (_, later) = task.calls
            link = str(next(iter(later.values())))
            assert link in tools[name](**arguments) and link not in task.prompt


def test_a_task_needs_both_its_calls_and_its_facts():
    task = Task("?", [("f", {"city": "Oslo"})], ["6000|six thousand"])
    right = [("f", {"city": "oslo", "extra": 1})]
    assert task.passed("About 6,000.", right)
    assert not task.passed("About 600.", right)
    assert not task.passed("6000", [("f", {"city": "Rome"}), ("g", {"city": "Oslo"})])
    assert not Task("?", []).passed("Hello.", right)
    assert not Task("?").passed(" ", [])


def test_ratios_are_judged_against_their_targets():
    seconds = {"ours": 10, "default": 20, "tuned": 9}
    sides = {side: Measurement(time, 1, 1, 1, [True], []) for side, time in seconds.items()}
    results = dict.fromkeys(WORKLOADS, sides)
    text = report.ratios(results)
    assert "| short | 2.00× | 1.5×, met | 0.90× | 1×, missed |" in text
    assert "| geometric mean without chat | 2.00× |  | 0.90× | 1.5×, missed |" in text
    assert report.ratios({"short": {"ours": sides["ours"]}}) == ""
    bars = ElementTree.fromstring(report.chart(results)).findall("{*}rect[@x='75']")
    assert [bar.get("width") for bar in bars[:3]] == ["250", "500", "225"]


def test_a_recall_question_can_be_answered_only_from_four_tasks_earlier():
    tasks = WORKLOADS["long"](Random(0), 1).tasks
    for at in range(4, 40, 5):
        city = tasks[at].calls[0][1]["city"]
        assert [n for n, task in enumerate(tasks) if city in task.prompt] == [at - 4]
