"""What the conversations of one replica share: its address, and its way to reach the others."""

from collections.abc import Callable

from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.replicas.forwarding import Forwarder
from loopl_actors.actors.store import StoreActor
from loopl_actors.protocol import answers
from loopl_actors.protocol.ownership import Release
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job, JobFailed

# How soon and how often a command that another replica has not taken is sent again. A limit on the
# time would be used up by a wait for the database, or by a freeze of this process.
RETRY_S, ATTEMPTS = 0.05, 1200


class Replica:
    """`clock` is real time, which the other replicas keep whatever clock the runs are given."""

    def __init__(self, remoting: Remoting, children: ChildSupervisor, clock: Clock) -> None:
        self._children = children
        self.address, self._clock = remoting.address, clock
        self.forwarder = Forwarder(remoting, children)
        # The releases that have failed, each with its `hand_over`.
        self.unreleased: dict[str, bool] = {}

    def call_later(
        self, delay: float, action: Callable[[], None], conversation: str = ""
    ) -> Job[None]:
        """Act in the supervisor's thread, and then let the conversation's line go on."""
        job = self._children.new_job(None, lambda _: action(), conversation)
        self._clock.call_later(delay, lambda: job.finish(None))
        return job

    def release(self, conversation: str, hand_over: bool) -> None:
        def released(failure: JobFailed | None) -> None:
            if failure:
                self.unreleased[conversation] = hand_over

        hand_over |= self.unreleased.pop(conversation, False)
        self._children.query(StoreActor, Release(conversation, self.address, hand_over), released)


class Replies:
    """A recipient that waits for so many replies, and `then` gives the last failure among them."""

    def __init__(self, count: int, then: Callable[[JobFailed | None], None]) -> None:
        self._left, self._then = count, then
        self._failure: JobFailed | None = None

    def tell(self, reply: object) -> None:
        if isinstance(reply, JobFailed | answers.Refused):
            self._failure = JobFailed(reply.error)
        self._left -= 1
        if not self._left:
            self._then(self._failure)
