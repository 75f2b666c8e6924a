"""Plain and repacked weights in one model, on SmolLM2-135M, some of whose matrices are Q4_K."""

import numpy as np
import pytest

from loopl_actors.protocol import wire
from model_worker import llama
from model_worker.engine import loading
from model_worker.repacking import Repacker, find_matrices, knows_tensors

SUITED = all(map(llama.cpu_has, ("AVX2", "REPACK"))) and not llama.cpu_has("AMX_INT8")
needs_kernels = pytest.mark.skipif(not SUITED, reason="it needs llama.cpp's kernels for x86")


def logits(weights, before_batch=lambda width: None):
    context, rows, start = llama.Context(weights, cells=64, sequences=1, width=32, threads=1), [], 0
    for width in (4, 1, 32, 1):
        before_batch(width)
        context.decode([(0, start, range(500 + start, 500 + start + width), 1)])
        rows.append(context.logits(width - 1).copy())
        start += width
    return np.array(rows)


@pytest.fixture
def plain(tiny_gguf):
    return llama.Weights(tiny_gguf, 0, plain=True)


def test_a_tensor_has_the_fields_that_ggml_gives_it(plain):
    matrices = find_matrices(plain.visit_graph)
    assert matrices and all(tensor.name.startswith(b"blk.") for tensor in matrices)
    assert knows_tensors()


@needs_kernels
def test_each_batch_gets_the_arithmetic_of_a_model_that_was_loaded_for_it(tiny_gguf, plain):
    as_plain, as_repacked = logits(plain), logits(llama.Weights(tiny_gguf, 0))
    assert not np.array_equal(as_plain[:2], as_repacked[:2])
    matrices = find_matrices(plain.visit_graph)
    places, repacker = [tensor.data for tensor in matrices], Repacker(matrices, threads=2)
    assert np.array_equal(logits(plain, repacker.before_batch), as_plain)
    repacker.repack_some()
    partly = logits(plain, repacker.before_batch)
    assert sum(tensor.data not in places for tensor in matrices) == 4 < len(matrices)
    assert np.corrcoef(partly[0], as_plain[0])[0, 1] > 0.99
    for _ in range(100):  # A worker that is never idle repacks too.
        repacker.before_batch(1)
    assert np.array_equal(logits(plain, lambda width: repacker.before_batch(1)), as_repacked)
    assert np.array_equal(logits(plain, lambda width: repacker.before_batch(17)), as_plain)
    mixed = logits(plain, repacker.before_batch)
    assert np.array_equal(mixed[:2], as_repacked[:2])
    assert np.corrcoef(mixed[3], as_repacked[3])[0, 1] > 0.99


def test_two_layouts_are_kept_only_on_a_processor_with_memory_to_spare(tiny_gguf, monkeypatch):
    def suits(gpus=(), memory=2**34, **metadata):
        monkeypatch.setattr(llama, "gpus", lambda: list(gpus))
        monkeypatch.setattr(loading, "memory_bytes", lambda: memory)
        metadata = {"general.architecture": "llama", "general.file_type": "15"} | metadata
        return loading.suits_plain(tiny_gguf, metadata, wire.Settings())

    monkeypatch.setattr(llama, "cpu_has", lambda feature: feature != "AMX_INT8")
    assert suits()
    assert not suits(gpus=["GPU0"]) and not suits(memory=2**28)
    assert not suits(**{"general.file_type": "2"}) and not suits(**{"llama.expert_count": "8"})
    monkeypatch.setattr("model_worker.repacking._OBJECT_HEADER", 48)
    assert not suits()
