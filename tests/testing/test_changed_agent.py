"""A recording fails, and says why, once the agent is no longer the one that was recorded."""

import itertools
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import typer
from msgspec.structs import replace

from loopl_actors import AgentConfig, Message, Prompt, ToolUse, hook, hooks, tool
from loopl_actors.cli import toolfile
from loopl_actors.cli.replay import replay as command
from loopl_actors.testing import RecordingAgent, ScenarioError, ScriptedModel, replay
from loopl_actors.testing.scenario.doubles import playback

SOURCE = Path(__file__).with_name("ops_agent.py")
RELEASED = Path(__file__).with_name("released")
COUNT, GUARD, REPORT = '"""Changes nothing."""', "event.cancel_tool = ", '"""Tells nobody."""'
SIGN = 'event.system_prompt += " Sign as Ops."'
# Each is the text to replace in the agent, what replaces it, and words that the report must hold.
NOTICED_BY_ANY_RECORDING = {
    "tool deleted": ("[restart, ", "[", "no real tool 'restart'"),
    "tool renamed": ("exclusive=True", "exclusive=True, name='reboot'", "no real tool 'restart'"),
    "all tools deleted": ("[restart, errors, wipe, auditor]", "[]", "no real tool 'errors'"),
    "unused tool deleted": ("wipe, auditor", "auditor", "no real tool 'wipe'"),
    "sub-agent deleted": (", auditor]", "]", "no real tool 'auditor'"),
    "sub-agent's tool deleted": ("[read_log]", "[]", "no real tool 'read_log'"),
    "hook does nothing": (SIGN, "pass", "system_prompt"),
    "sub-agent's budget": ("max_iterations=5", "max_iterations=500", "budget of 'auditor'"),
    "approval dropped": ("needs_approval=True", "", "needs_approval of 'wipe'"),
    "timeout": ("timeout=30", "timeout=3", "timeout of 'restart'"),
    "hook deleted": ("[tidy, ", "[", "no real hook 'tidy'"),
    "all hooks deleted": ("[tidy, count, sign, guard, report]", "[]", "no real hook 'tidy'"),
    "system prompt wiped": (SIGN, 'event.system_prompt = ""', "system_prompt"),
    "dots": ("restarting...", "restarting FAILED", "restarting FAILED"),
    "last hook raises": (REPORT, "1 / 0", "hook_error"),
}
CHANGES = NOTICED_BY_ANY_RECORDING | {
    "tool added": ("TOOLS = [", "TOOLS = [read_log, ", "read_log"),
    "description": ("Wipe a disk.", "Dust a disk.", "Dust a disk."),
    "parameter": ("disk: str", "disk: int", "integer"),
    "exclusive dropped": (", exclusive=True", "", "exclusive of 'restart'"),
    "approval added": ("@tool\ndef errors", "@tool(needs_approval=True)\ndef errors", "Approval"),
    "empty result": ('return ""', 'return "disk on fire"', "disk on fire"),
    "idle guard deleted": ("guard, report", "report", "no real hook 'guard'"),
    "second hook deleted": ("sign, guard", "guard", "no real hook 'sign'"),
    "hook moved": ("hooks.AfterInvocationEvent", "hooks.AfterToolsEvent", "no real hook 'report'"),
    "sub-agent's prompt": ("Be thorough.", "Be quick.", "Be quick."),
    "redaction broken": ('"4111"', '"5111"', "Card 4111"),
    "tools hidden": (COUNT, "event.tools = event.tools[:3]", "auditor"),
    "history dropped": (COUNT, "event.messages = event.messages[:1]", "messages"),
    "later prompt wiped": (COUNT, "event.system_prompt *= len(event.messages) < 5", "system_p"),
    "arguments added": (GUARD, "event.tool_use.input.setdefault('service', 'x'); _ = ", "service"),
}


def changed(folder, old="", new="", words=""):
    source = SOURCE.read_text()
    assert not old or source.count(old) == 1
    folder.mkdir(exist_ok=True)
    (path := folder / "agent.py").write_text(source.replace(old, new))
    return path


