"""Images in a scenario file. One is written as its size, such as `640x480`, or as a path."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

from loopl_actors.protocol.image import MAX_EDGE, Image


def image_of(word: str, folder: Path) -> Image:
    """A blank image of that size, or that of a file. Raises `OSError` or `ValueError`."""
    if not (size := re.fullmatch(r"(\d{1,9})x(\d{1,9})", word)):
        return Image.open(folder / word)
    if not all(0 < int(edge) <= MAX_EDGE for edge in size.groups()):
        raise ValueError(f"an image is 1 to {MAX_EDGE} pixels each way, not {word}")
    from PIL import Image as pillow

    pillow.new("L", (int(size[1]), int(size[2])), "white").save(saved := io.BytesIO(), "png")
    return Image(saved.getvalue())


def sizes_of(images: Iterable[Image] | None) -> list[str] | None:
    return [f"{image.width}x{image.height}" for image in images or ()] or None
