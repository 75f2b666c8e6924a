"""What a run tells its `reply_to` and the subscribers, and its form as tagged JSON."""

import typing

import msgspec

from loopl_actors.protocol.events import (
    Accepted,
    ApprovalNeeded,
    ContextPressure,
    ContextReduced,
    CycleStarted,
    Delta,
    Discarded,
    Event,
    Finished,
    ForceStop,
    LoopWarning,
    MessageAdded,
    ModelFallback,
    ModelLoading,
    ModelResponded,
    Reasoning,
    RunRef,
    StateChanged,
    Terminal,
    Text,
    Throttle,
    ToolFinished,
    ToolProgress,
    ToolStarted,
    ToolUseStream,
)
from loopl_actors.tools.results import encode_other

__all__ = [
    "Accepted",
    "AnyEvent",
    "ApprovalNeeded",
    "ContextPressure",
    "ContextReduced",
    "CycleStarted",
    "Delta",
    "Discarded",
    "Event",
    "Finished",
    "ForceStop",
    "LoopWarning",
    "MessageAdded",
    "ModelFallback",
    "ModelLoading",
    "ModelResponded",
    "Reasoning",
    "RunRef",
    "StateChanged",
    "Terminal",
    "Text",
    "Throttle",
    "ToolFinished",
    "ToolProgress",
    "ToolStarted",
    "ToolUseStream",
    "decode",
    "encode",
]

AnyEvent: typing.TypeAlias = (
    Accepted
    | CycleStarted
    | Text
    | Reasoning
    | ToolUseStream
    | Discarded
    | ModelFallback
    | ModelLoading
    | ModelResponded
    | MessageAdded
    | ToolStarted
    | ToolProgress
    | ToolFinished
    | ApprovalNeeded
    | Throttle
    | ContextPressure
    | ContextReduced
    | LoopWarning
    | StateChanged
    | Finished
    | ForceStop
)


def encode(event: Event) -> bytes:
    """One line of JSON, whose `type` is the event's name."""
    return msgspec.json.encode(event, enc_hook=encode_other)


def decode(line: bytes | str) -> Event:
    event: Event = msgspec.json.decode(line, type=AnyEvent)
    return event
