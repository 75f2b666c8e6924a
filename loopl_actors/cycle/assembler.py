"""Folds stream events into one assistant message."""

from typing import Any

import msgspec
from msgspec.structs import replace

from loopl_actors.cycle.linked_list import Link, unroll
from loopl_actors.protocol import events, stream
from loopl_actors.protocol.content import (
    Block,
    Message,
    ReasoningBlock,
    TextBlock,
    ToolUse,
    parse_arguments,
)
from loopl_actors.protocol.model import MAX_REPLY_CHARS

CUT_CALL = "\n[My call of {} did not run: the output limit cut me off. I must write less at once.]"


class PartialMessage(msgspec.Struct, frozen=True):
    """A reply so far: its blocks' starts, deltas and stops, and the block that is open."""

    parts: Link[stream.ContentBlockStart | str | stream.ContentBlockStop] | None = None
    block: stream.ContentBlockStart | None = None
    chars: int = 0
    stop_reason: stream.StopReason | None = None
    metadata: stream.Metadata = stream.Metadata()


def fold(
    reply: PartialMessage, event: stream.ModelEvent, max_chars: int = MAX_REPLY_CHARS
) -> tuple[PartialMessage, events.Delta | None]:
    """The reply after an event, and the delta to pass on.

    What goes past `max_chars` is counted in the reply's `chars`, but not kept.
    """
    # A block counts as one character, which the first may have on top of the limit.
    room = max(max_chars + 1 - reply.chars, 0)
    match event:
        case stream.ContentBlockDelta(delta) if delta:
            block = reply.block or stream.ContentBlockStart()
            kept = delta[:room]
            parts = Link(kept, reply.parts if reply.block else Link(block, reply.parts))
            reply = replace(reply, parts=parts, block=block, chars=reply.chars + len(delta))
            return reply, _delta(block, kept) if kept else None
        case stream.ContentBlockStart(_, name):
            size = 1 + len(name) + len(event.provider_id)
            if size > room:
                return replace(reply, chars=reply.chars + size), None
            parts = Link(event, reply.parts)
            return replace(reply, parts=parts, block=event, chars=reply.chars + size), None
        case stream.ContentBlockStop(signature) if reply.block:
            parts = Link(
                event if len(signature) <= room else stream.ContentBlockStop(), reply.parts
            )
            return replace(reply, parts=parts, block=None, chars=reply.chars + len(signature)), None
        case stream.MessageStop(stop_reason):
            return replace(reply, stop_reason=stop_reason), None
        case stream.Fallback():
            return PartialMessage(), None
        case stream.Metadata():
            return replace(reply, metadata=event), None
    return reply, None


def _delta(block: stream.ContentBlockStart, delta: str) -> events.Delta:
    if block.kind == "tool_use":
        return events.ToolUseStream(delta, block.name, block.tool_use_id)
    return events.Text(delta) if block.kind == "text" else events.Reasoning(delta)


def assemble(reply: PartialMessage, max_depth: int) -> Message:
    """The reply as a message. Arguments that are no JSON object stay as the text that came."""
    groups: list[list[Any]] = []
    for part in unroll(reply.parts):
        if isinstance(part, stream.ContentBlockStart):
            groups.append([])
        groups[-1].append(part)
    blocks: list[Block] = []
    for start, *rest in groups:
        signature = rest.pop().signature if rest and not isinstance(rest[-1], str) else ""
        text = "".join(rest)
        if start.kind == "tool_use":
            ids = start.tool_use_id, start.provider_id
            blocks.append(ToolUse(start.name, _arguments(text, max_depth), *ids, signature))
        elif start.kind == "reasoning" and (text or signature):
            blocks.append(ReasoningBlock(text, signature))
        elif text:
            blocks.append(TextBlock(text))
    return Message("assistant", blocks)


def _arguments(text: str, max_depth: int) -> dict[str, Any] | str:
    try:
        return parse_arguments(text, max_depth)
    except ValueError:
        return text


def without_cut_calls(message: Message) -> Message:
    """A reply that hit the output limit, with each call turned into text that says so."""
    blocks = [
        TextBlock(CUT_CALL.format(b.name), cut_call=True) if isinstance(b, ToolUse) else b
        for b in message.content
    ]
    return Message("assistant", blocks)
