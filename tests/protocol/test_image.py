"""Pictures as people have them become upright, opaque and small, or are refused."""

import io
import struct
import subprocess
import sys
import zlib

import pytest
from msgspec.structs import replace
from PIL import Image as pillow, ImageOps

from loopl_actors import Image, Prompt
from loopl_actors.protocol.image import FORMATS, MAX_EDGE, MAX_KEPT_BYTES
from tests.support.pictures import noise, opened, picture, saved


def near(pixel, colour):
    return all(abs(one - other) < 12 for one, other in zip(pixel, colour, strict=True))


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_becomes_one_that_all_models_take(kind):
    image = Image(saved(pillow.new("RGB", (40, 30), "blue"), kind), "image/wrong")
    assert image.media_type == ("image/jpeg" if kind == "JPEG" else "image/png")
    assert (image.width, image.height) == opened(image).size == (40, 30)
    assert near(opened(image).getpixel((5, 5)), (0, 0, 255))
    assert Image(image.data).data == image.data


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff"])
def test_a_photo_is_turned_upright_and_loses_its_metadata(kind):
    drawn, exif = pillow.new("RGB", (80, 40), "blue"), pillow.Exif()
    drawn.paste("red", (0, 0, 40, 40))
    exif[0x0112], exif[0x010E] = 6, "taken at home"
    image = Image(saved(drawn, kind, exif=exif))
    assert (image.width, image.height) == (40, 80)
    assert near(opened(image).getpixel((20, 10)), (255, 0, 0))
    assert b"taken at home" not in image.data


@pytest.mark.parametrize(("ink", "ground"), [("black", 255), ("red", 255), ("white", 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_drawn_on_a_transparent_ground_stays_visible(ink, ground, mode):
    drawn = pillow.new("RGBA", (40, 40))
    drawn.paste(ink, (10, 10, 30, 30))
    shown = opened(Image(saved(drawn.convert(mode))))
    assert shown.mode == "RGB" and shown.getpixel((0, 0)) == (ground,) * 3
    assert not near(shown.getpixel((20, 20)), (ground,) * 3)


def test_cmyk_and_16_bits_keep_their_tones():
    cmyk = Image(saved(pillow.new("RGB", (8, 8), "red").convert("CMYK"), "jpeg"))
    assert near(opened(cmyk).getpixel((0, 0)), (255, 0, 0))
    deep = pillow.new("I;16", (8, 8), 30_000)
    deep.putpixel((0, 0), 60_000)
    assert near(opened(Image(saved(deep))).getpixel((4, 4)), (127,) * 3)


@pytest.mark.parametrize(
    ("mode", "value"), [("I;16", 16_384), ("I;16B", 16_384), ("I;16", 1024), ("I", 64), ("F", 0.25)]
)
def test_a_dark_picture_of_many_bits_stays_dark(mode, value):
    image = Image(saved(pillow.new(mode, (8, 8), value), "tiff"))
    assert near(opened(image).getpixel((4, 4)), (64,) * 3)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_a_photo_with_faulty_metadata_is_taken(kind):
    turned, text_for_a_number = (274, 3, 1, b"\6"), (282, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, text_for_a_number))
    for exif, size in [(b"II*\0\x08\0\0\0\2\0" + tags + bytes(4), (4, 8)), (b"junk" * 3, (8, 4))]:
        image = Image(saved(noise(1, (8, 4)), kind, exif=b"Exif\0\0" + exif))
        assert (image.width, image.height) == size


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_does(orientation):
    (exif := pillow.Exif())[0x0112] = orientation
    data = saved(noise(1, (8, 4)), exif=exif)
    upright = ImageOps.exif_transpose(pillow.open(io.BytesIO(data)))
    assert opened(Image(data)).tobytes() == upright.tobytes()


def test_what_is_hidden_in_a_file_is_dropped():
    """An editor that crops in place leaves the rest of the original behind the new end."""
    png, jpeg, hidden = saved(noise(1)), saved(noise(1), "jpeg"), b"hidden"
    chunk = b"\0\0\0\6caBX" + hidden + struct.pack(">I", zlib.crc32(b"caBX" + hidden))
    for data in (
        png + hidden + png[-12:],
        png[:33] + chunk + png[33:],
        jpeg + hidden + jpeg[-2:],
        jpeg[:2] + b"\xff\xeb\0\x08" + hidden + jpeg[2:],
    ):
        assert hidden not in Image(data).data


def test_an_animation_gives_its_first_frame():
    first, second = (pillow.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    for kind in ("gif", "png", "webp"):
        shown = opened(Image(saved(first, kind, save_all=True, append_images=[second])))
        assert near(shown.getpixel((4, 4)), (255, 0, 0)) and shown.n_frames == 1


def test_a_large_picture_is_scaled_down():
    photo = Image(saved(pillow.new("RGB", (4032, 3024), "green"), "jpeg"))
    assert (photo.width, photo.height) == (MAX_EDGE, 1176)
    assert picture(size=(20_000, 2)).height == 1
    assert len(Image(saved(noise(1, (900, 900)), "bmp")).data) <= MAX_KEPT_BYTES


def claiming(width, height):
    """A small PNG whose header gives another size."""
    data = saved(pillow.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not an image"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "not an image"),
        (saved(noise(1))[:-2000], "damaged"),
        (saved(noise(1), "jpeg")[:-500], "damaged"),
        (saved(noise(1), "avif").replace(b"pitm", b"none"), "not an image"),
        (claiming(12_000, 12_000), "pixels; scale it down"),
        (claiming(10**6, 10**6), "pixels; scale it down"),
    ],
    ids=range(8),
)
def test_what_is_no_usable_image_is_refused_by_name(tmp_path, data, words):
    (path := tmp_path / "plan.png").write_bytes(data)
    with pytest.raises(ValueError, match=f"plan.png: .*{words}"):
        Image.open(path)


def test_an_endless_file_is_refused():
    with pytest.raises(ValueError, match="64 MiB"):
        Image.open("/dev/zero")


def test_other_bytes_make_another_image():
    assert replace(picture("red"), data=picture("blue").data) == picture("blue") != picture("red")


def test_mistakes_say_what_to_do():
    with pytest.raises(TypeError, match=r"use Image\.open"):
        Image("plan.png")
    for wrong in (["plan.png"], picture()):
        with pytest.raises(TypeError, match="a list of Image"):
            Prompt("What is this?", images=wrong)
    with pytest.raises(ValueError, match="needs a text"):
        Prompt(images=[picture()])


def test_pillow_is_not_imported_until_it_is_needed():
    program = "import sys, loopl_actors.api, loopl_actors.testing; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
