"""`loopl send`, `status`, `approve`, `deliver` and `stop`, against a daemon in this process."""

import getpass
import json
import shlex
import signal
import threading

import pytest

from loopl_actors import Deferred, Prompt, StoreError, ToolContext, ToolUse, events, sub_agent, tool
from loopl_actors.actors.remoting.serving import Relay
from loopl_actors.protocol.answers import Decided, Delivered, Done
from loopl_actors.storage.sqlite.store import SQLiteStore
from loopl_actors.testing import ScriptedModel
from tests.cli import harness
from tests.cli.harness import HOSTILE, OBEYED, Terminal, loopl
from tests.soak.kit import PATIENCE_S, until_parked
from tests.support.helpers import Heard


@tool(needs_approval=True)
def pay(to: str) -> str:
    return f"Paid {to}."


@tool
def build() -> Deferred:
    return Deferred()


@tool
def whoami(ctx: ToolContext) -> str:
    return ctx.context["user"]


def script(request):
    """A prompt is a tool's name and its one argument. The answer is the result."""
    last = request.messages[-1]
    if last.tool_results:
        return last.tool_results[0].content
    name, _, argument = last.text.partition(" ")
    inputs = {"pay": {"to": argument}, "clerk": {"task": argument}, "build": {}, "whoami": {}}
    return ["One moment.", ToolUse(name, inputs[name])] if name in inputs else f"Echo: {last.text}"


@pytest.fixture
def daemon(start):
    tools = [pay, build, whoami, sub_agent("clerk", "Pays.", tools=[pay])]
    return lambda store: start(ScriptedModel(script), tools=tools, store=store)


@pytest.fixture
def shell(store):
    return lambda *words, **more: loopl(*words, env={"LOOPL_STORE": str(store)}, **more)


def waiting(agent, text, kind, conversation="default"):
    agent.supervisor.tell(Prompt(text, conversation, heard := Heard()))
    return heard.until(kind), heard


def line_with(words, stream):
    return next(line for line in stream if words in line)


def test_send_gives_the_answer_or_the_events_and_runs_an_id_once(daemon, store, shell):
    agent, named = daemon(store), ("-c", "ana", "--run-id", "first")
    done = shell("send", "-", *named, "--context", '{"user": "ana"}', stdin="\ufeffwhoami\r\n")
    assert (done.returncode, done.stdout) == (0, "ana\n")
    assert done.stderr.splitlines() == ["One moment.", "→ whoami()", "← whoami: ana"]
    ben = {"LOOPL_CONTEXT": '{"user": "ben"}'}
    assert loopl("send", "whoami", "--store", store, env=ben).stdout == "ben\n"
    assert shell("send", "Other words", *named).stdout == "ana\n"
    assert len(agent.runs("ana")) == 1
    done = shell("send", HOSTILE, "--json")
    first, *_, last = map(events.decode, done.stdout.splitlines())
    assert isinstance(first, events.Accepted) and last.result.text == f"Echo: {HOSTILE}"
    assert not any(code in done.stdout for code in OBEYED)


def test_a_run_that_is_not_waited_for_can_be_followed_later(daemon, store, shell):
    (agent := daemon(store)).subscribe(heard := Heard())
    run_id = shell("send", "build", "--no-wait").stdout.strip()
    needed = heard.until(events.ResultNeeded)
    assert needed.run_id == run_id
    done = shell("send", "Hello", "--if-busy", "reject", "--run-id", "late", "--no-wait")
    assert (done.returncode, done.stdout) == (4, "")
    assert done.stderr.endswith("(--run-id late)\n")
    with harness.start("send", "--run-id", run_id, "--store", store) as sender:
        command = shlex.split(line_with("loopl deliver", sender.stderr).partition("loopl ")[2])
        assert command == ["deliver", "--store", str(store.resolve()), needed.tool_use_id, "RESULT"]
        assert loopl(*command[:-1], "-", "--error", stdin="It broke.\r\n").returncode == 0
        assert "It broke." in sender.stdout.read() and sender.wait() == 0
    assert agent.history()[2].tool_results[0].status == "error"
    assert shell(*command).returncode == 5


def test_status_lists_what_waits_with_ids_and_whole_calls(daemon, store, shell):
    agent, payee = daemon(store), f"{'long ' * 100}\nforged row {HOSTILE} the end"
    approval, _ = waiting(agent, f"clerk pay {payee}", events.ApprovalNeeded, "ana")
    needed, _ = waiting(agent, "build", events.ResultNeeded, "ben")
    queued, _ = waiting(agent, "Next", events.Accepted, "ben")
    agent.schedule("Good morning", conversation="ana", schedule_id="morning", every=86400)
    done = shell("status")
    rows = {words[0]: " ".join(words) for words in map(str.split, done.stdout.split("\n")) if words}
    assert done.returncode == 0 and "forged" not in rows
    assert rows["The"] == "The daemon is up, with 3 running and 1 queued."
    assert " ana > clerk " in rows[approval.approval_id]
    assert rows[approval.approval_id].endswith('the end")')
    assert rows[needed.tool_use_id].endswith("build()")
    assert " ben queued " in rows[queued.run_id] and rows["morning"].endswith("Good morning")
    assert not any(code in done.stdout for code in OBEYED)
    report = json.loads(shell("status", "--json").stdout)
    assert report["approvals"][0]["tool_use"]["input"] == {"to": payee}
    assert (len(report["runs"]), report["status"]["accepting"]) == (4, True)


