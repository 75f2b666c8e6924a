"""`LocalModel` and its real worker process, with real signals."""

import asyncio
import logging
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from loopl_actors import Agent, LocalModel
from loopl_actors.models.local.worker import Worker
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    MaxTokensReachedError,
    ModelCrashedError,
    ModelUnavailableError,
)
from loopl_actors.protocol.stream import ContentBlockDelta, Loading, MessageStart
from loopl_actors.protocol.wire import state_files
from loopl_actors.testing import ScriptedModel
from tests.worker.rig import ask, assert_as_cold, collect, request, words
from tests.worker.toys import write_toy


def local(path, **settings):
    return LocalModel(path, **{"context_length": 1024, "max_tokens": 24, "threads": 1} | settings)


def gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def in_worker(monkeypatch, folder, code):
    """Run `code` in each worker as its interpreter starts, to stand in for a failing device."""
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder))


STALLING = """
from model_worker.engine.engine import Engine
real = Engine.step
def step(self):
    if not any({} for request in self._requests.values()):
        real(self)
Engine.step = step
"""


@pytest.fixture
def endless(toy, tmp_path, monkeypatch):
    """Makes a model whose worker stalls in a long reply, which so cannot end before it is cut."""
    in_worker(monkeypatch, tmp_path, STALLING.format("len(request.generation.reply) > 100"))
    return partial(local, toy, max_tokens=None, context_length=8192, temperature=1.0)


@pytest.fixture
def loads_when_asked(monkeypatch):
    """No worker starts to load before its first request, however late that comes."""
    ask, write, asked = Worker.ask, Worker._write, {}

    def asking(worker, *arguments):
        taken = ask(worker, *arguments)
        asked.setdefault(worker, threading.Event()).set()
        return taken

    def writing(worker):
        asked.setdefault(worker, threading.Event()).wait(60)
        write(worker)

    monkeypatch.setattr(Worker, "ask", asking)
    monkeypatch.setattr(Worker, "_write", writing)


async def interrupted(model, interrupt):
    async for event in model.stream(request("hi")):
        if isinstance(event, ContentBlockDelta) and interrupt:
            interrupt = interrupt()


@pytest.fixture
def logged(caplog):
    """Waits for a log line of the client's."""
    lines, changed = [], threading.Condition()

    class Handler(logging.Handler):
        def emit(self, record):
            with changed:
                lines.append(record.getMessage())
                changed.notify_all()

    def wait(event):
        with changed:
            assert changed.wait_for(lambda: any(event in line for line in lines), 30)
            return [line for line in lines if event in line]

    caplog.set_level(logging.INFO, "loopl_actors")
    logging.getLogger("loopl_actors").addHandler(handler := Handler())
    yield wait
    logging.getLogger("loopl_actors").removeHandler(handler)


@pytest.mark.usefixtures("loads_when_asked")
def test_a_reply_follows_its_loading_events_and_nothing_is_left_behind(toy, capfd):
    before = set(threading.enumerate()), os.listdir("/dev/fd")
    model = local(toy)
    assert model.pid is None
    with model:
        pid, events = model.pid, ask(model, request("hi")).events
        loading = events[: events.index(MessageStart())]
        assert {(event.stage, event.name) for event in loading} == {("load", "llama")}
        again = ask(model, request("hi"))
        assert again.events[0] == MessageStart()
        assert_as_cold(again.text, toy, request("hi"))
        assert model.stats().generated_tokens == 48
    assert gone(pid) and model.pid is None
    assert set(threading.enumerate()) <= before[0] and len(os.listdir("/dev/fd")) <= len(before[1])
    assert capfd.readouterr() == ("", "")


def test_opens_are_counted_and_a_closed_model_starts_nothing(toy):
    model = local(toy)
    with model:
        with model:
            pid = model.pid
        assert ask(model, request("hi")).done and model.pid == pid
    model.prepare(request("late"))
    with pytest.raises(ModelUnavailableError, match="closed"):
        ask(model, request("late"))
    assert model.pid is None
    with model:
        assert ask(model, request("hi")).done


def test_many_event_loops_share_one_worker(toy):
    turns = [request(words(30, n), conversation=f"c{n}") for n in range(8)]
    with local(toy) as model, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda turn: ask(model, turn).text, turns))
    for reply, turn in zip(replies, turns, strict=True):
        assert_as_cold(reply, toy, turn)


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"context_length": "8192"},
        {"context_length": True},
        {"kv_tokens": 100},
        {"top_p": 2},
        {"threads": 0},
        {"stop": [""]},
        {"reasoning": "off"},
        {"source": ""},
        {"source": 3},
    ],
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        LocalModel(**setting)


