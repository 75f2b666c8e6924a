"""Messages and their blocks, with the functions that clean and check their text."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import force_setattr

from loopl_actors.protocol.image import Image

# Far enough below the recursion limit that any thread can encode, decode and compare such data.
MAX_DEPTH = 200
_SQUARE, _NOT_STRUCTURE = bytes.maketrans(b"{}", b"[]"), bytes({*range(256)} - {*b'[]{}"'})
# Controls other than tab and newline, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# The note in a clipped text: how much is missing, and why or what to do about it.
LEFT_OUT = re.compile(r"\n\[(\d{1,15}) characters left out: ([^]\n]{1,300})]\n")


def new_id() -> str:
    """A random identifier that is safe in a path, a URL or a shell."""
    return os.urandom(12).hex()


def new_call_id() -> str:
    return f"call_{new_id()}"


def clean(text: str) -> str:
    """Text that can be stored and sent: each lone surrogate becomes U+FFFD."""
    if not isinstance(text, str):
        raise TypeError(f"expected text, not {type(text).__name__}")
    if text.isascii():
        return str.__str__(text)  # A subclass could not be stored.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def printable(text: str) -> str:
    r"""Text that a terminal shows and never obeys: ESC becomes `\u001b`, and CR is dropped.

    The escapes are JSON's, so encoded JSON keeps its meaning. Give rich the result as a `Text`,
    since it reads markup in a `str`.
    """
    return _UNSAFE.sub(lambda found: json.dumps(found[0])[1:-1], text.replace("\r", ""))


def quoted(value: object) -> str:
    """One line of JSON, so that text in a prompt cannot pose as another line or speaker."""
    return printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def clip(text: str, limit: int) -> str:
    """At most `limit` characters of a text: its head and tail, with a note of what is missing."""
    if len(text) <= limit:
        return text
    kept = max(limit - 64, 0) // 2
    head, middle, tail = text[:kept], text[kept : len(text) - kept], text[len(text) - kept :]
    missing = len(middle)
    if earlier := LEFT_OUT.search(middle):
        missing += int(earlier[1]) - len(earlier[0])
    return f"{head}\n[{missing} characters left out: too long to show]\n{tail}"


def nests_deeper(data: bytes, limit: int) -> bool:
    """Whether valid JSON has more than `limit` levels of arrays and objects."""
    if data.count(b"[") + data.count(b"{") <= limit:
        return False
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_SQUARE, _NOT_STRUCTURE)
    brackets = b"".join(marks.split(b'"')[::2])  # Those outside strings.
    for _ in range(limit):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def parse_arguments(text: str, max_depth: int = MAX_DEPTH) -> dict[str, Any]:
    """A call's arguments, from the model's text. Raises `ValueError`, in words for the model."""
    too_deep = ValueError(f"the arguments nest more than {max_depth} levels deep")
    try:
        arguments = msgspec.json.decode(text.strip() or "{}", type=dict[str, Any])
    except RecursionError:
        raise too_deep from None
    except msgspec.DecodeError as error:
        raise ValueError(f"the arguments are not a JSON object ({error})") from None
    if nests_deeper(text.encode(), max_depth):
        raise too_deep
    return arguments


class TextBlock(msgspec.Struct, frozen=True, tag="text", omit_defaults=True):
    """`cut_call` marks the note that stands for a call which the output limit cut off.

    `offered` marks what `recall` or `memory` found for a prompt, which no user has written.
    """

    text: str
    cut_call: bool = False
    offered: bool = False

    def __post_init__(self) -> None:
        force_setattr(self, "text", clean(self.text))


class ReasoningBlock(msgspec.Struct, frozen=True, tag="reasoning", omit_defaults=True):
    """A model's thinking. Some providers sign it, and want that `signature` sent back."""

    text: str
    signature: str = ""

    def __post_init__(self) -> None:
        force_setattr(self, "text", clean(self.text))


