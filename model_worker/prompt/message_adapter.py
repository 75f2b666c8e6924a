"""Converts any list of messages into turns that a given chat template accepts."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from loopl_actors.protocol.content import Message, ReasoningBlock, TextBlock, ToolResult, ToolUse
from loopl_actors.protocol.image import Image
from model_worker.dialects.dialect import RESULT, Dialect
from model_worker.prompt.encoder import image_text
from model_worker.prompt.template import Turn
from model_worker.prompt.template_caps import TemplateCaps, call_entry, turn

CONTINUE = "Continue."


@dataclass(frozen=True)
class MessageAdapter:
    """`escape` is applied to all text. `blank_reasoning` stands in where a call has none."""

    dialect: Dialect
    caps: TemplateCaps
    escape: Callable[[Any], Any]
    blank_reasoning: str

    def turns(self, system: str, messages: Sequence[Message]) -> list[Turn]:
        """Turns that start with the user and await a reply. `system` is already escaped."""
        turns: list[Turn] = []
        for message, results in _exchanges(messages):
            if message.role == "user":
                texts = [*map(_result_text, results), *_own_texts(message)]
                self._user(turns, "\n\n".join(filter(None, texts)))
            elif message.tool_uses or message.text.strip():
                self._await_reply(turns)
                self._assistant(turns, message, results)
        self._await_reply(turns)
        if system and self.caps.system:
            turns.insert(0, turn("system", system))
        elif system:
            turns[0]["content"] = f"{system}\n\n{turns[0]['content']}"
        # Mistral's templates list the tools before every turn that equals the last user turn, so
        # no two turns may be equal.
        return [{"position": n} | entry for n, entry in enumerate(turns)]

    def _await_reply(self, turns: list[Turn]) -> None:
        if not turns or turns[-1]["role"] == "assistant":
            turns.append(turn("user", CONTINUE))

    def _user(self, turns: list[Turn], text: str) -> None:
        if not (text := self.escape(text)):
            return
        last = turns[-1]["role"] if turns else None
        if last == "user" and not self.caps.repeated_user:
            turns[-1]["content"] += f"\n\n{text}"
            return
        if last == "tool" and self.dialect.bridge is not None:
            turns.append(turn("assistant", self.dialect.bridge))
        turns.append(turn("user", text))

    def _assistant(self, turns: list[Turn], message: Message, results: list[ToolResult]) -> None:
        text, reasoning = self.escape(message.text), self.escape(reasoning_of(message))
        if not message.tool_uses:
            turns.append(turn("assistant", text))
            return
        if self.dialect.preamble_is_reasoning and self.caps.reasoning_key:
            text, reasoning = "", "\n\n".join(filter(None, (reasoning, text)))
        pairs = list(zip(message.tool_uses, results, strict=True))
        together = self.caps.parallel_calls and self.dialect.between is not None
        for group in [pairs] if together else [[pair] for pair in pairs]:
            turns.append(self._calls(text, reasoning, [use for use, _ in group]))
            self._results(turns, group)
            text = reasoning = ""

    def _calls(self, text: str, reasoning: str, uses: list[ToolUse]) -> Turn:
        calls = [(self.escape(u.name), self.escape(u.arguments), _short_id(u)) for u in uses]
        if not self.caps.calls:
            return turn("assistant", "\n".join(filter(None, (text, self.dialect.write(calls)))))
        content = text if text and self.caps.text_with_calls else self.caps.no_text
        entry = turn("assistant", content, tool_calls=[call_entry(*call) for call in calls])
        if self.caps.reasoning_key and (reasoning := reasoning or self.blank_reasoning):
            entry[self.caps.reasoning_key] = reasoning
        return entry

    def _results(self, turns: list[Turn], pairs: list[tuple[ToolUse, ToolResult]]) -> None:
        texts = [self.escape(_result_text(result)) for _, result in pairs]
        if not self.caps.results:
            turns.append(turn("user", "\n".join(map(RESULT.format, texts))))
            return
        for (use, _), text in zip(pairs, texts, strict=True):
            turns.append(
                turn("tool", text, name=self.escape(use.name), tool_call_id=_short_id(use))
            )


def reasoning_of(message: Message) -> str:
    return "".join(block.text for block in message.content if isinstance(block, ReasoningBlock))


def _own_texts(message: Message) -> Iterator[str]:
    """Each text, straight after the images that come before it."""
    images = ""
    for block in message.content:
        if isinstance(block, Image):
            images += image_text(block)
        elif isinstance(block, TextBlock):
            yield images + block.text
            images = ""
    yield images


def _result_text(result: ToolResult) -> str:
    return result.marked + "".join(map(image_text, result.images))


def _exchanges(messages: Sequence[Message]) -> list[tuple[Message, list[ToolResult]]]:
    """Pair each reply with one result for each call, and each user message with its other ones."""
    exchanges: list[tuple[Message, list[ToolResult]]] = []
    for message in messages:
        if message.role == "assistant":
            missing = [
                ToolResult(u.id, "no result was recorded", "error") for u in message.tool_uses
            ]
            exchanges.append((message, missing))
            continue
        strays = list(message.tool_results)
        if exchanges and exchanges[-1][0].role == "assistant":
            slots = exchanges[-1][1]
            for index, slot in enumerate(slots):
                if result := next((r for r in strays if r.tool_use_id == slot.tool_use_id), None):
                    slots[index] = result
                    strays.remove(result)
        exchanges.append((message, strays))
    return exchanges


def _short_id(use: ToolUse) -> str:
    """Mistral's templates insist on nine letters or digits, and the others do not mind."""
    return hashlib.sha256(use.id.encode()).hexdigest()[:9]
