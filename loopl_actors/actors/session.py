"""One conversation in memory: its state, and the doing of its effects.

A session exists only while it has something to do. Whenever it cannot go on, because a commit or
our own code failed, it ends its runs and forgets its state. The store then has what a crash would
have left, and the next command loads that.
"""

import contextvars
import os
from functools import partial
from typing import Any

from msgspec.structs import astuple, replace

from loopl_actors.actors.conversation.jobs import ChildSuspended, delegate, stop_child
from loopl_actors.actors.conversation.live_runs import Route
from loopl_actors.actors.hook_bus import HookBus, ParseOutput, TimedHooks
from loopl_actors.actors.hub import Hub
from loopl_actors.actors.messages import Abandon
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.outbox import Outbox
from loopl_actors.actors.tool_pool import ToolPool
from loopl_actors.cycle import effects, inputs, results
from loopl_actors.cycle.linked_list import unroll
from loopl_actors.cycle.state import Conversation, State, restore
from loopl_actors.cycle.step import step
from loopl_actors.log import log
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import Recipient, Stop
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.hooks import BeforeToolCallEvent
from loopl_actors.protocol.records import RunSpec, Snapshot
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.child import Child
from loopl_actors.runtime.job import Broken, Job
from loopl_actors.runtime.subscribers import answer, refuse
from loopl_actors.tools.arguments.type_adapter import TypeAdapter

CHILDREN: dict[type, type[Child]] = {
    effects.CallModel: ModelActor,
    effects.ReduceContext: ModelActor,
    effects.RunTool: ToolPool,
    effects.RunHooks: HookBus,
}


