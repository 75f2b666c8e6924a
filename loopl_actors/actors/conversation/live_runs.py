"""A prompt that is owed its terminal event: who listens to it, and what of it cannot be stored."""

import contextvars
from dataclasses import dataclass, field

from loopl_actors.actors.hook_bus import HookTimes
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import Recipient
from loopl_actors.protocol.records import RunSpec
from loopl_actors.runtime.subscribers import deliver
from loopl_actors.tools.arguments.type_adapter import TypeAdapter


@dataclass
class Route:
    """A suspended prompt that another sender has woken has no `scope` of its own."""

    spec: RunSpec
    scope: contextvars.Context | None = None
    shape: TypeAdapter | None = None
    listeners: list[Recipient] = field(default_factory=list)
    accepted: bool = False
    # The listener whose prompt started the run, and the ids of those that have left.
    starter: Recipient | None = None
    gone: set[int] = field(default_factory=set)
    # The approvals that the run and its sub-agents wait for, by call.
    asking: dict[str, events.ApprovalNeeded] = field(default_factory=dict)
    hook_times: HookTimes = field(default_factory=HookTimes)
    # For each call of the batch, the context variables as its Before hooks left them.
    call_scopes: dict[str, contextvars.Context] = field(default_factory=dict)

    def note(self, event: events.Event) -> None:
        """Keep what a listener that comes later has to know."""
        if isinstance(event, events.Accepted):
            self.accepted = True
        elif isinstance(event, events.ApprovalNeeded):
            self.asking[event.tool_use.id] = event
        elif self.asking and isinstance(event, events.ToolStarted | events.ToolFinished):
            self.asking.pop(event.tool_use.id, None)

    def attach(self, listener: Recipient, conversation: str) -> None:
        is_new = not any(each is listener for each in self.listeners)
        self.listeners.append(listener)
        if self.accepted:
            deliver(listener, events.Accepted(conversation=conversation, run_id=self.spec.run_id))
        for approval in self.asking.values() if is_new else ():
            deliver(listener, approval)

    def forward(self, event: events.Event) -> None:
        """Pass on a sub-agent's event."""
        self.note(event)
        for listener in {id(each): each for each in self.listeners}.values():
            deliver(listener, event)

    def leave(self, listener: Recipient | None) -> bool:
        """Whether it started the run and was the last to listen. It is still sent the events."""
        self.gone.add(id(listener))
        return self.starter is listener and all(id(each) in self.gone for each in self.listeners)
