"""Calls, results and messages as text. Control characters are left for `printable` to mask."""

import json
import time
from collections.abc import Iterator

from loopl_actors.cli.terminal import one_line
from loopl_actors.protocol.answers import RunInfo
from loopl_actors.protocol.content import Message, ReasoningBlock, ToolResult, ToolUse
from loopl_actors.protocol.image import Image

BRIEF_CHARS = 200


def call(use: ToolUse) -> str:
    """The whole call, on one line."""
    if isinstance(use.input, str):
        return f"{use.name}({_json(use.input)})"
    pairs = (f"{k if k.isidentifier() else _json(k)}={_json(v)}" for k, v in use.input.items())
    return f"{use.name}({', '.join(pairs)})"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def mark(result: ToolResult) -> str:
    return "←" if result.status == "success" else "✗"


def content(result: ToolResult) -> str:
    return " ".join(filter(None, (result.content, *map(str, result.images))))


def brief(text: str) -> str:
    """The start of a text on one line, and how much more there is."""
    more = len(text) - BRIEF_CHARS
    return one_line(text[:BRIEF_CHARS]) + (f"… ({more:,} more characters)" if more > 0 else "")


def prompt_of(run: RunInfo) -> str:
    return brief(run.text or "(continue)")


def local_time(seconds: float | None) -> str:
    """To the minute. An old store has no times."""
    return "" if seconds is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def transcript(message: Message) -> Iterator[str]:
    """Each block in full. Later lines are indented, so that none can pass for a new turn."""
    for block in message.content:
        if isinstance(block, ToolUse):
            text = f"→ {call(block)}"
        elif isinstance(block, ToolResult):
            text = f"{mark(block)} {content(block)}"
        elif isinstance(block, Image):
            text = f"{message.role}: {block}"
        else:
            speaker = "reasoning" if isinstance(block, ReasoningBlock) else message.role
            text = f"{speaker}: {block.text}"
        yield text.rstrip().replace("\n", "\n    ")
