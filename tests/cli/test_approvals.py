from pathlib import Path

import pytest

from tests.cli.harness import HOSTILE, OBEYED, Terminal, call, loopl

QUESTION = "Allow? [y/N, or a reason]"


def test_with_no_terminal_a_call_is_denied(server, tool_flags):
    server.replies = [[call("send", text="hi")], ["I could not."]]
    done = loopl("run", "Go", *server.flags, *tool_flags, stdin="y\n")
    assert (done.returncode, done.stdout) == (0, "I could not.\n")
    assert "no terminal" in server.results()[0]
    assert "✗ send: Not run: it was denied." in done.stderr
    assert not Path("outbox").exists()


def test_each_answer_decides_its_call(server, tool_flags):
    letter = f"{'word ' * 300}{HOSTILE} the end"
    answers = {letter: "Y\r", "b": "\r", "c": "yes, but shorter\r", "d": "\x04"}
    server.replies = [*([call("send", text=text)] for text in answers), ["Done."]]
    with Terminal("run", "Go", *server.flags, *tool_flags) as terminal:
        for number, keys in enumerate(answers.values(), 1):
            terminal.expect(QUESTION, number)
            terminal.type(keys)
        assert terminal.status() == 0
    asked = terminal.text.partition(QUESTION)[0].replace("\n", "").replace(" ", "")
    assert asked.count("word") == 300 and asked.endswith('theend")')
    assert not any(code in terminal.raw for code in OBEYED)
    assert Path("outbox").read_text() == f"{letter}\n"
    denied = "Error: Not run: it was denied."
    assert server.results() == ["sent", denied, f"{denied} yes, but shorter", denied]


def test_keys_typed_early_approve_nothing_and_ctrl_c_stops_the_run(server, tool_flags):
    server.replies = [["Wait", server.gate, call("send", text="hi")]]
    with Terminal("run", "Go", *server.flags, *tool_flags) as terminal:
        terminal.expect("Wait")
        terminal.type("y\r")
        terminal.expect("Waity")
        server.gate.set()
        terminal.expect(QUESTION)
        terminal.type("\x03")
        assert terminal.status() == 130
    assert not Path("outbox").exists()


def test_a_sub_agent_asks_at_the_same_terminal(server, tool_flags):
    server.replies = [
        [call("clerk", task="Write")],
        [call("send", text="hi")],
        ["The clerk's own words."],
        ["Done."],
    ]
    with Terminal("run", "Go", *server.flags, *tool_flags) as terminal:
        terminal.expect(QUESTION)
        assert not Path("outbox").exists()
        terminal.type("y\r")
        assert terminal.status() == 0
    assert Path("outbox").read_text() == "hi\n"
    assert terminal.text.splitlines() == [
        '→ clerk(task="Write")',
        "Approval needed for the sub-agent clerk:",
        '  send(text="hi")',
        f"{QUESTION} y",
        "├─ clerk",
        '│  → send(text="hi")',
        "│  ← send: sent",
        "← clerk: The clerk's own words.",
        "Done.",
    ]


@pytest.fixture
def asking_flags(tmp_path):
    (file := tmp_path / "asking.py").write_text("from loopl_actors import ask_user\n")
    return "--tools", str(file)


def test_the_models_questions_are_put_to_the_terminal(server, asking_flags):
    server.replies = [*([call("ask_user", question=q)] for q in (HOSTILE, "Sure?")), ["Done."]]
    with Terminal("run", "Go", *server.flags, *asking_flags) as terminal:
        for number, keys in enumerate(["Oslo\r", "\r"], 1):
            terminal.expect("Answer:", number)
            terminal.type(keys)
        assert terminal.status() == 0
    assert "Sure?" in terminal.text and not any(code in terminal.raw for code in OBEYED)
    assert server.results() == ["Oslo", "Error: The user chose not to answer."]


def test_with_no_terminal_the_model_is_told_that_nobody_answers(server, asking_flags):
    server.replies = [[call("ask_user", question="Which?")], ["I need a city."]]
    done = loopl("run", "Go", *server.flags, *asking_flags, stdin="Oslo\n")
    assert (done.returncode, done.stdout) == (0, "I need a city.\n")
    assert "Nobody is there" in server.results()[0]
