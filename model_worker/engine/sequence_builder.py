"""Turns requests into sequences for the scheduler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from loopl_actors.protocol.content import Message, TextBlock
from loopl_actors.protocol.errors import ContextWindowOverflowError, NoVisionError
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.vision import images_in, text_only
from model_worker.engine.scheduler import Sequence
from model_worker.kv.prefix_cache import Kind, common_prefix_length

if TYPE_CHECKING:
    from model_worker.engine.vision import Span, Vision
    from model_worker.prompt.chat_format import ChatFormat


@dataclass(frozen=True)
class SequenceBuilder:
    """Checks a prompt's length and places its checkpoints, which end at multiples of `block`."""

    chat: ChatFormat
    context_length: int
    checkpointed: bool
    block: int
    vision: Vision | None = None

    def suited(self, request: ModelRequest) -> ModelRequest:
        """The request, with notes for its images if the model has no projector."""
        if self.vision:
            return request
        if request.needs_vision:
            raise NoVisionError("the model cannot see images, since it has no projector")
        return text_only(request)

    def build(self, request: ModelRequest, prompt: list[int]) -> Sequence:
        """Raises `ContextWindowOverflowError` if the prompt leaves no room for a reply."""
        tokens, tiles = self._expand(request, prompt)
        if len(tokens) >= self.context_length:
            raise ContextWindowOverflowError(
                f"the prompt needs {len(tokens)} tokens but the context holds "
                f"{self.context_length}; shorten it or raise context_length"
            )
        owner = request.conversation, request.store
        background = request.priority == "background"
        if not request.messages:
            return Sequence(owner, tokens, "system", background=background)
        checkpoints = self._checkpoints(request, tokens)
        return Sequence(owner, tokens, "latest", checkpoints, background, tiles)

    def for_hint(self, request: ModelRequest) -> Sequence:
        """The whole blocks of tokens that the conversation's next prompt will start with."""
        tokens = self.chat.prefix(request := self.suited(request))
        whole_blocks = tokens[: self._floor(len(tokens))]
        return self.build(replace(request, priority="background"), whole_blocks)

    def _checkpoints(self, request: ModelRequest, tokens: list[int]) -> dict[int, Kind]:
        """Where other conversations, and this one's next turn, may part from this prompt."""
        if not self.checkpointed:
            return {}
        # A template may render the opening of a reply differently once the reply is history.
        later = (*request.messages, Message("assistant", [TextBlock("a")]))

        def stop(messages: tuple[Message, ...]) -> int:
            shorter = replace(request, messages=messages)
            prefix, _ = self._expand(shorter, self.chat.prefix(shorter))
            return self._floor(common_prefix_length(prefix, tokens[:-1]))

        stops: dict[int, Kind] = {stop(later): "checkpoint", stop(()): "system"}
        return {position: kind for position, kind in stops.items() if position > 0}

    def _expand(self, request: ModelRequest, prompt: list[int]) -> tuple[list[int], list[Span]]:
        if not self.vision:
            return prompt, []
        return self.vision.expand(prompt, images_in(request.messages))

    def _floor(self, length: int) -> int:
        return length - length % self.block
