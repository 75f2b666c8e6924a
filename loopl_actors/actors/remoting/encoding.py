"""The JSON in a letter. A message is taken apart and put together by its class's annotations."""

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar, get_type_hints

import msgspec
from msgspec.structs import replace

from loopl_actors.actors.messages import Envelope, Leave, StartOrAttach
from loopl_actors.actors.repeats import Receipt, RepeatableStop
from loopl_actors.protocol import answers, commands, errors, events
from loopl_actors.protocol.content import StoredMessage, ToolResult
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.output import json_in
from loopl_actors.storage.channel import MAX_LETTER_BYTES

Kind = TypeVar("Kind", bound=type)


class Packed(msgspec.Struct, array_like=True):
    """A command, an answer or an event: its class's name, and the JSON of each field."""

    kind: str
    fields: dict[str, msgspec.Raw]


class PackedError(msgspec.Struct, array_like=True):
    kind: str
    message: str
    conversations: tuple[str, ...]


class Request(msgspec.Struct, tag=True):
    """A command. `id` stands for its recipient, if it has one, who may want only the last reply."""

    id: int
    command: Packed
    has_recipient: bool = True
    follows_events: bool = False
    receipt: Receipt | None = None


class Reply(msgspec.Struct, tag=True):
    """A message for a request's recipient. `error` is a refusal's, or the cause of a failure.

    With no message and no error, it says that the request has been taken.
    """

    id: int
    message: Packed | None
    last: bool
    error: PackedError | None = None


def _classes(module: ModuleType, base: type) -> dict[str, type[Any]]:
    found = (each for each in vars(module).values() if isinstance(each, type))
    return {each.__name__: each for each in found if issubclass(each, base)}


# What changes one process's code or ends it, and so must be sent in that process.
STAYS_LOCAL = (commands.AddHook, commands.AddTool, commands.RemoveTool, commands.Shutdown)
KINDS: dict[str, type] = (
    {k: v for k, v in _classes(commands, commands.Command).items() if v not in STAYS_LOCAL}
    | _classes(answers, msgspec.Struct)
    | _classes(events, events.Event)
    | {each.__name__: each for each in (StartOrAttach, Envelope, Leave, RepeatableStop, Image)}
)
# The fields that do not cross, and are filled in by the process that reads the message.
LOCAL_FIELDS = ("reply_to", "listener", "scope")
# The fields that cross as another type than they are declared with or, with None, not at all.
# One that is named `command` otherwise holds a command that is packed in its turn.
RETYPED: dict[type, dict[str, Any]] = {
    StartOrAttach: {"output": None},
    commands.Deliver: {"result": ToolResult},
    commands.ForgetNotes: {"scope": str},
    commands.Schedule: {"timezone": str | None},
    answers.Done: {"command": None},
    answers.Refused: {"command": None, "error": None},
}
_ERRORS = _classes(errors, errors.LooplError)


def crosses(kind: Kind) -> Kind:
    """Let one more class of commands or answers cross. One with a `command` field wraps that."""
    KINDS[kind.__name__] = kind
    return kind


@functools.cache
def _types(kind: type) -> dict[str, Any]:
    usual = dict.fromkeys(LOCAL_FIELDS) | {"command": Packed} | RETYPED.get(kind, {})
    return {name: usual.get(name, hint) for name, hint in get_type_hints(kind).items()}


@functools.cache
def _decoder(hint: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(hint)


def pack(message: Any) -> Packed:
    kind: type = type(message)
    if KINDS.get(kind.__name__) is not kind:
        raise errors.RefusedError(f"{kind.__name__} cannot be sent to another process")
    values = {name: getattr(message, name) for name, hint in _types(kind).items() if hint}
    if "command" in values:
        values["command"] = pack(values["command"])
    if isinstance(message, events.Terminal) and message.result.output is not None:
        # As in the store, an output is what the text says. Its type is the reader's affair.
        output = msgspec.json.decode(json_in(message.result.text))
        values["result"] = replace(message.result, output=output)
    fields = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in values.items()}
    return Packed(kind.__name__, fields)


def unpack(packed: Packed, local: Mapping[str, Any]) -> Any:
    """`local` has the values of the fields that do not cross. Raises `RefusedError`."""
    try:
        kind = KINDS[packed.kind]
        types, values = _types(kind), {}
        if kind is answers.Messages and getattr(local["command"], "history", False):
            types = types | {"messages": tuple[StoredMessage, ...]}
        for name, hint in types.items():
            if hint is None:
                values[name] = local.get(name)
            elif name in packed.fields:
                value = _decoder(hint).decode(packed.fields[name])
                values[name] = unpack(value, local) if hint is Packed else value
        return kind(**values)
    except (LookupError, TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise errors.RefusedError(
            f"{packed.kind} could not be read ({errors.describe(error)}); "
            "use the same release of loopl-actors in both processes"
        ) from None


def pack_error(error: BaseException | None) -> PackedError | None:
    """An error crosses as the nearest of our own classes, and any other does not."""
    ours = (each.__name__ for each in type(error).__mro__ if _ERRORS.get(each.__name__) is each)
    if error is None or (kind := next(ours, None)) is None:
        return None
    names = error.conversations if isinstance(error, errors.BusyError) else ()
    return PackedError(kind, errors.describe(error), names)


def unpack_error(packed: PackedError) -> errors.LooplError:
    error: errors.LooplError = _ERRORS.get(packed.kind, errors.LooplError)(packed.message)
    if isinstance(error, errors.BusyError):
        error.conversations = packed.conversations
    return error


def encode(letter: Request | Reply) -> bytes:
    if len(body := msgspec.json.encode(letter)) > MAX_LETTER_BYTES:
        raise errors.RefusedError(
            f"a message of over {MAX_LETTER_BYTES >> 20} MiB cannot cross between processes; "
            "send or ask for less at once"
        )
    return body


def decode(body: bytes) -> Request | Reply:
    letter: Request | Reply = _decoder(Request | Reply).decode(body)
    return letter