def test_approve_records_who_and_a_repeat_changes_nothing(daemon, store, shell):
    agent = daemon(store)
    approval, heard = waiting(agent, "pay Eve", events.ApprovalNeeded)
    denial = ("approve", approval.approval_id, "--deny", "Not her.")
    said = f'Denied by {getpass.getuser()} in default: pay(to="Eve")\n'
    assert [shell(*denial).stdout for _ in range(2)] == [said, said]
    assert heard.until().result.text.endswith("denied. Not her.")
    done = shell("approve", approval.approval_id)
    assert done.returncode == 5 and done.stderr.endswith(said)

    approval, heard = waiting(agent, "pay Eve", events.ApprovalNeeded)
    correction = ("approve", approval.approval_id, "--by", "ana", "--arguments")
    assert shell(*correction, '{"whom": "Bob"}').returncode == 1
    done = shell(*correction, '{"to": "Bob"}')
    assert (done.returncode, done.stdout) == (0, 'Allowed by ana in default: pay(to="Bob")\n')
    assert heard.until().result.text.endswith("Paid Bob.")

    approval, _ = waiting(agent, "pay Eve", events.ApprovalNeeded)
    assert shell("approve", approval.approval_id, "--arguments", '{"to": "Eve"}').returncode == 0


def test_a_sender_that_leaves_stops_nothing_and_stop_does(daemon, store, shell):
    agent = daemon(store)
    with Terminal("send", f"pay {HOSTILE}", "--store", store, "--run-id", "first") as terminal:
        terminal.expect("loopl approve ")
        terminal.type("y\r\x03")
        assert terminal.status() == 130
    stop = shlex.join(["loopl", "stop", "--store", str(store.resolve()), "default"])
    assert f"To stop it: {stop} --run-id first" in terminal.raw
    assert not any(code in terminal.raw for code in OBEYED)
    with harness.start("send", "Next", "--store", store, "--run-id", "second") as sender:
        line_with("Queued behind", sender.stderr)
        assert shell("stop", "default", "--run-id", "second").stdout == "Stopped second: Next\n"
        assert (sender.stdout.read(), sender.wait()) == ("", 3)
    (approval,) = agent.approvals()
    assert shell("stop", "default").stdout.startswith("Stopped first: pay \\u001b")
    assert [run.result.reason for run in agent.runs()] == ["cancelled", "cancelled"]
    assert shell("stop", "default").returncode == 5
    assert shell("approve", approval.approval_id).returncode == 5


@pytest.mark.parametrize("suspended", [False, True])
def test_stop_starts_none_of_the_queue(daemon, store, shell, suspended):
    waiting(agent := daemon(store), "clerk pay Eve", events.ApprovalNeeded)
    for text in "Second", "Third":
        waiting(agent, text, events.Accepted)
    if suspended:
        agent.shutdown()
        agent = daemon(store)
    assert len(shell("stop", "default").stdout.splitlines()) == 3
    assert [run.result.reason for run in agent.runs("default")] == ["cancelled"] * 3
    assert not any(message.text in ("Second", "Third") for message in agent.history())


def test_a_stop_that_cannot_be_stored_is_not_retried_for_ever(daemon, store, shell, monkeypatch):
    def full(*_):
        raise StoreError("the disk is full")

    waiting(agent := daemon(store), "build", events.ResultNeeded)
    until_parked(agent)
    monkeypatch.setattr(SQLiteStore, "commit", full)
    done = shell("stop", "default", "--retry", 1)
    assert done.returncode == 4 and "the disk is full" in done.stderr
    assert "Waiting" not in done.stderr


def test_retry_waits_for_a_daemon_that_is_restarted(daemon, store):
    agent = daemon(store)
    with (
        harness.start("send", "build", "--store", store, "--retry", 60) as patient,
        harness.start("send", "pay Bob", "-c", "b", "--store", store, "--run-id", "x") as hasty,
    ):
        call_id = line_with("loopl deliver", patient.stderr).split()[-2]
        line_with("loopl approve", hasty.stderr)
        agent.shutdown()
        assert hasty.wait() == 4 and hasty.stderr.read().endswith("(--run-id x)\n")
        line_with("Waiting up to 60 s", patient.stderr)
        with harness.start("deliver", call_id, "Green", "--store", store, "--retry", 60) as job:
            line_with("Waiting up to 60 s", job.stderr)
            agent = daemon(store)
            assert (job.stdout.read(), job.wait()) == ("Delivered.\n", 0)
        assert (patient.stdout.read(), patient.wait()) == ("Green\n", 0)
    assert len(agent.runs("default")) == 1


