import io

from loopl_actors import ToolUse, calculator, events, sub_agent, tool
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.tree import tool_lines
from loopl_actors.cli.views import AnswerView
from loopl_actors.testing import ScriptedModel


def drawn(happened):
    view = AnswerView(Screen(stream := io.StringIO()), io.StringIO())
    for event in happened:
        view.show(event)
    return stream.getvalue().splitlines()


def test_nested_sub_agents_are_drawn_below_their_callers(start):
    clerk = sub_agent("clerk", "Does sums.", tools=[calculator])
    office = sub_agent("office", "Has a clerk.", tools=[clerk])
    calls = [ToolUse(name, {"task": "Sum"}) for name in ("office", "clerk")]
    model = ScriptedModel([*calls, ToolUse("calculator", {"expression": "3*17"}), *"abc"])
    assert drawn(start(model, tools=[office]).stream("Go")) == [
        '→ office(task="Sum")',
        "├─ office",
        '│  → clerk(task="Sum")',
        "│  ├─ clerk",
        '│  │  → calculator(expression="3*17")',
        "│  │  ← calculator: 51",
        "│  ← clerk: a",
        "← office: b",
    ]


def test_sub_agents_that_work_side_by_side_are_told_apart():
    parent = events.RunRef("default", "r")
    happened = [
        events.ToolStarted(ToolUse(name, {}, name), conversation=f"clerk/{job}", parent=parent)
        for job, name in ["1a", "1b", "2c", "1d"]
    ]
    lines = ["├─ clerk", "│  → a()", "│  → b()", "├─ clerk 2", "│  → c()", "├─ clerk", "│  → d()"]
    assert drawn(happened) == lines


def test_a_sub_agents_tools_are_listed_below_it():
    pay = tool(lambda: None, name="pay", needs_approval=lambda arguments, context: True)
    clerk = sub_agent("clerk", "Pays\nbills.\n\nMore.", tools=[pay], needs_approval=True)
    assert list(tool_lines([sub_agent("office", "", tools=[clerk, pay]), pay])) == [
        "office",
        "├─ clerk (needs approval): Pays bills.",
        "│  └─ pay (may need approval)",
        "└─ pay (may need approval)",
        "pay (may need approval)",
    ]


def test_an_outage_is_named_once_for_each_cause():
    happened = [events.ModelFallback("small", f"big: {cause}") for cause in (503, 503, 429)]
    assert drawn(happened) == [f"Asking small in place of big: {cause}" for cause in (503, 429)]
