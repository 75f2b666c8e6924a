from pathlib import Path

import pytest

from tests.cli.harness import HOSTILE, OBEYED, Terminal, call, exported, loopl


def said(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


@pytest.mark.parametrize("columns", [120, 24])
def test_a_reply_streams_as_markdown_and_appears_once(server, columns):
    code = "".join(f"line_{number} = 1\n" for number in range(40))
    first = ["Some **bold** text.\n\n- one\n- two\n\n```python\n", *code.splitlines(True)]
    server.replies = [[*first, server.gate, "```\n\nThe end."]]
    with Terminal("chat", *server.flags, columns=columns, rows=12) as terminal:
        terminal.at_prompt()
        terminal.type("Show me\r")
        terminal.expect("line_39")
        server.gate.set()
        terminal.at_prompt("(10%)")
        terminal.type("\x04")
        assert terminal.status() == 0
    reply, _, figures = terminal.text.partition("> Show me\n")[2].partition("The end.\n")
    assert reply == f"Some bold text.\n\n • one\n • two\n\n{code}\n"
    assert "tokens/s·context820/8,192(10%)" in "".join(figures.split())


def test_a_stop_keeps_the_chat(server, tool_flags):
    server.replies = [["Half", server.gate], [call("linger")], ["Still here."]]
    with Terminal("chat", *server.flags, *tool_flags) as terminal:
        terminal.at_prompt()
        terminal.type("Go\r")
        terminal.expect("Half")
        terminal.type("\x1b")
        terminal.at_prompt("Stopped.")
        terminal.type("/continue\r")
        terminal.expect("Running linger")
        terminal.type("\x03")
        terminal.at_prompt("✗ linger")
        terminal.type("never sent\x03")
        terminal.at_prompt("/exit leaves")
        terminal.type("Two\x1b\rlines\r")
        terminal.at_prompt("Still here.")
        terminal.type("/exit\r")
        assert terminal.status() == 0
    assert said(server)[1].strip() == "Half"
    assert said(server)[-1] == "Two\nlines"
    assert "Running linger" not in terminal.text


def test_keys_typed_during_a_run_wait_for_the_prompt_and_approve_nothing(server, tool_flags):
    server.replies = [["Wait", server.gate, call("send", text="hi")], ["Denied."], ["Why?"]]
    with Terminal("chat", *server.flags, *tool_flags) as terminal:
        terminal.at_prompt()
        terminal.type("Go\ry\r")
        terminal.expect("Wait")
        terminal.type("\x1b[D")  # An arrow is not Esc.
        server.gate.set()
        terminal.expect("Allow?")
        terminal.type("n\r")
        terminal.at_prompt("Why?")
    assert said(server)[-2:] == ["Denied.", "y"]
    assert not Path("outbox").exists()


def test_it_resumes_trims_and_outlives_a_failure(server, tmp_path):
    kept = (*server.flags, "--store", tmp_path / "a.db", "--conversation", "ops")
    server.replies = [[f"{HOSTILE} &#x202e; <http://a/%1b%5b2J>"] for _ in range(2)]
    server.replies += [HOSTILE, ["Fine."]]
    loopl("run", "First", *kept)
    with Terminal("chat", *kept) as terminal:
        terminal.at_prompt("user: First")
        for keys, sign in [
            ("Second", "tokens/s"),
            ("/trim x", "Not a command"),
            ("/TRIM 0", "sees 1 of 4 messages"),
            ("/etc/hosts?", "The model failed"),
            ("/continue", "Fine."),
        ]:
            terminal.type(f"{keys}\r")
            terminal.at_prompt(sign)
    assert not any(code in terminal.raw for code in OBEYED)
    assert terminal.text.count("[/red]") == 3
    assert said(server) == ["First\n\n/etc/hosts?"]
    assert len(exported(tmp_path / "a.db", "ops")) == 6


def test_it_lists_the_tools_warns_of_a_loop_and_clears(server, tool_flags, store):
    server.replies = [*([call("echo", text="hi")] for _ in range(3)), ["Done."], ["Fresh."]]
    with Terminal("chat", *server.flags, *tool_flags, "--store", store, columns=200) as terminal:
        terminal.at_prompt()
        for keys, sign in [
            ("/tools", "clerk: Sends letters.\n└─ send (needs approval): Send a letter.\n"),
            ("Go", "the same call of echo 3 times in a row. If it is stuck, press Esc"),
            ("/clear", "sees 0 of 8 messages"),
            ("Again", "Fresh."),
        ]:
            terminal.type(f"{keys}\r")
            terminal.at_prompt(sign)
    assert said(server) == ["Again"]
    assert len(exported(store)) == 10


def test_it_runs_a_local_model(tiny_gguf):
    with Terminal("chat", "--model", tiny_gguf, "--max-tokens", 2, "--threads", 1) as terminal:
        terminal.at_prompt(tiny_gguf.stem)
        terminal.type("Tell a long story.\r")
        terminal.at_prompt("tokens/s")
        terminal.type("\x04")
        assert terminal.status() == 0
    assert "reached the output limit" in " ".join(terminal.text.split())


def test_it_needs_a_terminal():
    done = loopl("chat", "--model", "unused.gguf")
    assert done.returncode == 2
    assert "use loopl run" in done.stderr
