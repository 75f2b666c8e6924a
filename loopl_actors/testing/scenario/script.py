"""The `model`, `tools` and `hooks` sections of a scenario file. Times are in seconds."""

import builtins
from collections.abc import Iterable
from typing import Any, Literal, Self

import msgspec
from ruamel.yaml.nodes import Node

from loopl_actors.protocol import errors
from loopl_actors.protocol.config import Budget
from loopl_actors.protocol.content import Message, TextBlock, ToolResult, ToolSpec, ToolUse
from loopl_actors.protocol.hooks import HookEvent
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.stream import StopReason, Usage
from loopl_actors.protocol.tool import Deferred
from loopl_actors.testing.scenario.images import sizes_of
from loopl_actors.testing.scenario.yaml_reader import AsTyped, Part, Reader

ANY_ARGUMENTS = {"type": "object"}
HOOK_EVENTS = {kind.__name__: kind for kind in HookEvent.__subclasses__()}
ERRORS: dict[str, type[BaseException]] = {
    name: kind
    for name, kind in (vars(builtins) | vars(errors)).items()
    if isinstance(kind, type) and issubclass(kind, BaseException)
    # These cannot be made from a message alone.
    if not issubclass(kind, BaseExceptionGroup) and UnicodeError not in kind.__bases__
}


class Raise(Part, frozen=True):
    """`ValueError`, or `ValueError: its message`."""

    error: str
    message: str | None

    @classmethod
    def read(cls, reader: Reader, node: Node) -> Self:
        name, message = reader.named(node, "raise")
        return cls(reader.choose(name, ERRORS, "error"), reader.read(message, str | None, "raise"))

    def build(self, retry_after: float | None = None) -> BaseException:
        error = ERRORS[self.error](*() if self.message is None else [self.message])
        if isinstance(error, errors.ModelThrottledError):
            error.retry_after = retry_after
        return error


class Call(Part, frozen=True):
    """`now`, or `add: {a: 1}`. Arguments that are text reach the loop as the model's raw text."""

    name: str
    input: str | dict[str, Any]

    @classmethod
    def read(cls, reader: Reader, node: Node) -> Self:
        name, arguments = reader.named(node, "a call")
        given = reader.read(arguments, str | dict[str, Any] | None, "the arguments")
        return cls(reader.read(name, str, "a call"), {} if given is None else given)


class Turn(Part, frozen=True):
    """One model call. Its fields take effect in the order that they are listed here."""

    SHORT = "say"

    conversation: str | None = None
    fallback: list[str] = []
    loading: float | None = None
    prefill: float = 0
    think: list[str] = []
    say: list[str] = []
    call: list[Call] = []
    takes: float = 0
    raises: Raise | None = msgspec.field(default=None, name="raise")
    retry_after: float | None = None
    stop_reason: StopReason | None = None
    usage: Usage | None = None
    times: int = 1


class Report(Part, frozen=True):
    """The arguments of one `ToolContext.progress`."""

    SHORT = "message"

    message: str = ""
    fraction: float | None = None


class Outcome(Part, frozen=True):
    """What a tool does: on every call or, with an `input`, on one that has these arguments."""

    SHORT = "returns"

    input: dict[str, Any] | None = None
    progress: list[Report] = []
    state: dict[str, Any] | None = None
    unset: list[str] = []
    takes: float = 0
    returns: AsTyped = ""
    images: list[Image] = []
    defer: float | None = None
    error: str | None = None
    refused: bool = False
    raises: Raise | None = msgspec.field(default=None, name="raise")

    def __post_init__(self) -> None:
        others = sum(each is not None for each in (self.error, self.raises, self.defer))
        if (self.returns != "") + others > 1:
            raise ValueError("a call has one outcome: give one of returns, error, raise and defer")
        if self.refused and None in (self.input, self.error):
            raise ValueError("refused is for an entry of calls; give it an input and an error")
        if self.defer is not None:
            Deferred(self.defer)


class ModelScript(Part, frozen=True):
    """What a model can take. Named models play the same turns as the default one."""

    context_length: int = 8192
    vision: bool = True

    def __post_init__(self) -> None:
        if not self.context_length:
            raise ValueError("context_length must be above 0")


class AgentScript(Part, frozen=True):
    model: str | None = None
    system_prompt: str = ""
    tools: dict[str, "ToolScript"] = {}
    budget: Budget | None = None


