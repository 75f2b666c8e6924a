"""The commands for one conversation, carried out in the order that they came."""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.audience import answer, deliver, refuse
from loopl_actors.actors.hook_bus import HookBus, ParseOutput
from loopl_actors.actors.hub import Hub
from loopl_actors.actors.job import Broken
from loopl_actors.actors.model import ModelActor
from loopl_actors.actors.orders import Abandon, Admit
from loopl_actors.actors.session import Route, Session
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle import endings
from loopl_actors.cycle.inputs import OutputChecked, Submit, Wake
from loopl_actors.cycle.state import State
from loopl_actors.protocol import answers, events
from loopl_actors.protocol.commands import (
    Command,
    Decide,
    Forget,
    GetMessages,
    GetRuns,
    ReplaceMessages,
    Stop,
)
from loopl_actors.protocol.errors import RefusedError
from loopl_actors.protocol.result import AgentResult
from loopl_actors.storage.store import Store


class Desk:
    """An order stays first in line while it waits for the store."""

    def __init__(self, name: str, hub: Hub) -> None:
        self.name, self.hub = name, hub
        self.session = Session(name, hub)
        self.orders: deque[Admit | Command] = deque()
        self._waiting = False

    @property
    def quiet(self) -> bool:
        """Whether all that there is to know of the conversation is in the store."""
        outbox = self.session.outbox
        return not (self.orders or self.session.routes or outbox.committing or outbox.unsaved)

    def work(self, action: Callable[[], None]) -> None:
        """Act, then carry out the orders that can be. A fault of ours fails this conversation."""
        try:
            action()
        except BaseException as error:
            self.session.fail(error)
        while self.orders and not self._waiting:
            order = self.orders[0]
            try:
                if not self._try(order):
                    break
            except BaseException as error:
                self.session.fail(error)
                if isinstance(order, Command):
                    refuse(order, error)
                if self.orders and self.orders[0] is order:
                    self.orders.popleft()

    def _try(self, order: Admit | Command) -> bool:
        """Take the first order one step further. False if it must wait for a commit."""
        session = self.session
        query = isinstance(order, GetMessages | GetRuns | Forget)
        # A run that was suspended has no route to show that its end is still being committed.
        restored = isinstance(order, Admit) and order.task.run_id in session.restored
        if session.outbox.committing and (query or restored or not session.state):
            return False
        if query:
            self._query(order)
        elif not session.state:
            self._load(order)
        elif isinstance(order, Stop | Decide | ReplaceMessages):
            self.orders.popleft()
            session.step(order)
        elif isinstance(order, Abandon):
            self.orders.popleft()
            session.fail(order.cause)
        else:
            assert isinstance(order, Admit)
            if order.result:
                self._repeat(order, order.result)
            elif order.looked_up or order.task.run_id in session.routes:
                self.orders.popleft()
                self._admit(order)
            else:
                self._load(order)
        return True

    def _wait(self, child: Any, order: Any, then: Callable[[Any], None]) -> None:
        def replied(reply: Any) -> None:
            self._waiting = False
            if isinstance(reply, Broken):
                self.turn_down(self.orders.popleft(), reply.error)
            else:
                then(reply)

        self._waiting = True
        if child is StoreActor:
            self.session.outbox.read(order, replied)
        else:
            self.hub.job(child, order, replied, self.name)

    def _load(self, order: Admit | Command) -> None:
        name, loaded = self.name, self.session.state is not None

        def read(store: Store) -> Any:
            result = store.result(name, order.task.run_id) if isinstance(order, Admit) else None
            return None if loaded else store.snapshot(name), result

        def then(reply: Any) -> None:
            if reply[0]:
                self.session.load(reply[0])
            if isinstance(order, Admit):
                order.looked_up, order.result = True, reply[1]

        self._wait(StoreActor, read, then)

    def _admit(self, order: Admit) -> None:
        session, task = self.session, order.task
        assert session.state is not None
        stored = session.state.queue if session.state.state is State.SUSPENDED else ()
        wakes = any(ticket.task.run_id == task.run_id for ticket in stored)
        for ticket in stored if wakes else ():
            session.routes[ticket.task.run_id] = Route(ticket.task, order.scope, accepted=True)
        listeners = [order.listener] if order.listener else []
        if route := session.routes.get(task.run_id):
            route.shape = route.shape or order.shape
            route.listeners += listeners
            if route.accepted:
                self._tell(order, events.Accepted())
            if wakes:
                session.step(Wake())
        elif order.refusal:
            reject(self.hub, self.name, order, order.refusal)
        else:
            session.routes[task.run_id] = Route(task, order.scope, order.shape, listeners)
            session.step(Submit(task, order.if_busy))

    def _repeat(self, order: Admit, result: AgentResult) -> None:
        """Give a prompt that has run before its result, with the output as its type again."""
        run = events.RunRef(self.name, order.task.run_id)

        def send(result: AgentResult, cause: BaseException | None = None) -> None:
            self.orders.popleft()
            self._tell(order, events.Accepted())
            deliver(order.listener, events.terminal(result, run, order.task.parent, cause))

        def parsed(reply: OutputChecked) -> None:
            if reply.error:
                what = "The stored answer does not fit the output type"
                send(endings.failed("invalid_output", what, reply.error), reply.error)
            else:
                send(replace(result, output=reply.output))

        if order.shape is None or result.output is None or self.hub.closing:
            send(result)
        else:
            self._wait(HookBus, ParseOutput("", order.shape, result.text), parsed)

    def _tell(self, order: Admit, event: events.Event) -> None:
        deliver(order.listener, replace(event, conversation=self.name, run_id=order.task.run_id))

    def _query(self, command: Any) -> None:
        name = self.name

        def done(reply: Any) -> None:
            answer(self.orders.popleft(), reply)  # type: ignore[arg-type]

        if isinstance(command, GetMessages):
            read = Store.history if command.history else Store.window
            self._wait(StoreActor, lambda store: answers.Messages(name, read(store, name)), done)
        elif isinstance(command, GetRuns):
            self._wait(
                StoreActor,
                lambda store: store.runs(name, command.run_id, command.limit),
                lambda runs: done(answers.Runs(tuple(map(self.as_it_stands, runs)))),
            )
        elif self.session.routes:
            self.turn_down(
                self.orders.popleft(),
                RefusedError(f"{name!r} is running; send Stop, wait for its end, then forget it"),
            )
        else:
            self._forget(lambda: done(answers.Done(command)))

    def _forget(self, done: Callable[[], None]) -> None:
        """The model goes first: if it fails, the store still knows which sub-agents there were."""
        name, path = self.name, self.hub.setup.store
        self.session.state, self.session.outbox.unsaved = None, []

        def in_model(names: list[str]) -> None:
            def erase(model: Any) -> None:
                for each in names if hasattr(model, "forget") else ():
                    model.forget(each, path)

            self._wait(ModelActor, erase, lambda _: in_store(names))

        def in_store(names: list[str]) -> None:
            self._wait(StoreActor, lambda store: store.forget(names), scrub)

        def scrub(_: None) -> None:
            self._wait(StoreActor, Store.scrub, lambda _: done())

        self._wait(StoreActor, lambda store: store.family(name), in_model)

    def as_it_stands(self, run: answers.RunInfo) -> answers.RunInfo:
        state = self.session.state
        if run.result or run.run_id not in self.session.routes or not state:
            return run
        queued = any(t.task.run_id == run.run_id and not t.progress.host for t in state.queue)
        return replace(run, state="queued" if queued else "running")

    def turn_down(self, order: Admit | Command, error: BaseException) -> None:
        if isinstance(order, Command):
            refuse(order, error)
        else:
            reject(self.hub, self.name, order, endings.broken(error), error)


def reject(
    hub: Hub, name: str, order: Admit, ending: AgentResult, cause: BaseException | None = None
) -> None:
    """End a prompt that never reached its conversation."""
    run = events.RunRef(name, order.task.run_id)
    event = events.terminal(ending, run, order.task.parent, cause)
    hub.audience.publish(event, [order.listener] if order.listener else [])
