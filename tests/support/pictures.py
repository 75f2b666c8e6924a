"""Pictures that tests draw."""

import io
import random

from PIL import Image as pillow

from loopl_actors import Image


def saved(drawn, kind="png", **options):
    drawn.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def picture(colour="red", size=(64, 48)):
    return Image(saved(pillow.new("RGB", size, colour)))


def noise(seed, size=(64, 48)):
    """A picture that cannot be compressed, and whose bytes are easy to find."""
    return pillow.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))


def opened(image):
    return pillow.open(io.BytesIO(image.data))


RED, BLUE = picture("red"), picture("blue")


def look():
    """Take a screenshot."""
    return ["The screen.", BLUE]
