"""Finds and replaces the images in messages, as for a model that cannot see."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from loopl_actors.protocol.content import Block, Message, TextBlock, ToolResult
from loopl_actors.protocol.errors import NoVisionError
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import ModelRequest

UNSEEN = "[An image is left out here, since you cannot see images.]"
NOT_SHOWN = "[An image is left out here.]"

Change = Callable[[Image], Image | str]
"""Gives the image that takes another's place, or else a note."""


def images_in(messages: Iterable[Message]) -> list[Image]:
    return [image for message in messages for image in message.images]


def reference(image: Image) -> Image:
    """The image without its bytes."""
    return image if image.data is None else replace(image, data=None)


def map_images(messages: Iterable[Message], change: Change) -> tuple[Message, ...]:
    """The messages with each image changed. One that has none stays the same object."""

    def blocks(message: Message) -> Iterator[Block]:
        for block in message.content:
            if isinstance(block, Image):
                new = change(block)
                yield TextBlock(f"{new}\n") if isinstance(new, str) else new
            else:
                yield map_result(block, change) if isinstance(block, ToolResult) else block

    return tuple(Message(m.role, list(blocks(m))) if m.images else m for m in messages)


def map_result(result: ToolResult, change: Change) -> ToolResult:
    changed = list(map(change, result.images))
    texts = [result.content, *(each for each in changed if isinstance(each, str))]
    images = [each for each in changed if isinstance(each, Image)]
    return replace(result, content="\n".join(filter(None, texts)), images=images)


def text_only(request: ModelRequest) -> ModelRequest:
    """The request with a note for each image. Raises `NoVisionError` if its prompt has one."""
    if request.needs_vision:
        raise NoVisionError
    return replace(request, messages=map_images(request.messages, lambda image: UNSEEN))
