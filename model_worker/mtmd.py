"""llama.cpp's `mtmd` library behind plain Python values. It turns images into embeddings."""

from __future__ import annotations

import ctypes
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from llama_cpp import mtmd_cpp

from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker import llama

if TYPE_CHECKING:
    from numpy.typing import NDArray

lib: Any = mtmd_cpp
lib.mtmd_helper_log_set(llama.log_callback, None)


class Tile:
    """A part of an image that is encoded by itself, and fills `size` cells of the cache.

    The text after it is `advance` positions on. With M-RoPE that is fewer than `size`.
    """

    def __init__(self, chunk: int, mrope: bool) -> None:
        self.handle, self._mrope = lib.mtmd_input_chunk_copy(chunk), mrope
        weakref.finalize(self, lib.mtmd_input_chunk_free, self.handle)
        self.size: int = lib.mtmd_input_chunk_get_n_tokens(chunk)
        self.advance: int = lib.mtmd_input_chunk_get_n_pos(chunk)

    def position(self, start: int, row: int) -> tuple[int, ...]:
        """That of one of its rows, if the tile is at the position `start`."""
        if not self._mrope:
            return (start + row,)
        tokens = lib.mtmd_input_chunk_get_tokens_image(self.handle)
        found = lib.mtmd_image_tokens_get_decoder_pos(tokens, start, row)
        return found.t, found.y, found.x, found.z


class Projector:
    """A model's image encoder. Raises `ModelUnavailableError` unless the file is one that fits it.

    Unless it is `causal`, the cells of a tile attend to each other, and so need to share a batch.
    """

    def __init__(
        self, path: Path, weights: llama.Weights, threads: int, max_tokens: int | None
    ) -> None:
        params = lib.mtmd_context_params_default()
        params.use_gpu, params.n_threads = weights.on_gpu, threads
        params.warmup = params.print_timings = False
        if max_tokens:
            params.image_max_tokens = max_tokens
        with llama.failure() as cause:
            self._handle = lib.mtmd_init_from_file(os.fsencode(path), weights.handle, params)
        if self._handle:
            weakref.finalize(self, _free, self._handle, weights)
        if not (self._handle and lib.mtmd_support_vision(self._handle)):
            raise _unfit(path, cause())
        self.path = path
        self.mrope: bool = lib.mtmd_decode_use_mrope(self._handle)
        self.causal: bool = not lib.mtmd_decode_use_non_causal(self._handle, None)
        self._width: int = llama.lib.llama_model_n_embd_inp(weights.handle)

    def split(self, width: int, height: int, rgb: bytes | None = None) -> list[Tile | list[int]]:
        """An image's tiles, and the tokens around them. Without `rgb`, they cannot be encoded."""
        pixels = ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
        bitmap, chunks = lib.mtmd_bitmap_init(width, height, pixels), lib.mtmd_input_chunks_init()
        # The marker is all the text that `mtmd` ever gets, so nobody's words can pose as one.
        marker = lib.mtmd_default_marker()
        text = lib.mtmd_input_text(marker, len(marker), False, True)
        try:
            with llama.failure() as cause:
                bitmaps = (lib.mtmd_bitmap_p_ctypes * 1)(bitmap)
                if lib.mtmd_tokenize(self._handle, chunks, ctypes.byref(text), bitmaps, 1):
                    raise ModelUnavailableError(
                        f"the model cannot take an image of {width}x{height} ({cause()}); resize it"
                    )
            count = lib.mtmd_input_chunks_size(chunks)
            return [self._part(lib.mtmd_input_chunks_get(chunks, n)) for n in range(count)]
        finally:
            lib.mtmd_input_chunks_free(chunks)
            lib.mtmd_bitmap_free(bitmap)

    def _part(self, chunk: int) -> Tile | list[int]:
        if lib.mtmd_input_chunk_get_type(chunk) != lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
            return Tile(chunk, self.mrope)
        count = ctypes.c_size_t()
        tokens = lib.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
        if min(found := list(tokens[: count.value]), default=0) < 0:
            raise _unfit(self.path, "the model lacks the tokens that it puts around one")
        return found

    def encode(self, tile: Tile) -> NDArray[np.float32]:
        """A row for each of the tile's cells."""
        with llama.failure() as cause:
            if lib.mtmd_encode_chunk(self._handle, tile.handle):
                raise ModelUnavailableError(
                    f"cannot encode an image ({cause()}); if memory ran out, set max_image_tokens"
                )
        rows = lib.mtmd_get_output_embd(self._handle)
        return np.ctypeslib.as_array(rows, (tile.size, self._width)).copy()


def _unfit(path: Path, why: str) -> ModelUnavailableError:
    return ModelUnavailableError(
        f"cannot use {path} for images ({why}); give this model's own as `projector`"
    )


def _free(handle: int, weights: llama.Weights) -> None:
    """Takes `weights` only so that they outlive the projector."""
    lib.mtmd_free(handle)
