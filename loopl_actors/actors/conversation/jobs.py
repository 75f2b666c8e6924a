"""The work that a conversation has under way: model calls, tools, hooks, timers and sub-agents."""

import contextvars
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import astuple, replace

from loopl_actors.actors.conversation.live_runs import LiveRun, LiveRuns
from loopl_actors.actors.hook_bus import HookBus, TimedHooks
from loopl_actors.actors.messages import ParseOutput, StartOrAttach, StopSubAgent, SuspendChild
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.model.images import send_with_images
from loopl_actors.actors.tool_pool import ToolPool
from loopl_actors.cycle import effects, results
from loopl_actors.cycle.inputs import BackoffOver, Reply, ToolDone
from loopl_actors.protocol import events
from loopl_actors.protocol.hooks import BeforeToolCallEvent
from loopl_actors.protocol.records import RunSpec, Wait
from loopl_actors.protocol.result import AgentResult, Metrics
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import Job, JobFailed, PartialReply
from loopl_actors.tools.arguments.type_adapter import TypeAdapter

# What those who follow a parent see of a child. Its text or its end would pass for the parent's.
FORWARDED = (
    events.ApprovalNeeded,
    events.ResultNeeded,
    events.ToolStarted,
    events.ToolProgress,
    events.ToolFinished,
)

SubAgentCommand = StartOrAttach | StopSubAgent | SuspendChild


class ChildSuspended(NamedTuple):
    """The reply to a job whose sub-agent is left suspended, as its parent must be too."""

    job: str
    ending: AgentResult
    cause: BaseException | None


JobReply = Reply | PartialReply | ChildSuspended | JobFailed


@dataclass(slots=True)
class SubAgentCall:
    """The message of a job that waits for a sub-agent. `forward` takes the child's events."""

    job: str
    child: events.RunRef
    timeout_s: float | None = None
    deadline: float = math.inf
    timed_out: bool = False
    forward: Callable[[events.Event], None] | None = None
    call_off: Callable[[], None] | None = None

    def detach(self) -> None:
        if self.call_off:
            self.call_off()
        self.forward = self.call_off = None


