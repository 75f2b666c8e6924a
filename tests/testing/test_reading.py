"""Reading a scenario: as people type and save it, and with the line of each mistake."""

import codecs
import re
from pathlib import Path

import pytest

from loopl_actors import Metrics
from loopl_actors.testing import ScenarioError, replay
from loopl_actors.testing.scenario import script
from loopl_actors.testing.scenario.file import MAX_BYTES, load
from loopl_actors.testing.scenario.spec import ScenarioSpec
from loopl_actors.testing.scenario.steps import STEPS
from loopl_actors.testing.scenario.trace import FIELDS

STORY = """\
loopl: 1
model: [Grüß dich.]
steps:
  - prompt: Hi
expect:
  - Finished: {text: Grüß dich.}
"""
BOMB = "".join(f"    - &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("modle: [Hi]", 2, "'modle'; did you mean 'model'?"),
        ("Model: [Hi]", 2, "did you mean 'model'?"),
        ("model:\n  - say: Hi\n    take: 3", 4, "'take'; did you mean 'takes'?"),
        ("model:\n  - say: Hi\n    takes: 3s", 4, "takes must be a number, not '3s'"),
        ("model:\n  - takes: -1", 3, "0 or more"),
        ("model:\n  - takes: .inf", 3, "JSON cannot hold"),
        ("model:\n  - times: true", 3, "a whole number"),
        ("model:\n  - raise: Throttled", 3, "did you mean 'ModelThrottledError'?"),
        ("model:\n  - Note: it is text", 3, "unknown key of model: 'Note'"),
        ("model:\n  - call: {a: {}, b: {}}", 3, "one `name: value`"),
        ("model: [a]\nmodel: [b]", 3, "given twice"),
        ("config:\n  budget:\n    max_iteration: 3", 4, "did you mean 'max_iterations'?"),
        ("config:\n  budget:\n    max_iterations: 0", 4, "above 0"),
        ("config:\n  conversation_manager: mine", 3, "pass it from Python"),
        ("config: garded", 2, "did you mean 'guarded'?"),
        ("tools:\n  a: {exclusive: yes}", 3, "true or false"),
        ("tools:\n  a: {returns: 1, error: no}", 3, "one outcome"),
        ("tools:\n  a: {returns: !thing x}", 3, "quote it"),
        ("tools:\n  a: {agent: {}, takes: 3}", 3, "an agent takes only"),
        ("tools:\n  a b: ok\nsteps: [stop]", 3, "cannot name a tool"),
        ("context_length:\u00a0100\nsteps: [stop]", 3, "no-break space on line 2"),
        ("tools:\n  a: &a {takes: 1}\n  b: {<<: *a}", 4, "merge keys"),
        ("tools:\n  a:\n    returns:\n    - &a0 [x]\n" + BOMB, 5, "too many values"),
        ("tools:\n  a: {returns: &a [*a]}", 1, "hold themselves"),
        ("tools:\n  a: {returns: " + "[" * 1000 + "]" * 1000 + "}", 1, "nest too deeply"),
        ("hooks:\n  - on: BeforeTool", 3, "did you mean"),
        ("hooks:\n  - {on: MessageAddedEvent, set: {retry: true}}", 3, "may set nothing"),
        ("steps:\n  - promt: Hi", 3, "did you mean 'prompt'?"),
        ("steps:\n  - prompt: Hi\n    at: 3", 4, "indent its details"),
        ("steps:\n  - prompt: {text: {a: b}}", 3, "must be text"),
        ("steps:\n  - decide: {}", 3, "needs the key 'allow'"),
        ("steps:\n  - stop: {at: 1, on: Text}", 3, "`at` a time, or else"),
        ("steps:\n  - prompt: Note: this", 3, "not valid YAML"),
        ("steps:\n\t- stop", 3, "not valid YAML"),
        ("steps: [stop]\n---\nloopl: 1", 3, "single document"),
        ("steps: [prompt: a\x00b]", 2, "allows no character"),
        ("expect:\n  - Finsihed", 3, "did you mean 'Finished'?"),
        ("expect:\n  - Finished:\n      outcome: answered\n      txt: a", 5, "mean 'text'?"),
        ("watch: [Tool]", 2, "unknown watch"),
        ("model: [Hi]", 1, "nothing happens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_names_its_line(write, text, line, words):
    path = write(text)
    with pytest.raises(ScenarioError) as raised:
        replay(path)
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"name: build\n", "not a scenario"),
        (b"- a\n- b\n", "`key: value` pairs"),
        (b"loopl: 3\nnew_key: 1\n", "format 3, but only 1 and 2 are known"),
        (STORY.encode("cp1252"), ":2: this is not UTF-8"),
        (STORY.encode("utf-16"), ":1: this is not UTF-8"),
        (b"#" * (MAX_BYTES + 1), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_scenario_is_refused(tmp_path, data, words):
    (path := tmp_path / "scenario.yaml").write_bytes(data)
    with pytest.raises(ScenarioError, match=words):
        load(path)


@pytest.mark.parametrize(
    "data",
    [
        STORY.replace("\n", "\r\n").encode(),
        STORY.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + STORY.encode(),
        STORY.replace("\n", "  \n\n").encode(),
        STORY.rstrip().encode(),
        f"---\n{STORY}...\n".encode(),
    ],
    ids=["crlf", "cr", "bom", "blank lines", "no last newline", "document marks"],
)
def test_a_file_reads_alike_however_it_is_saved(tmp_path, data):
    (path := tmp_path / "scenario.yaml").write_bytes(data)
    report = replay(path)
    report.check()
    assert report.trace[-1].fields["text"] == "Grüß dich."


@pytest.mark.parametrize("word", ["007", "1.10", "no", "true", "2024-01-02", "12:30", "1e3"])
def test_text_stays_as_it_was_typed(write, word):
    report = replay(
        write(f"""
        tools:
          echo: {word}
        model:
          - call: echo
          - {word}
        steps:
          - prompt: {word}
        expect:
          - ToolFinished:
              result: {word}
          - Finished:
              text: {word}
        """)
    )
    report.check()
    assert report.trace[-1].fields["messages"] == [
        {"user": word},
        {"call": ["echo"]},
        {"results": [word]},
        {"assistant": word},
    ]


def test_the_manual_has_a_working_example_and_names_every_key(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "scenarios.md").read_text("utf-8")
    (path := tmp_path / "scenario.yaml").write_text(manual.split("```yaml\n")[1].split("```")[0])
    replay(path).check()
    parts = (
        ScenarioSpec,
        script.Turn,
        script.ToolScript,
        script.HookScript,
        script.Changes,
        script.MessageScript,
    )
    keys = {key for part in parts for key in part.__struct_encode_fields__}
    keys |= {*STEPS, *FIELDS, *(key for fields in FIELDS.values() for key in fields)}
    keys -= {"line", *Metrics.__struct_fields__}
    assert {key for key in keys if not re.search(f"`{key}[`:]", manual)} == set()


def test_a_step_has_every_field_of_its_command(write):
    report = replay(
        write("""
        model: [One., Two., Three.]
        steps:
          - prompt: {text: a, conversation: a, run_id: null}
          - prompt: {text: b, conversation: b}
          - prompt: {text: c, conversation: c}
          - forget: {conversation: a, more: [b]}
          - list_conversations
        """)
    )
    assert report.trace[-1].fields["names"] == ["c"]
    assert next(e for e in report.trace if e.kind == "Accepted").fields["run"] == "r1"
