"""What the loop asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

import msgspec

from loopl_actors.protocol.content import Message, ToolSpec
from loopl_actors.protocol.stream import ModelEvent

MAX_REPLY_CHARS = 4_000_000
# The name of the model that an agent is started with, beside its named `models`.
DEFAULT_MODEL = "default"

Priority = Literal["interactive", "background"]
"""Interactive work goes first. Background work is slowed for it, but never stopped."""


class ModelRequest(msgspec.Struct, frozen=True):
    """Everything that one reply depends on.

    With `output_schema`, a reply that calls no tool must be JSON of that schema. `store` is the
    absolute path of the conversation's store file; without one, a model must keep nothing of the
    conversation on disk. A reply is cut at `max_reply_chars`, so a model that holds part of one
    back need not read past that. With `needs_vision`, the prompt is about an image, so no note can
    stand in for it.

    `found` is set when the tools were chosen from many. It names, by the index of a message, those
    of `tools` that came with that message. A model may ignore it, or show them there to keep its
    cached prefix, as `found_tools.inlined` does.
    """

    conversation: str
    messages: tuple[Message, ...]
    system_prompt: str = ""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    store: str | None = None
    max_reply_chars: int = MAX_REPLY_CHARS
    priority: Priority = "interactive"
    needs_vision: bool = False
    found: dict[int, tuple[str, ...]] | None = None


class Model(ABC):
    """Turns a request into stream events. Only `stream` has to be written.

    Its requests hold images only if it has `vision`.
    """

    context_length: int = 8192
    vision: bool = False

    @abstractmethod
    def stream(self, request: ModelRequest) -> Iterator[ModelEvent] | AsyncIterator[ModelEvent]:
        """Generate one reply; several calls may be under way at once.

        A generator runs on a pool thread, and is cancelled by being closed at its next `yield`.
        An async generator runs on an event loop that models share, and its task is cancelled.
        Raise `ModelThrottledError` to be retried, or `ContextWindowOverflowError` for a shorter
        window.
        """

    def open(self) -> None:  # noqa: B027
        """A supervisor starts to use this model. Several may, and each calls `close` once."""

    def prepare(self, request: ModelRequest) -> None:  # noqa: B027
        """A hint that a later request will start like this one.

        With no messages, it holds an agent's own system prompt and tools, and nothing that came
        from a prompt or a hook.
        """

    def forget(self, conversation: str, store: str | None) -> None:  # noqa: B027
        """Erase whatever is kept of a conversation, and return when it is gone."""

    def close(self) -> None:  # noqa: B027
        """A supervisor is done with this model. After the last one, release everything."""
