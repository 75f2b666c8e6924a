"""A model's file is deleted, replaced or overwritten under a live worker."""

import os
import shutil

import pytest

from loopl_actors import ModelCrashedError
from model_worker import llama
from model_worker.engine import loading
from tests.worker.rig import Rig, assert_as_cold, request, words

TURN = request(words(99))


@pytest.fixture
def path(toy, tmp_path):
    os.utime(path := shutil.copy(toy, tmp_path / "model.gguf"), (0, 0))
    return path


@pytest.fixture(params=[True, False], ids=["mapped", "read"])
def mapped(request, monkeypatch):
    monkeypatch.setattr(llama, "gpus", list)
    monkeypatch.setattr(loading, "suits_plain", lambda *arguments: request.param)
    return request.param


def replace(path):
    os.replace(shutil.copy(path, path.with_suffix(".new")), path)


@pytest.mark.parametrize("change", [os.unlink, replace])
def test_a_worker_keeps_the_weights_that_it_loaded(toy, path, mapped, change):
    rig = Rig(path)
    change(path)
    assert_as_cold(rig.ask(TURN).text, toy, TURN)


def test_no_reply_comes_of_weights_that_were_overwritten(toy, path, mapped):
    rig = Rig(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    if mapped:
        with pytest.raises(ModelCrashedError, match=r"model\.gguf was overwritten"):
            rig.ask(TURN)
        assert not rig.answers[0].text
    else:
        assert_as_cold(rig.ask(TURN).text, toy, TURN)


def test_a_new_file_gets_no_state_of_one_that_it_replaced_during_a_load(path, monkeypatch):
    turn, choose = request(words(99), store=str(path.parent / "db")), loading.Layout.choose
    with monkeypatch.context() as patch:
        patch.setattr(loading.Layout, "choose", lambda *given: replace(path) or choose(*given))
        rig = Rig(path)
    rig.ask(turn)
    rig.engine.shut_down()
    assert Rig(path).ask(turn).usage.cached_tokens == 0
