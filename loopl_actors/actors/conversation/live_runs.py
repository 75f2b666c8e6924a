"""The runs that are owed a terminal event: who listens to each, and what of it cannot be stored."""

import contextvars
from dataclasses import dataclass, field
from typing import Any

from loopl_actors.actors.conversation.parked import Parked, same_variables
from loopl_actors.actors.hook_bus import HookTimes
from loopl_actors.actors.messages import Leave, StartOrAttach
from loopl_actors.cycle import effects
from loopl_actors.cycle.images import without_bytes
from loopl_actors.cycle.state import Conversation, State
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import Recipient
from loopl_actors.protocol.records import RunSpec, Stage
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.job import within
from loopl_actors.runtime.subscribers import Subscribers, deliver
from loopl_actors.tools.arguments.type_adapter import TypeAdapter


@dataclass
class LiveRun:
    """A queued or running prompt. One that another sender has woken has no `scope` of its own."""

    spec: RunSpec
    scope: contextvars.Context | None = None
    output: TypeAdapter | None = None
    accepted: bool = False
    listeners: list[Recipient] = field(default_factory=list)
    # The listener whose prompt started the run, and the ids of those that only pass events on.
    starter: Recipient | None = None
    gone: set[int] = field(default_factory=set)
    # The approvals and late results that the run and its sub-agents wait for, by call.
    asking: dict[str, events.ApprovalNeeded | events.ResultNeeded] = field(default_factory=dict)
    hook_times: HookTimes = field(default_factory=HookTimes)
    # For each call of the batch, the context variables as its Before hooks left them.
    call_scopes: dict[str, contextvars.Context] = field(default_factory=dict)

    def attach(self, command: StartOrAttach) -> None:
        """Add a sender to the run, and tell it what it has missed and still needs."""
        same = (command.spec.text, command.spec.context) == (self.spec.text, self.spec.context)
        if self.scope is None and (same or command.purpose != "prompt"):
            self.scope = command.scope
        self.output = self.output or command.output
        if (listener := command.listener) is None:
            return
        is_new = not any(each is listener for each in self.listeners)
        self.listeners.append(listener)
        if self.accepted:
            command.acknowledge()
        for event in self.asking.values() if is_new else ():
            deliver(listener, event)

    def leave(self, command: Leave) -> bool:
        """Whether the one that leaves had started the run, and was the last to listen."""
        if command.passes_on:
            self.gone.add(id(command.listener))
        else:
            self.listeners = [each for each in self.listeners if each is not command.listener]
        nobody_else = all(id(each) in self.gone for each in self.listeners)
        return self.starter is command.listener and nobody_else

    def note(self, event: events.Event) -> None:
        """Keep what a listener that comes later has to know."""
        if isinstance(event, events.Accepted):
            self.accepted = True
        elif isinstance(event, events.ApprovalNeeded | events.ResultNeeded):
            self.asking[event.tool_use.id] = event
        elif self.asking and isinstance(event, events.ToolStarted | events.ToolFinished):
            self.asking.pop(event.tool_use.id, None)

    def unstored(self, conversation: str, default: contextvars.Context) -> dict[str, Any]:
        """The fields that say something that the store does not. The spec is only its names."""
        base, scopes = default if self.scope is None else self.scope, {}
        for call, scope in self.call_scopes.items():
            if not same_variables(scope, base):
                scopes[call] = scope.copy()  # The hook's job would keep the runner in memory.
                scopes[call].run(within.set, base.get(within, ()))
        fields = vars(self) | {
            "spec": RunSpec(self.spec.run_id, lineage=self.spec.lineage),
            "accepted": None,
            "gone": self.gone or None,
            "listeners": self.listeners or None,
            "asking": {k: e for k, e in self.asking.items() if e.conversation != conversation}
            or None,
            "hook_times": self.hook_times if any(self.hook_times.timeouts.values()) else None,
            "call_scopes": scopes or None,
        }
        return {name: value for name, value in fields.items() if value is not None}


@dataclass
class Dormant:
    """How many suspended runs a `Resume` would pick up."""

    count: int

    def add(self, change: int) -> None:
        # A prompt whose commit failed may be stored all the same, without having been counted.
        self.count = max(self.count + change, 0)


