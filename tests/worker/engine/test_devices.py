"""Which device is used and named, and that what is loaded on it is freed."""

import subprocess
import sys

import pytest

from loopl_actors import LocalModel
from loopl_actors.protocol import wire
from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker import llama
from model_worker.engine.loading import load

TWO = ["CUDA0 (NVIDIA L4)", "CUDA1 (NVIDIA L4)"]


@pytest.mark.parametrize(
    ("gpus", "gpu_layers", "device"),
    [
        ([], None, llama.cpu()),
        ([], 0, llama.cpu()),
        (TWO, 0, llama.cpu()),
        (TWO, None, "CUDA0 (NVIDIA L4), CUDA1 (NVIDIA L4)"),
        (TWO[:1], -1, "CUDA0 (NVIDIA L4)"),
        (TWO[:1], 10, "CUDA0 (NVIDIA L4), for up to 10 layers"),
    ],
)
def test_each_loading_event_names_the_device(toy, monkeypatch, gpus, gpu_layers, device):
    monkeypatch.setattr(llama, "gpus", lambda: gpus)
    load(toy, wire.Settings(gpu_layers=gpu_layers, threads=1), (events := []).append)
    assert {event.device for event in events} == {device}
    assert llama.cpu().startswith("CPU")


@pytest.mark.skipif(bool(llama.gpus()), reason="there is a GPU")
@pytest.mark.parametrize("gpu_layers", [99, -1])
def test_asking_for_a_missing_gpu_fails_before_the_model_is_looked_for(gpu_layers, tmp_path):
    model = LocalModel(tmp_path / "absent.gguf", gpu_layers=gpu_layers)
    with model, pytest.raises(ModelUnavailableError, match=r"no GPU.*leave gpu_layers out"):
        model.load()


TRACED = """
import gc, sys
from pathlib import Path
from model_worker.llama import Context, Weights, lib

def traced(name, call):
    return lambda handle: (print(name), call(handle))

for name in ("llama_free", "llama_model_free"):
    setattr(lib, name, traced(name, getattr(lib, name)))

def loaded():
    weights = Weights(Path(sys.argv[1]), None)
    context = Context(weights, cells=256, sequences=1, width=64, threads=1)
    context.cycle = context
    return context

loaded().defragment(512)
gc.collect()
kept = loaded()
print("exit")
"""


def test_contexts_then_weights_are_freed_once_when_collected_and_at_exit(toy):
    freed = subprocess.check_output([sys.executable, "-c", TRACED, toy], text=True).split()
    both = ["llama_free", "llama_model_free"]
    assert freed == ["llama_free", *both, "exit", *both]
