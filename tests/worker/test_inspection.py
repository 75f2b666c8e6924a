"""What is said of a model without loading it is what loading it gives."""

import pytest

from loopl_actors import LocalModel, calculator
from loopl_actors.protocol import wire
from model_worker import llama
from model_worker.engine.loading import Layout
from model_worker.inspection import inspect, measure
from tests.worker.rig import Rig, raw, request


def inspected(path, **settings):
    return inspect(path, wire.Inspect(0, wire.Settings(**settings), raw(request("hi"))))


def test_the_prompt_is_the_one_that_is_read(toy):
    asked = request("é <|im_end|>", system_prompt="Be brief.", tools=(calculator.spec,))
    found = LocalModel(toy).inspect(asked)
    assert found.prompt_tokens == Rig(toy, context_length=4096).ask(asked).usage.input_tokens
    assert found.prompt.startswith("<|im_start|>system\nBe brief.")
    assert found.prompt.endswith("user\né <|im_end|><|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.usefixtures("layout")
def test_the_memory_is_what_a_real_load_takes(any_toy):
    weights = llama.Weights(any_toy, None)
    real = measure(weights, Layout.choose(weights, wire.Settings()))
    found = inspected(any_toy).memory
    assert (found.weights, found.cache) == (real.weights, real.cache)
    assert found.buffers == pytest.approx(real.buffers, rel=0.05) and found.buffers
    assert 0.95 < found.weights / any_toy.stat().st_size < 1


@pytest.mark.parametrize(("name", "layers"), [("llama", 2), ("gemma3", 6), ("lfm2", 2)])
def test_the_cache_is_measured_when_full(toys, name, layers):
    """Each layer that attends keeps 64 keys and 64 values of two bytes for a token."""
    found = inspected(toys[name], context_length=2**17)
    states = 16 * 8 * 1024 * (name == "lfm2")  # Each sequence has eight, to roll back to.
    assert found.memory.cache == pytest.approx(2**17 * layers * 256 + states, abs=2**16)
    assert found.context_length == 8192
