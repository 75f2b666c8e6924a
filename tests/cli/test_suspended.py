from pathlib import Path

import pytest

from loopl_actors import Agent, Prompt, ToolUse, events
from loopl_actors.testing import ScriptedModel
from tests.cli.harness import HOSTILE, OBEYED, Terminal, loopl
from tests.cli.sample_tools import send
from tests.soak.kit import Inbox


@pytest.fixture
def kept(server, tool_flags):
    """The flags for a store with two suspended runs, the first of which has an approved call."""
    inbox, model = Inbox(), ScriptedModel([ToolUse("send", {"text": "once"})])
    with Agent(model, tools=[send], store="a.db") as agent:
        for text in ("Send it.", f"Then {HOSTILE}"):
            agent.supervisor.tell(Prompt(text, reply_to=inbox))
        asked = inbox.take(events.ApprovalNeeded)
    with Agent(model, store="a.db") as agent:
        agent.decide(asked.approval_id, True)
    server.replies = [["One."], ["Two."], ["Three."]]
    return *server.flags, *tool_flags, "--store", "a.db"


def reasons():
    with Agent(ScriptedModel([]), store="a.db") as agent:
        return [run.result.reason if run.result else run.state for run in agent.runs()]


def test_a_script_must_say_what_becomes_of_them(kept):
    done = loopl("run", "New", *kept)
    assert done.returncode == 2 and "--suspended resume" in done.stderr.splitlines()[-1]
    assert "Send it." in done.stderr and not any(code in done.stderr for code in OBEYED)
    assert reasons() == ["suspended"] * 2


@pytest.mark.parametrize(
    ("arguments", "stdout", "ends"),
    [
        (["New", "--suspended", "resume"], "Three.\n", [None] * 3),
        (["New", "--suspended", "discard"], "One.\n", ["cancelled", "cancelled", None]),
        ([], "One.\nTwo.\n", [None] * 2),
    ],
)
def test_run_finishes_or_discards_them(kept, arguments, stdout, ends):
    done = loopl("run", *arguments, *kept)
    assert (done.returncode, done.stdout, reasons()) == (0, stdout, ends)
    assert Path("outbox").exists() == (ends[0] is None)


def test_run_asks_at_a_terminal_and_ctrl_c_changes_nothing(kept):
    with Terminal("run", "New", *kept) as terminal:
        terminal.expect("[r/d]")
        terminal.type("\x03")
        assert terminal.status() == 130
    assert reasons() == ["suspended"] * 2


@pytest.mark.parametrize(
    ("keys", "last", "ends"),
    [("r", "Three.", [None] * 3), ("discard", "One.", ["cancelled", "cancelled", None])],
)
def test_chat_names_them_and_asks(kept, keys, last, ends):
    with Terminal("chat", *kept) as terminal:
        terminal.at_prompt("Suspended in default")
        terminal.type("New\r")
        terminal.expect("[r/d]")
        terminal.type(f"{keys}\r")
        terminal.at_prompt(last)
    assert reasons() == ends
