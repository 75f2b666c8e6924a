"""Weights folders laid out as SmolLM2's and SmolLM3's, small enough to import in a moment."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": 8,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
TOKENIZER = {
    "added_tokens": [{"id": 0, "content": "<|im_end|>", "special": True}],
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}],
    },
    "model": {"vocab": {"a": 1, "b": 2, "ab": 3, "Ċ": 4}, "merges": [["a", "b"]]},
}
SMOLLM3 = {
    "model_type": "smollm3",
    "num_hidden_layers": 5,
    "no_rope_layer_interval": 4,
    "no_rope_layers": [1, 1, 1, 0, 1],
    "use_sliding_window": False,
    "rope_scaling": None,
    "rope_theta": 5_000_000.0,
}
LAYER = {
    "input_layernorm": (64,),
    "post_attention_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}
SCALES = {1: 1, 2: 1 / 8}  # Matrices keep the size of their input, as trained ones do.


def write_toy(folder: Path, dtype=ml_dtypes.bfloat16, *, layers=1, **config) -> Path:
    """The weights have `layers` layers, whatever `config` says."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|im_end|>", "chat_template": "{{ messages }}"})
    )
    shards = [
        {"embed_tokens": ((CONFIG | config)["vocab_size"], 64), "norm": (64,)},
        {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in LAYER.items()},
    ]
    random = np.random.default_rng(0)
    for number, shapes in enumerate(shards, 1):
        tensors = {
            f"model.{name}.weight": random.normal(scale=SCALES[len(shape)], size=shape).astype(
                dtype
            )
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / f"model-0000{number}-of-00002.safetensors")
    return folder


def write_smollm3(folder: Path, dtype=ml_dtypes.bfloat16, **config) -> Path:
    return write_toy(folder, dtype, layers=SMOLLM3["num_hidden_layers"], **SMOLLM3 | config)
