"""A sub-agent's run as its parent's job. The parent waits without a thread."""

from collections.abc import Sequence

from loopl_actors.actors.audience import deliver
from loopl_actors.actors.hub import Hub
from loopl_actors.actors.job import Job
from loopl_actors.actors.orders import Admit
from loopl_actors.cycle.effects import Delegate
from loopl_actors.cycle.inputs import ToolDone
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import Recipient

# What the parent's `reply_to` sees of a child. Its text or its end would pass for the parent's.
FORWARDED = (events.ApprovalNeeded, events.ToolStarted, events.ToolFinished)


class _Parent:
    def __init__(self, job: Job, listeners: Sequence[Recipient]) -> None:
        self._job, self._listeners = job, listeners

    def tell(self, message: object) -> None:
        if isinstance(message, events.Terminal):
            result = message.result
            failed = result.outcome != "answered"
            text = (
                f"The sub-agent {result.outcome} ({result.reason}): {result}"
                if failed
                else result.text
            )
            self._job.finish(ToolDone(self._job.order.job, text, failed, spent=result.metrics))
        elif isinstance(message, FORWARDED) and not self._job.over:
            for listener in {id(each): each for each in self._listeners}.values():
                deliver(listener, message)


def delegate(hub: Hub, job: Job, listeners: Sequence[Recipient]) -> None:
    order: Delegate = job.order
    if order.timeout_s:
        why = f"No result: the sub-agent timed out after {order.timeout_s:g} s, and was stopped."
        late = ToolDone(order.job, why, failed=True, error=TimeoutError(why))
        job.when_over(hub.clock.call_later(order.timeout_s, lambda: job.finish(late)))
    hub.route(order.conversation, Admit(order.child, _Parent(job, listeners), job.scope))
