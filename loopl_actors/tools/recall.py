"""`recall`: the model's way to what has left its window."""

import dataclasses
from collections.abc import Iterable, Sequence

from loopl_actors.protocol import search
from loopl_actors.protocol.content import Message, TextBlock, ToolResult, ToolUse, quoted
from loopl_actors.protocol.queries import ReadWindow
from loopl_actors.protocol.search import Match, Passage
from loopl_actors.protocol.tool import ToolContext
from loopl_actors.tools.decorator import tool
from loopl_actors.tools.results import to_json

# How many matches a search gives and an offer holds, and how many passages are read at a time.
FOUND, OFFERED, READ = 5, 3, 8
# A match is offered only if few would match as well by chance. One that adds no word of the query
# to those of better ones must also score this share of the best.
NEAR_BEST, FEW = 0.7, 10


class Shown:
    """What the model can see already. `in` says whether a passage is among it."""

    def __init__(self, window: Sequence[Message]) -> None:
        blocks = (block for message in window for block in message.content)
        self._text = "\n".join(map(self._text_of, blocks))

    @staticmethod
    def _text_of(block: object) -> str:
        if isinstance(block, ToolUse):
            return to_json(block.input)
        if isinstance(block, ToolResult):
            return block.content
        return block.text if isinstance(block, TextBlock) else ""

    def __contains__(self, passage: Passage) -> bool:
        return (text := passage.text.strip()) in self._text or quoted(text) in self._text


def worth_offering(matches: Sequence[Match]) -> list[Match]:
    """The matches that are good enough to show to a model that has not asked for them.

    Those with a word that no better one has come first, or similar questions would hide an answer.
    """
    new, similar, covered = [], [], set[str]()
    for match in (each for each in matches if each.chance <= FEW):
        if match.words - covered:
            new.append(match)
        elif match.score >= NEAR_BEST * matches[0].score:
            similar.append(match)
        covered |= match.words
    return new + similar


def _search(query: str, prompt: str, ctx: ToolContext) -> list[Match]:
    """The matches in the whole history, each text once, but for the prompt that asks for them."""
    ctx.ask_store(search.IndexHistory(ctx.conversation))
    distinct: dict[str, Match] = {}
    for match in ctx.ask_store(search.Search(search.history_of(ctx.conversation), query)):
        if match.passage.text not in prompt:
            distinct.setdefault(match.passage.text, match)
    return list(distinct.values())


def _lines(matches: Iterable[Match], with_ids: bool) -> list[str]:
    def line(passage: Passage) -> str:
        place = f" (id={quoted(passage.source)}, start={passage.start})" if with_ids else ""
        # A label may hold a tool's name that the model made up.
        return f"{quoted(passage.label)[1:-1]}{place}: {quoted(passage.text.strip())}"

    return [line(m.passage) + (f"\n{line(m.reply)}" if m.reply else "") for m in matches]


def _read_on(source: str, start: int, ctx: ToolContext) -> str:
    ctx.ask_store(search.IndexHistory(ctx.conversation))
    read = search.ReadPassages(search.history_of(ctx.conversation), source, start, READ + 1)
    if not (passages := ctx.ask_store(read)):
        raise ValueError(f"nothing here has the id {quoted(source)}; give only a query")
    text = "".join(passage.text for passage in passages[:READ])[start - passages[0].start :]
    if len(passages) <= READ:
        return f"{text}\n[That is the end.]"
    return f"{text}\n[To read on, call recall(id={quoted(source)}, start={passages[READ].start}).]"


def _recall(ctx: ToolContext, query: str = "", id: str = "", start: int = 0) -> str:
    """Search the earlier messages and results of this conversation, which are no longer shown.

    Args:
        query: The words to look for.
        id: The id of a text to read on in.
        start: The character to read on from.
    """
    if not query.strip():
        if not id:
            raise ValueError("give a query, with the words to look for")
        return _read_on(id, min(max(start, 0), 2**31), ctx)
    window = reversed(ctx.ask_store(ReadWindow(ctx.conversation)))
    matches = _search(query, next((m.text for m in window if m.is_prompt), ""), ctx)
    matches = list(dict.fromkeys([*worth_offering(matches), *matches]))
    matches.sort(key=lambda match: match.passage.source != id)
    return "\n".join(_lines(matches[:FOUND], with_ids=True)) or "Nothing matches. Try other words."


def _offer(prompt: str, window: Sequence[Message], ctx: ToolContext) -> list[str]:
    shown, matches = Shown(window), _search(prompt, prompt, ctx)
    unseen = [match for match in worth_offering(matches) if match.passage not in shown]
    return _lines(unseen[:OFFERED], with_ids=False)


recall = dataclasses.replace(
    tool(_recall, name=search.RECALL, idempotent=True, always_shown=True), offer=_offer
)
