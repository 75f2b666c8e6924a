"""What a conversation is made of."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import msgspec


def new_id() -> str:
    """A random identifier that is safe in a path, a URL or a shell."""
    return os.urandom(12).hex()


class TextBlock(msgspec.Struct, frozen=True, tag="text"):
    text: str


class ReasoningBlock(msgspec.Struct, frozen=True, tag="reasoning"):
    text: str


class ToolUse(msgspec.Struct, frozen=True, tag="tool_use"):
    """A call. `input` is the raw text when the model did not write a JSON object."""

    name: str
    input: dict[str, Any] | str = {}
    id: str = msgspec.field(default_factory=lambda: f"call_{new_id()}")


class ToolResult(msgspec.Struct, frozen=True, tag="tool_result"):
    tool_use_id: str
    content: str
    status: Literal["success", "error"] = "success"


Block = TextBlock | ReasoningBlock | ToolUse | ToolResult


class Message(msgspec.Struct, frozen=True):
    """One turn. The results of a reply's calls form the next user message, in the same order.

    `content` is kept as a tuple; a string stands for one `TextBlock`.
    """

    role: Literal["user", "assistant"]
    content: Sequence[Block]

    def __post_init__(self) -> None:
        given: Any = self.content
        blocks = (TextBlock(given),) if isinstance(given, str) else tuple(given)
        msgspec.structs.force_setattr(self, "content", blocks)

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, TextBlock))

    @property
    def tool_uses(self) -> tuple[ToolUse, ...]:
        return tuple(block for block in self.content if isinstance(block, ToolUse))

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        return tuple(block for block in self.content if isinstance(block, ToolResult))


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as the model sees it."""

    name: str
    description: str
    input_schema: dict[str, Any]
