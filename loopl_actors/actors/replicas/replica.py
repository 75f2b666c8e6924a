"""What the conversations of one replica share: its address, and its ways to reach the others."""

from collections.abc import Callable
from functools import partial

from loopl_actors.actors.messages import ForgetInModel
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.replicas.forwarding import Forwarder
from loopl_actors.actors.replicas.messages import ForgetCached
from loopl_actors.actors.store import StoreActor
from loopl_actors.protocol import answers
from loopl_actors.protocol.ownership import Release
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import JobFailed
from loopl_actors.runtime.subscribers import answer, refuse


class Replica:
    """`clock` is real time, which the other replicas keep whatever clock the runs are given."""

    def __init__(
        self,
        remoting: Remoting,
        children: ChildSupervisor,
        clock: Clock,
    ) -> None:
        self._remoting, self._children = remoting, children
        self.address, self.clock = remoting.address, clock
        self.forwarder = Forwarder(remoting, children)
        # The releases that have failed, each with its `hand_over`.
        self.unreleased: dict[str, bool] = {}

    def release(self, conversation: str, hand_over: bool) -> None:
        def released(failure: JobFailed | None) -> None:
            if failure:
                self.unreleased[conversation] = hand_over

        hand_over |= self.unreleased.pop(conversation, False)
        self._children.query(StoreActor, Release(conversation, self.address, hand_over), released)

    def forget_everywhere(
        self, forget: ForgetInModel, then: Callable[[JobFailed | None], None]
    ) -> None:
        """Have the models of all live replicas forget. One that dies meanwhile has forgotten."""
        others = set(self._remoting.daemons) - {self.address}
        replies = Replies(len(others) + 1, then)
        self._children.request(ModelActor, forget, replies.tell)
        for address in others:
            command = ForgetCached(forget.conversations, replies)
            self._remoting.send(address, command, partial(replies.tell, None))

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
