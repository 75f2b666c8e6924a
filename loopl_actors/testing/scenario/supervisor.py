"""The real supervisor, with an inbox that tells a `Director` when it has nothing to do."""

import threading
from collections.abc import Callable
from typing import Any

import pykka
from pykka._envelope import Envelope

from loopl_actors.actors.messages import CommandInbox
from loopl_actors.actors.supervisor import Supervisor
from loopl_actors.runtime.child import Child
from loopl_actors.testing.clock import Director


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


class DirectedInbox(CommandInbox):
    def __init__(self, director: Director, drive: Callable[[Answer], None]) -> None:
        super().__init__()
        self._director, self._drive = director, drive
        self._driver, self._ended = threading.current_thread(), False
        self.children: Callable[[], dict[type[Child], pykka.ActorRef[Any]]] = dict
        director.busy(self, True)

    def put(self, envelope: Envelope[Any], /) -> None:
        """Whoever asks is at rest until answered. The driver has to bring its answer about."""
        director, future = self._director, envelope.reply_to
        rests = future is not None and threading.current_thread() is not self._driver
        answer = Answer(future, lambda: director.asking(-rests)) if future else None
        with director.changed:
            super().put(Envelope(envelope.message, answer))
            director.busy(self, not self._ended)
            director.asking(rests)
        if answer and not rests:
            self._drive(answer)

    def post(self, message: Any) -> None:
        with self._director.changed:
            super().post(message)
            self._director.busy(self, not self._ended)

    def get(self, timeout: float | None = None) -> Envelope[Any]:
        with self._director.changed:
            if self.empty():
                self._director.busy(self, False)
        return super().get(timeout)

    def end(self) -> None:
        with self._director.changed:
            self._ended = True
            self._director.busy(self, False)


class SimulatedCrash(Exception):
    """The message that makes a `DirectedSupervisor` die without another write."""


class DirectedSupervisor(Supervisor):
    actor_inbox: DirectedInbox

    def __init__(self, inbox: DirectedInbox, *arguments: Any, **keywords: Any) -> None:
        self._create_actor_inbox = lambda: inbox
        super().__init__(*arguments, **keywords)
        inbox.children = lambda: self._hub.crew.refs

    def on_receive(self, message: Any) -> None:
        if isinstance(message, SimulatedCrash):
            raise message
        super().on_receive(message)

    def _actor_loop_teardown(self) -> None:
        super()._actor_loop_teardown()
        self.actor_inbox.end()