def real(path):
    return dict(zip(("tools", "hooks"), toolfile.load([path]), strict=True))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "run.yaml"
    script = [ToolUse("restart", {"service": "web"}), ToolUse("errors")]
    script += [ToolUse("auditor", {"task": "Audit."}), ToolUse("read_log"), "Clean.", "Done..."]
    model = ScriptedModel(script)
    with RecordingAgent(path, model, system_prompt="Be careful.", **real(SOURCE)) as agent:
        agent("Restart web. Card 4111.")
    return path


@pytest.fixture
def loopl(capfd):
    def run(path, *tools, **options):
        with pytest.raises(typer.Exit) as ended:
            command([path], list(tools) or None, **options)
        return ended.value.exit_code, capfd.readouterr().out

    return run


def test_a_recording_passes_alone_and_with_the_same_agent(recording, loopl):
    for path, tools in itertools.product([recording, *RELEASED.iterdir()], [[], [SOURCE]]):
        assert loopl(path, *tools) == (0, "1 passed\n")


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_fails_the_recording(recording, loopl, tmp_path, name):
    status, output = loopl(recording, changed(tmp_path, *CHANGES[name]))
    assert status == 1 and output.startswith(f"{recording}:") and CHANGES[name][2] in output


@pytest.mark.parametrize("name", NOTICED_BY_ANY_RECORDING)
def test_a_change_fails_a_released_recording(loopl, tmp_path, name):
    status, output = loopl(RELEASED / "restart.yaml", changed(tmp_path, *CHANGES[name]))
    assert status == 1 and CHANGES[name][2] in output


def test_changes_fail_under_pytest(recording, tmp_path):
    listed = ["tool deleted", "tool renamed", "all tools deleted", "idle guard deleted"]
    listed += ["system prompt wiped", "dots"]
    fixture = "\nimport pytest\nloopl_{0} = pytest.fixture(lambda: {1}, name='loopl_{0}')"
    tools, given = fixture.format("tools", "TOOLS"), fixture.format("hooks", "HOOKS")
    cases = {name: (CHANGES[name], tools + given) for name in listed} | {
        "same": ((), tools + given),
        "scripted": ((), ""),
        "fixture deleted": ((), tools),
        "prompt": ((), fixture.format("system_prompt", "''")),
        "config": ((), fixture.format("config", "AgentConfig(budget=Budget(1))")),
    }
    for name, (change, fixtures) in cases.items():
        source = changed(folder := tmp_path / name, *change).read_text()
        (folder / "conftest.py").write_text(f"from loopl_actors import *\n{source}{fixtures}")
        shutil.copy(recording, folder)
    arguments = [sys.executable, "-m", "pytest", "-q", "-rp"]
    output = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "9 failed, 2 passed" in output
    assert "PASSED same/" in output and "PASSED scripted/" in output


def test_another_system_prompt_fails(recording, loopl):
    assert loopl(recording, SOURCE, system="Be careful.")[0] == 0
    assert loopl(recording, SOURCE, system="Be bold.")[0] == 1


def test_update_accepts_what_differs_but_not_what_is_missing(recording, loopl, tmp_path):
    path = Path(shutil.copy(recording, tmp_path))
    status, output = loopl(path, changed(tmp_path, *CHANGES["tool deleted"]), update=True)
    assert status == 1 and "`real: false`" in output and path.read_text() == recording.read_text()
    agent = changed(tmp_path, *CHANGES["description"])
    assert "--update" in loopl(path, agent)[1]
    assert loopl(path, agent, update=True)[1].endswith("1 updated\n")
    assert (loopl(path, agent)[0], loopl(path, SOURCE)[0]) == (0, 1)


@pytest.mark.parametrize("released", [False, True])
def test_a_recording_can_leave_a_tool_scripted_and_a_result_open(recording, tmp_path, released):
    text = (RELEASED / "restart.yaml" if released else recording).read_text()
    text = text.replace("  errors:\n    real: true\n", "  errors:\n")
    text = text.replace("  errors:\n", "  errors:\n    real: false\n").replace("!exact ", "")
    (path := tmp_path / "run.yaml").write_text(
        text.replace("result: restarting...", "result: re...")
    )
    agent = real(changed(tmp_path, "restarting...", "restarted at 12:00"))
    del agent["tools"][1]
    replay(path, **agent).check()


