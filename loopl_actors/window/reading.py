"""Reads a whole reply for a conversation manager, whose model calls are not streamed to anyone."""

import contextlib
import math

from msgspec.structs import replace

from loopl_actors.cycle.assembler import PartialMessage, fold
from loopl_actors.models.adapter import async_events
from loopl_actors.protocol.events import Text
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import Fallback


async def read_whole(
    model: Model, request: ModelRequest, max_text: float = math.inf
) -> PartialMessage:
    """The reply, cut short as `max_tokens` at the request's limit or at `max_text` characters."""
    reply, room = PartialMessage(), max_text
    async with contextlib.aclosing(async_events(model, request)) as events:
        async for event in events:
            reply, delta = fold(reply, event, request.max_reply_chars)
            if isinstance(event, Fallback):
                room = max_text
            room -= len(delta.delta) if isinstance(delta, Text) else 0
            if room <= 0 or reply.chars > request.max_reply_chars:
                return replace(reply, stop_reason="max_tokens")
    return reply
