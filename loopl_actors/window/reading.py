"""Reads a whole reply for a conversation manager, whose model calls are not streamed to anyone."""

import math
from typing import Any

from msgspec.structs import replace

from loopl_actors.cycle.assembler import PartialMessage, fold
from loopl_actors.models.adapter import read_reply
from loopl_actors.protocol.events import Text
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import Fallback


async def read_whole(
    model: Model, request: ModelRequest, max_text: float = math.inf
) -> PartialMessage:
    """The reply, cut short as `max_tokens` at the request's limit or at `max_text` characters."""
    reply, room = PartialMessage(), max_text

    def take(event: Any) -> bool:
        nonlocal reply, room
        reply, delta = fold(reply, event, request.max_reply_chars)
        if isinstance(event, Fallback):
            room = max_text
        room -= len(delta.delta) if isinstance(delta, Text) else 0
        if full := room <= 0 or reply.chars > request.max_reply_chars:
            reply = replace(reply, stop_reason="max_tokens")
        return not full

    await read_reply(model, request, take)
    return reply
