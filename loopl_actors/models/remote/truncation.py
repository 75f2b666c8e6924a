"""Notices a server that drops the start of a long request without an error, as Ollama does.

The evidence is its own count of input tokens, held against the fewest that the text could be.
"""

import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from loopl_actors.protocol import vision
from loopl_actors.protocol.content import (
    Block,
    Message,
    ReasoningBlock,
    TextBlock,
    ToolResult,
    ToolUse,
)
from loopl_actors.protocol.model import ModelRequest

# A tokenizer spends a token or more on each word, and on each dozen letters of a long one.
WORD = re.compile(r"[^\W_]{1,12}")
MARGIN = 0.9
# Half of the shortest context in use. A server that never counts this many has dropped nothing.
MIN_TOKENS = 512
# A request must have grown by this many words, and by a hundredth, for a low count to matter.
MIN_GROWTH = 16
MAX_REMEMBERED = 4096
END_OF_THOUGHT = "</think>"


class _Count(NamedTuple):
    words: int
    tokens: int


class TruncationDetector:
    """Remembers the counts of recent requests by their digests, and so holds no text."""

    def __init__(self) -> None:
        self._counts: OrderedDict[bytes, _Count] = OrderedDict()
        self._most_tokens = 0
        self._lock = threading.Lock()

    def dropped(self, request: ModelRequest, tokens: int) -> bool:
        """Whether `tokens`, the server's count for a request, is too low for all of it."""
        if not tokens:
            return False
        messages = request.messages
        replies = (n for n, message in enumerate(messages) if message.role == "assistant")
        last_reply = max(replies, default=0)
        previous, current = _digest(request, messages[:last_reply]), _digest(request, messages)
        now = _Count(_words(request), tokens)
        with self._lock:
            self._most_tokens = max(self._most_tokens, tokens)
            before = self._counts.pop(previous, None)
            if before is None or _may_shed_reasoning(messages, last_reply):
                before = _Count(0, 0)
            grown = now.words - before.words
            significant = grown >= max(MIN_GROWTH, before.tokens / 100)
            self._counts[current] = now if significant else before
            if len(self._counts) > MAX_REMEMBERED:
                self._counts.popitem(last=False)
        too_few = significant and tokens - before.tokens < grown * MARGIN
        return too_few and self._most_tokens >= MIN_TOKENS

    def context_length(self, below: int) -> int:
        """What a server that dropped text seems to keep. Contexts are mostly powers of two."""
        rounded = 1 << (self._most_tokens - 1).bit_length()
        return rounded if rounded < below else min(self._most_tokens, below)


def usual_tokens(request: ModelRequest) -> int:
    """About how many tokens a request has, at the usual four bytes each."""
    texts = [_text(block) for message in request.messages for block in message.content]
    return len(msgspec.json.encode((request.system_prompt, request.tools, texts))) // 4


def _digest(request: ModelRequest, messages: Sequence[Message]) -> bytes:
    named = vision.map_images(messages, vision.reference)
    data = msgspec.json.encode((request.system_prompt, request.tools, named))
    return hashlib.sha256(data).digest()


def _words(request: ModelRequest) -> int:
    texts = (_text(block) for message in request.messages for block in message.content)
    return sum(len(WORD.findall(text)) for text in (request.system_prompt, *texts))


def _text(block: Block) -> str:
    """The part of a block that every chat template shows."""
    if isinstance(block, ToolUse):
        return msgspec.json.encode(list(block.arguments.values())).decode()
    if isinstance(block, ToolResult):
        return block.content
    return block.text.rpartition(END_OF_THOUGHT)[2] if isinstance(block, TextBlock) else ""


def _may_shed_reasoning(messages: Sequence[Message], last_reply: int) -> bool:
    """Many templates show reasoning only until the user speaks again, so the count may fall."""
    return any(message.text for message in messages[last_reply + 1 :]) and any(
        END_OF_THOUGHT in message.text
        or any(isinstance(b, ReasoningBlock) for b in message.content)
        for message in messages[:last_reply]
    )
