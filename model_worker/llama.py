"""llama.cpp behind plain Python values. This is the one file that touches ctypes."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llama_cpp

from loopl_actors.protocol.errors import ModelUnavailableError

if TYPE_CHECKING:
    import llguidance

lib: Any = llama_cpp.llama_cpp

_LOG_ERROR = 4
_MARKER = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_USER_DEFINED
_errors: deque[str] = deque(maxlen=8)


def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        _errors.append(" ".join(text.decode(errors="replace").split()))


_log_callback = lib.llama_log_callback(_keep_errors)
lib.llama_log_set(_log_callback, None)
lib.llama_backend_init()


def _cause() -> str:
    """The first error that llama.cpp logged since `_errors` was cleared; the rest follow from it."""
    return _errors[0] if _errors else "llama.cpp gave no reason"


def _load(path: Path, params: Any) -> int:
    _errors.clear()
    model: int | None = lib.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise ModelUnavailableError(
            f"cannot load {path} ({_cause()}); download it again or choose another GGUF"
        )
    return model


def _text(read: Callable[..., int], *args: object) -> str:
    size = read(*args, None, 0) + 1
    buffer = ctypes.create_string_buffer(size)
    read(*args, buffer, size)
    return buffer.value.decode(errors="replace")


class Vocabulary:
    """A model's tokens and metadata. It owns the model, and frees it when collected."""

    def __init__(self, model: int) -> None:
        weakref.finalize(self, lib.llama_model_free, model).atexit = False
        self._vocab = vocab = lib.llama_model_get_vocab(model)
        self.size: int = lib.llama_vocab_n_tokens(vocab)
        bos, eos = lib.llama_vocab_bos(vocab), lib.llama_vocab_eos(vocab)
        self.bos: int | None = bos if bos >= 0 else None
        self.eos: int | None = eos if eos >= 0 else None
        self.add_bos: bool = lib.llama_vocab_get_add_bos(vocab)
        self.metadata: Mapping[str, str] = {
            _text(lib.llama_model_meta_key_by_index, model, index): _text(
                lib.llama_model_meta_val_str_by_index, model, index
            )
            for index in range(lib.llama_model_meta_count(model))
        }

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """Read a GGUF without its weights. Raises `ModelUnavailableError`."""
        params = lib.llama_model_default_params()
        params.vocab_only = True
        return cls(_load(Path(path), params))

    @cached_property
    def eog(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return frozenset(t for t in range(self.size) if lib.llama_vocab_is_eog(self._vocab, t))

    @cached_property
    def markers(self) -> Mapping[str, int]:
        """The id of each control and user-defined token, by its spelling."""
        return {
            self.piece(token).decode(errors="replace"): token
            for token in range(self.size)
            if lib.llama_vocab_get_attr(self._vocab, token) & _MARKER
        }

    def tokenize(self, text: str, special: bool) -> list[int]:
        """Never adds BOS. User-defined tokens match even without `special`."""
        data = text.encode(errors="replace")
        room = len(data) + 1
        while True:
            tokens = (lib.llama_token * room)()
            count = lib.llama_tokenize(self._vocab, data, len(data), tokens, room, False, special)
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Markers give their spelling."""
        size = -lib.llama_token_to_piece(self._vocab, token, None, 0, 0, True)
        buffer = ctypes.create_string_buffer(size)
        lib.llama_token_to_piece(self._vocab, token, buffer, size, 0, True)
        return buffer.raw

    def guidance(self) -> llguidance.LLTokenizer:
        """The vocabulary as llguidance needs it, built on first use."""
        return self._guidance

    @cached_property
    def _guidance(self) -> llguidance.LLTokenizer:
        from llguidance.llamacpp import lltokenizer_from_vocab

        ends = sorted(self.eog, key=lambda token: (token != self.eos, token))
        return lltokenizer_from_vocab(self._vocab, eos_token=ends)


def quantize(source: Path, target: Path, kind: str) -> None:
    """Write `source` again as `kind`, such as Q4_K_M. Raises `ModelUnavailableError`."""
    params = lib.llama_model_quantize_default_params()
    ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}", None)
    if ftype is None:
        raise ModelUnavailableError(f"unknown quantisation {kind!r}; try Q4_K_M, Q4_0 or Q8_0")
    params.ftype = ftype
    _errors.clear()
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise ModelUnavailableError(f"cannot quantise to {kind} ({_cause()}); try another kind")