class ToolUse(msgspec.Struct, frozen=True, tag="tool_use"):
    """A call. `input` is the raw text when the model did not write a JSON object.

    `id` is the loop's own, and unique. `provider_id` is what the model named the call, and
    `signature` is whatever else its provider attached: both are kept only to be sent back.
    """

    name: str
    input: dict[str, Any] | str = {}
    id: str = msgspec.field(default_factory=new_call_id)
    provider_id: str = ""
    signature: str = ""

    @property
    def arguments(self) -> dict[str, Any]:
        """`input` as a mapping in any case. Text that holds none is under `invalid_json`."""
        if not isinstance(self.input, str):
            return self.input
        try:
            return parse_arguments(self.input)
        except ValueError:
            return {"invalid_json": self.input}


class ToolResult(msgspec.Struct, frozen=True, tag="tool_result"):
    tool_use_id: str
    content: str
    status: Literal["success", "error"] = "success"
    images: Sequence[Image] = ()

    def __post_init__(self) -> None:
        force_setattr(self, "content", clean(self.content))
        force_setattr(self, "images", tuple(self.images))

    @property
    def marked(self) -> str:
        """The content, for a model whose prompt has no place for the status."""
        unmarked = self.status == "error" and not self.content.lower().startswith("error")
        return f"Error: {self.content}" if unmarked else self.content


Block = TextBlock | ReasoningBlock | ToolUse | ToolResult | Image


class Message(msgspec.Struct, frozen=True):
    """One turn. The results of a reply's calls form the next user message, in the same order.

    `content` is kept as a tuple; a string stands for one `TextBlock`.
    """

    role: Literal["user", "assistant"]
    content: Sequence[Block]

    def __post_init__(self) -> None:
        given: Any = self.content
        blocks = (TextBlock(given),) if isinstance(given, str) else tuple(given)
        force_setattr(self, "content", blocks)

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, TextBlock))

    @property
    def is_offer(self) -> bool:
        return any(isinstance(block, TextBlock) and block.offered for block in self.content)

    @property
    def is_prompt(self) -> bool:
        """Whether it has a user's words."""
        return self.role == "user" and bool(self.text) and not self.is_offer

    @property
    def tool_uses(self) -> tuple[ToolUse, ...]:
        return tuple(block for block in self.content if isinstance(block, ToolUse))

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        return tuple(block for block in self.content if isinstance(block, ToolResult))

    @property
    def images(self) -> tuple[Image, ...]:
        """Its own and those of its results."""
        found: tuple[Image, ...] = ()
        for block in self.content:
            if isinstance(block, ToolResult):
                found += tuple(block.images)
            elif isinstance(block, Image):
                found += (block,)
        return found


class StoredMessage(Message, frozen=True, eq=False):
    """A message of a history, which equals any `Message` of the same role and content.

    `time` is when it was stored, in seconds since the epoch, unless that was before format 3.
    """

    time: float | None = None

    def __eq__(self, other: object) -> bool:
        own = self.role, self.content
        return isinstance(other, Message) and own == (other.role, other.content)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(Message(self.role, self.content))


class ToolSpec(msgspec.Struct, frozen=True):
    """A tool as the model sees it."""

    name: str
    description: str
    input_schema: dict[str, Any]

    def __hash__(self) -> int:
        return hash(self.name)  # The schema cannot be hashed.


def checked(value: Any, kind: Any, name: str) -> Any:
    """A deep copy of a value from user code, as the store would give it back.

    Raises `ValueError` unless it is of this `kind`. Structs do not check their fields' types.
    """
    try:
        data = msgspec.json.encode(value)
        if nests_deeper(data, MAX_DEPTH):
            raise RecursionError
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise ValueError(f"{name} nests more than {MAX_DEPTH} levels deep; flatten it") from None
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise ValueError(f"{name} is not valid: {error}") from None


def history_fault(messages: Sequence[Message]) -> str | None:
    """Why a model would refuse these messages, if it would."""
    asked: list[str] = []
    for index, message in enumerate(messages):
        answered = [result.tool_use_id for result in message.tool_results]
        if answered != asked:
            return (
                f"message {index} has results for {answered}, but the message before it made "
                f"the calls {asked}; keep or drop a call and its result together"
            )
        asked = [use.id for use in message.tool_uses]
        if asked if message.role == "user" else answered:
            return f"message {index} has the wrong role: the assistant calls, the user has results"
        if message.role == "assistant" and message.images:
            return f"message {index} is the assistant's, and only the user's can hold an image"
    if asked:
        return f"the calls {asked} of the last message have no results; add them or drop it"
    return None
