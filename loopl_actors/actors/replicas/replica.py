"""What the conversations of one replica share: its address, and its ways to reach the others."""

from collections.abc import Callable
from functools import partial

from loopl_actors.actors.messages import ForgetInModel
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.replicas.forwarding import Forwarder
from loopl_actors.actors.replicas.messages import ForgetCached, unanswered
from loopl_actors.actors.store import StoreActor
from loopl_actors.protocol import answers
from loopl_actors.protocol.ownership import FindReplicas, Release
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.subscribers import answer, refuse

# How soon and how often a command that another replica has not taken is sent again. A limit on the
# time would be used up by a wait for the database, or by a freeze of this process.
RETRY_S, ATTEMPTS = 0.05, 1200


class Replica:
    """`clock` is real time, which the other replicas keep whatever clock the runs are given."""

    def __init__(self, remoting: Remoting, children: ChildSupervisor, clock: Clock) -> None:
        self._remoting, self._children = remoting, children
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

    def forget_everywhere(
        self, forget: ForgetInModel, then: Callable[[JobFailed | None], None], attempt: int = 1
    ) -> None:
        """Have the models of all live replicas forget.

        Only the store knows which those are, since our own channel may be new or cut. For the same
        reason, a replica that is lost may well be alive, so all are then asked again.
        """
        lost = unanswered("a replica whose model has to forget")

        def ask(replicas: frozenset[str] | JobFailed) -> None:
            if isinstance(replicas, JobFailed):
                then(replicas)
                return
            others = replicas - {self.address}
            replies = Replies(len(others) + 1, asked)
            self._children.request(ModelActor, forget, replies.tell)
            for address in others:
                command = ForgetCached(forget.conversations, replies)
                self._remoting.send(address, command, partial(replies.tell, JobFailed(lost)))

        def asked(failure: JobFailed | None) -> None:
            if failure and failure.error is lost and attempt < ATTEMPTS:
                self.call_later(RETRY_S, partial(self.forget_everywhere, forget, then, attempt + 1))
            else:
                then(failure)

        self._children.query(StoreActor, FindReplicas(), ask)

    def forget_here(self, command: ForgetCached) -> None:
        def done(failure: JobFailed | None) -> None:
            refuse(command, failure.error) if failure else answer(command, answers.Done(command))

        self._children.request(ModelActor, ForgetInModel(command.conversations, None), done)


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
