"""The accuracy benchmarks' own tasks, and how an answer to one is checked."""

import pytest

from benchmarks import held_out, thirty_tasks
from benchmarks.task_format import Task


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


def test_each_task_has_a_conversation_of_its_own():
    for tasks in (*thirty_tasks.TASKS.values(), *held_out.TASKS.values()):
        assert len({task.step.conversation for task in tasks}) == len(tasks)
