"""Folds stream events into one assistant message."""

from typing import Any

import msgspec
from msgspec.structs import replace

from loopl_actors.cycle.linked_list import Link, unroll
from loopl_actors.protocol import events, stream
from loopl_actors.protocol.content import (
    CUT_CALL_NOTE,
    Block,
    Message,
    ReasoningBlock,
    TextBlock,
    ToolUse,
    nests_deeper,
)
from loopl_actors.protocol.model import MAX_REPLY_CHARS


class PartialMessage(msgspec.Struct, frozen=True):
    """A reply so far: its blocks' starts, deltas and stops, and the block that is open."""

    parts: Link[stream.ContentBlockStart | str | stream.ContentBlockStop] | None = None
    block: stream.ContentBlockStart | None = None
    chars: int = 0
    stop_reason: stream.StopReason | None = None
    metadata: stream.Metadata = stream.Metadata()


def fold(
    draft: PartialMessage, event: stream.StreamEvent, max_chars: int = MAX_REPLY_CHARS
) -> tuple[PartialMessage, events.Delta | None]:
    """The draft after an event, and the delta to pass on.

    What goes past `max_chars` is counted in the draft's `chars`, but not kept.
    """
    # A block counts as one character, which the first may have on top of the limit.
    room = max(max_chars + 1 - draft.chars, 0)
    match event:
        case stream.ContentBlockDelta(delta) if delta:
            block = draft.block or stream.ContentBlockStart()
            kept = delta[:room]
            parts = Link(kept, draft.parts if draft.block else Link(block, draft.parts))
            draft = replace(draft, parts=parts, block=block, chars=draft.chars + len(delta))
            return draft, _delta(block, kept) if kept else None
        case stream.ContentBlockStart(_, name):
            size = 1 + len(name) + len(event.provider_id)
            if size > room:
                return replace(draft, chars=draft.chars + size), None
            parts = Link(event, draft.parts)
            return replace(draft, parts=parts, block=event, chars=draft.chars + size), None
        case stream.ContentBlockStop(signature) if draft.block:
            parts = Link(
                event if len(signature) <= room else stream.ContentBlockStop(), draft.parts
            )
            return replace(draft, parts=parts, block=None, chars=draft.chars + len(signature)), None
        case stream.MessageStop(stop_reason):
            return replace(draft, stop_reason=stop_reason), None
        case stream.Metadata():
            return replace(draft, metadata=event), None
    return draft, None


def _delta(block: stream.ContentBlockStart, delta: str) -> events.Delta:
    if block.kind == "tool_use":
        return events.ToolUseStream(delta, block.name, block.tool_use_id)
    return events.Text(delta) if block.kind == "text" else events.Reasoning(delta)


def assemble(draft: PartialMessage, max_depth: int) -> Message:
    groups: list[list[Any]] = []
    for part in unroll(draft.parts):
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


def parse_arguments(text: str, max_depth: int) -> dict[str, Any]:
    """Raises `ValueError`, in words for the model."""
    too_deep = ValueError(f"the arguments nest more than {max_depth} levels deep")
    try:
        arguments = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:
        raise ValueError(f"the arguments are not a JSON object ({error})") from None
    if nests_deeper(arguments, max_depth):
        raise too_deep
    return arguments


def recovered(message: Message) -> Message:
    """A reply that hit the output limit, with each call turned into text that says so."""
    blocks = [
        TextBlock(CUT_CALL_NOTE.format(block.name)) if isinstance(block, ToolUse) else block
        for block in message.content
    ]
    return Message("assistant", blocks)
