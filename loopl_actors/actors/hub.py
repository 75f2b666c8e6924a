"""What all conversations of one supervisor share."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.messages import Admit
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.cycle.agent_spec import AgentSpec
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.events import RunRef
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.runtime.actor import Inbox
from loopl_actors.runtime.child import Child
from loopl_actors.runtime.children import Crew
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job, Owner
from loopl_actors.runtime.subscribers import Audience


@dataclass
class Hub:
    """`route` hands an order to a conversation. Once `closing`, only the store gets jobs.

    `scope` has the context variables of the supervisor's start, and `dormant` the suspended runs.
    """

    setup: AgentSpec
    clock: Clock
    crew: Crew
    inbox: Inbox
    route: Callable[[str, Admit | Command], None]
    model: Model
    scope: contextvars.Context
    dormant: set[RunRef]
    audience: Audience = field(default_factory=Audience)
    closing: bool = False
    store_error: str | None = None
    # How to commit, for each conversation whose writes are waiting.
    unsaved: dict[str, Callable[[], None]] = field(default_factory=dict)

    def current_setup(self) -> AgentSpec:
        """A model may learn only as it loads that its context is shorter."""
        length = getattr(self.model, "context_length", Model.context_length)
        if length != self.setup.context_length:
            self.setup = replace(self.setup, context_length=length)
        return self.setup

    def job(
        self,
        child: type[Child] | None,
        order: Any,
        on_reply: Callable[[Any], None],
        conversation: str = "",
        scope: contextvars.Context | None = None,
    ) -> Job:
        """A new job, sent to a child if one is named. `on_reply` runs in the supervisor."""
        job = Job(order, self.inbox.post, on_reply, Owner(self.inbox, conversation), scope)
        if child:
            self.crew.send(child, job)
        return job

    def prepare(self, request: ModelRequest) -> None:
        """Pass a hint to a model that takes them. It is only a hint, so its failure is ignored."""
        if getattr(type(self.model), "prepare", Model.prepare) is not Model.prepare:
            self.job(ModelActor, lambda model: model.prepare(request), lambda error: None)

    def cancel(self, job: Job) -> None:
        job.cancel()
        self.crew.owed.pop(job, None)