class ToolScript(Outcome, frozen=True):
    """A call uses up the first of `calls` that matches it, or else has the tool's own outcome."""

    real: bool | None = None
    calls: list[Outcome] = []
    description: str = ""
    schema: dict[str, Any] = msgspec.field(default_factory=ANY_ARGUMENTS.copy)
    is_async: bool = msgspec.field(default=False, name="async")
    timeout: float | None = None
    exclusive: bool = False
    idempotent: bool = False
    always_shown: bool = False
    needs_approval: bool | list[dict[str, Any]] = False
    agent: AgentScript | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input is not None:
            raise ValueError("input picks one call of a tool; put it in an entry of calls")
        general = {"line", "real", "description", "timeout", "needs_approval", "agent"}
        others = set(self.__struct_fields__) - general
        if self.agent and any(getattr(self, key) != getattr(ToolScript(), key) for key in others):
            raise ValueError("an agent takes only description, timeout and needs_approval")


class MessageScript(Part, frozen=True):
    """One message. `results` answer the calls of the message before it.

    `images` go with the last result, or else with the text.
    """

    user: str | None = None
    assistant: str | None = None
    call: list[Call] = []
    results: list[str] = []
    images: list[Image] = []

    def __post_init__(self) -> None:
        is_user = self.user is not None or bool(self.results or self.images)
        if is_user == (self.assistant is not None or bool(self.call)):
            raise ValueError("a message has `user` or `results`, or else `assistant` or `call`")


def messages_of(script: list[MessageScript]) -> list[Message]:
    messages = []
    for index, said in enumerate(script):
        text = said.user if said.assistant is None else said.assistant
        blocks: list[Any] = [ToolResult(f"m{index - 1}-{n}", r) for n, r in enumerate(said.results)]
        if blocks:
            blocks[-1] = msgspec.structs.replace(blocks[-1], images=said.images)
        blocks = blocks or [*said.images]
        blocks += [] if text is None else [TextBlock(text)]
        blocks += [ToolUse(c.name, c.input, f"m{index}-{n}") for n, c in enumerate(said.call)]
        is_reply = said.assistant is not None or said.call
        messages.append(Message("assistant" if is_reply else "user", blocks))
    return messages


def script_of(message: Message) -> dict[str, Any]:
    """A message as the keys of a `MessageScript`."""
    fields: dict[str, Any] = {
        message.role: message.text,
        "call": [{use.name: use.input} for use in message.tool_uses],
        "results": [result.content for result in message.tool_results],
        "images": sizes_of(message.images),
    }
    return {key: value for key, value in fields.items() if value} or {message.role: ""}


class OfferedTool(Part, frozen=True):
    """A tool as the model sees it."""

    description: str = ""
    schema: dict[str, Any] = msgspec.field(default_factory=ANY_ARGUMENTS.copy)


def specs_of(specs: Iterable[ToolSpec]) -> dict[str, dict[str, Any]]:
    """By name, as the keys of a `OfferedTool`."""
    return {s.name: {"description": s.description, "schema": s.input_schema} for s in specs}


class Changes(Part, frozen=True):
    """What a hook assigns. A key that is left out leaves its field as it is."""

    messages: list[MessageScript] | None = None
    system_prompt: str | None = None
    tools: list[str] | dict[str, OfferedTool] | None = None
    stop_response: MessageScript | None = None
    tool_use: Call | None = None
    selected_tool: str | None = None
    result: str | None = None
    status: Literal["success", "error"] | None = None
    cancel: Any = None
    cancel_tool: Any = None
    end_turn: Any = None
    needs_approval: bool | None = None
    retry: bool | None = None

    def __post_init__(self) -> None:
        for name in ("cancel", "cancel_tool", "end_turn"):
            if not isinstance(getattr(self, name), bool | str | None):
                raise ValueError(f"{name} must be true, false or text")

    @property
    def given(self) -> dict[str, Any]:
        values = msgspec.structs.asdict(self)
        return {key: value for key, value in values.items() if value is not None and key != "line"}


class HookScript(Part, frozen=True):
    """It acts on events that match `conversation`, `tool` and `nth`. Others are only traced."""

    SHORT = "on"

    on: list[Literal[("all", *HOOK_EVENTS)]]  # type: ignore[valid-type]
    name: str = "hook"
    real: bool | None = None
    conversation: str | None = None
    tool: str | None = None
    nth: list[int] = []
    takes: float = 0
    changes: Changes = msgspec.field(default=Changes(), name="set")
    raises: Raise | None = msgspec.field(default=None, name="raise")

    def __post_init__(self) -> None:
        if not self.on:
            raise ValueError("a hook needs an event, as in `on: BeforeToolCallEvent`")
        for event in self.events:
            for key in self.changes.given:
                if {"status": "result"}.get(key, key) not in event.WRITABLE:
                    may = ", ".join(event.WRITABLE) or "nothing"
                    raise ValueError(f"a hook of {event.__name__} may set {may}, not {key!r}")

    @property
    def events(self) -> list[type[HookEvent]]:
        return [HOOK_EVENTS[name] for name in (HOOK_EVENTS if "all" in self.on else self.on)]
