"""What a run tells its `reply_to` and the subscribers, and its form as tagged JSON."""

from typing import Any, Union

import msgspec

from loopl_actors.protocol.events import *  # noqa: F403
from loopl_actors.protocol.events import Event as Event
from loopl_actors.tools.results import encode_other


def _kinds(base: type[Event]) -> list[type[Event]]:
    """The events that are sent. Those with subclasses, such as `Delta`, only group them."""
    subclasses = [each for each in base.__subclasses__() if each.__module__ == base.__module__]
    return [kind for each in subclasses for kind in _kinds(each)] or [base]


_ANY_EVENT: Any = Union[tuple(_kinds(Event))]  # noqa: UP007


def encode(event: Event) -> bytes:
    """One line of JSON, whose `type` is the event's name."""
    return msgspec.json.encode(event, enc_hook=encode_other)


def decode(line: bytes | str) -> Event:
    event: Event = msgspec.json.decode(line, type=_ANY_EVENT)
    return event