class RunJobs:
    """Turns a conversation's `Start` effects into jobs, and keeps them `by_id` until they reply.

    A sub-agent is another conversation, so its commands wait in `outgoing` for the supervisor.
    """

    def __init__(self, conversation: str, children: ChildSupervisor, runs: LiveRuns) -> None:
        self._conversation, self._children, self._runs = conversation, children, runs
        self.by_id: dict[str, Job[object]] = {}
        self.outgoing: list[SubAgentCommand] = []

    def start(
        self,
        effect: effects.Start,
        run: LiveRun,
        scope: contextvars.Context,
        on_reply: Callable[[JobReply], None],
    ) -> None:
        children, message = self._children, _message_for(effect, run)
        job: Job[Any] = children.new_job(message, on_reply, self._conversation, scope)
        self.by_id[effect.job] = job
        match effect:
            case effects.CallModel():
                run.call_scopes.clear()
                run.hook_times.timeouts.clear()
                send_with_images(children, job)
            case effects.ReduceContext():
                children.send(ModelActor, job)
            case effects.RunTool() | effects.FindMatches() | effects.ChooseTools():
                children.send(ToolPool, job)
            case effects.RunHooks(event=BeforeToolCallEvent(tool_use=use)):
                job.when_over(lambda: run.call_scopes.update({use.id: job.scope}))
                children.send(HookBus, job)
            case effects.RunHooks() | effects.CheckOutput():
                children.send(HookBus, job)
            case effects.StartTimer():
                self._start_timer(effect, job)
            case effects.Delegate():
                self._delegate(effect, job, run)
            case effects.StopChild(child=child):
                self._stop_child(SubAgentCall(effect.job, child), job)

    def prepare(self, hint: effects.Prepare) -> None:
        """Pass a hint to the model. Nothing waits for it, and it may fail."""
        send_with_images(self._children, self._children.new_job(hint, lambda reply: None))

    def _start_timer(self, timer: effects.StartTimer, job: Job[object]) -> None:
        """A deadline follows the system's time. A backoff must not grow when that is set back."""
        clock, ring = self._children.clock, partial(job.finish, timer.reply(timer.job))
        if timer.reply is BackoffOver:
            job.when_over(clock.call_later(timer.deadline - clock.now(), ring))
        else:
            job.when_over(clock.call_at(timer.deadline, ring))

    def _delegate(self, effect: effects.Delegate, job: Job[SubAgentCall], run: LiveRun) -> None:
        """A sub-agent whose time ran out while it was suspended does no more work."""
        call, parent = job.message, _Parent(job.message, job)
        job.when_over(call.detach)
        self.attach(job, run)
        call.timed_out = call.deadline <= self._children.clock.now()
        if call.timed_out:
            self._stop_child(call, job)
        else:
            name, spec = effect.conversation, effect.child
            self.outgoing.append(StartOrAttach(name, spec, parent, job.scope, purpose="resume"))

    def _stop_child(self, call: SubAgentCall, job: Job[object]) -> None:
        name, spec = call.child.conversation, RunSpec(call.child.run_id)
        stop = StartOrAttach(name, spec, _Parent(call, job), job.scope)
        stop.refusal, stop.purpose = results.CANCELLED, "stop"
        self.outgoing.append(stop)

    def attach(self, job: Job[SubAgentCall], run: LiveRun) -> None:
        """Pass a sub-agent's events to the run's listeners, and stop it at its deadline."""
        call = job.message
        self.by_id[call.job], call.forward = job, partial(self._runs.forward, run)

        def time_out() -> None:
            if not job.over:
                call.timed_out = True
                self.outgoing.append(StopSubAgent(*astuple(call.child)))

        if call.timeout_s:
            call.call_off = self._children.call_at(call.deadline, time_out, self._conversation)

    def sub_agents(self) -> list[SubAgentCall]:
        return [job.message for job in self.by_id.values() if isinstance(job.message, SubAgentCall)]

    def sub_agent_waits(self) -> list[Wait]:
        name = self._conversation
        return [Wait(call.job, name, "sub-agent", call.deadline) for call in self.sub_agents()]

    def park(self) -> tuple[Job[Any], ...]:
        """Call off the timers. The sub-agents' jobs are returned, with no tie to this object."""
        kept = []
        for call in self.sub_agents():
            kept.append(job := self.by_id.pop(call.job))
            job.on_reply = _ignore
            call.detach()
        self.drop()
        return tuple(kept)

    def cancel(self, job_id: str) -> None:
        """Cut a job short, and stop its sub-agent if it has one."""
        self._children.cancel(job := self.by_id.pop(job_id))
        if isinstance(job.message, SubAgentCall):
            self.outgoing.append(StopSubAgent(*astuple(job.message.child)))

    def suspend_sub_agents(self, cause: BaseException) -> None:
        self.outgoing += [
            SuspendChild(each.child.conversation, cause) for each in self.sub_agents()
        ]

    def drop(self) -> None:
        """Give up every job, but leave the sub-agents as they are."""
        while self.by_id:
            self._children.cancel(self.by_id.popitem()[1])

    def only_timers(self) -> bool:
        return all(isinstance(job.message, effects.StartTimer) for job in self.by_id.values())

    def can_progress(self, until: float) -> bool:
        """Whether a reply could come by then without a command, here or in a sub-agent."""

        def waits(effect: object) -> bool:
            if isinstance(effect, effects.StartTimer):
                return effect.reply is not BackoffOver or effect.deadline > until
            return isinstance(effect, SubAgentCall)

        return any(job.over or not waits(job.message) for job in self.by_id.values())


def _message_for(effect: effects.Start, run: LiveRun) -> object:
    """The effect, with whatever its child needs of the run that is not stored."""
    if isinstance(effect, effects.CheckOutput):
        output = run.output or TypeAdapter(effect.spec.output_schema)
        return ParseOutput(effect.job, output, effect.text)
    if isinstance(effect, effects.RunHooks):
        return TimedHooks(*astuple(effect), times=run.hook_times)
    if isinstance(effect, effects.Delegate):
        child = events.RunRef(effect.conversation, effect.child.run_id)
        return SubAgentCall(effect.job, child, effect.timeout_s, effect.deadline)
    return effect


def _ignore(reply: object) -> None:
    """A parked sub-agent has no reply to give, and its parent is loaded before it is."""


class _Parent:
    """Listens to a sub-agent's run, and finishes its parent's job with the outcome."""

    def __init__(self, call: SubAgentCall, job: Job[object]) -> None:
        self._call, self._job = call, job

    def tell(self, message: object) -> None:
        if isinstance(message, events.Terminal):
            self._job.finish(self._reply(message))
        elif isinstance(message, FORWARDED) and self._call.forward:
            self._call.forward(message)

    def _reply(self, event: events.Terminal) -> ToolDone | ChildSuspended:
        job_id, result = self._call.job, event.result
        if not result.final:
            ending = replace(result, text="", messages=(), metrics=Metrics(), run_id="")
            cause = event.error.__cause__ if isinstance(event, events.ForceStop) else None
            return ChildSuspended(job_id, ending, cause)
        if result.outcome == "answered":
            return ToolDone(job_id, result.text, spent=result.metrics)
        if self._call.timed_out:
            seconds = self._call.timeout_s
            why = f"No result: the sub-agent timed out after {seconds:g} s, and was stopped."
            return ToolDone(job_id, why, True, TimeoutError(why), result.metrics)
        why = f"The sub-agent {result.outcome} ({result.reason}): {result}"
        return ToolDone(job_id, why, failed=True, spent=result.metrics)
