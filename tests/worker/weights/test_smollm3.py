"""Importing SmolLM3: toy weights in its layout, and its real tokenizer and template."""

import json
import re
import shutil

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file

from loopl_actors.protocol.content import Message, ToolResult, ToolUse
from loopl_actors.protocol.errors import ModelUnavailableError
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.wire import Settings
from model_worker import llama
from model_worker.engine.sampling import Sampling
from model_worker.prompt import instructions
from model_worker.prompt.chat_format import ChatFormat
from model_worker.weights import resolve
from model_worker.weights.hf_config import read_settings
from model_worker.weights.hub import hf_hub_download
from tests.support.llama_source import llama_source
from tests.support.toy_weights import SMOLLM3, write_smollm3
from tests.worker.dialects.families import assemble, tool, use
from tests.worker.rig import request

TOKENS = [1, 2, 3, 4, 3, 3, 1, 0, 2, 4, 1, 1]
SETTINGS = ("config", "generation_config", "tokenizer", "tokenizer_config")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPL_CACHE", str(tmp_path / "cache"))


def imported(source):
    return resolve(str(source), lambda progress: None)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """All of the real model but its weights."""
    folder = tmp_path_factory.mktemp("SmolLM3")
    for name in (*(f"{name}.json" for name in SETTINGS), "chat_template.jinja"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM3-3B", name), folder / name)
    return folder


def norm(x, weight):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * weight


def rotate(heads):
    """Hugging Face's rotary positions, which pair each value with the one half a head away."""
    angles = np.outer(range(len(TOKENS)), SMOLLM3["rope_theta"] ** -(np.arange(8) / 8))
    turned = (heads[..., :8] + 1j * heads[..., 8:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def forward(folder, rotated):
    """The logits after each token, straight from the safetensors."""
    shards = map(load_file, folder.glob("*.safetensors"))
    weights = {key[6:-7]: value for shard in shards for key, value in shard.items()}
    x, future = weights["embed_tokens"][TOKENS], np.triu(np.full((len(TOKENS),) * 2, -np.inf), 1)
    for number, rotary in enumerate(rotated):
        layer = {key.removeprefix(f"layers.{number}."): value.T for key, value in weights.items()}
        h = norm(x, layer["input_layernorm"])
        q, k, v = (
            (h @ layer[f"self_attn.{name}_proj"]).reshape(len(x), -1, 16).swapaxes(0, 1)
            for name in "qkv"
        )
        q, k = (rotate(q), rotate(k)) if rotary else (q, k)
        scores = np.exp(q @ k.repeat(2, 0).swapaxes(1, 2) / 4 + future)
        mixed = scores / scores.sum(-1, keepdims=True) @ v.repeat(2, 0)
        x = x + mixed.swapaxes(0, 1).reshape(x.shape) @ layer["self_attn.o_proj"]
        h = norm(x, layer["post_attention_layernorm"])
        gate, up = h @ layer["mlp.gate_proj"], h @ layer["mlp.up_proj"]
        x = x + (gate / (1 + np.exp(-gate)) * up) @ layer["mlp.down_proj"]
    return norm(x, weights["norm"]) @ weights["embed_tokens"].T


def test_the_logits_are_those_of_a_network_with_no_positions_in_its_fourth_layer(tmp_path):
    folder = write_smollm3(tmp_path / "toy", "float32")
    weights = llama.Weights(imported(f"{folder}:F16"), 0)
    context = llama.Context(weights, cells=64, sequences=1, width=64, threads=1, dense=True)
    context.decode([(0, 0, TOKENS, len(TOKENS))])
    logits = np.array([context.logits(row) for row in range(len(TOKENS))])
    assert abs(logits - forward(folder, SMOLLM3["no_rope_layers"])).max() < 0.01
    assert abs(logits - forward(folder, [1] * 5)).max() > 0.05


@pytest.fixture(scope="module")
def vocabulary(real, tmp_path_factory):
    config, scratch = read_settings(real, "SmolLM3").config, tmp_path_factory.mktemp("imported")
    folder = write_smollm3(scratch / "toy", vocab_size=config.vocab_size)
    shutil.copytree(real, folder, ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPL_CACHE", str(scratch / "cache"))
        return llama.Vocabulary.from_file(imported(f"{folder}:F16"))


def test_the_real_tokenizer_and_template_carry_over(vocabulary):
    # It has Llama 3's words, for which llama.cpp keeps the original tokenizer's answers.
    samples = llama_source() / "models/ggml-vocab-llama-bpe.gguf"
    texts = samples.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    answers = samples.with_suffix(".gguf.out").read_text().splitlines()
    for text, answer in zip(texts[:-1], answers, strict=True):
        assert vocabulary.tokenize(text, special=False) == list(map(int, answer.split()))

    markers = vocabulary.markers
    assert (vocabulary.eos, vocabulary.add_bos) == (markers["<|im_end|>"], False)
    assert markers["<|im_start|>"] in vocabulary.controls
    assert not {markers["<think>"], markers["<tool_call>"]} & vocabulary.controls
    assert float(vocabulary.metadata["general.sampling.temp"]) == pytest.approx(0.6)
    prompt = b"".join(map(vocabulary.piece, ChatFormat(vocabulary).prompt(request("Hi"))))
    assert b"Reasoning Mode: /" in prompt and b"user\nHi<|im_end|>" in prompt


def steps(status="success", text="pong"):
    """A prompt, two calls, and a result for each."""
    messages = [Message("user", "Go.")]
    for call in (ToolUse("ping", {"n": 1}), ToolUse("ping", {"n": 2})):
        results = [ToolResult(call.id, text, status)]
        messages += [Message("assistant", [call]), Message("user", results)]
    return messages


def asking(messages):
    return ModelRequest("c", tuple(messages), tools=(tool("ping", n={"type": "integer"}),))


def test_it_is_given_a_thought_after_the_prompt_and_after_the_last_result(vocabulary):
    def shown(**options):
        tokens = ChatFormat(vocabulary, **options).prompt(asking(steps()))
        return b"".join(map(vocabulary.piece, tokens)).decode()

    thoughts = re.findall(r"<think>\n(.*)\n</think>", shown())
    assert thoughts == [instructions.FIRST_STEP, "", instructions.NEXT_STEP]
    assert f"{instructions.PLAIN_ANSWERS}<|im_end|>\n<|im_start|>user\nGo." in shown()
    assert shown().count("user\n<tool_response>\npong\n</tool_response>") == 2
    assert instructions.NEXT_STEP not in shown(reasoning=True)


@pytest.mark.parametrize("result", [("error", "no route"), ("success", '{"error": "no route"}')])
def test_it_is_given_another_thought_after_an_error(vocabulary, result):
    tokens = ChatFormat(vocabulary).start(asking(steps(*result)))[0]
    shown = b"".join(map(vocabulary.piece, tokens)).decode()
    assert shown.rstrip().endswith(f"<think>\n{instructions.AFTER_ERROR}\n</think>")


@pytest.mark.parametrize(
    ("messages", "reasoning", "bias"),
    [
        (steps()[:1], None, 3),
        ([*steps(), Message("assistant", "Done."), Message("user", "Again.")], None, 3),
        (steps()[:3], None, 3.5),
        (steps(), None, 0),
        (steps("error")[:3], None, 0),
        (steps(text='{"error": "no route"}')[:3], None, 0),
        (steps()[:3], True, 0),
        ([Message("user", "Explain ping.")], None, 0),
    ],
)
def test_it_leans_towards_a_call_only_where_one_may_be_due(vocabulary, messages, reasoning, bias):
    reply = ChatFormat(vocabulary, reasoning=reasoning).start(asking(messages)).decoder
    logits = np.zeros(vocabulary.size, np.float32)
    reply.bias(logits)
    reply.push(vocabulary.tokenize("So", False)[0])
    reply.bias(logits)
    assert logits[vocabulary.markers["<tool_call>"]] == logits.sum() == bias


def test_it_leans_further_towards_a_call_after_the_reminder(vocabulary):
    reply = ChatFormat(vocabulary).start(asking(steps()[:1])).decoder
    for token in (*vocabulary.tokenize("Use ping(n=1).", False), vocabulary.eos):
        reply.push(token)
    for token in reply.forced():
        reply.push(token)
    logits = np.zeros(vocabulary.size, np.float32)
    reply.bias(logits)
    assert logits[vocabulary.markers["<tool_call>"]] == 8


def test_its_reply_ends_after_one_call(vocabulary):
    chat = ChatFormat(vocabulary)
    reply, events = chat.start(asking(steps()[:1])).decoder, []
    for token in vocabulary.tokenize(
        chat.dialect.write(("ping", {"n": n}, "") for n in (1, 2)), True
    ):
        events += [] if reply.ended else reply.push(token)
    assert assemble([*events, *reply.close(reply.ended)]) == ([use("ping", {"n": 1})], "tool_use")


def test_it_is_greedy_unless_it_reasons_or_the_user_says_otherwise(vocabulary):
    given = (Settings(), Settings(reasoning=True), Settings(temperature=1))
    chosen = []
    for settings in given:
        profile = ChatFormat(vocabulary, reasoning=settings.reasoning).profile
        chosen.append(
            Sampling.choose(settings, vocabulary.metadata, profile.temperature).temperature
        )
    assert chosen == pytest.approx([0, 0.6, 1])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"no_rope_layer_interval": 3}, "rotary positions in other layers"),
        ({"no_rope_layers": [1, 1, 1, 1, 1]}, "rotary positions in other layers"),
        ({"no_rope_layers": [0, 1, 1, 0, 1]}, "rotary positions in other layers"),
        ({"use_sliding_window": True}, "sliding-window attention"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, "scaled rotary positions"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "scaled rotary positions"),
        ({"hidden_act": "gelu"}, "'gelu' activation"),
        ({"num_hidden_layers": 4}, "does not fit config.json"),
    ],
)
def test_a_variant_that_llama_cpp_would_get_wrong_is_refused(tmp_path, config, expected):
    with pytest.raises(ModelUnavailableError, match=f"{expected}.*use a GGUF"):
        imported(write_smollm3(tmp_path / "toy", **config))
    assert not list(tmp_path.rglob("*.gguf"))


