"""The JSON files beside safetensors weights, and the limits of what can be imported."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker.weights.files import NotOfferedError, brief

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
T = TypeVar("T")

_ARCHITECTURES = ("llama", "smollm3")  # Hugging Face and llama.cpp use the same names for these.
_NO_ROPE_INTERVAL = 4  # llama.cpp leaves the positions out of every fourth layer of SmolLM3.


class Family(msgspec.Struct, frozen=True):
    model_type: str = "unnamed"
    hidden_act: str = "silu"
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    quantization_config: Any = None
    use_sliding_window: bool = False
    no_rope_layer_interval: int = _NO_ROPE_INTERVAL
    no_rope_layers: list[int] | None = None


class Config(Family, frozen=True, kw_only=True):
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    vocab_size: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


class AddedToken(msgspec.Struct, frozen=True):
    content: str
    id: int = -1
    special: bool = False


class Encoding(msgspec.Struct, frozen=True):
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]


class Tokenizer(msgspec.Struct, frozen=True):
    model: Encoding
    added_tokens: list[AddedToken] = []


class Splitter(msgspec.Struct, frozen=True):
    type: str = ""
    individual_digits: bool = False
    add_prefix_space: bool = False
    use_regex: bool = True
    pattern: dict[str, str] = {}
    behavior: str = "Isolated"
    invert: bool = False
    pretokenizers: tuple["Splitter", ...] = ()


class Pipeline(msgspec.Struct, frozen=True):
    normalizer: Any = None
    pre_tokenizer: Splitter | None = None


class TokenizerConfig(msgspec.Struct, frozen=True):
    chat_template: str | None = None
    add_bos_token: bool | None = None
    eos_token: str | AddedToken | None = None


class Sampling(msgspec.Struct, frozen=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


class Settings(msgspec.Struct, frozen=True):
    config: Config
    tokenizer: Tokenizer
    tokenizer_config: TokenizerConfig
    sampling: Sampling
    template: str | None
    pre_tokenizer: str
    """llama.cpp's name for the way that text is split into words."""


_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS = {
    "smollm": (Splitter("Digits", individual_digits=True), Splitter("ByteLevel")),
    "llama-bpe": (
        Splitter("Split", pattern={"Regex": _LLAMA3_WORDS}),
        Splitter("ByteLevel", use_regex=False),
    ),
}


def read_settings(folder: Path, label: str) -> Settings:
    """Raises `ModelUnavailableError` for a damaged file, or a model unlike SmolLM2 and SmolLM3."""
    if feature := _unsupported(_read(folder / "config.json", Family)):
        raise _refusal(label, feature)
    if not (pre_tokenizer := _pre_tokenizer(_read(folder / "tokenizer.json", Pipeline))):
        raise _refusal(label, "another kind of tokenizer")
    extras = _read(folder / "tokenizer_config.json", TokenizerConfig)
    template = folder / "chat_template.jinja"
    return Settings(
        _read(folder / "config.json", Config),
        _read(folder / "tokenizer.json", Tokenizer),
        extras,
        _read(folder / "generation_config.json", Sampling),
        template.read_text("utf-8-sig", "replace") if template.exists() else extras.chat_template,
        pre_tokenizer,
    )


def _refusal(label: str, feature: str) -> NotOfferedError:
    return NotOfferedError(
        f"cannot import {label}, which has {feature}; only the architectures and tokenizers of "
        "SmolLM2 and SmolLM3 are imported, so use a GGUF of this model"
    )


def _pre_tokenizer(pipeline: Pipeline) -> str | None:
    for name, steps in _PRE_TOKENIZERS.items():
        if pipeline == Pipeline(None, Splitter("Sequence", pretokenizers=steps)):
            return name
    return None


def _unsupported(family: Family) -> str | None:
    rope = family.rope_scaling or family.rope_parameters or {}
    if family.model_type not in _ARCHITECTURES:
        return f"the {family.model_type!r} architecture"
    if family.hidden_act != "silu":
        return f"the {family.hidden_act!r} activation"
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        return "scaled rotary positions"
    if family.quantization_config:
        return "weights that are quantised already"
    if family.use_sliding_window:
        return "sliding-window attention"
    if family.no_rope_layer_interval != _NO_ROPE_INTERVAL or any(
        bool(rotated) != bool(number % _NO_ROPE_INTERVAL)
        for number, rotated in enumerate(family.no_rope_layers or (), 1)
    ):
        return "rotary positions in other layers than SmolLM3's"
    return None


def _read(path: Path, shape: type[T]) -> T:
    try:
        text = path.read_text("utf-8-sig") if path.exists() else "{}"
        return msgspec.json.decode(text, type=shape)
    except ValueError as error:
        raise ModelUnavailableError(
            f"cannot read {path} ({brief(error)}); mend it or download it again"
        ) from error
