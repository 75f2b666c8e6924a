"""All that a supervisor does differently when it is one of several replicas."""

import contextvars
from collections.abc import Callable

from loopl_actors.actors.conversation.router import Router
from loopl_actors.actors.conversation.scheduler import Scheduler
from loopl_actors.actors.messages import ForgetInModel
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.replicas.failover import Failover
from loopl_actors.actors.replicas.model_caches import ModelCaches
from loopl_actors.actors.replicas.replica import Replica
from loopl_actors.actors.resources import Resources
from loopl_actors.protocol.answers import Status
from loopl_actors.protocol.commands import GetStatus
from loopl_actors.protocol.ownership import Release
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.job import JobFailed
from loopl_actors.runtime.subscribers import answer

Then = Callable[[JobFailed | None], None]


class SingleNode:
    """For a supervisor that is its store's only writer. `Cluster` says what each method is for."""

    replica: Replica | None = None
    address: str | None = None

    def __init__(self, resources: Resources) -> None:
        self._resources = resources

    def start(self, router: Router, scheduler: Scheduler) -> None:
        pass

    def on_daemons_changed(self) -> None:
        pass

    def take_over(self, scope: contextvars.Context | None) -> None:
        pass

    def answer_status(self, command: GetStatus, status: Status) -> None:
        answer(command, status)

    def forget_here(self, forget: ForgetInModel, then: Then) -> None:
        self._resources.children.request(ModelActor, forget, then)

    forget_everywhere = forget_here

    @property
    def can_progress(self) -> bool:
        return False

    @property
    def is_forwarding(self) -> bool:
        return False

    def close(self, ending: AgentResult) -> None:
        pass

    def hand_over(self) -> None:
        pass


class Cluster(SingleNode):
    replica: Replica
    address: str

    def __init__(self, resources: Resources, remoting: Remoting) -> None:
        super().__init__(resources)
        self.replica = Replica(remoting, resources.children, resources.real_time)
        self.address = remoting.address
        self._caches = ModelCaches(self.replica, remoting, resources.children)
        resources.models.on_request = self._caches.note

    def start(self, router: Router, scheduler: Scheduler) -> None:
        """Begin to watch the store. This comes before any other call."""
        self._failover = Failover(self.replica, self._resources.children, router, scheduler)
        self._failover.poll()
        self._caches.start(router.runners.__contains__)

    def on_daemons_changed(self) -> None:
        """A replica has come or gone, or this one has been cut off or is back."""
        self._failover.on_replicas_changed()
        self._caches.check()

    def take_over(self, scope: contextvars.Context | None) -> None:
        """From now on or, with None, no longer, go on with the runs of replicas that are gone."""
        self._failover.take_over(scope)

    def answer_status(self, command: GetStatus, status: Status) -> None:
        """What is dormant has to be counted in the store."""
        self._failover.answer_status(command, status)

    def forget_here(self, forget: ForgetInModel, then: Then) -> None:
        """Have this supervisor's models forget."""
        self._caches.forget_here(forget, then)

    def forget_everywhere(self, forget: ForgetInModel, then: Then) -> None:
        """Have the models of all the store's supervisors forget."""
        self._caches.forget_everywhere(forget, then)

    @property
    def can_progress(self) -> bool:
        """Whether a drain should wait for a run that another replica has."""
        return self.replica.forwarder.can_progress

    @property
    def is_forwarding(self) -> bool:
        """Whether a command is on its way to another replica, and so to the store."""
        return bool(self.replica.forwarder.unsettled)

    def close(self, ending: AgentResult) -> None:
        """End, for their senders here, the runs that other replicas have."""
        self.replica.forwarder.close(ending)

    def hand_over(self) -> None:
        """Give up all conversations, so that the others need not first make sure that we died."""
        self._resources.store.read(Release(None, self.address, hand_over=True))