class Session:
    def __init__(self, name: str, hub: Hub) -> None:
        self.name, self.hub = name, hub
        self.state: Conversation | None = None
        self.routes: dict[str, Route] = {}
        # The runs that have been suspended, and so may end without ever having a route.
        self.restored: set[str] = set()
        self.outbox = Outbox(name, hub, self)
        self._jobs: dict[str, Job] = {}
        # The prompts that have ended during the current run, which may still owe them a hook.
        self._departed: dict[str, Route] = {}
        self._suspended_child: ChildSuspended | None = None

    def load(self, snapshot: Snapshot) -> None:
        self.state = restore(self.name, self.hub.setup, snapshot, os.urandom(8).hex())
        self.outbox.revision = snapshot.revision
        self.restored = {ticket.spec.run_id for ticket in snapshot.queue}

    def revive(self, task: RunSpec) -> None:
        """Give a suspended prompt a route, since it is about to run or to end."""
        self.routes.setdefault(task.run_id, Route(task, accepted=True))
        self.hub.dormant.discard(events.RunRef(self.name, task.run_id))

    def step(self, message: inputs.Input) -> None:
        assert self.state is not None
        if self.state.agent is not (setup := self.hub.current_setup()):
            self.state = replace(self.state, agent=setup)
        was_dormant = self.state.dormant
        state, todo = step(self.state, message, now := self.hub.clock.now())
        self.state = state
        for task in state.active() if was_dormant else ():
            self.revive(task)
        if state.run and state.state is State.CANCELLING:
            self.routes[state.run.spec.run_id].hook_times.stopping = True
        cancelled = [effect.job for effect in todo if isinstance(effect, effects.Cancel)]
        rest: list[effects.Effect] = [e for e in todo if not isinstance(e, effects.Cancel)]
        self.outbox.add(rest, now, in_run=state.run is not None)
        # The last first, so that no call that waits behind another starts in between.
        children = [child for job in reversed(cancelled) if (child := self._cancel(job))]
        self.outbox.flush()
        # Like a tool, a sub-agent is cut short without waiting for the store.
        for child in children:
            self.hub.route(child.conversation, Stop(child.conversation, child.child.run_id))

    def _cancel(self, job_id: str) -> effects.Delegate | None:
        if job := self._jobs.pop(job_id, None):
            self.hub.cancel(job)
            return job.order if isinstance(job.order, effects.Delegate) else None
        self.outbox.withdraw(job_id)
        return None

    def leave(self, run_id: str, listener: Recipient | None) -> None:
        """Stop a run whose caller has gone, if it was nobody else's."""
        if not (self.state and (route := self.routes.get(run_id))):
            return
        if route.leave(listener) and not self.state.is_steered(run_id):
            self.step(Stop(self.name, run_id))

    def can_progress(self, until: float) -> bool:
        """Whether anything could happen by then without a decision, here or in a sub-agent."""

        def parked(job: Job) -> bool:
            if isinstance(order := job.order, effects.StartTimer):
                return order.reply is not inputs.BackoffOver or order.deadline > until
            return isinstance(order, effects.Delegate)

        return self.outbox.committing or any(j.over or not parked(j) for j in self._jobs.values())

    def perform(self, effect: effects.Effect) -> None:
        match effect:
            case events.Event():
                self.publish(effect)
            case effects.Answer():
                answer(effect.command, effect.answer)
            case effects.Dropped(message, reason):
                log.debug("dropped", message=type(message).__name__, reason=reason)
            case _ if self.hub.closing:
                pass
            case effects.Prepare(request):
                self.hub.prepare(request)
            case effects.Start():
                self._start(effect)

    def _start(self, effect: effects.Start) -> None:
        hub, route = self.hub, self.routes[effect.spec.run_id]
        child = CHILDREN.get(type(effect))
        order: Any = effect
        if isinstance(effect, effects.CheckOutput):
            shape = route.shape or TypeAdapter(effect.spec.output_schema)
            child, order = HookBus, ParseOutput(effect.job, shape, effect.text)
        elif isinstance(effect, effects.RunHooks):
            order = TimedHooks(*astuple(effect), route.hook_times)  # type: ignore[call-arg]
        scope = self._scope_for(effect, route)
        job = self._jobs[effect.job] = hub.job(None, order, self._replied, self.name, scope)
        if isinstance(event := getattr(effect, "event", None), BeforeToolCallEvent):
            job.when_over(lambda: route.call_scopes.update({event.tool_use.id: job.scope}))
        elif isinstance(effect, effects.CallModel):
            route.call_scopes.clear()
            route.hook_times.timeouts.clear()
        if child:
            hub.crew.send(child, job)
        elif isinstance(effect, effects.StartTimer):
            self._start_timer(effect, job)
        elif isinstance(effect, effects.Delegate):
            delegate(hub, job, route.forward)
        elif isinstance(effect, effects.StopChild):
            stop_child(hub, job)

    def _start_timer(self, timer: effects.StartTimer, job: Job) -> None:
        """A deadline follows the system's time. A backoff must not grow when that is set back."""
        clock, ring = self.hub.clock, partial(job.finish, timer.reply(timer.job))
        if timer.reply is inputs.BackoffOver:
            job.when_over(clock.call_later(timer.deadline - clock.now(), ring))
        else:
            job.when_over(clock.call_at(timer.deadline, ring))

    def _scope_for(self, effect: effects.Start, route: Route) -> contextvars.Context:
        """The context variables of the prompt that the work is for, and never another sender's."""
        scope = route.scope
        if isinstance(effect, effects.RunTool | effects.Delegate):
            scope = route.call_scopes.get(effect.use.id, scope)
        elif isinstance(effect, effects.RunHooks):
            sender = self.routes.get(run_id := effect.event.run_id) or self._departed.get(run_id)
            scope = sender.scope if sender else None
        return self.hub.scope if scope is None else scope

    def _replied(self, reply: inputs.Reply | ChildSuspended | Broken) -> None:
        if not isinstance(reply, Broken | inputs.Streamed):
            self._jobs.pop(reply.job, None)
        # At shutdown a finished tool's result is still recorded, but nothing new is begun.
        if not self.state or (self.hub.closing and not isinstance(reply, inputs.ToolDone)):
            return
        if isinstance(reply, Broken):
            self.fail(reply.error)
        elif isinstance(reply, ChildSuspended):
            self._suspended_child = reply
        else:
            self.step(reply)

    def follow_suspended_child(self) -> None:
        """Suspend the run with its sub-agent, once its other calls have done what they can."""
        child = self._suspended_child
        if not (child and self.state and self.state.awaits(child.job)):
            self._suspended_child = None
            return
        timers = all(isinstance(job.order, effects.StartTimer) for job in self._jobs.values())
        if timers and not self.outbox.committing:
            self.drop(child.ending, child.cause)

    def publish(self, event: events.Event) -> None:
        if route := self.routes.get(event.run_id):
            route.note(event)
        if isinstance(event, events.Terminal):
            self._note_end(event, route)
        elif isinstance(event, events.StateChanged) and event.state == State.IDLE:
            self._departed.clear()
        self.hub.audience.publish(event, route.listeners if route else ())

    def _note_end(self, event: events.Terminal, route: Route | None) -> None:
        run = events.RunRef(self.name, event.run_id)
        if route:
            self._departed[event.run_id] = self.routes.pop(event.run_id)
        if event.result.final:
            self.hub.dormant.discard(run)
        elif route and route.accepted:
            self.restored.add(event.run_id)
            if not event.parent:
                self.hub.dormant.add(run)

    def fail(self, error: BaseException) -> None:
        log.error("conversation_failed", conversation=self.name, exc_info=error)
        orders = [job.order for job in self._jobs.values()]
        self.drop(results.broken(error), error)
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
            if state and (run := state.run) and run.spec.run_id == run_id:
                result = replace(result, messages=unroll(run.added), metrics=run.progress.metrics())
            ref = events.RunRef(self.name, run_id)
            self.publish(events.terminal(result, ref, route.spec.parent, cause))
