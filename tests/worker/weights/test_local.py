"""Models given as a file or a folder."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker.llama import Vocabulary
from model_worker.weights import files, resolve
from tests.support.toy_weights import TOKENIZER, write_toy

LAYERS = "model-00002-of-00002.safetensors"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def toy(tmp_path, cache):
    return write_toy(tmp_path / "toy modèl")


def get(source):
    events = []
    return resolve(str(source), events.append), events


def refusal(source):
    with pytest.raises(ModelUnavailableError) as caught:
        get(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_the_real_import_knows_what_the_weights_knew(tiny_gguf):
    from llama_cpp import Llama

    # With this wording, each token leads the next best by several times what rounding can move it.
    question = [
        {"role": "system", "content": "Answer in one short sentence."},
        {"role": "user", "content": "What is the capital of France? Be brief."},
    ]
    with closing(Llama(str(tiny_gguf), verbose=False, n_threads=1, n_threads_batch=1)) as model:
        reply = model.create_chat_completion(question, max_tokens=20, temperature=0)["choices"][0]
    assert reply["message"]["content"] == "The capital of France is Paris."
    assert reply["finish_reason"] == "stop"


def test_a_folder_is_imported_once_and_again_when_it_changes(toy, cache):
    path, events = get(toy)
    fractions = [event.fraction for event in events if event.fraction is not None]
    assert path.name == "toy modèl-Q4_K_M.gguf"
    assert fractions == sorted(fractions) and fractions[-1] == 1
    assert get(f"{toy}{os.sep}") == (path, [])

    (toy / "chat_template.jinja").write_text("\ufeffnew")
    assert Vocabulary.from_file(get(toy)[0]).metadata["tokenizer.chat_template"] == "new"
    assert list(cache.rglob("*.gguf")) == [path]


def test_a_truncated_import_is_made_again(toy):
    path, _ = get(toy)
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert get(toy)[0].read_bytes() == whole


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_values_survive_and_rotary_halves_become_pairs(toy, dtype):
    source = load_file(write_toy(toy, dtype) / LAYERS)
    made = {t.name: t.data for t in gguf.GGUFReader(get(f"{toy}:f16")[0]).tensors}
    keys = source["model.layers.0.self_attn.k_proj.weight"].astype("f2")
    order = [head * 16 + half * 8 + i for head in range(2) for i in range(8) for half in range(2)]
    np.testing.assert_array_equal(made["blk.0.attn_k.weight"], keys[order])
    values = source["model.layers.0.self_attn.v_proj.weight"].astype("f2")
    np.testing.assert_array_equal(made["blk.0.attn_v.weight"], values)


def test_settings_carry_over(toy):
    write_toy(toy, rope_parameters={"rope_type": "default", "rope_theta": 130000})
    (toy / "generation_config.json").write_bytes(b'\xef\xbb\xbf{\r\n"top_k": 20}\r\n')
    vocabulary = Vocabulary.from_file(get(toy)[0])
    assert vocabulary.tokenize("ab<|im_end|>", special=True) == [3, 0]
    assert (vocabulary.eos, vocabulary.add_bos, vocabulary.size) == (0, False, 8)
    assert float(vocabulary.metadata["llama.rope.freq_base"]) == 130000
    assert vocabulary.metadata["general.sampling.top_k"] == "20"


def test_callers_at_once_share_one_import(toy):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(get, [toy] * 4))
    assert len({path for path, _ in results}) == 1
    assert sum(event.fraction == 1 for _, events in results for event in events) == 1


def test_what_a_killed_import_left_is_swept_by_any_later_use(toy, cache, tmp_path):
    script = (
        "import os, sys; from model_worker.weights import resolve;"
        "resolve(sys.argv[1], lambda event: event.fraction and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, toy]).returncode == -signal.SIGKILL
    assert (cache / "models/partial/exact").exists()
    (tmp_path / "other.gguf").write_bytes(b"GGUF")
    get(tmp_path / "other.gguf")
    assert [path.name for path in (cache / "models").iterdir()] in ([], ["partial.lock"])
    assert Vocabulary.from_file(get(toy)[0]).size == 8


def test_a_known_model_needs_no_heavy_library(toy):
    get(toy)
    script = (
        "import sys; from model_worker.weights import resolve; resolve(sys.argv[1], print);"
        "print({'numpy', 'llama_cpp', 'gguf', 'huggingface_hub', 'filelock'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, toy], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "qwen3", "hidden_size": None}, "'qwen3' architecture.*use a GGUF"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "scaled rotary"),
        ({"quantization_config": {"bits": 4}}, "quantised already"),
        ({"hidden_size": 32}, "does not fit config.json"),
        ({"num_hidden_layers": 2}, "lacks 9 of its tensors"),
        ({"tie_word_embeddings": False}, "such as output.weight"),
        ({"num_attention_heads": 0}, "cannot read .*config.json.*num_attention_heads"),
    ],
)
def test_a_model_that_cannot_be_imported_is_refused(toy, cache, config, expected):
    write_toy(toy, **config)
    with pytest.raises(ModelUnavailableError, match=expected):
        get(toy)
    assert not [*cache.rglob("*.gguf"), *cache.rglob("partial")]


@pytest.mark.parametrize(
    ("name", "damage", "expected"),
    [
        (LAYERS, lambda data: data[:-10], "damaged or cut short"),
        (LAYERS, lambda data: b"version https://git-lfs", "damaged or cut short"),
        (LAYERS, None, "lacks 9 of its tensors"),
        ("config.json", lambda data: data[:-10], "cannot read"),
        ("config.json", lambda data: b"\xff\xfe{", "cannot read"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        (
            "tokenizer.json",
            lambda data: json.dumps(TOKENIZER | {"pre_tokenizer": None}).encode(),
            "another kind of tokenizer",
        ),
    ],
)
def test_a_damaged_folder_is_refused(toy, name, damage, expected):
    if damage:
        (toy / name).write_bytes(damage((toy / name).read_bytes()))
    else:
        (toy / name).unlink()
    assert expected in refusal(toy)


def test_a_full_disk_is_found_before_the_work(toy, monkeypatch):
    full = shutil.disk_usage(toy)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    assert "make room, or set LOOPL_CACHE" in refusal(toy)


def test_a_cache_that_cannot_be_written_is_named(toy, cache):
    cache.write_text("a file in the way")
    assert str(cache) in refusal(toy)


def test_bad_names_and_files(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in ["", " ", "qwen", "models/gone.gguf", "./a/b", "a/b/c", "a\0b", "a\nb"]:
        assert "there is no model at" in refusal(source)
    assert "choose one of" in refusal(f"{toy}:Q9")
    assert "has no .gguf" in refusal(tmp_path)
    assert "give their folder" in refusal(toy / LAYERS)
    (tmp_path / "empty.gguf").touch()
    assert "not a GGUF file" in refusal("empty.gguf")
    assert "leave out :Q4_0" in refusal("empty.gguf:Q4_0")


def test_any_part_of_a_split_gguf_gives_the_first(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    first, second = (tmp_path / f"m-0000{n}-of-00002.gguf" for n in (1, 2))
    first.write_bytes(b"GGUF")
    assert f"{second} is missing" in refusal(first)
    second.write_bytes(b"GGUF")
    assert get(f"~/{second.name}")[0] == get(tmp_path)[0] == first


@pytest.mark.parametrize(
    ("names", "quant", "expected"),
    [
        (["m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"], None, "m-Q4_K_M.gguf"),
        (["m-Q4_0_4_4.gguf", "m.q4_0.GGUF"], "Q4_0", "m.q4_0.GGUF"),
        (["m-BF16.gguf", "mmproj-F16.gguf", "model-name-F16.gguf"], "F16", "model-name-F16.gguf"),
        (["odd.gguf", "._odd.gguf", "mmproj.gguf", "imatrix.gguf"], None, "odd.gguf"),
        (["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"], "UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (["m-Q8_0.gguf", "model.safetensors"], None, "m-Q8_0.gguf"),
    ],
)
def test_the_choice_among_ggufs(names, quant, expected):
    assert files.choose(names, "here", quant) == [expected]
