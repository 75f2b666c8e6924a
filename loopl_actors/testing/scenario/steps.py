"""The steps of a scenario: the commands that it sends, and the failures that it causes.

Each command of `protocol.commands` is a step with the same fields. One needs a class here only if
YAML cannot write a field as it is, or if the field is called `at`, `on` or `after`.
"""

import re
from typing import Any, Literal

import msgspec
from ruamel.yaml.nodes import Node

from loopl_actors.protocol import commands
from loopl_actors.testing.scenario.client import Client
from loopl_actors.testing.scenario.script import HookScript, MessageScript, messages_of
from loopl_actors.testing.scenario.trace import Pattern
from loopl_actors.testing.scenario.yaml_reader import Part, Reader, line_of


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
        """The command that the step sends. A subclass converts the fields that need it."""
        return self._command(client)

    def _command(self, client: Client, **converted: Any) -> commands.Command:
        kind = getattr(commands, type(self).__name__)
        return client.command(kind, msgspec.structs.asdict(self) | converted)


class Decide(Step, frozen=True):
    """Without `call` or `approval_id`, it is about the oldest approval that no step decided."""

    SHORT = "allow"

    allow: bool
    reason: str = ""
    call: str | None = None
    approval_id: str | None = None

    def command(self, client: Client) -> commands.Command:
        return self._command(client, approval_id=self.approval_id or client.approval_id(self.call))


class Subscribe(Step, frozen=True):
    SHORT = "name"

    name: str = "subscriber"
    conversation: str | None = None
    deltas: bool = False
    states: bool = False

    def command(self, client: Client) -> commands.Command:
        return self._command(client, reply_to=client.subscriber(self.name))


class Unsubscribe(Step, frozen=True):
    SHORT = "name"

    name: str = "subscriber"

    def command(self, client: Client) -> commands.Command:
        return self._command(client, reply_to=client.subscriber(self.name))


class ReplaceMessages(Step, frozen=True):
    SHORT = "messages"

    messages: list[MessageScript]
    conversation: str = "default"

    def command(self, client: Client) -> commands.Command:
        return self._command(client, messages=messages_of(self.messages))


class AddHook(Step, frozen=True):
    hook: HookScript


class Crash(Step, frozen=True):
    """As `kill -9`: what is committed stays, and nobody is told anything."""


class Restart(Step, frozen=True):
    """A new supervisor on the same store. One that is running is shut down first."""


class Kill(Step, frozen=True):
    SHORT = "child"

    child: Literal["ModelActor", "StoreActor", "ToolPool", "HookBus"]


class Disk(Step, frozen=True):
    SHORT = "state"

    state: Literal["full", "free"]


def _step_for(command: type[commands.Command]) -> Any:
    """A step with the command's fields, except `reply_to`. The first is its `SHORT` key."""
    fields: list[Any] = []
    for field in msgspec.structs.fields(command):
        name, kind, default = field.name, field.type, field.default
        if name == "output":
            kind = dict[str, Any] | None
        elif name == "conversation" and field.required:
            default = "default"
        elif field.default_factory is not msgspec.NODEFAULT:
            kind, default = kind | None, None
        if name != "reply_to":
            fields.append((name, kind, default))
    short = {"SHORT": fields[0][0] if fields else None}
    return msgspec.defstruct(command.__name__, fields, bases=(Step,), namespace=short, kw_only=True)


_PUBLIC = [kind for kind in commands.Command.__subclasses__() if hasattr(commands, kind.__name__)]
_WRITTEN = {kind.__name__: kind for kind in Step.__subclasses__()}
_KINDS = {kind.__name__: _step_for(kind) for kind in _PUBLIC} | _WRITTEN
STEPS = {re.sub(r"\B([A-Z])", r"_\1", name).lower(): kind for name, kind in _KINDS.items()}
