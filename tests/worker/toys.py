"""Tiny random-weight GGUFs with one token to a byte. They write letters and never stop."""

import string

import gguf
import numpy as np

WIDTH, HEADS, HIDDEN = 64, 2, 96
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ["<unk>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
# The key-value heads of each layer. Gemma 3's sixth layer sees everything; its others, 8 tokens.
LAYERS = {"llama": [2, 2], "gemma3": [2] * 6, "lfm2": [0, 2, 0, 2]}


def write_toy(path, architecture="llama", seed=0, trained=8192, advice=None, template=TEMPLATE):
    writer = gguf.GGUFWriter(path, architecture)
    layers = LAYERS[architecture]
    writer.add_block_count(len(layers))
    writer.add_context_length(trained)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    if architecture == "gemma3":
        writer.add_sliding_window(8)
    if architecture == "lfm2":
        writer.add_shortconv_l_cache(3)
    for key, value in (advice or {}).items():
        writer.add_float32(f"general.sampling.{key}", value)
    add_vocabulary(writer)
    writer.add_chat_template(template)
    for name, tensor in tensors(architecture, np.random.default_rng(seed)):
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_vocabulary(writer):
    kind = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types(
        [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *[kind.BYTE] * 256, kind.NORMAL]
    )
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)


def tensors(architecture, random):
    def matrix(rows, columns, gain=1.5):
        return random.normal(size=(rows, columns)) * gain / columns**0.5

    output = np.zeros((len(TOKENS), WIDTH))
    letters = [len(MARKERS) + ord(letter) for letter in string.ascii_letters]
    output[letters] = matrix(len(letters), WIDTH, gain=3)
    yield "token_embd", matrix(len(TOKENS), WIDTH, gain=4)
    yield "output", output
    yield "token_embd_norm" if architecture == "lfm2" else "output_norm", np.ones(WIDTH)
    for layer, heads in enumerate(LAYERS[architecture]):
        parts = {"ffn_gate": matrix(HIDDEN, WIDTH), "ffn_up": matrix(HIDDEN, WIDTH)}
        parts |= {"ffn_down": matrix(WIDTH, HIDDEN, gain=0.5)}
        norms = ["attn_norm", "ffn_norm"]
        if architecture == "gemma3":
            norms += ["post_attention_norm", "post_ffw_norm"]
        parts |= {name: np.ones(WIDTH) for name in norms}
        if heads:
            parts |= {f"attn_{name}": matrix(WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
            if architecture != "llama":
                parts |= {f"attn_{name}_norm": np.ones(WIDTH // HEADS) for name in "qk"}
        else:
            parts["shortconv.conv"] = matrix(WIDTH, 3, gain=0.5)
            parts["shortconv.in_proj"] = matrix(3 * WIDTH, WIDTH, gain=1)
            parts["shortconv.out_proj"] = matrix(WIDTH, WIDTH, gain=1)
        yield from ((f"blk.{layer}.{name}", tensor) for name, tensor in parts.items())