def test_a_missing_or_corrupt_model_gives_one_line_and_is_tried_again(toy, tmp_path):
    path = tmp_path / "model.gguf"
    with local(path) as model:
        for content in (None, b"junk", toy.read_bytes()[:-5000]):
            if content:
                path.write_bytes(content)
            with pytest.raises(ModelUnavailableError, match=r"model\.gguf") as raised:
                ask(model, request("hi"))
            assert "\n" not in str(raised.value)
        path.write_bytes(toy.read_bytes())
        assert ask(model, request("hi")).done


def test_the_template_and_dialect_settings_reach_the_worker(toy):
    with local(toy, template="{% for m in messages %}{{ m.content }}{% endfor %}") as model:
        assert ask(model, request("four")).usage.input_tokens == 4
    with local(toy, dialect="latin") as model, pytest.raises(ModelUnavailableError, match="latin"):
        ask(model, request("hi"))


def test_a_broken_installation_is_not_retried(toy, tmp_path, monkeypatch):
    in_worker(monkeypatch, tmp_path, "import sys; sys.modules['llama_cpp'] = None")
    with local(toy) as model, pytest.raises(ModelUnavailableError, match="llama_cpp"):
        ask(model, request("hi"))


def test_overflow_follows_the_length_that_the_model_was_trained_on(tmp_path):
    with local(write_toy(tmp_path / "short.gguf", trained=256)) as model:
        for length in (300, 5_000_000):
            with pytest.raises(ContextWindowOverflowError):
                ask(model, request("x" * length))
        assert model.context_length == 256 and ask(model, request("hi")).done


def test_a_request_straight_after_a_cancel_is_answered(toy, tmp_path, monkeypatch):
    async def cancel_then_ask(model):
        stream = model.stream(request(words(7000)))
        while isinstance(await anext(stream), Loading):
            pass
        await stream.aclose()
        task = asyncio.create_task(collect(model, request(words(7000, seed=1))))
        await asyncio.sleep(0)
        task.cancel()
        return await collect(model, request("hi"))

    partly_read = "0 < request.seq.evaluated < len(request.seq.tokens) - 1000"
    in_worker(monkeypatch, tmp_path, STALLING.format(partly_read))
    with local(toy, context_length=8192) as model:
        assert_as_cold(asyncio.run(cancel_then_ask(model)).text, toy, request("hi"))
        assert model.stats().generated_tokens == 24


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
def test_a_killed_worker_is_logged_and_replaced_once(endless, number, logged):
    with endless() as model:
        pid = model.pid
        with pytest.raises(ModelCrashedError, match=f"signal {number.value}"):
            asyncio.run(interrupted(model, lambda: os.kill(pid, number)))
        replacement = model.pid
        assert gone(pid) and replacement not in (None, pid)
        assert ask(model, request("x" * 8160)).done and model.pid == replacement
        assert len(logged("worker_failed")) == 1


def test_a_silent_worker_is_killed(endless):
    with endless(silence_timeout=3) as model:
        pid = model.pid
        with pytest.raises(ModelCrashedError, match="silent for 3 s"):
            asyncio.run(interrupted(model, lambda: os.kill(pid, signal.SIGSTOP)))
        assert gone(pid)


FAILING = """
import os, sys
from llama_cpp import llama_cpp as lib
real, nan = lib.llama_process, float("nan")
def fail(*arguments):
    {}
lib.llama_process = fail
"""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("return -3", "code -3"),
        ("real(*arguments); lib.llama_get_logits(arguments[0])[0] = nan; return 0", "nan"),
        ("os.write(int(sys.argv[1]), b'\\xff{]'); return real(*arguments)", "garbled"),
        ("os.write(int(sys.argv[1]), b'\"\\xff\"\\n'); return real(*arguments)", "garbled"),
        ("print('out of luck', flush=True); os._exit(7)", "status 7: out of luck"),
    ],
)
def test_a_fault_while_decoding_is_named_and_gets_a_new_worker(
    toy, fault, words, tmp_path, monkeypatch
):
    in_worker(monkeypatch, tmp_path, FAILING.format(fault))
    with local(toy) as model:
        pid = model.pid
        monkeypatch.delenv("PYTHONPATH")
        with pytest.raises(ModelCrashedError, match=words):
            ask(model, request("x" * 20))
        assert gone(pid) and ask(model, request("hi")).done


def test_closing_leaves_no_request_waiting(endless):
    model = endless()
    model.open()
    with pytest.raises(ModelCrashedError, match="closed"):
        asyncio.run(interrupted(model, model.close))
    assert model.pid is None


@pytest.mark.usefixtures("loads_when_asked")
def test_an_idle_worker_saves_unloads_and_comes_back(toy, tmp_path, logged):
    turn = request(words(200), store=str(tmp_path / "db"))
    with local(toy, idle_timeout=0.01) as model:
        ask(model, turn)
        logged("worker_unloaded")
        assert model.pid is None
        assert ask(model, turn).usage.cached_tokens > 200