class LiveRuns:
    """One conversation's live runs, `by_id`. It sends their events, and drops each at its end.

    It counts its conversation's suspended runs in the supervisor's `dormant`. `scope` has the
    context variables of the supervisor's start.
    """

    def __init__(
        self,
        conversation: str,
        subscribers: Subscribers,
        dormant: Dormant,
        scope: contextvars.Context,
    ) -> None:
        self._conversation, self._subscribers = conversation, subscribers
        self._dormant, self.scope = dormant, scope
        self.by_id: dict[str, LiveRun] = {}
        # The runs that have been suspended, and so may end without ever being live again.
        self.restored: set[str] = set()
        # The prompts that have ended during the current run, which may still owe them a hook.
        self._ended: dict[str, LiveRun] = {}

    def add(self, command: StartOrAttach) -> None:
        spec = without_bytes(command.spec)
        run = self.by_id[spec.run_id] = LiveRun(spec, starter=command.listener)
        run.attach(command)

    def revive(self, spec: RunSpec) -> None:
        """Make a suspended run live, since it is about to go on or to end."""
        if spec.run_id not in self.by_id:
            self.by_id[spec.run_id] = LiveRun(spec, accepted=True)
            self._dormant.add(-(not spec.parent))

    def park(self, state: Conversation) -> tuple[dict[str, Any], ...]:
        """What is not stored of each run that is live or is owed a hook, the current one first."""
        assert state.run is not None
        known = self._ended | self.by_id
        ids = dict.fromkeys(spec.run_id for spec in (*state.active(), *state.run.opened))
        return tuple(known[each].unstored(self._conversation, self.scope) for each in ids)

    def unpark(self, parked: Parked, state: Conversation | None) -> None:
        """With no `state`, the conversation could not be loaded, and its runs are about to end."""
        specs = {spec.run_id: spec for spec in state.active()} if state else {}
        runs = [LiveRun(accepted=True, **fields) for fields in parked.runs]
        if not runs and specs:
            runs.append(LiveRun(next(iter(specs.values())), parked.scope, accepted=True))
        self._dormant.add(not runs)
        queued = dict(parked.queued)
        for run in runs:
            run.spec = specs.get(run_id := run.spec.run_id, run.spec)
            (self.by_id if run is runs[0] or run_id in queued else self._ended)[run_id] = run
        for call in state.calls if state else ():
            if event := {Stage.ASKING: call.approval, Stage.DEFERRED: call.deferral}.get(
                call.stage
            ):
                runs[0].note(event)

    def scope_for(self, effect: effects.Start) -> contextvars.Context:
        """The context variables of the prompt that some work is for, and never another sender's."""
        run_id = (effect.event if isinstance(effect, effects.RunHooks) else effect.spec).run_id
        run = self.by_id.get(run_id) or self._ended.get(run_id)
        scope = run.scope if run else None
        if run and isinstance(effect, effects.RunTool | effects.Delegate):
            scope = run.call_scopes.get(effect.use.id, scope)
        return self.scope if scope is None else scope

    def publish(self, event: events.Event) -> None:
        """Send an event to its run's listeners and to the subscribers."""
        if run := self.by_id.get(event.run_id):
            run.note(event)
        if isinstance(event, events.Terminal):
            self._note_end(event, run)
        elif isinstance(event, events.StateChanged) and event.state == State.IDLE:
            self._ended.clear()
        self._subscribers.publish(event, run.listeners if run else ())

    def forward(self, run: LiveRun, event: events.Event) -> None:
        """Pass on an event of one of the run's sub-agents."""
        run.note(event)
        self._subscribers.forward(event, self._conversation, run.listeners)

    def _note_end(self, event: events.Terminal, run: LiveRun | None) -> None:
        if run:
            self._ended[event.run_id] = self.by_id.pop(event.run_id)
        elif event.result.final:
            self._dormant.add(-(not event.parent))
        if run and run.accepted and not event.result.final:
            self.restored.add(event.run_id)
            self._dormant.add(not event.parent)

    def terminal(
        self, spec: RunSpec, result: AgentResult, cause: BaseException | None = None
    ) -> events.Terminal:
        ref = events.RunRef(self._conversation, spec.run_id)
        return events.terminal(result, ref, spec.parent, cause)

    def reject(
        self, command: StartOrAttach, result: AgentResult, cause: BaseException | None = None
    ) -> None:
        """End a prompt that never became a run."""
        event, listener = self.terminal(command.spec, result, cause), command.listener
        if command.purpose == "stop":
            deliver(listener, event)  # Nobody else has heard of a sub-agent that never began.
        else:
            self._subscribers.publish(event, [] if listener is None else [listener])
