"""An image in a message, and how a file is brought into the form that every model takes."""

from __future__ import annotations

import base64
import hashlib
import io
import os
from typing import TYPE_CHECKING, Self, cast

import msgspec
from msgspec.structs import force_setattr

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from PIL.ImageFile import ImageFile

# Larger files are refused before they are decoded.
MAX_FILE_BYTES, MAX_PIXELS = 64 * 2**20, 128_000_000
# What is kept. Providers scale down to about this size themselves, and refuse 5 MB of base64.
MAX_EDGE, MAX_KEPT_BYTES = 1568, 2**20
# Pillow reads more, but hands some of it to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# For each EXIF orientation, the name in Pillow's `Transpose` of what makes the picture upright.
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# The values that usually mean white: in fractions, and in 8, 12 and 16 bits.
_WHITES = (1, 255, 4095, 65535)


class Image(msgspec.Struct, frozen=True, eq=False, tag="image", omit_defaults=True):
    """A picture for a model. Raises `ValueError` unless `data` is an image of a bearable size.

    `data` is turned upright, made opaque and scaled down, and ends up as a PNG or a JPEG, whatever
    `media_type` was given. `id` is its SHA-256, and images with the same `id` are equal.

    Once an agent has stored an image, its messages and events leave `data` out.
    """

    data: bytes | None = None
    media_type: str = ""
    id: str = ""
    width: int = 0
    height: int = 0

    def __post_init__(self) -> None:
        if self.id and (self.data is None or _digest(self.data) == self.id):
            return
        if not isinstance(self.data, bytes | bytearray | memoryview):
            kind = type(self.data).__name__
            raise TypeError(f"an Image takes bytes, not {kind}; for a file, use Image.open(path)")
        data, media_type, (width, height) = _normalised(bytes(self.data))
        values = (data, media_type, _digest(data), width, height)
        for name, value in zip(self.__struct_fields__, values, strict=True):
            force_setattr(self, name, value)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file. Raises `OSError`, or `ValueError` as the constructor does."""
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        try:
            return cls(data)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data or b"").decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.id == other.id

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Image {self.id[:8]}, {self.width}x{self.height} {self.media_type}>"

    def __str__(self) -> str:
        return f"[image, {self.width}x{self.height}]"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _normalised(data: bytes) -> tuple[bytes, str, tuple[int, int]]:
    """The bytes to keep, with their media type and size. Given these, it returns them unchanged."""
    from PIL.JpegImagePlugin import JpegImageFile

    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"the image has more than {MAX_FILE_BYTES >> 20} MiB; scale it down")
    file = _opened(data)
    # Saving a JPEG again loses detail, so one that holds nothing but its picture is kept.
    bare = (
        isinstance(file, JpegImageFile)
        and file.mode in ("RGB", "L")
        and [(name, len(part)) for name, part in file.applist] == [("APP0", 14)]
        and data.find(b"\xff\xd9") == len(data) - 2
    )
    small = max(file.size) <= MAX_EDGE and len(data) <= MAX_KEPT_BYTES
    try:
        file.draft(None, (MAX_EDGE, MAX_EDGE))
        file.load()
        if bare and small:
            return data, "image/jpeg", file.size
        picture = _with_8_bits(file)
        if (scale := MAX_EDGE / max(picture.size)) < 1:
            width, height = (max(round(edge * scale), 1) for edge in picture.size)
            picture = picture.resize((width, height), reducing_gap=3)
        picture = _opaque(_upright(picture, file))
    except Exception as error:  # Each of Pillow's decoders raises errors of its own.
        raise ValueError(f"the image is damaged ({error}); get or save it again") from None
    picture.info = {}
    # PNG keeps a screenshot's text sharp, and JPEG keeps a photo small.
    lossless = not isinstance(file, JpegImageFile)
    for kind, quality in [("png", 0)] * lossless + [("jpeg", q) for q in (90, 70, 40, 15)]:
        picture.save(saved := io.BytesIO(), kind, quality=quality)
        if saved.tell() <= MAX_KEPT_BYTES:
            break
    return saved.getvalue(), f"image/{kind}", picture.size


def _opened(data: bytes) -> ImageFile:
    """The file with only its header read."""
    from PIL import Image as pillow

    too_large = ValueError(f"the image has more than {MAX_PIXELS:,} pixels; scale it down")
    try:
        file = pillow.open(io.BytesIO(data), formats=FORMATS)
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise too_large from None
    except Exception:
        raise ValueError(
            f"this is not an image in one of the formats {', '.join(FORMATS)}; convert it first"
        ) from None
    if file.width * file.height > MAX_PIXELS:
        raise too_large
    return file


def _with_8_bits(picture: Picture) -> Picture:
    if picture.mode.startswith(("I", "F")):
        # A plain conversion would make every value above 255 white.
        picture = picture.convert("F")
        brightest = cast(float, picture.getextrema()[1])
        scale = 255 / next((white for white in _WHITES if white >= brightest), brightest)
        picture = picture.point(lambda value: value * scale)
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    return picture.convert(mode)


def _upright(picture: Picture, file: ImageFile) -> Picture:
    """Pillow's `exif_transpose` writes all the other tags back, and fails if one is faulty."""
    from PIL.Image import Transpose

    try:
        turn = _TURNS[file.getexif()[_ORIENTATION_TAG]]
    except Exception:  # There is no orientation, or none that can be read.
        return picture
    return picture.transpose(Transpose[turn])


def _opaque(picture: Picture) -> Picture:
    """Puts a transparent picture on white or, if it is itself nearly white, on black."""
    from PIL import Image as pillow, ImageStat

    if picture.mode == "RGB":
        return picture
    seen = ImageStat.Stat(picture.convert("L"), picture.getchannel("A"))
    light = seen.count[0] and seen.extrema[0][0] > 200
    background = pillow.new("RGB", picture.size, "black" if light else "white")
    background.paste(picture, mask=picture)
    return background