@pytest.mark.parametrize("verb", ["approve", "deliver", "stop"])
def test_retry_does_nothing_twice_if_only_the_answer_is_lost(daemon, store, monkeypatch, verb):
    agent, send, lost = daemon(store), Relay.send, threading.Event()
    text = "pay Bob" if verb == "approve" else "build"
    asked, _ = waiting(agent, text, events.ApprovalNeeded | events.ResultNeeded)
    if verb == "approve":
        words, said = [asked.approval_id], "Allowed"
    elif verb == "deliver":
        words, said = [asked.tool_use_id, "Green"], "Delivered."
    else:
        words, said = ["default"], f"Stopped {asked.run_id}"

    def lose_the_first_answer(relay, message, *more, **named):
        if isinstance(message, Decided | Delivered | Done) and not lost.is_set():
            lost.set()
        else:
            send(relay, message, *more, **named)

    monkeypatch.setattr(Relay, "send", lose_the_first_answer)
    with harness.start(verb, *words, "--store", store, "--retry", 60) as command:
        assert lost.wait(PATIENCE_S)
        later, _ = waiting(agent, "pay Eve", events.ApprovalNeeded)
        agent.shutdown()
        line_with("Waiting up to 60 s", command.stderr)
        agent = daemon(store)
        (line,) = command.stdout.readlines()
        assert line.startswith(said) and command.wait() == 0
    assert agent.runs(run_id=later.run_id)[0].result is None


def test_sigterm_leaves_the_run_to_the_daemon(daemon, store):
    agent = daemon(store)
    with harness.start("send", "build", "--store", store) as sender:
        line_with("loopl deliver", sender.stderr)
        sender.send_signal(signal.SIGTERM)
        assert sender.wait() == 143
    assert [run.state for run in agent.runs()] == ["running"]


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (("send", "Hi", "--context", "{user: ana}"), 2, "--context takes JSON"),
        (("send", "--run-id", "typo"), 1, "has no run 'typo'"),
        (("approve", "x", "Too much."), 2, "add --deny"),
        (("approve", "x", "--arguments", "[1]"), 2, "arguments"),
        (("approve", "x"), 1, "no approval 'x'"),
        (("deliver", "x", "Done"), 1, "no call 'x'"),
        (("stop", "a\x1b[2J"), 2, "conversation must be"),
        (("status", "--store", "gone.db"), 4, "gone.db"),
    ],
)
def test_a_fault_is_one_line(daemon, store, shell, monkeypatch, words, status, cause):
    monkeypatch.chdir(store.parent)
    agent = daemon(store)
    done = shell(*words)
    assert (done.returncode, done.stdout, agent.runs()) == (status, "", [])
    (line,) = done.stderr.splitlines()
    assert line.startswith("loopl: ") and line.isprintable() and cause in line


def test_each_command_takes_a_postgres_url_and_hides_its_password(
    daemon, server, postgres_server, postgres_url
):
    def shell(*words, url=postgres_url):
        done = loopl(*words, env={"LOOPL_STORE": url})
        assert postgres_server.password not in done.stdout + done.stderr
        return done.returncode, done.stdout or done.stderr

    server.replies = [["Hello."]]
    assert shell("run", "Hi", "--verbose", *server.flags) == (0, "Hello.\n")
    assert shell("status")[0] == 4
    agent = daemon(postgres_url)
    assert shell("send", "Hi") == (0, "Echo: Hi\n")
    approval, _ = waiting(agent, "pay Bob", events.ApprovalNeeded)
    assert approval.approval_id in shell("status")[1]
    assert shell("approve", approval.approval_id)[0] == 0
    assert "assistant: Hello." in shell("history", "default")[1]
    assert "with loopl send" in shell("run", "Hi", *server.flags)[1]
    for misplaced, status in [("history", 1), ("status", 2), ("stop", 5)]:
        assert shell(misplaced, postgres_url)[0] == status
    agent.shutdown()
    postgres_server.stop()
    assert shell("status")[0] == 4


@pytest.mark.parametrize("fixture", ["store", "postgres_url"])
def test_a_chat_is_sent_nobodys_commands_and_keeps_daemons_out(daemon, server, request, fixture):
    store, server.replies = request.getfixturevalue(fixture), [["From the chat."]]
    with Terminal("chat", "--store", store, *server.flags) as terminal:
        terminal.at_prompt()
        assert loopl("send", "Hi", "--store", store).returncode == 4
        with pytest.raises(StoreError, match="is in use"):
            daemon(store)
        assert "is in use" in loopl("run", "Hi", "--store", store, *server.flags).stderr
        terminal.type("\x04")
        assert terminal.status() == 0
    assert daemon(store).runs() == [] == server.requests


def test_a_command_to_paste_has_no_password(daemon, postgres_server, postgres_url):
    daemon(postgres_url)
    shown = postgres_url.replace(f":{postgres_server.password}", "")
    for name, variable, option in ("a", postgres_url, []), ("b", "other.db", ["--store", shown]):
        words = "send", "pay Bob", "-c", name, "--store", postgres_url
        with harness.start(*words, env={"LOOPL_STORE": variable}) as sender:
            command = shlex.split(line_with("loopl approve", sender.stderr))
            sender.terminate()
        assert command[:-1] == ["loopl", "approve", *option]
