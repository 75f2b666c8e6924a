"""One conversation in memory: its state, and the doing of its effects.

A session exists only while it has something to do. Whenever it cannot go on, because a commit or
our own code failed, it ends its runs and forgets its state. The store then has what a crash would
have left, and the next command loads that.
"""

import contextvars
import os
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.audience import answer, refuse
from loopl_actors.actors.child import Child
from loopl_actors.actors.delegation import delegate
from loopl_actors.actors.hook_bus import HookBus, ParseOutput
from loopl_actors.actors.hub import Hub
from loopl_actors.actors.job import Broken, Job
from loopl_actors.actors.model import ModelActor
from loopl_actors.actors.orders import Abandon
from loopl_actors.actors.outbox import Outbox
from loopl_actors.actors.tool_pool import ToolPool
from loopl_actors.cycle import effects, endings, inputs
from loopl_actors.cycle.chain import unroll
from loopl_actors.cycle.state import Conversation, restore
from loopl_actors.cycle.table import step
from loopl_actors.log import log
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import Recipient, Stop
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.hooks import BeforeToolCallEvent
from loopl_actors.protocol.records import Snapshot, Task
from loopl_actors.protocol.result import AgentResult
from loopl_actors.tools.shape import Shape

CHILDREN: dict[type, type[Child]] = {
    effects.CallModel: ModelActor,
    effects.ReduceContext: ModelActor,
    effects.RunTool: ToolPool,
    effects.RunHooks: HookBus,
}


@dataclass
class Route:
    """A prompt that is owed its terminal event, and what of it cannot be stored."""

    task: Task
    scope: contextvars.Context
    shape: Shape | None = None
    listeners: list[Recipient] = field(default_factory=list)
    accepted: bool = False
    # For each call of the batch, the context variables as its Before hooks left them.
    call_scopes: dict[str, contextvars.Context] = field(default_factory=dict)


class Session:
    def __init__(self, name: str, hub: Hub) -> None:
        self.name, self.hub = name, hub
        self.state: Conversation | None = None
        self.routes: dict[str, Route] = {}
        self.restored: set[str] = set()
        self.outbox = Outbox(name, hub, self)
        self._jobs: dict[str, Job] = {}

    def load(self, snapshot: Snapshot) -> None:
        self.state = restore(self.name, self.hub.setup, snapshot, os.urandom(8).hex())
        self.outbox.revision = snapshot.revision
        self.restored = {ticket.task.run_id for ticket in snapshot.tickets}

    def step(self, message: inputs.Input | Broken) -> None:
        if isinstance(message, Broken):
            self.fail(message.error)
            return
        assert self.state is not None
        if self.state.setup is not (setup := self.hub.current_setup()):
            self.state = replace(self.state, setup=setup)
        self.state, todo = step(self.state, message, now := self.hub.clock.now())
        cancelled = [effect.job for effect in todo if isinstance(effect, effects.Cancel)]
        rest: list[effects.Effect] = [e for e in todo if not isinstance(e, effects.Cancel)]
        self.outbox.add(rest, now, in_run=self.state.run is not None)
        # The last first, so that no call that waits behind another starts in between.
        for job_id in reversed(cancelled):
            if job := self._jobs.pop(job_id, None):
                self.hub.cancel(job)
            else:
                self.outbox.withdraw(job_id)
        self.outbox.flush()

    def perform(self, effect: effects.Effect) -> None:
        match effect:
            case events.Event():
                self.publish(effect)
            case effects.Answer():
                answer(effect.command, effect.answer)
            case Stop():
                self.hub.route(effect.conversation, effect)
            case effects.Dropped(message, reason):
                log.debug("dropped", message=type(message).__name__, reason=reason)
            case _ if self.hub.closing:
                pass
            case effects.Prepare(request):
                self.hub.prepare(request)
            case effects.Start():
                self._jobs[effect.job] = self._start(effect)

    def _start(self, effect: effects.Start) -> Job:
        hub, route = self.hub, self.routes[effect.task.run_id]
        child = CHILDREN.get(type(effect))
        order: Any = effect
        if isinstance(effect, effects.CheckOutput):
            shape = route.shape or Shape(effect.task.output_schema)
            child, order = HookBus, ParseOutput(effect.job, shape, effect.text)
        calls = isinstance(effect, effects.RunTool | effects.Delegate)
        scope = route.call_scopes.get(order.use.id, route.scope) if calls else route.scope
        job = hub.job(None, order, self._replied, self.name, scope)
        if isinstance(event := getattr(effect, "event", None), BeforeToolCallEvent):
            job.when_over(lambda: route.call_scopes.update({event.tool_use.id: job.scope}))
        elif isinstance(effect, effects.CallModel):
            route.call_scopes.clear()
        if child:
            hub.crew.send(child, job)
        elif isinstance(effect, effects.StartTimer):
            reply = effect.reply(effect.job)
            job.when_over(hub.clock.call_later(effect.delay_s, lambda: job.finish(reply)))
        elif isinstance(effect, effects.Delegate):
            delegate(hub, job, route.listeners)
        return job

    def _replied(self, reply: inputs.Reply | Broken) -> None:
        if isinstance(reply, inputs.Reply) and not isinstance(reply, inputs.Streamed):
            self._jobs.pop(reply.job, None)
        # At shutdown a finished tool's result is still recorded, but nothing new is begun.
        if self.state and (not self.hub.closing or isinstance(reply, inputs.ToolDone)):
            self.step(reply)

    def publish(self, event: events.Event) -> None:
        if route := self.routes.get(event.run_id):
            route.accepted = route.accepted or isinstance(event, events.Accepted)
            if isinstance(event, events.Terminal):
                del self.routes[event.run_id]
        self.hub.audience.publish(event, route.listeners if route else ())

    def fail(self, error: BaseException) -> None:
        log.error("conversation_failed", conversation=self.name, exc_info=error)
        orders = [job.order for job in self._jobs.values()]
        self.drop(endings.broken(error), error)
        for order in orders:
            if isinstance(order, effects.Delegate):
                self.hub.route(order.conversation, Abandon(error))

    def drop(self, ending: AgentResult, cause: BaseException | None = None) -> None:
        """End every run, but not in the store, where they remain as suspended."""
        state, self.state, held = self.state, None, self.outbox.clear()
        for job in reversed(self._jobs.values()):
            self.hub.cancel(job)
        self._jobs.clear()
        for effect in held:
            if isinstance(effect, effects.Answer):
                refuse(effect.command, StoreError(ending.summary))
        for run_id, route in list(self.routes.items()):
            result = ending
            if state and (run := state.run) and run.task.run_id == run_id:
                result = replace(result, messages=unroll(run.added), metrics=run.progress.metrics())
            ref = events.RunRef(self.name, run_id)
            self.publish(events.terminal(result, ref, route.task.parent, cause))
