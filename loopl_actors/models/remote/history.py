"""Prepares a stored history for one model, whichever models wrote it.

A signature or a call's id means something only to the model that issued it, and another may
refuse the whole request over it. So each signature is stored behind a stamp that names its issuer.
"""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.json import decode
from msgspec.structs import replace

from loopl_actors.protocol.content import Block, Message, ReasoningBlock, ToolResult, ToolUse, clean
from loopl_actors.protocol.tool import portable_name

STAMP = re.compile(r"@[0-9a-f]{8}:")
# The signature of an empty block that notes, in the history, that older reasoning was refused.
FRESH_START = "earlier_thinking_refused"
# Mistral takes ids of nine letters and digits alone, and every other server takes those too.
SHORT_ID = 9


def stamp_of(*identity: str) -> str:
    return f"@{zlib.crc32(' '.join(identity).encode()):08x}:"


def signature_of(prefix: str, fields: dict[str, Any]) -> str:
    """A signature that holds fields which must go back to the server as they came."""
    return prefix + clean(json.dumps(fields, ensure_ascii=False)) if fields else ""


def fields_in(prefix: str, signature: str) -> dict[str, Any]:
    held = signature.removeprefix(prefix) if signature.startswith(prefix) else "{}"
    return decode(held, type=dict[str, Any])


def prepared(messages: Sequence[Message], stamp: str, ids_span_turns: bool) -> tuple[Message, ...]:
    """The history with only what the model of this stamp takes back."""
    own = [Message(message.role, list(_own(message.content, stamp))) for message in messages]
    marked = (n for n, message in enumerate(own) if _starts_afresh(message))
    start = max(marked, default=0)
    return tuple(
        _with_provider_ids([*without_reasoning(own[:start]), *own[start:]], ids_span_turns)
    )


def without_reasoning(messages: Sequence[Message]) -> tuple[Message, ...]:
    return tuple(
        Message(message.role, [b for b in message.content if not isinstance(b, ReasoningBlock)])
        for message in messages
    )


def safe_name(name: str) -> str:
    """A name or an id that every API takes. Different ones stay different."""
    if name and portable_name(name) == name:
        return name
    return f"{portable_name(name)[:55]}_{zlib.crc32(name.encode()):08x}"


def _own(blocks: Sequence[Block], stamp: str) -> Iterator[Block]:
    """Takes our stamp off, and leaves out other issuers' reasoning, signatures and ids."""
    for block in blocks:
        if not (isinstance(block, ReasoningBlock | ToolUse) and STAMP.match(block.signature)):
            yield block
        elif block.signature.startswith(stamp):
            yield replace(block, signature=block.signature.removeprefix(stamp))
        elif isinstance(block, ToolUse):
            yield replace(block, provider_id="", signature="")


def _starts_afresh(message: Message) -> bool:
    return any(
        isinstance(b, ReasoningBlock) and b.signature == FRESH_START for b in message.content
    )


def _with_provider_ids(messages: Sequence[Message], span_turns: bool) -> Iterator[Message]:
    """Each call and its result under the provider's id, or else under the end of ours."""
    sent: dict[str, str] = {}
    taken: set[str] = set()

    def renamed(block: Block) -> Block:
        if isinstance(block, ToolUse):
            choices = (block.provider_id, block.id[-SHORT_ID:])
            sent[block.id] = next((id for id in choices if id and id not in taken), block.id)
            taken.add(sent[block.id])
            return replace(block, id=sent[block.id])
        if isinstance(block, ToolResult) and block.tool_use_id in sent:
            return replace(block, tool_use_id=sent[block.tool_use_id])
        return block

    for message in messages:
        if not span_turns:
            taken.clear()
        yield Message(message.role, [renamed(block) for block in message.content])
