import json
import re
import shutil
import time
from pathlib import Path

import msgspec

from loopl_actors import Agent, Message, ToolUse, calculator
from loopl_actors.testing import ScriptedModel, VirtualClock
from tests.cli.harness import HOSTILE, OBEYED, exported, loopl, start


def untimed(shown):
    return re.sub(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  ", "", shown)


def test_it_lists_shows_and_exports_while_a_daemon_holds_the_store(tmp_path):
    store, answer = tmp_path / "a.db", f"51\nuser: forged {HOSTILE}"
    model = ScriptedModel([ToolUse("calculator", {"expression": "3*17"}), answer, "Hello."])
    with Agent(model, tools=[calculator], store=store) as agent:
        agent("What is 3*17?", conversation="sums")
        agent("Hi", conversation="[red]ops")
        listed = loopl("history", "--store", store).stdout
        newest = loopl("history", "--store", store, "--last", 1, "--json").stdout
        shown = loopl("history", "--conversation", "sums", "--store", store).stdout
        assert msgspec.convert(exported(store, "sums"), list[Message]) == agent.history("sums")
    rows = [row.split()[2:] for row in listed.splitlines()[1:]]
    assert rows == [["4", "0", "sums"], ["2", "0", "[red]ops"]]
    assert json.loads(newest)["conversation"] == "[red]ops"
    assert untimed(shown).startswith(
        'user: What is 3*17?\n→ calculator(expression="3*17")\n← 51\n'
        "assistant: 51\n    user: forged \\u001b]0;title"
    )
    assert not any(code in shown for code in OBEYED)


def test_a_long_conversation_comes_whole_and_an_idle_pager_blocks_no_writer(tmp_path):
    store = tmp_path / "a.db"
    texts = [f"{number} {'x' * 300}" for number in range(1203)]
    with Agent(ScriptedModel([]), store=store) as agent:
        agent.replace_messages("default", [Message("user", text) for text in texts])
        agent.replace_messages("other", [Message("user", "secret")])
        assert [message["content"][0]["text"] for message in exported(store)] == texts
        last = loopl("history", "default", "--store", store, "--last", 2).stdout
        assert untimed(last).splitlines() == [f"user: {text}" for text in texts[-2:]]
        with start("history", "default", "--store", store) as pager:
            assert untimed(pager.stdout.readline()).startswith("user: 0 ")
            agent.forget("other")
            pager.stdout.close()
            assert (pager.stderr.read(), pager.wait()) == ("", 141)


def test_messages_have_local_times_unless_an_older_release_stored_them(store):
    shutil.copy(Path(__file__).parents[1] / "storage" / "format-1.db", store)
    old = loopl("history", "finished", "--store", store).stdout
    assert old.startswith("user: call send")
    clock = VirtualClock(noon := time.mktime((2030, 6, 1, 12, 0, 5, 0, 0, -1)))
    with Agent(ScriptedModel(["Hello."]), store=store, clock=clock) as agent:
        agent("Hi", conversation="finished")
    new = "2030-06-01 12:00:05  user: Hi\n2030-06-01 12:00:05  assistant: Hello.\n"
    assert loopl("history", "finished", "--store", store).stdout == old + new
    assert [each["time"] for each in exported(store, "finished")][-3:] == [None, noon, noon]


def test_what_is_missing_is_named_and_not_created(tmp_path):
    store = tmp_path / "a.db"
    done = loopl("history", "--store", store)
    assert (done.returncode, store.exists()) == (1, False)
    assert done.stderr.startswith("loopl: there is no store file")
    Agent(ScriptedModel([]), store=store).shutdown()
    done = loopl("history", "ops", "--store", store)
    assert (done.returncode, done.stdout) == (1, "")
    assert "no conversation 'ops'" in done.stderr
