"""The steps of a scenario: the commands that it sends, and the failures that it causes.

Each command of `protocol.commands` is a step with the same fields, except `reply_to`. It needs a
class of its name here only for the fields that a file writes differently.
"""

import re
from datetime import datetime
from typing import Any, Literal

import msgspec
from ruamel.yaml.nodes import Node

from loopl_actors.protocol import commands
from loopl_actors.protocol.content import ToolResult
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.times import seconds
from loopl_actors.testing.scenario.client import Client
from loopl_actors.testing.scenario.script import HookScript, MessageScript, ToolScript, messages_of
from loopl_actors.testing.scenario.trace import Pattern
from loopl_actors.testing.scenario.yaml_reader import AsTyped, Part, Reader, line_of
from loopl_actors.tools.results import to_text


class Step(Part, frozen=True, kw_only=True):
    """Steps run in order. Without `at`, `on` or `after`, one runs as soon as the agent is idle."""

    at: float | None = None
    on: Pattern | None = None
    after: float | None = None

    def __post_init__(self) -> None:
        if self.at is not None and (self.on or self.after is not None):
            raise ValueError("a step comes `at` a time, or else `on` an entry or `after` a wait")

    @classmethod
    def read(cls, reader: Reader, node: Node) -> "Step":
        key, value = reader.named(node, "a step")
        name = reader.choose(key, STEPS, "step")
        step: Step = reader.struct(value, STEPS[name], name)
        return msgspec.structs.replace(step, line=line_of(node))

    def command(self, client: Client) -> commands.Command:
        kind = getattr(commands, type(self).__name__)
        return client.command(kind, msgspec.structs.asdict(self) | self.converted(client))

    def converted(self, client: Client) -> dict[str, Any]:
        """The fields of the command that are not simply the step's own."""
        return {}


class Prompt(Step, frozen=True):
    output: dict[str, Any] | None = None


class Moment(float):
    """Seconds since the epoch, which a file may write as a date and time with its zone."""

    @classmethod
    def read(cls, reader: Reader, node: Node) -> float:
        given = reader.read(node, Any, "a time")
        try:
            return seconds(datetime.fromisoformat(given) if isinstance(given, str) else given, "it")
        except (ValueError, TypeError):
            reader.fail(node, f"{given!r:.60} is no time; write one as 2030-01-31T07:00:00+01:00")


class Schedule(Step, frozen=True):
    """A step has an `at` of its own, so the command's is `once` here. The default zone is UTC."""

    once: Moment | None = None
    every: float | None = None
    cron: str | None = None
    timezone: str | None = None
    output: dict[str, Any] | None = None

    def converted(self, client: Client) -> dict[str, Any]:
        return {"at": self.once, "timezone": self.timezone or ("UTC" if self.cron else None)}


class GetRuns(Step, frozen=True):
    since: Moment | None = None
    until: Moment | None = None


class Decide(Step, frozen=True):
    """Without `call` or `approval_id`, it is about the oldest approval that no step decided."""

    SHORT = "allow"

    call: str | None = None
    approval_id: str | None = None

    def converted(self, client: Client) -> dict[str, Any]:
        return {"approval_id": self.approval_id or client.approval_id(self.call)}


class Deliver(Step, frozen=True):
    """Without `call`, it is for the oldest deferred call that no step has delivered to."""

    SHORT = "result"

    result: AsTyped = ""
    images: list[Image] = []
    call: str | None = None
    tool_use_id: str | None = None

    def converted(self, client: Client) -> dict[str, Any]:
        call = client.deferred_call(self.tool_use_id or self.call)
        result = ToolResult(call, to_text(self.result), images=self.images)
        return {"tool_use_id": call, "result": result}


class Subscribe(Step, frozen=True):
    SHORT = "name"

    name: str = "subscriber"

    def converted(self, client: Client) -> dict[str, Any]:
        return {"reply_to": client.subscriber(self.name)}


class ReplaceMessages(Step, frozen=True):
    SHORT = "messages"

    messages: list[MessageScript]

    def converted(self, client: Client) -> dict[str, Any]:
        return {"messages": messages_of(self.messages)}


class AddHook(Step, frozen=True):
    hook: HookScript


class AddTool(Step, frozen=True):
    SHORT = "name"

    name: str
    tool: ToolScript = ToolScript()


class Crash(Step, frozen=True):
    """Ends the supervisor as `kill -9` would: commits stay, and no event is sent."""


class Restart(Step, frozen=True):
    """A new supervisor on the same store. One that is running is shut down first."""


class Kill(Step, frozen=True):
    SHORT = "child"

    child: Literal["ModelActor", "StoreActor", "ToolPool", "HookBus"]


class SetClock(Step, frozen=True):
    """Changes the date and time of day, while no time passes for the steps and the trace."""

    SHORT = "time"

    time: Moment


class Disk(Step, frozen=True):
    SHORT = "state"

    state: Literal["full", "free"]


def _step_for(command: type[commands.Command], base: type[Step]) -> Any:
    """`base` with the command's other fields. The first of those is its default `SHORT` key."""
    fields: list[Any] = []
    for field in msgspec.structs.fields(command):
        name, kind, default = field.name, field.type, field.default
        if name == "conversation" and field.required:
            default = "default"
        elif field.default_factory is not msgspec.NODEFAULT:
            kind, default = kind | None, None
        if name not in ("reply_to", *base.__struct_fields__):
            fields.append((name, kind, default))
    short = {"SHORT": base.SHORT or (fields[0][0] if fields else None)}
    return msgspec.defstruct(command.__name__, fields, bases=(base,), namespace=short, kw_only=True)


def _steps() -> dict[str, type[Step]]:
    kinds = {kind.__name__: kind for kind in Step.__subclasses__()} | {"Unsubscribe": Subscribe}
    for command in commands.Command.__subclasses__():
        if hasattr(commands, name := command.__name__):
            kinds[name] = _step_for(command, kinds.get(name, Step))
    return {re.sub(r"\B([A-Z])", r"_\1", name).lower(): kind for name, kind in kinds.items()}


STEPS = _steps()
