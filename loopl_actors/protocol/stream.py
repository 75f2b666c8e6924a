"""The six events that a model streams, and what it says of loading and of falling back.

A reply is `MessageStart`, then for each block a `ContentBlockStart`, its deltas and a
`ContentBlockStop`, then `MessageStop` and `Metadata`. Blocks do not interleave.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec

StopReason = Literal[
    "end_turn", "stop_sequence", "tool_use", "max_tokens", "content_filtered", "cancelled"
]


class Usage(msgspec.Struct, frozen=True):
    """Tokens that one model has used. `input_tokens` includes the `cached_tokens`.

    If a model leaves `model` empty, the loop fills in that model's `name`, if it has one.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    model: str = ""


class MessageStart(msgspec.Struct, frozen=True, tag=True):
    role: Literal["assistant"] = "assistant"


class ContentBlockStart(msgspec.Struct, frozen=True, tag=True):
    """Opens a block. A call has a `name`.

    The loop gives each call a `tool_use_id` of its own, and moves the model's to `provider_id`.
    """

    kind: Literal["text", "reasoning", "tool_use"] = "text"
    name: str = ""
    tool_use_id: str = ""
    provider_id: str = ""


class ContentBlockDelta(msgspec.Struct, frozen=True, tag=True):
    """More of the open block. The deltas of a call join to its arguments, as JSON."""

    delta: str


class ContentBlockStop(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    """Closes the open block. A `signature` is kept with reasoning or a call, to be sent back."""

    signature: str = ""


class MessageStop(msgspec.Struct, frozen=True, tag=True):
    stop_reason: StopReason = "end_turn"


class Metadata(msgspec.Struct, frozen=True, tag=True):
    """What the call cost. Without `latency_s`, the loop times the call itself."""

    usage: Usage | None = None
    latency_s: float | None = None


class Loading(msgspec.Struct, frozen=True, tag=True):
    """Sent by a model that is not ready, or is slow to `read` a prompt. `fraction` is from 0 to 1.

    In the `load` stage, `device` names the processor or GPU that the model will run on. A
    `warning` is something about this model that its user should know, and is given once a load.
    """

    stage: Literal["download", "import", "load", "read"]
    name: str
    fraction: float | None = None
    device: str | None = None
    warning: str | None = None


class Fallback(msgspec.Struct, frozen=True, tag=True):
    """What was streamed so far is void, and the reply starts over from the model of this `name`."""

    name: str
    cause: str = ""


StreamEvent = (
    MessageStart | ContentBlockStart | ContentBlockDelta | ContentBlockStop | MessageStop | Metadata
)

ModelEvent = StreamEvent | Loading | Fallback


class BlockWriter:
    """Turns pieces of a reply into events, starting and stopping each block at the right time.

    The caller names blocks by keys of its choice, and `signature` gives a block's as it closes.
    """

    def __init__(self, signature: Callable[[Any], str] = lambda key: "") -> None:
        self.open: object = None
        self._signature = signature

    def enter(self, key: object, start: ContentBlockStart) -> Iterator[StreamEvent]:
        """The events that make `key` the open block: none, if it already is."""
        if key != self.open:
            yield from self.close()
            self.open = key
            yield start

    def close(self) -> Iterator[StreamEvent]:
        if self.open is not None:
            yield ContentBlockStop(self._signature(self.open))
            self.open = None
