"""Comparing a trace, showing how it differs, and rewriting it."""

import codecs
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from loopl_actors.testing import ScenarioError, replay
from loopl_actors.testing.scenario.file import parse
from loopl_actors.testing.scenario.trace import fits
from loopl_actors.testing.scenario.yaml_writer import flow

SCRIPT = """\
tools: {add: {returns: 3, takes: 2}}
model: [call: {add: {a: 1}}, It is 3.]
steps: [prompt: Add.]
"""


@pytest.mark.parametrize(
    ("wanted", "value", "verdict"),
    [
        ("a...z", "abcz", True),
        ("a...z", "abc", False),
        ("ab...bc", "abc", False),
        ("...b...a...", "ab", False),
        ("Done....more", "Done.\nAnd more", True),
        ("...", None, True),
        ("a", "ab", False),
        (3, "3", True),
        (3, '"3"', False),
        ("3", 3, False),
        (1, True, False),
        (2, 2.0, True),
        (None, "", False),
        ({"a": 1}, '{"a":1}', True),
        ({"a": 1}, {"a": 1, "b": 2}, False),
        (["..."], [1, 2], False),
    ],
)
def test_what_fits(wanted, value, verdict):
    assert fits(wanted, value) is verdict


def test_a_mismatch_is_a_diff_with_file_and_line(write):
    expect = """\
        expect:
          - ToolStarted: add
          - Throttle: 4
          - Finished: {outcome: answered, text: It is 4.}
        watch: ToolFinished
    """
    path = write(SCRIPT + textwrap.dedent(expect))
    with pytest.raises(AssertionError) as raised:
        replay(path).check()
    assert str(raised.value).splitlines() == [
        f"{path}:7: the trace differs (- expected, + happened)",
        "    6   ToolStarted: add",
        "    7 - Throttle: 4",
        '      + ToolFinished: {name: add, status: success, result: "3", at: 2}',
        "    8 - Finished: {outcome: answered, text: It is 4.}",
        "      + Finished: {outcome: answered, text: It is 3.}",
    ]


@pytest.mark.parametrize(
    ("expect", "passes"),
    [
        ("[Finished]", True),
        ("[ToolFinished: {at: 2}, Finished]", True),
        ("[ToolFinished: {at: 1}, Finished]", False),
        ("[ToolStarted]", False),
        ("[Finished, ToolStarted]", False),
        ("[Finished, Finished]", False),
        ("[CycleStarted: 1, Finished]", False),
        ("[Finished]\nwatch: ToolRan", False),
        ("[Finished]\nwatch: Throttle", True),
        ("[]", False),
    ],
)
def test_only_the_kinds_named_are_compared_but_those_exactly(write, expect, passes):
    assert replay(write(f"{SCRIPT}expect: {expect}")).passed is passes


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("model: [a]\nsteps: [prompt: a, prompt: b]", 2, "no turn left"),
        ("model:\n  - a\n  - b\nsteps: [prompt: a]", 4, "never played"),
        ("model: [a]\nsteps:\n  - prompt: a\n  - stop: {on: Throttle}", 5, "never came"),
        ("steps:\n  - shutdown\n  - stop", 4, "`restart` it first"),
        ("steps:\n  - decide: true", 3, "asked for approval"),
        ("steps:\n  - stop: ''", 3, "conversation must be"),
        (
            "tools: {a: ok}\nhooks: {on: AfterToolCallEvent, set: {retry: true}}\n"
            "model: [call: a]\nsteps: [prompt: a]",
            2,
            "for ever",
        ),
    ],
)
def test_a_script_that_does_not_fit_its_run_fails_and_is_not_updated(write, text, line, words):
    path = write(text)
    before, report = path.read_bytes(), replay(path)
    assert not report.passed and not report.update()
    assert str(report).startswith(f"{path}:{line}: ") and words in str(report)
    assert path.read_bytes() == before


BEFORE = """\
expect:  # the story
  # It starts.
  - ToolStarted:   {name: "add"}   # as I wrote it

  # This never happens.
  - Throttle: {cause: "# text"}  # gone
  - ToolFinished:
      name: a...   # loose
      # between
      result: 4
  # It ends.
# Absent:
watch: [Discarded]  # below
"""
AFTER = """\
expect:  # the story
  # It starts.
  - ToolStarted:   {name: "add"}   # as I wrote it

  # This never happens.
  # gone
  # between
  - ToolFinished: {name: a..., result: "3"}  # loose
  - Finished: {outcome: answered, text: It is 3.}
  # It ends.
# Absent:
watch: [Discarded]  # below
"""


@pytest.mark.parametrize(
    "saved",
    [str.encode, lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()],
    ids=["plain", "windows"],
)
def test_update_changes_only_the_entries_that_differ(tmp_path, saved):
    (path := tmp_path / "scenario.yaml").write_bytes(saved(f"# Top.\nloopl: 1\n{SCRIPT}{BEFORE}"))
    path.chmod(0o664)
    (link := tmp_path / "link.yaml").symlink_to(path)
    assert replay(link).update()
    assert path.read_bytes() == saved(f"# Top.\nloopl: 1\n{SCRIPT}{AFTER}")
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o664
    assert replay(path).passed and not replay(path).update()


@pytest.mark.parametrize(
    "expect",
    [
        "# note",
        "system_prompt: |\n  Be brief.\n# note",
        "hooks:\n# note",
        "# note\n...",
        "expect:  # note",
        "expect:\n# note\nwatch: Throttle",
        "expect: []  # note",
        "expect: [\n  Accepted,  # note\n  ForceStop,\n]",
        "expect: ForceStop  # note",
        "expect:\n- ForceStop  # note",
        "expect:\n  -\n    ForceStop:  # note",
        "expect:\n  - Finished:\n      text: |  # note\n        wrong\n\nwatch: Throttle",
    ],
)
def test_update_takes_any_layout_and_keeps_its_comment(write, expect):
    path = write(SCRIPT + expect)
    assert replay(path).update()
    replay(path).check()
    assert path.read_text().count("# note") == 1


def test_update_leaves_a_file_that_it_cannot_rewrite_or_that_has_changed(tmp_path, write):
    (path := tmp_path / "flow.yaml").write_text(text := "{loopl: 1, model: a, steps: [prompt: a]}")
    with pytest.raises(ScenarioError, match="cannot be rewritten"):
        replay(path).update()
    assert path.read_text() == text
    report = replay(path := write(SCRIPT))
    write(SCRIPT + "# An edit.")
    with pytest.raises(ScenarioError, match="changed while"):
        report.update()
    assert "An edit" in path.read_text()


TEXT = st.text() | st.sampled_from(["null", "Null", "no", "1e3", "a: b", "- a", "x" * 2000])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(JSON)
def test_any_value_is_written_as_it_is_read(value):
    text = flow(value)
    story = parse(Path("x"), f"loopl: 1\nsteps: [prompt: {{context: {text}}}]").spec
    assert story.steps[0].context == value and text.isprintable()


@pytest.mark.parametrize("reason", ["cancelled", "budget"])
def test_a_stopped_sub_agent_may_be_expected_to_end_after_its_parent(tmp_path, reason):
    (path := tmp_path / "scenario.yaml").write_text(f"""loopl: 1
tools: {{clerk: {{agent: {{}}}}}}
model: [call: {{clerk: {{task: Go.}}}}, prefill: 60]
steps: [prompt: Go., stop: {{at: 5}}]
expect:
  - Finished: {{conversation: default}}
  - Finished: {{conversation: clerk/1, reason: {reason}}}
""")
    assert replay(path).passed == (reason == "cancelled")
