"""The default conversation manager, and a helper for hosts that trim by themselves."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from loopl_actors.protocol import vision
from loopl_actors.protocol.config import Window
from loopl_actors.protocol.content import (
    Block,
    Message,
    ReasoningBlock,
    TextBlock,
    ToolResult,
    ToolUse,
    clip,
)

# Shares of the limit: where a cut lands, what a clipped turn may fill, and what is kept of
# older turns even beside a large one. The model must read again what a cut keeps, so a low
# target is cheap: 0.35 rereads about half a token for each new one, where 0.5 rereads one.
TARGET, CLIPPED, OLDER = 0.35, 0.75, 0.15
MIN_CLIPPED_CHARS = 200
# What is left of a masked result, with the note of what is missing.
MASKED_CHARS = 160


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
    """Masks old results, then drops the oldest turns, and clips the newest if it cannot fit.

    The newest turn is never dropped: a model that does not see its call would make it again.
    """

    def __init__(self, *, mask_results: bool = True) -> None:
        self.mask_results = mask_results

    def reduce_context(self, window: Window) -> list[Message]:
        messages, turns = list(window.messages), turns_of(window.messages)
        offers = {index for index, message in enumerate(messages) if message.is_offer}
        since_task = [turn for turn in turns if turn[0] > min(window.task, default=-1)]
        own = [turn for turn in since_task if turn[0] not in {*window.task, *offers}]
        newest = own.pop() if own else []
        whole = {*window.task, *(() if window.overflowed else offers & {len(messages) - 1})}
        kept = {*whole, *newest}

        def tokens(indexes: Iterable[int]) -> float:
            return sum(window.tokens(messages[index]) for index in indexes)

        if newest and tokens(kept) > window.limit:
            share = (window.limit * CLIPPED - tokens(whole)) / tokens(newest)
            span = slice(newest[0], newest[-1] + 1)
            messages[span] = _fewer_images(
                _clipped(messages[span], share), share, window.overflowed
            )
        used = tokens(kept)
        goal = min(max(window.limit * TARGET, used + window.limit * OLDER), window.limit)
        older = [turn for turn in reversed(turns) if turn[0] not in kept]
        # A hook that redacts results would not recognise the part of a secret that a mask leaves.
        if self.mask_results and not window.hooked:
            older = [turn for turn in older if turn[0] not in offers]
            # The results of the task at hand are not old, while they take half of the room at most.
            recent = _fitting(own[::-1], tokens, (goal - used) / 2)
            for index in itertools.chain(*older[len(recent) :]):
                messages[index] = min(messages[index], _masked(messages[index]), key=window.tokens)
        kept.update(*(fitting := _fitting(older, tokens, goal - used)))
        if len(fitting) == len(older):
            # Nothing is dropped, so the newest of the masked results may fit whole after all.
            used = tokens(kept)
            for index in itertools.chain(*older):
                used += window.tokens(window.messages[index]) - tokens([index])
                if used > goal:
                    break
                messages[index] = window.messages[index]
        # Templates want a conversation to open with a user's words.
        opening = [i for i in kept if messages[i].role == "user" and not messages[i].tool_results]
        return [messages[index] for index in sorted(kept) if index >= min(opening, default=0)]


def _fitting(
    turns: list[list[int]], tokens: Callable[[list[int]], float], room: float
) -> list[list[int]]:
    """The first turns, as many as there is room for."""
    for count, total in enumerate(itertools.accumulate(map(tokens, turns))):
        if total > room:
            return turns[:count]
    return turns


def _masked(message: Message) -> Message:
    """The message with only the ends of its results, and none of their images."""

    def mask(block: Block) -> Block:
        if isinstance(block, ToolResult):
            block = replace(block, content=clip(block.content, MASKED_CHARS))
            return vision.map_result(block, lambda image: vision.NOT_SHOWN)
        return block

    return Message(message.role, [*map(mask, message.content)]) if message.tool_results else message


def _clipped(turn: list[Message], share: float) -> list[Message]:
    """Cut a turn's longest texts to one length, so that about this share of it is left."""
    lengths: list[int] = []

    def measure(text: str) -> str:
        lengths.append(len(text))
        return text

    _rewrite(turn, measure)
    lengths.sort(reverse=True)
    room = sum(lengths) * share
    while lengths and lengths[-1] * len(lengths) <= room:
        room -= lengths.pop()
    cap = max(int(room / max(len(lengths), 1)), MIN_CLIPPED_CHARS)
    return _rewrite(turn, lambda text: clip(text, cap))


def _fewer_images(turn: list[Message], share: float, overflowed: bool) -> list[Message]:
    """Keep this share of a turn's images. Their cost is a guess, so the first one gets a try."""
    kept, numbers = max(int(len(vision.images_in(turn)) * share), not overflowed), itertools.count()
    return [*vision.map_images(turn, lambda one: one if next(numbers) < kept else vision.NOT_SHOWN)]


def _rewrite(turn: list[Message], change: Callable[[str], str]) -> list[Message]:
    """The turn with each of its texts changed, in arguments too."""

    def deep(value: Any) -> Any:
        match value:
            case str():
                return change(value)
            case dict():
                return {key: deep(each) for key, each in value.items()}
            case list():
                return [deep(each) for each in value]
            case ToolUse():
                return replace(value, input=deep(value.input))
            case ToolResult():
                return replace(value, content=change(value.content))
            case TextBlock() | ReasoningBlock(signature=""):
                return replace(value, text=change(value.text))
        return value

    return [Message(message.role, deep(list(message.content))) for message in turn]
