"""Safetensors weights to a quantised GGUF, with one tensor in memory at a time."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from loopl_actors.protocol.errors import ModelUnavailableError
from loopl_actors.protocol.stream import Loading
from model_worker.llama import quantize
from model_worker.weights.files import IMPORT_BITS, Progress, brief, require_space
from model_worker.weights.hf_config import AddedToken, Config, Settings, read_settings

_WIDTHS = {"F32": 4, "F16": 2, "BF16": 2}
_COPYING = 0.2  # The share of an import's time that comes before quantising.


class Tensor(NamedTuple):
    shard: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


def import_weights(
    folder: Path, names: list[str], kind: str, scratch: Path, label: str, progress: Progress
) -> Path:
    """Write the GGUF into `scratch`, and return its path."""
    settings = read_settings(folder, label)
    shards = [folder / name for name in names if name.endswith(".safetensors")]
    tensors = _match(_list_tensors(shards), settings.config, label)
    size = sum(math.prod(tensor.shape) for tensor in tensors.values()) * IMPORT_BITS[kind] / 8
    needed = size + sum(shard.stat().st_size for shard in shards)
    require_space(scratch, 1.05 * needed, f"importing {label}", "LOOPL_CACHE")

    def report(fraction: float) -> None:
        progress(Loading("import", label, fraction))

    name = label.rpartition("/")[2]
    exact, target = scratch / "exact", scratch / f"{name}-{kind}.gguf"
    writer = gguf.GGUFWriter(exact, settings.config.model_type)
    writer.add_name(name)
    _describe_network(writer, settings)
    _describe_vocabulary(writer, settings)
    _copy(writer, tensors, settings.config, report)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(quantize, exact, target, kind)
        while wait([job], timeout=0.25).not_done:
            written = target.stat().st_size if target.exists() else 0
            report(_COPYING + (1 - _COPYING) * min(written / size, 0.99))
        job.result()
    report(1.0)
    return target


def _list_tensors(shards: list[Path]) -> list[Tensor]:
    tensors = []
    for shard in shards:
        try:
            with safe_open(shard, "numpy") as file:
                for key in file.offset_keys():
                    view = file.get_slice(key)
                    tensors.append(Tensor(shard, key, tuple(view.get_shape()), view.get_dtype()))
        except SafetensorError as error:
            raise ModelUnavailableError(
                f"{shard} is damaged or cut short ({brief(error)}); download it again"
            ) from error
    return [tensor for tensor in tensors if not tensor.key.endswith("rotary_emb.inv_freq")]


def _match(tensors: list[Tensor], config: Config, label: str) -> dict[str, Tensor]:
    """The tensors by llama.cpp's names, if they are exactly those that `config` calls for."""
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    shapes = _shapes(config)
    found: dict[str, Tensor] = {}
    for tensor in tensors:
        name = known.get_name(tensor.key, try_suffixes=[".weight"]) or ""
        if shapes.get(name) != tensor.shape or tensor.dtype not in _WIDTHS or name in found:
            raise ModelUnavailableError(
                f"cannot import {label}: {tensor.key!r} ({tensor.dtype} {list(tensor.shape)}) in "
                f"{tensor.shard.name} does not fit config.json; use a GGUF of this model"
            )
        found[name] = tensor
    optional = {"output.weight"} if config.tie_word_embeddings else set()
    if missing := shapes.keys() - found.keys() - optional:
        raise ModelUnavailableError(
            f"{label} lacks {len(missing)} of its tensors, such as {min(missing)}; "
            "download all of its .safetensors files"
        )
    return found


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = (n * config.head_size for n in (config.num_attention_heads, config.kv_heads))
    layer = {
        "attn_norm": (width,), "attn_q": (queries, width), "attn_k": (keys, width),
        "attn_v": (keys, width), "attn_output": (width, queries), "ffn_norm": (width,),
        "ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner),
    }  # fmt: skip
    return {
        "token_embd.weight": (config.vocab_size, width),
        "output_norm.weight": (width,),
        "output.weight": (config.vocab_size, width),
    } | {
        f"blk.{index}.{name}.weight": shape
        for index in range(config.num_hidden_layers)
        for name, shape in layer.items()
    }


def _describe_network(writer: gguf.GGUFWriter, settings: Settings) -> None:
    config, sampling = settings.config, settings.sampling
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base((config.rope_parameters or {}).get("rope_theta", config.rope_theta))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    if sampling.temperature is not None:
        writer.add_sampling_temp(sampling.temperature)
    if sampling.top_p is not None:
        writer.add_sampling_top_p(sampling.top_p)
    if sampling.top_k is not None:
        writer.add_sampling_top_k(sampling.top_k)


def _describe_vocabulary(writer: gguf.GGUFWriter, settings: Settings) -> None:
    config, encoding, extras = settings.config, settings.tokenizer.model, settings.tokenizer_config
    kinds = gguf.TokenType
    tokens = {index: (text, kinds.NORMAL) for text, index in encoding.vocab.items()}
    for added in settings.tokenizer.added_tokens:
        tokens[added.id] = (added.content, kinds.CONTROL if added.special else kinds.USER_DEFINED)
    table = [tokens.get(i, (f"[PAD{i}]", kinds.UNUSED)) for i in range(config.vocab_size)]
    spellings = [text for text, _ in table]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(settings.pre_tokenizer)
    writer.add_token_list(spellings)
    writer.add_token_types([kind for _, kind in table])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in encoding.merges])
    writer.add_add_bos_token(bool(extras.add_bos_token))
    if config.bos_token_id is not None:
        writer.add_bos_token_id(config.bos_token_id)
    # A fine-tune often names its end of turn in the tokenizer alone.
    end = extras.eos_token.content if isinstance(extras.eos_token, AddedToken) else extras.eos_token
    if end in spellings:
        writer.add_eos_token_id(spellings.index(end))
    elif ids := config.eos_token_id:
        writer.add_eos_token_id(ids[0] if isinstance(ids, list) else ids)
    if settings.template:
        writer.add_chat_template(settings.template)


def _copy(
    writer: gguf.GGUFWriter,
    tensors: dict[str, Tensor],
    config: Config,
    report: Callable[[float], None],
) -> None:
    for name, tensor in tensors.items():
        dtype = "F32" if len(tensor.shape) == 1 else tensor.dtype
        size = math.prod(tensor.shape) * _WIDTHS[dtype]
        kind = gguf.GGMLQuantizationType[dtype]
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), size, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for count, (name, tensor) in enumerate(tensors.items()):
            report(_COPYING * count / len(tensors))
            writer.write_tensor_data(_load(name, tensor, config))
    finally:
        writer.close()


def _load(name: str, tensor: Tensor, config: Config) -> np.ndarray[Any, Any]:
    # Opening the shard for each tensor lets go of the pages that were mapped for the last.
    with safe_open(tensor.shard, "numpy") as file:
        values: np.ndarray[Any, Any] = file.get_tensor(tensor.key)
    if values.ndim == 1:
        return values.astype(np.float32)
    if name.endswith(("attn_q.weight", "attn_k.weight")):
        # Hugging Face rotates the two halves of a head; llama.cpp rotates neighbouring pairs.
        halves = values.reshape(-1, 2, config.head_size // 2, values.shape[1])
        return halves.swapaxes(1, 2).reshape(values.shape)
    return values