def test_forget_erases_saved_state_with_this_model_and_with_another(toy, tmp_path):
    store = str(tmp_path / "db")
    with Agent(local(toy), store=store) as agent:
        for name in "abc":
            with pytest.raises(MaxTokensReachedError):
                agent(words(99, name), conversation=name)
        agent.forget("a")
    assert all(path.exists() for path in state_files(store, "b"))
    with Agent(ScriptedModel([]), store=store) as agent:
        agent.forget("b")
    assert set(Path(f"{store}-kv").iterdir()) == set(state_files(store, "c"))


@pytest.mark.parametrize("suffix", ["", ":Q8_0"])
def test_a_relative_source_outlives_a_change_of_directory(tmp_path, monkeypatch, suffix):
    (tmp_path / "models" / "mine").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    model = LocalModel(f"models/mine{suffix}")
    assert model.settings.source == f"{tmp_path}/models/mine{suffix}"
    assert model.name == f"mine{suffix}"


def test_pull_gives_the_path_or_one_line(toy, tmp_path):
    assert LocalModel(toy).pull() == toy
    with pytest.raises(ModelUnavailableError, match=r"absent\.gguf"):
        LocalModel(tmp_path / "absent.gguf").pull()


@pytest.mark.usefixtures("loads_when_asked")
def test_load_returns_when_the_model_is_ready_or_raises(toy, tmp_path):
    with local(toy) as model:
        model.load((progress := []).append)
        assert progress and ask(model, request("hi")).events[0] == MessageStart()
    with local(tmp_path / "absent.gguf") as model, pytest.raises(ModelUnavailableError):
        model.load()


def test_a_generic_prompt_is_logged_unless_it_was_asked_for(toy, caplog):
    for dialect, warnings in (("generic", 0), (None, 1)):
        with local(toy, dialect=dialect) as model:
            model.load()
            ask(model, request("hi"))
        assert caplog.text.count("event=model_warning") == warnings


def test_a_deleted_working_directory_does_not_stop_a_worker(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with local(toy) as model:
        assert ask(model, request("hi")).done


@pytest.mark.usefixtures("loads_when_asked")
def test_the_default_model_stays_the_same_from_one_worker_to_the_next(toys, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPL_CACHE", str(tmp_path))
    (tmp_path / "models").mkdir()
    model = local(None)
    for name in ("llama", "lfm2"):
        (tmp_path / "models/default").write_text(str(toys[name]))
        with model:
            model.load((progress := []).append)
        assert progress[0].name == "llama"


def test_files_in_the_working_directory_shadow_nothing(toy, tmp_path, monkeypatch):
    for name in ("numpy.py", "model_worker.py", "queue.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    (tmp_path / "here.gguf").symlink_to(toy)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    with local("here.gguf") as model:
        assert ask(model, request("hi")).done


HOST = """
import asyncio, os, signal, sys, threading
from loopl_actors import Agent, LocalModel
from loopl_actors.testing import ScriptedModel
from tests.worker.rig import ask, request

signal.signal(signal.SIGINT, lambda *_: None)
model = LocalModel(sys.argv[1], threads=1, max_tokens=8)
model.open()
pid = model.pid
if sys.argv[2] == "interrupt":
    ask(model, request("hi"))
    os.killpg(0, signal.SIGINT)
    sys.exit(not (ask(model, request("hi")).done and model.pid == pid))
if sys.argv[2] == "forked" and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
ask(model, request("hi"))
"""

# The worker holds a FIFO open, which so reads as ended once the worker has.
STUCK = """
import sys, threading
if "model_worker" in sys.orig_argv:
    import llama_cpp, model_worker.weights
    def hang(*arguments):
        with open({fifo!r}, "w"):
            threading.Event().wait()
    {target} = hang
"""


def start_host(toy, mode):
    command = [sys.executable, "-c", HOST, toy, mode]
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, start_new_session=True)


def test_ctrl_c_in_the_hosts_terminal_does_not_reach_the_worker(toy):
    with start_host(toy, "interrupt") as host:
        assert host.wait() == 0


@pytest.mark.parametrize(
    ("target", "mode"),
    [
        ("model_worker.weights.resolve", "plain"),
        ("llama_cpp.llama_cpp.llama_model_load_from_file", "plain"),
        ("llama_cpp.llama_cpp.llama_process", "plain"),
        ("llama_cpp.llama_cpp.llama_process", "forked"),
    ],
)
def test_killing_the_host_in_any_phase_leaves_no_worker(toy, target, mode, tmp_path, monkeypatch):
    os.mkfifo(fifo := tmp_path / "alive")
    in_worker(monkeypatch, tmp_path, STUCK.format(fifo=str(fifo), target=target))
    with start_host(toy, mode) as host, fifo.open("rb", buffering=0) as alive:
        host.kill()
        assert select.select([alive], [], [], 30)[0] and alive.read() == b""
