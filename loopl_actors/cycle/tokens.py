"""Estimates tokens from bytes, calibrated by the usage that the model reports."""

import msgspec

from loopl_actors.protocol.content import Block, Message, ToolResult, ToolUse
from loopl_actors.protocol.records import TokenEstimate

# The share of the free context that the window may fill. The rest is for the reply.
FILL = 0.8
# What a template adds around a message or a block, in bytes.
MARKUP = 16


def size_of(message: Message) -> int:
    return MARKUP + sum(MARKUP + _block_size(block) for block in message.content)


def _block_size(block: Block) -> int:
    if isinstance(block, ToolUse):
        return 2 * MARKUP + len(block.name) + len(msgspec.json.encode(block.input))
    return len((block.content if isinstance(block, ToolResult) else block.text).encode())


def tokens_in(estimate: TokenEstimate, size: int) -> int:
    """The tokens of a request of this size."""
    rate = estimate.rate
    return round(max(estimate.tokens + (size - estimate.size) * rate, size * rate / 2))


def window_limit(estimate: TokenEstimate, fixed_size: int, context_length: int) -> int:
    """The tokens that the window may hold beside the system prompt and the tools."""
    return max(round((context_length - tokens_in(estimate, fixed_size)) * FILL), 1)


def calibrate(estimate: TokenEstimate, size: int, tokens: int) -> TokenEstimate:
    """Correct the estimate by a reported count. A larger change in size moves the rate more."""
    grown = size - estimate.size
    if not grown:
        return TokenEstimate(tokens, size, estimate.rate)
    seen = min(max((tokens - estimate.tokens) / grown, 0.1), 1.0)
    trust = abs(grown) / (abs(grown) + 1000)
    return TokenEstimate(tokens, size, estimate.rate + (seen - estimate.rate) * trust)
