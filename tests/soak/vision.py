"""A real model names the colour or the word in ten pictures, and then answers again about one.

Set LOOPL_MODEL to a model that has a projector, such as ggml-org/SmolVLM-256M-Instruct-GGUF.
"""

import os

from PIL import Image as pillow, ImageDraw, ImageFont

from loopl_actors import Agent, Image, LocalModel
from tests.soak.kit import Figure
from tests.support.pictures import saved

COLOURS = ("red", "green", "blue", "yellow", "purple")
WORDS = ("HARBOR", "PENCIL", "WINTER", "GARDEN", "ROCKET")


def pictures():
    """Each with its question and the answer."""
    for name in COLOURS + WORDS:
        canvas = ImageDraw.Draw(drawn := pillow.new("RGB", (512, 384), "white"))
        if name in COLOURS:
            canvas.ellipse((106, 42, 406, 342), name)
        else:
            canvas.text((256, 192), name, "black", ImageFont.load_default(96), anchor="mm")
        question = "What color is the circle?" if name in COLOURS else "What word is written here?"
        yield Image(saved(drawn)), question, name


def check(folder):
    threads = int(os.environ.get("LOOPL_THREADS", 0)) or None
    settings = {"temperature": 0, "max_image_tokens": 64, "threads": threads}
    wrong, model = 0, LocalModel(os.environ["LOOPL_MODEL"], **settings)
    with Agent(model, store=folder / "agent.db") as agent:
        for image, question, name in pictures():
            answer = agent(question, images=[image], conversation=name).text
            print(f"  {name}: {answer.strip()}")
            wrong += name.lower() not in answer.lower()
        before = model.stats().encoded_image_tokens
        again = agent("What color is the background?", conversation=COLOURS[0])
        print(f"  again: {again.text.strip()}")
        encoded = model.stats().encoded_image_tokens - before
    return [
        Figure("pictures named wrongly, of 10", wrong, 2),
        Figure("image tokens encoded for the ten", before),
        Figure("image tokens encoded for a second question", encoded, 1),
        Figure("tokens read for it", again.metrics.input_tokens - again.metrics.cached_tokens, 64),
    ]
