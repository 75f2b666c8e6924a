"""Puts images in a prompt's tokens, and encodes them when their turn comes.

Each cell of an image has a negative number for its token, which is drawn from the image's id. So
the prefix cache and saved states tell images apart as they do words.
"""

from __future__ import annotations

import hashlib
import io
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image as pillow

from loopl_actors.protocol.errors import RequestRejectedError
from loopl_actors.protocol.image import MAX_EDGE, Image
from model_worker.mtmd import Projector, Tile
from model_worker.prompt.encoder import image_token

if TYPE_CHECKING:
    from numpy.typing import NDArray

# After a cut of the window, its images are evaluated again. These spare them the encoder.
_KEPT_EMBEDDING_BYTES = 2**28


class Span(NamedTuple):
    """The tokens from `start` to `end` are a tile, which is this `part` of an image.

    One that is `whole` has to be evaluated in one batch.
    """

    start: int
    end: int
    whole: bool
    image: Image
    part: int
    tile: Tile


class Vision:
    """`alive` is entered during an encoding, which may take long and reports no progress."""

    def __init__(
        self, projector: Projector, alive: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self.projector, self._alive = projector, alive
        self.encoded_tokens = 0
        self._parts_for = lru_cache(maxsize=64)(projector.split)
        self._embeddings: OrderedDict[tuple[str, int], NDArray[np.float32]] = OrderedDict()
        # The image whose tiles are being encoded, with its parts.
        self._current: tuple[Image, list[Tile | list[int]]] | None = None
        # The widest batch that a tile can need. Other shapes than a square may round up.
        sizes = [p.size for p in self._parts_for(MAX_EDGE, MAX_EDGE) if isinstance(p, Tile)]
        self.width = 0 if projector.causal else max(sizes) * 5 // 4

    def expand(self, prompt: list[int], images: Iterable[Image]) -> tuple[list[int], list[Span]]:
        """The prompt with all the tokens of each image in place of its `image_token`."""
        if not (by_token := {image_token(image): image for image in images}):
            return prompt, []
        tokens: list[int] = []
        spans, whole = [], not self.projector.causal
        for token in prompt:
            if token >= 0:
                tokens.append(token)
                continue
            image = by_token[token]
            for index, part in enumerate(self._parts_for(image.width, image.height)):
                start = len(tokens)
                if isinstance(part, list):
                    tokens += part
                elif whole and part.size > self.width:
                    raise RequestRejectedError(f"the model cannot take an {image}; crop it")
                else:
                    tokens += _tokens_of(image, index, part)
                    spans.append(Span(start, len(tokens), whole, image, index, part))
        return tokens, spans

    def embeddings(self, span: Span) -> NDArray[np.float32]:
        key, kept = (span.image.id, span.part), self._embeddings
        if key not in kept:
            while sum(rows.nbytes for rows in kept.values()) > _KEPT_EMBEDDING_BYTES:
                kept.popitem(last=False)
            with self._alive():
                kept[key] = self._encode(span)
        kept.move_to_end(key)
        return kept[key]

    def forget(self) -> None:
        """Drop what is kept of any conversation's images."""
        self._embeddings.clear()
        self._current = None

    def _encode(self, span: Span) -> NDArray[np.float32]:
        image = span.image
        if not self._current or self._current[0] != image:
            rgb = pillow.open(io.BytesIO(image.data or b"")).convert("RGB")
            self._current = image, self.projector.split(*rgb.size, rgb.tobytes())
        tile = self._current[1][span.part]
        assert isinstance(tile, Tile) and tile.size == span.tile.size
        self.encoded_tokens += tile.size
        return self.projector.encode(tile)


def _tokens_of(image: Image, part: int, tile: Tile) -> list[int]:
    """Even for the cells that take up a position, and odd for the rest, as `Slot` expects."""
    noise = hashlib.shake_128(f"{image.id} {part}".encode()).digest(8 * tile.size)
    tokens = -2 * (np.frombuffer(noise, "<u8") >> 3).astype(np.int64) - 2
    tokens[tile.advance :] += 1
    return list(tokens.tolist())
