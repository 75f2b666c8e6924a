"""An agent's system prompt and tools outlast the worker, and nothing of a conversation does."""

import errno
import fcntl
import os
import stat
import threading
from datetime import timedelta

import msgspec
import pytest

from loopl_actors import Agent, LocalModel
from loopl_actors.protocol.errors import MaxTokensReachedError
from loopl_actors.testing import ScriptedModel
from tests.worker.rig import Rig, ask, assert_as_cold, raw, request, words
from tests.worker.toys import TEMPLATE

pytestmark = pytest.mark.usefixtures("layout")

SYSTEM = words(200, seed=99)
HINT, TURN = request(conversation="", system_prompt=SYSTEM), request("hi", system_prompt=SYSTEM)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPL_CACHE", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache" / "prefixes-kv"


def run(path, turn=TURN, hint=HINT, **settings):
    """A worker's whole life, with no idle time. Returns its answer."""
    rig = Rig(path, **settings)
    rig.engine.prepare(raw(hint))
    answer = rig.ask(turn)
    rig.engine.shut_down()
    return answer


def test_a_new_conversation_in_a_new_worker_starts_from_it(any_toy):
    assert run(any_toy).usage.cached_tokens == 0
    other = request("other words", conversation="other", system_prompt=SYSTEM)
    answer = run(any_toy, other)
    assert answer.usage.cached_tokens > len(SYSTEM)
    assert_as_cold(answer.text, any_toy, other)


def test_an_idle_worker_restores_it_without_reading(any_toy):
    run(any_toy)
    rig = Rig(any_toy)
    rig.prepare(HINT)
    assert rig.ask(TURN).usage.cached_tokens > len(SYSTEM) > rig.stats.prefilled_tokens * 10


def test_it_is_private_and_the_same_whatever_was_said(toy, folder):
    def saved_after(text):
        run(toy, request(text, system_prompt=SYSTEM))
        index, data = files = sorted(folder.iterdir())
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *files)]
        assert modes == [0o700, 0o600, 0o600]
        found = msgspec.json.decode(index.read_bytes())["tokens"], data.stat().st_size
        index.unlink()
        return found

    assert saved_after("a secret " * 20) == saved_after("b")


def test_a_prompts_own_system_prompt_is_not_saved(toy, folder):
    run(toy, request("hi", system_prompt=SYSTEM[:100] + "SECRET" * 30))
    [index] = folder.glob("*.json")
    tokens = msgspec.json.decode(index.read_bytes())["tokens"]
    assert len(tokens) == len("_system\n") + 100


@pytest.mark.parametrize("settings", [{"state_bytes": 0}, {"state_bytes": 1000}, {"seed": 1}])
def test_nothing_is_saved_past_the_budget_or_with_a_seed(toy, folder, settings):
    run(toy, **settings)
    assert not list(folder.glob("*"))


def test_a_damaged_file_is_a_miss_and_is_replaced(toy, folder):
    run(toy)
    [data] = folder.glob("*.kv")
    data.write_bytes(data.read_bytes()[:-9])
    assert [bool(run(toy).usage.cached_tokens) for _ in range(2)] == [False, True]


def test_a_file_that_another_worker_is_writing_is_left_alone(toy, folder):
    run(toy)
    lock = os.open(folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert run(toy).usage.cached_tokens == 0
    os.close(lock)
    assert run(toy).usage.cached_tokens > len(SYSTEM)


def test_it_is_read_from_a_cache_that_cannot_be_written(toy, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    run(toy)
    for name in ("utime", "unlink", "mkdir"):
        monkeypatch.setattr(os, name, refuse)
    assert run(toy).usage.cached_tokens > len(SYSTEM)


@pytest.mark.parametrize("layout", ["cpu"], indirect=True)
def test_a_worker_that_replaces_another_starts_from_it(toy):
    model = LocalModel(toy, context_length=1024, max_tokens=4, threads=1)
    with model:
        model.prepare(HINT)
        ask(model, TURN)
    with model:
        other = request("other words", conversation="other", system_prompt=SYSTEM)
        assert ask(model, other).usage.cached_tokens > len(SYSTEM)


@pytest.mark.parametrize("layout", ["cpu"], indirect=True)
def test_a_named_model_starts_from_it(toy):
    prepared, read = threading.Semaphore(0), []

    class Watched(LocalModel):
        def prepare(self, request):
            super().prepare(request)
            if not request.messages:
                prepared.release()

    for prompt in ("hi", "other words"):
        model = Watched(toy, context_length=1024, max_tokens=4, threads=1)
        with Agent(ScriptedModel([]), models={"toy": model}, system_prompt=SYSTEM) as agent:
            assert prepared.acquire(timeout=60)
            with pytest.raises(MaxTokensReachedError):
                agent(prompt, model="toy")
            read.append(model.stats().prefilled_tokens)
    assert read[0] > len(SYSTEM) > read[1]


@pytest.mark.parametrize("layout", ["cpu"], indirect=True)
def test_another_type_of_cache_does_not_get_it(toy, monkeypatch):
    for bf16 in (True, False):
        monkeypatch.setattr("model_worker.engine.loading.suits_bf16", lambda bf16=bf16: bf16)
        assert run(toy).usage.cached_tokens == 0


def test_a_running_worker_reads_it_again_on_a_new_day(toy, calendar):
    rig = Rig(toy, template="{{ strftime_now('%d') }}" + TEMPLATE)
    rig.prepare(HINT)
    rig.engine.rest()
    assert not rig.engine.idle_prefill.pending
    calendar.day += timedelta(days=1)
    rig.engine.rest()
    rig.engine.start_idle_prefill()
    rig.finish()
    assert rig.ask(TURN).usage.cached_tokens > len(SYSTEM)
