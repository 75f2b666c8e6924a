"""`loopl inspect`, `--reasoning`, and what is said as a local model loads."""

import io

import pytest

from loopl_actors import events
from loopl_actors.cli.screen import Screen
from model_worker import llama
from tests.cli.harness import HOSTILE, OBEYED, Terminal, loopl
from tests.worker.toys import TEMPLATE, write_projector, write_toy

THINKING = TEMPLATE.replace(
    "assistant\n{%", "assistant\n{% if enable_thinking %}<think>\n{% endif %}{%"
)
QUICK = ("--max-tokens", 30, "--threads", 1, "--gpu-layers", 0)


@pytest.fixture
def plain(tmp_path):
    return write_toy(tmp_path / "plain.gguf")


@pytest.fixture
def thinker(tmp_path):
    return write_toy(tmp_path / "thinker.gguf", template=THINKING)


def inspected(*arguments, **options):
    done = loopl("inspect", *arguments, **options)
    assert done.returncode == 0, done.stderr
    head, _, prompt = done.stdout.partition("\n\n")
    return dict(line.split(maxsplit=1) for line in head.splitlines()), prompt


def test_inspect_describes_a_real_model(tiny_gguf):
    facts, prompt = inspected(tiny_gguf, "--gpu-layers", 0, "--context-length", 4096)
    assert (facts["File"], facts["Dialect"]) == (str(tiny_gguf), "smollm2")
    assert (facts["Device"], facts["Reasoning"]) == (llama.cpu(), "not supported")
    assert "(weights 104 MB, cache 94 MB, buffers " in facts["Memory"]
    assert '"calculator"' in prompt and '"current_time"' in prompt
    assert prompt.endswith("Hello.<|im_end|>\n<|im_start|>assistant\n\n")


def test_inspect_names_the_projector_that_would_be_loaded(plain):
    assert inspected(plain)[0]["Projector"] == "none, so it reads only text"
    projector = write_projector(plain.with_name("mmproj-plain-F16.gguf"))
    assert inspected(plain)[0]["Projector"] == str(projector)


def test_inspect_takes_the_options_of_run_and_obeys_no_text(tmp_path, tool_flags):
    path = write_toy(tmp_path / "a\x1b[2J\nb.gguf", template="\x1b]0;t\x07" + THINKING)
    flags = ("--system", "Be brief.", "--prompt", HOSTILE, "--reasoning", 9, "--context-length", 64)
    facts, prompt = inspected(*flags, *tool_flags, env={"LOOPL_MODEL": str(path)})
    assert facts["Reasoning"] == "up to 9 tokens"
    assert facts["Prompt"].endswith("too many for the context")
    assert "Be brief." in prompt and '"linger"' in prompt and "calculator" not in prompt
    assert "[/red] [blink]x :smile:" in prompt and prompt.endswith("<think>\n\n")
    assert not any(code in prompt + facts["File"] for code in OBEYED)


@pytest.mark.parametrize(
    ("flags", "letters"),
    [((), 30), (("--reasoning", "On"), 30), (("--reasoning", 5), 5), (("--reasoning", "off"), 0)],
)
def test_reasoning_reaches_the_model(thinker, flags, letters):
    done = loopl("run", "Hi", "--model", thinker, "--json", *QUICK, *flags)
    happened = map(events.decode, done.stdout.splitlines())
    thought = "".join(event.delta for event in happened if isinstance(event, events.Reasoning))
    assert (done.returncode, len(thought.strip())) == (3, letters)


def test_a_load_names_the_device_and_says_once_why_the_prompt_is_generic(plain):
    dialect, _, reason = inspected(plain)[0]["Dialect"].partition(", because ")
    said = [
        f"Loading plain on {llama.cpu()}",
        f"plain gets a generic prompt for tools, because {reason}.",
    ]
    done = loopl("run", "Hi", "--model", plain, "--reasoning", "off", *QUICK)
    assert (dialect, done.stderr.splitlines()[:2]) == ("generic", said)
    assert done.stderr.count(reason) == 1
    with Terminal("chat", "--model", plain, *QUICK, columns=300) as terminal:
        terminal.at_prompt()
        terminal.type("Hi\r")
        terminal.at_prompt("output limit")
    assert terminal.text.splitlines()[:2] == said and terminal.text.count(reason) == 1


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("run", "Hi", "--reasoning", "high"), 2, "takes on, off or a number of tokens"),
        (("run", "Hi", "--reasoning", "-1"), 2, "takes on, off or a number of tokens"),
        (("run", "Hi", "--reasoning", "9" * 10), 2, "takes on, off or a number of tokens"),
        (("run", "Hi", "--reasoning", "off", "-m", "openai:x"), 2, "--reasoning is for local"),
        (("run", "Hi", "--reasoning", "on"), 2, "plain has no format for reasoning"),
        (("inspect", "--reasoning", "64"), 2, "plain has no format for reasoning"),
        (("inspect", "anthropic:x"), 2, "runs on a server"),
        (("pull", "OpenAI:x"), 2, "runs on a server"),
        (("inspect", "--prompt", " "), 2, "the prompt is blank"),
        (("inspect", "--tools", "gone.py"), 2, "gone.py: No such file"),
        (("inspect", "gone.gguf"), 1, "there is no model at"),
        (("inspect", "cut.gguf"), 1, "cannot load"),
    ],
)
def test_a_fault_is_one_line(plain, monkeypatch, arguments, status, cause):
    monkeypatch.chdir(plain.parent)
    plain.with_name("cut.gguf").write_bytes(plain.read_bytes()[:-5000])
    done = loopl(*arguments, env={"LOOPL_MODEL": str(plain)})
    assert (done.returncode, done.stdout) == (status, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("loopl: ") and cause in line


def test_a_slow_prompt_shows_how_much_of_it_has_been_read():
    with Screen(stream := io.StringIO()) as screen:
        for fraction in (1, 0.31, 0.35, 0.62, 1, 1):
            screen.loading(events.ModelLoading("read", "plain", fraction))
    assert stream.getvalue().splitlines() == [f"Reading the prompt: {n}%" for n in (31, 62, 100)]
