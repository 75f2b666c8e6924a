"""Estimates tokens from bytes, calibrated by the usage that the model reports."""

import msgspec

from loopl_actors.protocol.content import Block, Message, ToolResult, ToolUse
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.records import TokenEstimate

# The share of the free context that the window may fill. The rest is for the reply.
FILL = 0.8
# What a template adds around a message or a block, in bytes.
MARKUP = 16
# Models differ in what an image costs. This is about Anthropic's rate, and Gemma's fixed price.
PIXELS_PER_TOKEN, MIN_IMAGE_TOKENS = 750, 256
# The bytes of the note that may stand for an image.
IMAGE_NOTE = 64


def size_of(message: Message) -> int:
    return MARKUP + sum(MARKUP + _block_size(block) for block in message.content)


def _block_size(block: Block) -> int:
    if isinstance(block, ToolUse):
        return 2 * MARKUP + len(block.name) + len(msgspec.json.encode(block.input))
    if isinstance(block, ToolResult):
        return len(block.content.encode()) + IMAGE_NOTE * len(block.images)
    return IMAGE_NOTE if isinstance(block, Image) else len(block.text.encode())


def image_tokens(message: Message) -> int:
    """What a message costs beyond its bytes, if the model can see."""
    areas = (image.width * image.height for image in message.images)
    return sum(max(area // PIXELS_PER_TOKEN, MIN_IMAGE_TOKENS) for area in areas)


def tokens_in(estimate: TokenEstimate, size: int) -> int:
    """The tokens of a request of this size."""
    rate = estimate.rate
    return round(max(estimate.tokens + (size - estimate.size) * rate, size * rate / 2))


def window_limit(estimate: TokenEstimate, fixed_size: int, context_length: int) -> int:
    """The tokens that the window may hold beside the system prompt and the tools."""
    return max(round((context_length - tokens_in(estimate, fixed_size)) * FILL), 1)


def calibrate(estimate: TokenEstimate, size: int, tokens: int, images: int = 0) -> TokenEstimate:
    """Correct the estimate by a reported count. A larger change in size moves the rate more.

    `images` is the guess at the images' share. When that changes, nothing is learnt about text.
    """
    grown, tokens = size - estimate.size, tokens - images
    if not grown or images != estimate.image_tokens:
        return TokenEstimate(tokens, size, estimate.rate, images)
    seen = min(max((tokens - estimate.tokens) / grown, 0.1), 1.0)
    trust = abs(grown) / (abs(grown) + 1000)
    return TokenEstimate(tokens, size, estimate.rate + (seen - estimate.rate) * trust, images)
