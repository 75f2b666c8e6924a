"""A sub-agent's run as its parent's job. The parent waits without a thread."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from loopl_actors.actors.hub import Hub
from loopl_actors.actors.messages import Admit
from loopl_actors.cycle import results
from loopl_actors.cycle.effects import Delegate
from loopl_actors.cycle.inputs import ToolDone
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import Stop
from loopl_actors.protocol.records import RunSpec
from loopl_actors.protocol.result import AgentResult, Metrics
from loopl_actors.runtime.job import Job

# What the parent's `reply_to` sees of a child. Its text or its end would pass for the parent's.
FORWARDED = (events.ApprovalNeeded, events.ToolStarted, events.ToolFinished)


class ChildSuspended(NamedTuple):
    """The reply to a job whose sub-agent is left suspended, as its parent must be too."""

    job: str
    ending: AgentResult
    cause: BaseException | None


class _Parent:
    def __init__(self, job: Job, forward: Callable[[events.Event], None]) -> None:
        self._job, self._forward = job, forward
        self.timed_out = False

    def tell(self, message: object) -> None:
        if isinstance(message, events.Terminal):
            self._job.finish(self._reply(message))
        elif isinstance(message, FORWARDED) and not self._job.over:
            self._forward(message)

    def _reply(self, event: events.Terminal) -> ToolDone | ChildSuspended:
        order, result = self._job.order, event.result
        if not result.final:
            ending = replace(result, text="", messages=(), metrics=Metrics(), run_id="")
            cause = event.error.__cause__ if isinstance(event, events.ForceStop) else None
            return ChildSuspended(order.job, ending, cause)
        if result.outcome == "answered":
            return ToolDone(order.job, result.text, spent=result.metrics)
        if self.timed_out:
            why = (
                f"No result: the sub-agent timed out after {order.timeout_s:g} s, and was stopped."
            )
            return ToolDone(order.job, why, True, TimeoutError(why), result.metrics)
        why = f"The sub-agent {result.outcome} ({result.reason}): {result}"
        return ToolDone(order.job, why, failed=True, spent=result.metrics)


def delegate(hub: Hub, job: Job, forward: Callable[[events.Event], None]) -> None:
    order: Delegate = job.order
    parent = _Parent(job, forward)

    def time_out(_: None) -> None:
        if not job.over:
            parent.timed_out = True
            hub.route(order.conversation, Stop(order.conversation, order.child.run_id))

    if order.timeout_s:
        timer = hub.job(None, None, time_out)
        job.when_over(hub.clock.call_later(order.timeout_s, lambda: timer.finish(None)))
    hub.route(order.conversation, Admit(order.child, parent, job.scope, purpose="resume"))


def stop_child(hub: Hub, job: Job) -> None:
    child: events.RunRef = job.order.child
    parent, never_began = _Parent(job, lambda event: None), results.CANCELLED
    order = Admit(RunSpec(child.run_id), parent, job.scope, refusal=never_began, purpose="stop")
    hub.route(child.conversation, order)