def test_a_written_scenario_may_mix_scripted_and_real_unless_it_says_otherwise(write):
    text = """
        context_length: 4096
        tools: {status: {returns: green, schema: {type: object}, real: REAL}}
        model: [{call: status, takes: 1}, {say: Done., takes: 1}]
        steps: [prompt: Go.]
        expect: [ToolFinished: {result: gr...}, Finished]
    """
    replay(write(text.replace(", real: REAL", "")), **real(SOURCE)).check()
    assert "no real tool 'status'" in str(replay(write(text.replace("REAL", "true")), tools=[]))


def test_update_writes_dots_and_empty_values_as_they_are(write):
    path = write("model: [call: [a, b], Done.]\nsteps: [prompt: Go.]")

    def tools(*results):
        return [tool(lambda: results[0], name="a"), tool(lambda: results[1], name="b")]

    for first in ("wait...", "..."):
        assert replay(path, tools=tools(first, "")).update()
        assert replay(path, tools=tools(first, ""))
        assert not replay(path, tools=tools("wait FAILED", ""))
        assert not replay(path, tools=tools(first, "FAILED"))


def test_exact_is_only_for_expected_text(write):
    for text in ("model: [!exact a...]", "expect: [Finished: !exact {text: a}]"):
        with pytest.raises(ScenarioError, match="tag"):
            replay(write(text))


def test_a_difference_deep_in_a_long_entry_is_shown(tmp_path):
    def page(middle):
        return [tool(lambda: "a" * 5000 + middle + "z" * 5000, name="page")]

    model = ScriptedModel([ToolUse("page"), "Read."])
    with RecordingAgent(path := tmp_path / "run.yaml", model, tools=page("GOOD")) as agent:
        agent("Read.")
    text = str(replay(path, tools=page("BAD")))
    assert "GOOD" in text and "BAD" in text and len(text) < 3000


def test_real_code_that_outlasts_its_timeout_fails(write, monkeypatch):
    now = [0]
    monkeypatch.setattr(playback, "monotonic", lambda: now[0])

    def slow(event=None):
        now[0] += 6

    path = write("model: [call: slow, Done.]\nsteps: [prompt: Go.]\nexpect: [Finished]")
    assert replay(path, tools=[tool(slow, timeout=7)])
    assert "timeout of 5 s" in str(replay(path, tools=[tool(slow, timeout=5)]))
    waits = hook(hooks.BeforeToolsEvent)(slow)
    assert "timeout of 4 s" in str(replay(path, hooks=[waits], config=AgentConfig(hook_timeout=4)))


def test_a_hook_that_stops_asking_for_approval_fails_with_scripted_tools(tmp_path):
    def asking(needed):
        return [hook(hooks.BeforeToolCallEvent)(lambda e: setattr(e, "needs_approval", needed))]

    path, model = tmp_path / "run.yaml", ScriptedModel([ToolUse("errors"), "No."])
    options = {"tools": real(SOURCE)["tools"], "config": AgentConfig(approval_timeout=0.01)}
    with RecordingAgent(path, model, hooks=asking(True), **options) as agent:
        agent("Go.")
    assert replay(path) and replay(path, hooks=asking(True))
    assert "- ApprovalNeeded" in str(replay(path, hooks=asking(False)))


def test_a_scripted_hook_cannot_hide_what_a_real_tool_returns(tmp_path):
    @hook(hooks.AfterToolCallEvent)
    def shout(event):
        event.result = replace(event.result, content=event.result.content.upper())

    path, model = tmp_path / "run.yaml", ScriptedModel([ToolUse("look"), "Seen."])
    with RecordingAgent(path, model, tools=[tool(lambda: "ok", name="look")], hooks=[shout]) as a:
        a("Look.")
    assert "no real hook 'shout'" in str(replay(path, tools=[tool(lambda: "bad", name="look")]))


def test_a_test_for_approval_is_missed_though_it_never_asked(tmp_path):
    def tools(**options):
        return [tool(lambda: "paid", name="pay", **options)]

    careful = tools(needs_approval=lambda arguments, context: context == "guest")
    model = ScriptedModel([ToolUse("pay"), "Paid."])
    with RecordingAgent(path := tmp_path / "run.yaml", model, tools=careful) as agent:
        agent("Pay.")
    assert replay(path) and replay(path, tools=careful)
    assert "needs_approval of 'pay'" in str(replay(path, tools=tools()))


