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


def token_of(letter):
    return len(MARKERS) + ord(letter)


def write_toy(
    path, architecture="llama", seed=0, trained=8192, advice=None, template=TEMPLATE, markers=()
):
    writer = gguf.GGUFWriter(path, architecture)
    layers = LAYERS.get(architecture, LAYERS["llama"])
    writer.add_block_count(len(layers))
    writer.add_context_length(trained)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    if architecture == "gemma3":
        writer.add_sliding_window(8)
    if architecture == "qwen2vl":
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    if architecture == "lfm2":
        writer.add_shortconv_l_cache(3)
    for key, value in (advice or {}).items():
        writer.add_float32(f"general.sampling.{key}", value)
    add_vocabulary(writer, markers)
    writer.add_chat_template(template)
    weights = tensors(architecture, np.random.default_rng(seed))
    return finish(writer, path, {f"{name}.weight": tensor for name, tensor in weights})


def write_projector(path, kind="idefics3", seed=0, width=WIDTH):
    """One layer, over patches of 8 pixels. It suits a toy whose embeddings have this `width`."""
    writer, random, inner = gguf.GGUFWriter(path, "clip"), np.random.default_rng(seed), 32
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    sizes = {"projection_dim": width, "image_size": 160, "patch_size": 8, "block_count": 1}
    sizes |= {"embedding_length": inner, "feed_forward_length": 48, "attention.head_count": 2}
    for key, value in (sizes | {"projector.scale_factor": 2, "preproc_image_size": 160}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    shapes = {"v.patch_embd.weight": (inner, 3, 8, 8), "v.blk.0.ffn_up.weight": (48, inner)}
    shapes |= {"v.blk.0.ffn_down.weight": (inner, 48)}
    shapes |= {f"v.blk.0.attn_{name}.weight": (inner, inner) for name in ("q", "k", "v", "out")}
    shapes |= {f"v.blk.0.attn_{name}.bias": (inner,) for name in "qkv"}
    shapes |= {f"v.blk.0.ln{n}.weight": (inner,) for n in (1, 2)}
    positions = {"v.position_embd.weight": (400, inner)}
    shapes |= {
        "idefics3": positions | {"mm.model.fc.weight": (width, 4 * inner)},
        "gemma3": positions
        | {"mm.input_projection.weight": (inner, width), "mm.soft_emb_norm.weight": (inner,)},
        "qwen2vl_merger": {"v.patch_embd.weight.1": (inner, 3, 8, 8)}
        | {"mm.0.weight": (48, 4 * inner), "mm.0.bias": (48,)}
        | {"mm.2.weight": (width, 48), "mm.2.bias": (width,)},
    }[kind]
    scaled = {n: random.normal(size=s) / np.prod(s[1:]) ** 0.5 for n, s in shapes.items()}
    return finish(writer, path, scaled)


def finish(writer, path, named_tensors):
    for name, tensor in named_tensors.items():
        writer.add_tensor(name, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_vocabulary(writer, markers):
    """More `markers` take the place of the last bytes, which UTF-8 never has."""
    kind, kept = gguf.TokenType, 256 - len(markers)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*TOKENS[: len(MARKERS) + kept], *markers, TOKENS[-1]])
    writer.add_token_scores([0.0] * len(TOKENS))
    kinds = [kind.BYTE] * kept + [kind.CONTROL] * len(markers)
    writer.add_token_types([kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *kinds, kind.NORMAL])
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)


def tensors(architecture, random):
    def matrix(rows, columns, gain=1.5):
        return random.normal(size=(rows, columns)) * gain / columns**0.5

    output = np.zeros((len(TOKENS), WIDTH))
    letters = list(map(token_of, string.ascii_letters))
    output[letters] = matrix(len(letters), WIDTH, gain=3)
    yield "token_embd", matrix(len(TOKENS), WIDTH, gain=4)
    yield "output", output
    yield "token_embd_norm" if architecture == "lfm2" else "output_norm", np.ones(WIDTH)
    for layer, heads in enumerate(LAYERS.get(architecture, LAYERS["llama"])):
        parts = {"ffn_gate": matrix(HIDDEN, WIDTH), "ffn_up": matrix(HIDDEN, WIDTH)}
        parts |= {"ffn_down": matrix(WIDTH, HIDDEN, gain=0.5)}
        norms = ["attn_norm", "ffn_norm"]
        if architecture == "gemma3":
            norms += ["post_attention_norm", "post_ffw_norm"]
        parts |= {name: np.ones(WIDTH) for name in norms}
        if heads:
            parts |= {f"attn_{name}": matrix(WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
            if architecture in ("gemma3", "lfm2"):
                parts |= {f"attn_{name}_norm": np.ones(WIDTH // HEADS) for name in "qk"}
        else:
            parts["shortconv.conv"] = matrix(WIDTH, 3, gain=0.5)
            parts["shortconv.in_proj"] = matrix(3 * WIDTH, WIDTH, gain=1)
            parts["shortconv.out_proj"] = matrix(WIDTH, WIDTH, gain=1)
        yield from ((f"blk.{layer}.{name}", tensor) for name, tensor in parts.items())
