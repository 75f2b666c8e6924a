"""What a scenario does to its supervisor, and when."""

from typing import Any, Literal

import msgspec
from ruamel.yaml.nodes import Node

from loopl_actors.protocol import commands
from loopl_actors.protocol.config import Budget
from loopl_actors.testing.scenario.script import HookScript, MessageScript
from loopl_actors.testing.scenario.trace import Pattern
from loopl_actors.testing.scenario.yaml_reader import Part, Reader, line_of


class Step(Part, frozen=True, kw_only=True):
    """Steps come in order. With no trigger, one comes once all else is waiting for the clock."""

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


class Prompt(Step, frozen=True):
    SHORT = "text"

    text: str | None = None
    conversation: str = "default"
    run_id: str | None = None
    if_busy: commands.IfBusy = "queue"
    budget: Budget | None = None
    output: dict[str, Any] | None = None
    system_prompt: str | None = None
    tools: list[str] | None = None
    context: Any = None


class Stop(Step, frozen=True):
    SHORT = "conversation"

    conversation: str = "default"
    run_id: str | None = None


class Decide(Step, frozen=True):
    """Without `call` or `approval_id`, it is about the oldest approval that no step decided."""

    SHORT = "allow"

    allow: bool
    reason: str = ""
    call: str | None = None
    approval_id: str | None = None


class Resume(Step, frozen=True):
    SHORT = "conversation"

    conversation: str | None = None


class Shutdown(Step, frozen=True):
    SHORT = "drain"

    drain: float = 0


class Subscribe(Step, frozen=True):
    SHORT = "name"

    name: str = "subscriber"
    conversation: str | None = None
    deltas: bool = False
    states: bool = False


class Unsubscribe(Step, frozen=True):
    SHORT = "name"

    name: str = "subscriber"


class AddHook(Step, frozen=True):
    hook: HookScript


class GetMessages(Step, frozen=True):
    SHORT = "conversation"

    conversation: str = "default"
    history: bool = False


class ReplaceMessages(Step, frozen=True):
    SHORT = "messages"

    messages: list[MessageScript]
    conversation: str = "default"


class GetRuns(Step, frozen=True):
    SHORT = "conversation"

    conversation: str | None = None
    run_id: str | None = None
    limit: int | None = None


class GetApprovals(Step, frozen=True):
    pass


class ListConversations(Step, frozen=True):
    SHORT = "idle_for"

    idle_for: float = 0


class Forget(Step, frozen=True):
    SHORT = "conversation"

    conversation: str = "default"


class GetStatus(Step, frozen=True):
    pass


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


def _key(name: str) -> str:
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name)[1:]


STEPS = {_key(kind.__name__): kind for kind in Step.__subclasses__()}
