import os
import shutil
import stat
from pathlib import Path

import msgspec
import pytest

from loopl_actors.protocol.wire import state_files
from model_worker.engine.drafter import Drafter
from tests.worker.rig import Rig, assert_as_cold, request, words
from tests.worker.toys import write_toy

pytestmark = pytest.mark.usefixtures("layout")


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "agent.db")


def talk(path, store, conversation="c", seed=0, **settings):
    """Run one turn and shut down. Returns the next turn."""
    rig, fields = Rig(path, **settings), {"store": store, "conversation": conversation}
    reply = rig.ask(request(words(300, seed), **fields)).text
    rig.engine.shut_down()
    return request(words(300, seed), reply, "go on", **fields)


def saved(store):
    return sorted(Path(f"{store}-kv").glob("*"))


def test_a_new_worker_resumes_from_disk(any_toy, store):
    turn = talk(any_toy, store)
    answer = Rig(any_toy).ask(turn)
    assert answer.usage.cached_tokens > 300
    assert_as_cold(answer.text, any_toy, msgspec.structs.replace(turn, store=None))


def test_only_the_owner_can_read_it(toy, store):
    talk(toy, store)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (Path(f"{store}-kv"), *saved(store))]
    assert modes == [0o700, 0o600, 0o600]


def test_nothing_is_written_without_a_store_or_a_budget(toy, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    talk(toy, None)
    talk(toy, store, state_bytes=0)
    assert not list(tmp_path.iterdir())


def flip(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize(
    "damage", [flip, lambda data: data[:-9], lambda data: b"", lambda d: b"\xff"]
)
@pytest.mark.parametrize("part", [0, 1], ids=["index", "data"])
def test_a_damaged_file_is_only_a_miss(toy, store, part, damage):
    turn = talk(toy, store)
    path = state_files(store, "c")[part]
    path.write_bytes(damage(path.read_bytes()))
    answer = Rig(toy).ask(turn)
    assert answer.usage.cached_tokens == 0
    assert_as_cold(answer.text, toy, msgspec.structs.replace(turn, store=None))


def test_other_weights_under_the_same_name_size_and_date_do_not_get_it(store, tmp_path):
    path = write_toy(tmp_path / "model.gguf")
    turn, before = talk(path, store), path.stat()
    shutil.copyfile(write_toy(tmp_path / "other.gguf", seed=1), path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Rig(path).ask(turn).usage.cached_tokens == 0


def test_other_cache_settings_do_not_get_it(toy, store):
    assert Rig(toy, kv_tokens=4096).ask(talk(toy, store)).usage.cached_tokens == 0


def test_the_oldest_states_make_way_within_the_budget(toy, store):
    talk(toy, store, "a")
    budget = int(state_files(store, "a")[1].stat().st_size * 2.5)
    for name in "bc":
        talk(toy, store, name, state_bytes=budget)
    assert saved(store) == sorted([*state_files(store, "b"), *state_files(store, "c")])


def test_a_shutdown_that_cannot_save_everything_keeps_the_latest(toy, store):
    talk(toy, store, "old")
    rig = Rig(toy, state_bytes=int(state_files(store, "old")[1].stat().st_size * 2.5))
    for name in "abcd":
        rig.ask(request(words(300, name), conversation=name, store=store))
    rig.engine.shut_down()
    assert saved(store) == sorted([*state_files(store, "c"), *state_files(store, "d")])


def test_a_folder_that_cannot_be_made_harms_nothing(toy, store):
    Path(f"{store}-kv").write_text("in the way")
    assert Rig(toy).ask(talk(toy, store)).done


def test_a_state_that_shared_a_prefix_holds_no_more_of_the_other_conversation(toy, store):
    # A draft can have a reply's last token evaluated, which makes the state larger.
    rig, alone = Rig(toy), store + "2"
    rig.engine.drafter = Drafter()
    rig.ask(request(words(100) + "SECRET" * 30, conversation="other", store=store))
    assert rig.ask(request(words(100) + "mine", store=store)).usage.cached_tokens > 100
    rig.engine.forget(("other", store))
    rig.engine.shut_down()
    rig = Rig(toy)
    rig.engine.drafter = Drafter()
    rig.ask(request(words(100) + "mine", store=alone))
    rig.engine.shut_down()
    assert [p.name for p in saved(store)] == [p.name for p in saved(alone)]
    assert saved(store)[1].stat().st_size == saved(alone)[1].stat().st_size


def test_a_forgotten_conversation_is_not_saved_even_by_a_reply_or_hint_under_way(any_toy, store):
    rig, turn = Rig(any_toy), request(words(300), store=store)
    id = rig.start(turn)
    rig.engine.step()
    rig.engine.forget(("c", store))
    assert "forgotten" in rig.failures[id].message and not rig.engine.busy
    rig.prepare(turn)
    rig.engine.shut_down()
    assert not saved(store) and not rig.engine.cache.slots
