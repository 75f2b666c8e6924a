"""Gets forgotten conversations out of the models of every replica, even one that was away."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from loopl_actors.actors.messages import ForgetInModel
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.replicas.messages import ForgetCached, unanswered
from loopl_actors.actors.replicas.replica import ATTEMPTS, RETRY_S, Replica, Replies
from loopl_actors.actors.store import StoreActor
from loopl_actors.log import log
from loopl_actors.protocol.ownership import FindErased, FindReplicas
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import JobFailed

# How often the store is asked what it has erased, and about how many conversations at most.
CHECK_S, MOST_NOTED = 60, 10_000
# How often an erased conversation is looked at while a later one of its name is at work.
AT_WORK_S = 0.5


class ModelCaches:
    """A `Forget` reaches only live replicas, and leaves no trace in the store for the others.

    So each replica notes which conversations its models have read, and checks that the store still
    has them. The id of a run tells a conversation from a later one of the same name.
    """

    def __init__(self, replica: Replica, remoting: Remoting, children: ChildSupervisor) -> None:
        self._replica, self._remoting, self._children = replica, remoting, children
        self._noted: OrderedDict[str, str | None] = OrderedDict()
        self._lock = threading.Lock()
        self._is_at_work: Callable[[str], bool] = lambda name: False
        self._checking = self._check_again = False
        self._erased: set[str] = set()
        self._awaits_idle = False

    def note(self, conversation: str, run_id: str | None) -> None:
        """From any thread: a model is about to read this conversation."""
        with self._lock:
            self._noted[conversation] = self._noted.pop(conversation, None) or run_id
            if len(self._noted) > MOST_NOTED:
                self._noted.popitem(last=False)

    def start(self, is_at_work: Callable[[str], bool]) -> None:
        self._is_at_work = is_at_work
        self._check_regularly()

    def _check_regularly(self) -> None:
        """A replica may come back, and check, after the models were told but before the erasure."""
        self._replica.call_later(CHECK_S, self._check_regularly)
        self.check()

    def check(self) -> None:
        """Have this replica's models forget what the store has erased."""

        def found(erased: tuple[str, ...] | JobFailed) -> None:
            if not isinstance(erased, JobFailed):
                self._erased.update(erased)
                self._forget_idle()
            self._checking = False
            if self._check_again:
                self.check()

        self._check_again = self._checking
        if self._noted and not (self._checking or self._children.closing):
            self._checking = True
            with self._lock:
                self._children.query(StoreActor, FindErased(dict(self._noted)), found)

    def _forget_idle(self) -> None:
        """A model that forgets a conversation fails its request, so one at work has to wait."""

        def again() -> None:
            self._awaits_idle = False
            self._forget_idle()

        def done(failure: JobFailed | None) -> None:
            if failure:
                log.error("model_forget_failed", exc_info=failure.error)

        if self._children.closing:
            return
        if idle := tuple(name for name in self._erased if not self._is_at_work(name)):
            self.forget_here(ForgetInModel(idle, None), done)
        if self._erased and not self._awaits_idle:
            self._awaits_idle = True
            self._replica.call_later(AT_WORK_S, again)

    def forget_here(self, forget: ForgetInModel, then: Callable[[JobFailed | None], None]) -> None:
        def done(failure: JobFailed | None) -> None:
            if failure:
                with self._lock:
                    self._noted |= dropped
            then(failure)

        self._erased.difference_update(forget.conversations)
        with self._lock:
            dropped = {n: self._noted.pop(n) for n in forget.conversations if n in self._noted}
        self._children.request(ModelActor, forget, done)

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
            others = replicas - {self._replica.address}
            replies = Replies(len(others) + 1, asked)
            self.forget_here(forget, replies.tell)
            for address in others:
                command = ForgetCached(forget.conversations, replies)
                self._remoting.send(address, command, partial(replies.tell, JobFailed(lost)))

        def asked(failure: JobFailed | None) -> None:
            if failure and failure.error is lost and attempt < ATTEMPTS:
                again = partial(self.forget_everywhere, forget, then, attempt + 1)
                self._replica.call_later(RETRY_S, again)
            else:
                then(failure)

        self._children.query(StoreActor, FindReplicas(), ask)