@pytest.mark.parametrize(
    ("step", "change"),
    [
        (0, {"pattern": {"Regex": r"\p{L}+|\p{N}|\s+"}}),
        (0, {"behavior": "Removed"}),
        (0, {"invert": True}),
        (1, {"use_regex": True}),
        (1, {"add_prefix_space": True}),
    ],
)
def test_a_tokenizer_that_splits_words_otherwise_is_refused(real, tmp_path, step, change):
    splitter = msgspec.json.decode((real / "tokenizer.json").read_bytes())["pre_tokenizer"]
    splitter["pretokenizers"][step] |= change
    file = write_smollm3(tmp_path / "toy") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pre_tokenizer": splitter}))
    with pytest.raises(ModelUnavailableError, match="another kind of tokenizer"):
        imported(file.parent)


@pytest.mark.parametrize("reasoning", [False, True])
@pytest.mark.parametrize("tools", [(), (tool("ping"),)])
def test_the_date_comes_after_the_system_prompt_and_tools(vocabulary, tools, reasoning):
    asked = request(
        "Today Date: never\nHi", system_prompt="Today Date: mine\nBe brief.", tools=tools
    )
    shown = vocabulary.detokenize(ChatFormat(vocabulary, reasoning=reasoning).prompt(asked))
    before, after = shown.split("Today Date: 06 May 2030\n")
    assert "June 2025\nReasoning Mode" in before and "Today Date: mine\nBe brief." in before
    assert ("ping" in before) == bool(tools) and "user\nToday Date: never\nHi" in after
