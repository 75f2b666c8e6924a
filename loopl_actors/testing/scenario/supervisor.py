"""The real supervisor, wrapped so that a `DeterministicScheduler` knows when it is at rest."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import pykka

from loopl_actors.actors.messages import CommandInbox
from loopl_actors.actors.store import StoreActor
from loopl_actors.actors.supervisor import Supervisor
from loopl_actors.cycle.effects import ReduceContext
from loopl_actors.runtime.actor import ping
from loopl_actors.runtime.children import Child
from loopl_actors.runtime.executor import Invocation
from loopl_actors.runtime.job import Job
from loopl_actors.testing.clock import DeterministicScheduler


class Answer(pykka.Future[Any]):
    """Stands in for a future, to learn of the moment that it is set."""

    def __init__(self, future: pykka.Future[Any], then: Callable[[], None]) -> None:
        super().__init__()
        self._future, self._then = future, then
        self.given = False

    def set(self, value: Any = None) -> None:
        self.give()
        self._future.set(value)

    def set_exception(self, exc_info: Any = None) -> None:
        self.give()
        self._future.set_exception(exc_info)

    def give(self) -> None:
        if not self.given:
            self._then()
            self.given = True


def wait_for(scheduler: DeterministicScheduler, ref: pykka.ActorRef[Any], worker: object) -> None:
    """Keep `worker` busy until an actor has handled all that it has been sent."""
    scheduler.busy(worker, True)
    ping(ref, answer := Answer(pykka.ThreadingFuture(), partial(scheduler.busy, worker, False)))
    if not ref.is_alive():
        answer.give()


class ScheduledInbox(CommandInbox):
    """Busy while it has messages. `drive` plays the scenario until the test's `ask` is answered."""

    def __init__(self, scheduler: DeterministicScheduler, drive: Callable[[Answer], None]) -> None:
        super().__init__()
        self.scheduler, self._drive = scheduler, drive
        self._driver, self._ended = threading.current_thread(), False
        self.children: dict[type[Child[Any]], pykka.ActorRef[Any]] = {}
        scheduler.busy(self, True)

    def accept(self, message: object, future: pykka.Future[Any] | None) -> None:
        """Whoever asks is at rest until answered. The driver has to bring its answer about."""
        scheduler = self.scheduler
        rests = future is not None and threading.current_thread() is not self._driver
        answer = Answer(future, lambda: scheduler.asking(-rests)) if future else None
        with scheduler.changed:
            super().accept(message, answer)
            scheduler.busy(self, not self._ended)
            scheduler.asking(rests)
        if answer and not rests:
            self._drive(answer)

    def post(self, message: object) -> None:
        with self.scheduler.changed:
            super().post(message)
            self.scheduler.busy(self, not self._ended)

    def get(self, timeout: float | None = None) -> Any:
        with self.scheduler.changed:
            if self.empty():
                self.scheduler.busy(self, False)
        return super().get(timeout)

    def end(self) -> None:
        with self.scheduler.changed:
            self._ended = True
            self.scheduler.busy(self, False)


class SimulatedCrash(Exception):
    """The message that makes a `ScheduledSupervisor` die without another write."""


class ScheduledSupervisor(Supervisor):
    """Tells its inbox's scheduler of every job that it sends, and of all user code that runs."""

    def __init__(self, inbox: ScheduledInbox, *arguments: Any, **keywords: Any) -> None:
        self._inbox, self._scheduler = inbox, inbox.scheduler
        super().__init__(*arguments, clock=inbox.scheduler, **keywords)
        inbox.children = self._children.refs
        # The conversation manager of each reduction, which is at rest while its hooks work.
        self._managers: dict[Job[object], Invocation] = {}
        self._children.tell = partial(self._tell, self._children.tell)  # type: ignore[method-assign]
        models, tools, hooks = self._resources.models, self._resources.tools, self._resources.hooks
        for_models = models.executor, models.background
        for executor in *for_models, tools.executor, tools.searcher, hooks.executor:
            executor.submit = partial(self._submit, executor.submit)  # type: ignore[method-assign]

    def new_inbox(self) -> CommandInbox:
        return self._inbox

    def _tell(self, tell: Callable[..., None], child: type[Child[Any]], job: Job[object]) -> None:
        if child is StoreActor and not job.over:
            self._scheduler.busy(job, True)
        self._scheduler.hold_replies(job)
        tell(child, job)
        if child is not StoreActor:
            wait_for(self._scheduler, self._children.refs[child], object())

    def _submit(self, submit: Callable[[Invocation], None], invocation: Invocation) -> None:
        busy, job = self._scheduler.busy, invocation.job
        done, exited = invocation.done, invocation.exited

        def hook_done(value: Any, error: BaseException | None) -> None:
            busy(manager, True)
            done(value, error)

        def on_exit() -> None:
            exited()
            busy(invocation, False)

        invocation.exited = on_exit
        busy(invocation, True)
        if manager := self._managers.get(job):
            invocation.done = hook_done
            busy(manager, False)
        elif isinstance(job.message, ReduceContext):
            self._managers[job] = invocation
        submit(invocation)

    def on_receive(self, message: object) -> None:
        if isinstance(message, SimulatedCrash):
            raise message
        super().on_receive(message)

    def on_exit(self) -> None:
        super().on_exit()
        self._inbox.end()
