"""Moves the bytes of new images to the store, so that a conversation holds only references."""

from msgspec.structs import replace

from loopl_actors.protocol import vision
from loopl_actors.protocol.content import Message, ToolResult
from loopl_actors.protocol.records import KeepImages, RunSpec, Write


def store_messages(writes: list[Write], messages: tuple[Message, ...]) -> tuple[Message, ...]:
    if not (images := vision.images_in(messages)):
        return messages
    writes.append(KeepImages(tuple(images)))
    if all(image.data is None for image in images):
        return messages
    return vision.map_images(messages, vision.reference)


def store_result(writes: list[Write], result: ToolResult) -> ToolResult:
    if not result.images:
        return result
    writes.append(KeepImages(tuple(result.images)))
    return vision.map_result(result, vision.reference)


def store_prompt(writes: list[Write], spec: RunSpec) -> RunSpec:
    if spec.images is not None:
        writes.append(KeepImages(tuple(spec.images), spec.run_id))
    return without_bytes(spec)


def without_bytes(spec: RunSpec) -> RunSpec:
    return replace(spec, images=[*map(vision.reference, spec.images)]) if spec.images else spec
