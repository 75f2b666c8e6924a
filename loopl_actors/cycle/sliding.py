"""The default conversation manager, and a helper for hosts that trim by themselves."""

from collections.abc import Sequence

from msgspec.structs import replace

from loopl_actors.protocol.config import Window
from loopl_actors.protocol.content import Message, ToolResult, clip

# Shares of the limit: where a cut lands, what a clipped result may fill, and what is kept of
# older turns even beside a large result.
TARGET, CLIPPED, OLDER = 0.5, 0.75, 0.15
MIN_RESULT_CHARS = 200


def turns_of(messages: Sequence[Message]) -> list[list[int]]:
    """Indexes by turn. A turn is one message, or a reply together with its results."""
    turns: list[list[int]] = []
    for index, message in enumerate(messages):
        if turns and message.tool_results:
            turns[-1].append(index)
        else:
            turns.append([index])
    return turns


def trim_history(messages: Sequence[Message], turns: int) -> list[Message]:
    """The first user message and the newest `turns` turns; a call and its result are one turn."""
    if turns < 0:
        raise ValueError(f"turns must be 0 or more, not {turns}")
    every = turns_of(messages)
    first = [turn for turn in every if messages[turn[0]].role == "user"][:1]
    kept = {index for turn in first + every[max(len(every) - turns, 0) :] for index in turn}
    return [messages[index] for index in sorted(kept)]


class SlidingWindowConversationManager:
    """Drops the oldest turns, and clips the newest results if they cannot fit by themselves."""

    def reduce_context(self, window: Window) -> list[Message]:
        messages = list(window.messages)
        *older, newest = turns_of(messages)
        kept = {*window.task, *newest}

        def tokens(indexes: Sequence[int] | set[int]) -> float:
            return sum(window.tokens(messages[index]) for index in indexes)

        if tokens(kept) > window.limit:
            others = tokens(kept - {newest[-1]})
            messages[-1] = _clipped(messages[-1], window, window.limit * CLIPPED - others)
        used = tokens(kept)
        goal = min(max(window.limit * TARGET, used + window.limit * OLDER), window.limit)
        for turn in reversed(older):
            if turn[0] not in kept:
                if (used := used + tokens(turn)) > goal:
                    break
                kept.update(turn)
        # Templates want a conversation to open with a user's words.
        opening = [i for i in kept if messages[i].role == "user" and not messages[i].tool_results]
        reduced = [messages[index] for index in sorted(kept) if index >= min(opening, default=0)]
        if window.overflowed and window.task and tuple(reduced) == window.messages:
            return [messages[index] for index in window.task]
        return reduced


def _clipped(message: Message, window: Window, tokens: float) -> Message:
    """Cut a message's longest results to one length, so that it takes about `tokens`."""
    lengths = sorted(len(result.content) for result in message.tool_results)
    room = sum(lengths) * tokens / window.tokens(message)
    while lengths and lengths[0] * len(lengths) <= room:
        room -= lengths.pop(0)
    if not lengths:
        return message
    cap = max(int(room / len(lengths)), MIN_RESULT_CHARS)
    blocks = [
        replace(block, content=clip(block.content, cap)) if isinstance(block, ToolResult) else block
        for block in message.content
    ]
    return Message(message.role, blocks)
