"""The work that a conversation has under way: model calls, tools, hooks, timers and sub-agents."""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import astuple, replace

from loopl_actors.actors.conversation.live_runs import LiveRun
from loopl_actors.actors.hook_bus import HookBus, TimedHooks
from loopl_actors.actors.messages import ParseOutput, StartOrAttach, SuspendChild
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.tool_pool import ToolPool
from loopl_actors.cycle import effects, results
from loopl_actors.cycle.inputs import BackoffOver, Reply, ToolDone
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import Stop
from loopl_actors.protocol.hooks import BeforeToolCallEvent
from loopl_actors.protocol.records import RunSpec
from loopl_actors.protocol.result import AgentResult, Metrics
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import Job, JobFailed, PartialReply
from loopl_actors.tools.arguments.type_adapter import TypeAdapter

# What the parent's `reply_to` sees of a child. Its text or its end would pass for the parent's.
FORWARDED = (events.ApprovalNeeded, events.ToolStarted, events.ToolProgress, events.ToolFinished)

SubAgentCommand = StartOrAttach | Stop | SuspendChild


class ChildSuspended(NamedTuple):
    """The reply to a job whose sub-agent is left suspended, as its parent must be too."""

    job: str
    ending: AgentResult
    cause: BaseException | None


JobReply = Reply | PartialReply | ChildSuspended | JobFailed


class RunJobs:
    """Turns a conversation's `Start` effects into jobs, and keeps them `by_id` until they reply.

    A sub-agent is another conversation, so its commands wait in `outgoing` for the supervisor.
    """

    def __init__(self, conversation: str, children: ChildSupervisor, takes_hints: bool) -> None:
        self._conversation, self._children, self._takes_hints = conversation, children, takes_hints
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
                children.send(ModelActor, job)
            case effects.ReduceContext():
                children.send(ModelActor, job)
            case effects.RunTool() | effects.FindMatches():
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
                parent = _Parent(effect.job, job, lambda event: None)
                stop = StartOrAttach(child.conversation, RunSpec(child.run_id), parent, job.scope)
                stop.refusal, stop.purpose = results.CANCELLED, "stop"
                self.outgoing.append(stop)

    def prepare(self, hint: effects.Prepare) -> None:
        """Pass a hint to a model that takes them. Nothing waits for it, and it may fail."""
        if self._takes_hints:
            self._children.request(ModelActor, hint, lambda reply: None)

    def _start_timer(self, timer: effects.StartTimer, job: Job[object]) -> None:
        """A deadline follows the system's time. A backoff must not grow when that is set back."""
        clock, ring = self._children.clock, partial(job.finish, timer.reply(timer.job))
        if timer.reply is BackoffOver:
            job.when_over(clock.call_later(timer.deadline - clock.now(), ring))
        else:
            job.when_over(clock.call_at(timer.deadline, ring))

    def _delegate(self, effect: effects.Delegate, job: Job[object], run: LiveRun) -> None:
        parent, timeout = _Parent(effect.job, job, run.forward), effect.timeout_s

        def time_out() -> None:
            if not job.over:
                parent.timed_out_after = timeout
                self.outgoing.append(Stop(effect.conversation, effect.child.run_id))

        if timeout:
            job.when_over(self._children.call_later(timeout, time_out, self._conversation))
        self.outgoing.append(
            StartOrAttach(effect.conversation, effect.child, parent, job.scope, purpose="resume")
        )

    def cancel(self, job_id: str) -> None:
        """Cut a job short, and stop its sub-agent if it has one."""
        self._children.cancel(job := self.by_id.pop(job_id))
        if isinstance(effect := job.message, effects.Delegate):
            self.outgoing.append(Stop(effect.conversation, effect.child.run_id))

    def suspend_sub_agents(self, cause: BaseException) -> None:
        for job in self.by_id.values():
            if isinstance(job.message, effects.Delegate):
                self.outgoing.append(SuspendChild(job.message.conversation, cause))

    def drop(self) -> None:
        """Give up every job, but leave the sub-agents as they are."""
        while self.by_id:
            self._children.cancel(self.by_id.popitem()[1])

    def only_timers(self) -> bool:
        return all(isinstance(job.message, effects.StartTimer) for job in self.by_id.values())

    def can_progress(self, until: float) -> bool:
        """Whether a reply could come by then without a decision, here or in a sub-agent."""

        def waits(effect: object) -> bool:
            if isinstance(effect, effects.StartTimer):
                return effect.reply is not BackoffOver or effect.deadline > until
            return isinstance(effect, effects.Delegate)

        return any(job.over or not waits(job.message) for job in self.by_id.values())


def _message_for(effect: effects.Start, run: LiveRun) -> object:
    """The effect, with whatever its child needs of the run that is not stored."""
    if isinstance(effect, effects.CheckOutput):
        output = run.output or TypeAdapter(effect.spec.output_schema)
        return ParseOutput(effect.job, output, effect.text)
    if isinstance(effect, effects.RunHooks):
        return TimedHooks(*astuple(effect), run.hook_times)  # type: ignore[call-arg]
    return effect


class _Parent:
    """Listens to a sub-agent's run, and finishes its parent's job with the outcome."""

    def __init__(
        self, job_id: str, job: Job[object], forward: Callable[[events.Event], None]
    ) -> None:
        self._job_id, self._job, self._forward = job_id, job, forward
        self.timed_out_after: float | None = None

    def tell(self, message: object) -> None:
        if isinstance(message, events.Terminal):
            self._job.finish(self._reply(message))
        elif isinstance(message, FORWARDED) and not self._job.over:
            self._forward(message)

    def _reply(self, event: events.Terminal) -> ToolDone | ChildSuspended:
        job_id, result = self._job_id, event.result
        if not result.final:
            ending = replace(result, text="", messages=(), metrics=Metrics(), run_id="")
            cause = event.error.__cause__ if isinstance(event, events.ForceStop) else None
            return ChildSuspended(job_id, ending, cause)
        if result.outcome == "answered":
            return ToolDone(job_id, result.text, spent=result.metrics)
        if seconds := self.timed_out_after:
            why = f"No result: the sub-agent timed out after {seconds:g} s, and was stopped."
            return ToolDone(job_id, why, True, TimeoutError(why), result.metrics)
        why = f"The sub-agent {result.outcome} ({result.reason}): {result}"
        return ToolDone(job_id, why, failed=True, spent=result.metrics)
