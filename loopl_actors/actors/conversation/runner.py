"""The commands for one conversation, carried out in the order that they came."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.conversation.live_runs import Route
from loopl_actors.actors.hook_bus import HookBus, ParseOutput
from loopl_actors.actors.hub import Hub
from loopl_actors.actors.messages import Abandon, Admit, Leave
from loopl_actors.actors.session import Session
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle import results
from loopl_actors.cycle.inputs import OutputChecked, Submit, Wake
from loopl_actors.protocol import answers, events, queries
from loopl_actors.protocol.commands import (
    Command,
    Decide,
    Forget,
    GetMessages,
    GetRuns,
    Prompt,
    ReplaceMessages,
    Stop,
)
from loopl_actors.protocol.output import json_in
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.eraser import Erasure
from loopl_actors.runtime.job import Broken
from loopl_actors.runtime.subscribers import answer, deliver, refuse

Order = Admit | Command | Erasure


class Desk:
    """An order stays first in line while it waits for the store."""

    def __init__(self, name: str, hub: Hub) -> None:
        self.name, self.hub = name, hub
        self.session = Session(name, hub)
        self.orders: deque[Order] = deque()
        self._waiting = False

    @property
    def quiet(self) -> bool:
        """Whether all that there is to know of the conversation is in the store."""
        outbox = self.session.outbox
        return not (self.orders or self.session.routes or outbox.committing or outbox.unsaved)

    def work(self, action: Callable[[], None]) -> None:
        """Act, then carry out the orders that can be. A fault of ours fails this conversation."""
        self._guard(action)
        while self.orders and not self._waiting:
            order = self.orders[0]
            try:
                if not self._try(order):
                    break
            except BaseException as error:
                self.session.fail(error)
                if self.orders and self.orders[0] is order:
                    self.turn_down(self.orders.popleft(), error)
                elif isinstance(order, Command):
                    refuse(order, error)
        self._guard(self.session.follow_suspended_child)

    def _guard(self, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:
            self.session.fail(error)

    def stop_early(self, stop: Stop, held: Iterable[Command]) -> None:
        """Cut a run short now, though the `Stop` has yet to wait its turn behind other commands.

        Not if one of those would be answered otherwise for it.
        """
        state, ahead = self.session.state, [*self.orders, *held]
        if not (ahead and state and state.run) or state.dormant:
            return
        asked = {call.approval.approval_id for call in state.calls if call.approval}
        if not any(_depends_on_run(order, self.name, asked) for order in ahead):
            self.session.step(stop)

    def _try(self, order: Order) -> bool:
        """Take the first order one step further. False if it must wait."""
        session = self.session
        reads = isinstance(order, GetMessages | GetRuns | Erasure)
        # A run that was suspended has no route to show that its end is still being committed.
        restored = isinstance(order, Admit) and order.spec.run_id in session.restored
        unsettled = not session.state or session.state.dormant
        if session.outbox.committing and (reads or restored or unsettled):
            return False
        if isinstance(order, Erasure):
            return self._make_way(order)
        if isinstance(order, GetMessages | GetRuns):
            self._query(order)
        elif isinstance(order, Leave):
            self.orders.popleft()
            session.leave(order.run_id or "", order.listener)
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
            elif order.looked_up or order.spec.run_id in session.routes:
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

    def _load(self, order: Order) -> None:
        run_id = order.spec.run_id if isinstance(order, Admit) else None

        def then(reply: Any) -> None:
            if reply[0]:
                self.session.load(reply[0])
            if isinstance(order, Admit):
                order.looked_up, order.result = True, reply[1]

        self._wait(StoreActor, queries.Load(self.name, run_id, self.session.state is None), then)

    def _admit(self, order: Admit) -> None:
        session, task = self.session, order.spec
        assert session.state is not None
        stored = session.state.queue if session.state.dormant else ()
        suspended = [t.spec for t in stored if t.spec.run_id == task.run_id and not t.closing]
        for each in suspended:
            session.revive(each)
        if route := session.routes.get(task.run_id):
            same = (task.text, task.context) == (route.spec.text, route.spec.context)
            if route.scope is None and (same or order.purpose != "prompt"):
                route.scope = order.scope
            route.shape = route.shape or order.shape
            if order.listener is not None:
                route.attach(order.listener, self.name)
            if order.purpose == "stop":
                session.step(Stop(self.name, task.run_id))
            elif suspended:
                session.step(Wake())
        elif order.refusal:
            reject(self.hub, self.name, order, order.refusal)
        else:
            listeners = [] if order.listener is None else [order.listener]
            route = Route(task, order.scope, order.shape, listeners, starter=order.listener)
            session.routes[task.run_id] = route
            session.step(Submit(task, order.if_busy))

    def _repeat(self, order: Admit, result: AgentResult) -> None:
        """Give a prompt that has run before its result, with the output as its type again."""
        run = events.RunRef(self.name, order.spec.run_id)

        def send(result: AgentResult, cause: BaseException | None = None) -> None:
            self.orders.popleft()
            self._tell(order, events.Accepted())
            deliver(order.listener, events.terminal(result, run, order.spec.parent, cause))

        def parsed(reply: OutputChecked) -> None:
            if reply.error is not None:
                what = "The stored answer does not fit the output type"
                send(results.failed("invalid_output", what, reply.error), reply.error)
            else:
                send(replace(result, output=reply.output))

        if order.shape is None or result.output is None or self.hub.closing:
            send(result)
        else:
            self._wait(HookBus, ParseOutput("", order.shape, json_in(result.text)), parsed)

    def _tell(self, order: Admit, event: events.Event) -> None:
        deliver(order.listener, replace(event, conversation=self.name, run_id=order.spec.run_id))

    def _query(self, command: GetMessages | GetRuns) -> None:
        name = self.name

        def done(reply: Any) -> None:
            self.orders.popleft()
            answer(command, reply)

        if isinstance(command, GetMessages):
            read = queries.ReadHistory(name) if command.history else queries.ReadWindow(name)
            self._wait(StoreActor, read, lambda messages: done(answers.Messages(name, messages)))
        else:
            self._wait(
                StoreActor,
                queries.FindRuns(name, command.run_id, command.limit),
                lambda runs: done(answers.Runs(tuple(map(self.as_it_stands, runs)))),
            )

    def _make_way(self, erasure: Erasure) -> bool:
        """Leave the conversation to the eraser until it lets go, unless it is running."""
        session = self.session
        if self.name in erasure.holds:
            erasure.reach(self.name, busy=bool(session.routes or session.outbox.unsaved))
        if self.name in erasure.holds:
            session.state = None
            return False
        self.orders.popleft()
        return True

    def as_it_stands(self, run: answers.RunInfo) -> answers.RunInfo:
        state = self.session.state
        if run.result or run.run_id not in self.session.routes or not state:
            return run
        queued = any(t.spec.run_id == run.run_id and not t.progress.host for t in state.queue)
        return replace(run, state="queued" if queued else "running")

    def turn_down(self, order: Order, error: BaseException) -> None:
        if isinstance(order, Erasure):
            order.reach(self.name, busy=True)
        elif isinstance(order, Command):
            refuse(order, error)
        else:
            reject(self.hub, self.name, order, results.broken(error), error)


def _depends_on_run(order: Order, name: str, approvals: set[str]) -> bool:
    """Whether an order would be answered otherwise if the conversation's run had ended."""
    match order:
        case Decide(approval_id):
            return approval_id in approvals
        case Prompt(if_busy="reject") | ReplaceMessages():
            return order.conversation == name
        case Forget():
            return name in (order.conversation, *order.more)
    return isinstance(order, Erasure) or (isinstance(order, Admit) and order.if_busy == "reject")


def reject(
    hub: Hub, name: str, order: Admit, ending: AgentResult, cause: BaseException | None = None
) -> None:
    """End a prompt that never reached its conversation."""
    run = events.RunRef(name, order.spec.run_id)
    event = events.terminal(ending, run, order.spec.parent, cause)
    if order.purpose == "stop":
        deliver(order.listener, event)  # Nobody else has heard of a sub-agent that never began.
    else:
        hub.audience.publish(event, [] if order.listener is None else [order.listener])