def test_overlapping_calls_and_a_window_that_slides_pass_with_the_same_agent(tmp_path):
    def script(request):
        calls = [ToolUse("restart", {"service": "web" * 60}), ToolUse("errors")]
        calls.append(ToolUse("restart", {"unknown": 1}))
        return "Done." if request.messages[-1].tool_results else calls

    path, model = tmp_path / "run.yaml", ScriptedModel(script, context_length=700)
    with RecordingAgent(path, model, **real(SOURCE)) as agent:
        prompts = [Prompt(f"Go {n}.", f"c{n % 3}") for n in range(15)]
        for asked in [agent.supervisor.ask(prompt, block=False) for prompt in prompts]:
            asked.get()
    (report := replay(path, **real(SOURCE))).check()
    assert "ContextReduced" in {entry.kind for entry in report.trace}


@hook(hooks.BeforeModelCallEvent)
def remind(event):
    event.messages = [Message("user", "Rules."), Message("assistant", "Yes."), *event.messages]


@hook(hooks.BeforeModelCallEvent)
def reword(event):
    event.tools = [replace(spec, description="Reworded.") for spec in event.tools[::-1]]


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("own", [remind, reword])
def test_a_hook_that_rewrites_requests_passes_until_it_is_gone(tmp_path, own, late):
    path, tools = tmp_path / "run.yaml", real(SOURCE)["tools"]
    model = ScriptedModel([ToolUse("errors"), "One.", ToolUse("errors"), "Two."])
    with RecordingAgent(path, model, tools=tools, hooks=[] if late else [own]) as agent:
        agent("First.")
        if late:
            agent.hooks.add(own)
        agent("Second.")
    replay(path).check()
    replay(path, tools=tools, hooks=[own]).check()
    assert f"no real hook '{own.__name__}'" in str(replay(path, tools=tools, hooks=[]))


def test_a_conversation_that_overtakes_another_keeps_what_hooks_did_to_it(tmp_path):
    overtaken = threading.Event()

    @hook(hooks.BeforeInvocationEvent, hooks.BeforeModelCallEvent)
    def address(event):
        if isinstance(event, hooks.BeforeModelCallEvent):
            event.system_prompt = f"Speak to {event.conversation}."
        elif event.conversation == "ann":
            overtaken.wait()

    model = ScriptedModel(lambda request: "Hello.")
    with RecordingAgent(path := tmp_path / "run.yaml", model, hooks=[address]) as agent:
        first = agent.supervisor.ask(Prompt("Hi", "ann"), block=False)
        agent("Hi", conversation="bob")
        overtaken.set()
        first.get()
    replay(path, hooks=[address]).check()


def test_a_refused_call_ends_at_the_same_point_with_the_real_tool_or_its_script(tmp_path):
    calls = [ToolUse("restart", {"service": "web"}), ToolUse("errors")]
    calls.append(ToolUse("restart", {"unknown": 1}))
    path, parts = tmp_path / "run.yaml", real(SOURCE)
    with RecordingAgent(path, ScriptedModel([calls, "Done."]), **parts) as agent:
        agent("Go.")
    # The first two end at the same moment, which is when the third gets its turn.
    tied = re.sub(r"(input: \{(?:service: web)?\}, takes: )[\d.]+", r"\g<1>1", path.read_text())
    assert tied.count("takes: 1,") == 2
    path.write_text(tied)
    scripted, actual = (
        [entry.fields["name"] for entry in report.trace if entry.kind == "ToolFinished"]
        for report in (replay(path), replay(path, **parts))
    )
    assert scripted == actual and len(actual) == 3


def test_a_refused_call_is_marked_and_lends_no_other_call_its_outcome(tmp_path):
    turns = [ToolUse("restart"), ToolUse("restart", {"service": "web"}), "Done."]
    path, parts = tmp_path / "run.yaml", real(SOURCE)
    with RecordingAgent(path, ScriptedModel(turns), **parts) as agent:
        agent("Go.")
    assert path.read_text().count(", refused: true") == 1
    for report in (replay(path), replay(path, **parts)):
        report.check()
        (ran,) = (entry.fields for entry in report.trace if entry.kind == "ToolRan")
        ends = [entry.fields["at"] for entry in report.trace if entry.kind == "ToolFinished"]
        assert ran["input"] == {"service": "web"} and ends[1] > ran["at"]
    path.write_text(path.read_text().replace(", refused: true", ", takes: 0"))
    assert replay(path) and replay(path, **parts)
