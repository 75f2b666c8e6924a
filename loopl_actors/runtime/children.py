"""Child actors and their supervision: sending them jobs, and restarting those that die.

What a child owns is made once and given to each of its incarnations, so the work that one has
started goes on after it dies.
"""

import contextvars
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, cast

import pykka

from loopl_actors.log import log
from loopl_actors.protocol.errors import EventLoopError, describe
from loopl_actors.protocol.queries import Query, Reply
from loopl_actors.runtime.actor import Actor, Inbox, join
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job, JobFailed, Owner

# More than `max_restarts` deaths of one child within this time are a crash loop.
CRASH_LOOP_S = 10
# How long closing waits for a child's last job, or for a model to let go.
CLOSE_TIMEOUT_S = 30

Message = TypeVar("Message")


class ChildDied(NamedTuple):
    child: "Child[Any]"
    cause: BaseException | None


class Child(Actor, Generic[Message]):
    """Performs jobs of one type of message, and reports its own death, since pykka would not.

    A job that is sent again after a restart is performed again only if the child is `idempotent`.
    """

    idempotent = False

    def __init__(self, report: Callable[[ChildDied], None]) -> None:
        super().__init__()
        self._report = report

    def perform(self, job: Job[Message]) -> None:
        """Do the job or start it, without running user code."""
        raise NotImplementedError

    def ignore(self, message: object) -> None:
        """Take a message that is no job, as when the host broadcasts to every actor."""
        log.debug("not_a_job", child=type(self).__name__, message=type(message).__name__)

    def on_receive(self, message: object) -> None:
        if not isinstance(message, Job):
            self.ignore(message)
        elif self.idempotent or message.claim():
            try:
                self.perform(message)
            except BaseException as error:
                message.finish(JobFailed(error))
                # Left as it is, a BaseException would make pykka stop every actor in the process.
                raise RuntimeError(f"{type(self).__name__} failed on a job") from error

    def on_stop(self) -> None:
        self._report(ChildDied(self, None))

    def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        self._report(ChildDied(self, exception_value))


class ChildSupervisor:
    """One supervisor's children, and the jobs that they have `in_flight`. For its thread alone.

    Replies and deaths go to `inbox`. Once it is `closing`, callers start no more user code.
    """

    def __init__(self, inbox: Inbox, clock: Clock, max_restarts: int) -> None:
        self._inbox, self.clock, self._max_restarts = inbox, clock, max_restarts
        self._owned: dict[type[Child[Any]], tuple[object, ...]] = {}
        self._deaths: defaultdict[type[Child[Any]], deque[float]] = defaultdict(deque)
        self.refs: dict[type[Child[Any]], pykka.ActorRef[Any]] = {}
        self.restarts: dict[str, int] = {}
        self.in_flight: dict[Job[object], type[Child[Any]]] = {}
        self.closing = False

    def start(self, child: type[Child[Any]], *owned: object) -> None:
        self._owned[child] = owned
        self.refs[child] = child.start(self._inbox.post, *owned)
        self.restarts.setdefault(child.__name__, 0)

    def new_job(
        self,
        message: Message,
        on_reply: Callable[[Any], None],
        conversation: str = "",
        scope: contextvars.Context | None = None,
    ) -> Job[Message]:
        """A job to `send`, or to finish by other means. `on_reply` runs in the supervisor."""
        return Job(message, self._inbox.post, on_reply, Owner(self._inbox, conversation), scope)

    def request(
        self,
        child: type[Child[Message]],
        message: Message,
        on_reply: Callable[[JobFailed | None], None],
        conversation: str = "",
    ) -> None:
        """Send a message whose reply says only whether it failed."""
        self.send(child, self.new_job(message, on_reply, conversation))

    def query(
        self,
        child: type[Child[Any]],
        query: Query[Reply],
        on_reply: Callable[[Reply | JobFailed], None],
    ) -> None:
        """Send a query, whose type says what its reply is."""
        self.send(child, self.new_job(query, on_reply))

    def call_later(self, delay: float, callback: Callable[[], None]) -> Callable[[], None]:
        """As `Clock.call_later`, but the callback runs in the supervisor."""
        job = self.new_job(None, lambda _: callback())
        return self.clock.call_later(delay, lambda: job.finish(None))

    def call_at(
        self, time: float, callback: Callable[[], None], conversation: str = ""
    ) -> Callable[[], None]:
        """As `Clock.call_at`, but the callback runs in the supervisor."""
        job = self.new_job(None, lambda _: callback(), conversation)
        return self.clock.call_at(time, lambda: job.finish(None))

    def send(self, child: type[Child[Message]], job: Job[Message]) -> None:
        self.in_flight[job] = child
        self.tell(child, job)

    def tell(self, child: type[Child[Any]], job: Job[object]) -> None:
        # If the child is dead, word of that is on its way, and the job is sent again then.
        cast(Inbox, self.refs[child].actor_inbox).post(job)

    def collect(self, job: Job[object]) -> list[object]:
        """The replies of a job that has come back."""
        replies, over = job.take()
        if over:
            self.in_flight.pop(job, None)
        return replies

    def cancel(self, job: Job[object]) -> None:
        job.cancel()
        self.in_flight.pop(job, None)

    def restart(self, death: ChildDied) -> None:
        """Replace a child and send it the jobs in flight. Raises for a crash loop."""
        child, now = type(death.child), time.monotonic()
        if self.refs[child] is not death.child.actor_ref:
            return
        cause = "it was stopped" if death.cause is None else describe(death.cause)
        write = log.info if death.cause is None else log.error
        write("child_died", child=child.__name__, cause=cause)
        deaths = self._deaths[child]
        deaths.append(now)
        while deaths[0] < now - CRASH_LOOP_S:
            deaths.popleft()
        if len(deaths) > self._max_restarts:
            raise EventLoopError(
                f"{child.__name__} died {len(deaths)} times in {CRASH_LOOP_S} s ({cause}); "
                "fix that cause and start a new supervisor"
            ) from death.cause
        self.restarts[child.__name__] += 1
        self.start(child, *self._owned[child])
        for job in [job for job, receiver in self.in_flight.items() if receiver is child]:
            self.tell(child, job)

    def close(self) -> None:
        """Cancel every job, and stop the clock and the children."""
        for job in list(self.in_flight):
            job.cancel()
        self.clock.close()
        for ref in self.refs.values():
            ref.stop(block=False)
        for ref in self.refs.values():
            join(ref, CLOSE_TIMEOUT_S)
