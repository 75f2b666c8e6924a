"""The actor that users talk to."""

import asyncio
import contextlib
import contextvars
import math
import os
import queue
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.conversation.runner import Desk, Order, reject
from loopl_actors.actors.hub import Hub
from loopl_actors.actors.messages import Admit, CommandInbox, Sent, UseLoop, admission
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle import results
from loopl_actors.cycle.agent_spec import AgentSpec
from loopl_actors.hooks import register
from loopl_actors.log import log
from loopl_actors.protocol import answers, commands, queries
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import clean
from loopl_actors.protocol.errors import EventLoopError, RefusedError
from loopl_actors.protocol.events import RunRef
from loopl_actors.protocol.hooks import BeforeModelCallEvent
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.records import RunSpec
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.actor import Actor
from loopl_actors.runtime.child import ChildDied
from loopl_actors.runtime.children import CLOSE_TIMEOUT_S, Crew
from loopl_actors.runtime.clock import Clock, SystemClock
from loopl_actors.runtime.eraser import Eraser
from loopl_actors.runtime.job import Broken, Job
from loopl_actors.runtime.subscribers import answer, refuse
from loopl_actors.storage import open_store
from loopl_actors.tools.decorator import by_name

SHUTTING_DOWN = "the supervisor is shutting down; send it to a new one"


class Supervisor(Actor):
    """Runs any number of conversations. Start it with `Supervisor.start`, and `tell` it commands.

    `store` is a path; with `None`, conversations last as long as the supervisor. Async tools and
    hooks run on `loop`, or else on a loop of our own. `start` raises `StoreError` for a store
    that cannot be written, and `TypeError` or `ValueError` for a bad tool or hook.
    """

    _create_actor_inbox = staticmethod(CommandInbox)

    def __init__(
        self,
        model: Model,
        *,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        system_prompt: str = "",
        hooks: Iterable[Any] = (),
        store: str | os.PathLike[str] | None = None,
        config: AgentConfig = AgentConfig(),  # noqa: B008
        loop: asyncio.AbstractEventLoop | None = None,
        clock: Clock | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, type) or not hasattr(model, "stream"):
            raise TypeError(f"{model!r} is not a model; pass one such as LocalModel(...)")
        if not isinstance(config, AgentConfig):
            raise TypeError(f"config must be an AgentConfig, not {type(config).__name__}")
        setup = AgentSpec(config, clean(system_prompt), by_name(tools), register({}, hooks))
        with contextlib.ExitStack() as undo:
            opened = undo.enter_context(contextlib.closing(open_store(store)))
            unfinished = opened.read(queries.FindUnfinished())
            dormant = {RunRef(run.conversation, run.run_id) for run in unfinished}
            self._orphans = opened.read(queries.FindOrphans())
            clock = SystemClock() if clock is None else clock
            undo.callback(clock.close)
            getattr(model, "open", lambda: None)()
            crew = Crew(model, opened, config, clock, loop, self.actor_inbox.post)
            undo.callback(crew.close)
            crew.start()
            undo.pop_all()
        setup = replace(setup, store=opened.location)
        scope = contextvars.copy_context()
        self._hub = Hub(setup, clock, crew, self.actor_inbox, self._route, model, scope, dormant)
        self._desks: dict[str, Desk] = {}
        self._eraser = Eraser(
            partial(self._hub.job, StoreActor),
            self._forget_in_model,
            lambda name: self._at_desk(name, lambda: None),
        )
        # Commands wait here, in order, while the store says which conversations one is for.
        self._held: deque[Sent] = deque()
        self._looking_up: Command | None = None
        self._shutdowns: list[commands.Shutdown] = []
        self._drain_ends = math.inf
        self._crash: BaseException | None = None

    def _start_actor_loop(self) -> None:
        try:
            super()._start_actor_loop()
        except RuntimeError:
            self._hub.crew.close()
            raise

    def on_start(self) -> None:
        setup = self._hub.setup
        # A hook may redact the request, so the model gets nothing that has not passed it.
        if BeforeModelCallEvent not in setup.hooks:
            specs = tuple(tool.spec for tool in setup.tools.values())
            self._hub.prepare(ModelRequest("", (), setup.system_prompt, specs))
        # In a store of format 1, a parent could end before its sub-agent was stopped.
        for name in self._orphans:
            self._route(name, commands.Stop(name))

    def on_receive(self, message: Any) -> None:
        if isinstance(message, Job):
            self._on_job(message)
        elif isinstance(message, ChildDied):
            self._on_death(message)
        elif isinstance(message, Sent):
            self._on_sent(message)
        else:
            log.warning("not_a_command", message=type(message).__name__)
        while self._held and not self._looking_up:
            sent = self._held.popleft()
            try:
                self._on_command(sent)
            except BaseException as error:
                if isinstance(prompt := sent.command, commands.Prompt):
                    order = Admit(RunSpec(prompt.run_id), prompt.reply_to, sent.scope)
                    reject(self._hub, prompt.conversation, order, results.broken(error), error)
                else:
                    refuse(sent.command, error)
        if self._shutdowns and self._drained():
            self._stop_soon()

    def _on_sent(self, sent: Sent) -> None:
        command = sent.command
        if isinstance(command, commands.GetStatus):
            answer(command, self._status())
            return
        if type(command) is commands.Stop and (desk := self._desks.get(command.conversation)):
            held = [self._looking_up, *(s.command for s in self._held)] if self._looking_up else []
            self._at_desk(desk.name, lambda: desk.stop_early(command, held))
        self._held.append(sent)

    def _drained(self) -> bool:
        """Whether waiting longer would finish nothing, as when runs wait only for approvals."""
        if self._looking_up or self._eraser.unanswered:
            return False
        return not self._desks or (
            self.actor_inbox.empty()
            and not any(
                desk.orders or desk.session.can_progress(self._drain_ends)
                for desk in self._desks.values()
            )
        )

    def _on_job(self, job: Job) -> None:
        replies, over = job.take()
        if over:
            self._hub.crew.owed.pop(job, None)

        def apply() -> None:
            for reply in replies:
                job.on_reply(reply)

        self._at_desk(job.owner.conversation, apply)

    def _route(self, name: str, order: Order) -> None:
        if name not in self._desks:
            self._desks[name] = Desk(name, self._hub)
            self._desks[name].orders += self._eraser.holding(name)
        self._at_desk(name, lambda: self._desks[name].orders.append(order))

    def _at_desk(self, name: str, action: Callable[[], None]) -> None:
        """Act for a conversation, which leaves memory once it is quiet."""
        desk = self._desks.get(name)
        if desk is None:
            action()
            return
        desk.work(action)
        if desk.quiet:
            self._desks.pop(name, None)

    def _on_death(self, death: ChildDied) -> None:
        try:
            self._hub.crew.replace(death)
        except (EventLoopError, RuntimeError) as beyond_repair:
            self._crash = beyond_repair
            self._stop_soon()

    def _on_command(self, sent: Sent) -> None:
        hub, command, scope = self._hub, sent.command, sent.scope
        match command:
            case commands.Prompt():
                order = admission(command, sent, hub.setup.config.limits)
                if self._shutdowns or hub.closing:
                    order.refusal = results.refused("shutdown", SHUTTING_DOWN)
                self._route(command.conversation, order)
            case commands.Shutdown(drain):
                self._shutdowns.append(command)
                self._drain_ends = min(self._drain_ends, hub.clock.now() + drain)
                if not hub.closing:
                    timer = hub.job(None, None, lambda _: self._stop_soon())
                    hub.clock.call_later(drain, lambda: timer.finish(None))
            case commands.Subscribe():
                hub.audience.subscribe(command)
            case commands.Unsubscribe(recipient):
                hub.audience.unsubscribe(recipient)
            case UseLoop(loop):
                hub.crew.loop = loop
            case commands.AddHook(hook):
                hub.setup = replace(hub.setup, hooks=register(hub.setup.hooks, [hook]))
            case commands.Resume() | commands.Forget() if self._shutdowns or hub.closing:
                raise RefusedError(SHUTTING_DOWN)
            case commands.Resume(name):
                then = partial(self._resume, command, scope=scope)
                self._look_up(command, queries.FindUnfinished(name), then)
            case commands.Decide(approval_id):
                decide = partial(self._decide, command)
                self._look_up(command, queries.LocateApproval(approval_id), decide)
            case commands.Forget():
                erasure = self._eraser.begin(command, self._desks.__contains__)
                for name in list(erasure.awaited):
                    self._route(name, erasure)
            case commands.GetApprovals():
                now = hub.clock.now()
                self._query(command, queries.FindApprovals(now), answers.Approvals)
            case commands.ListConversations(idle_for):
                since = hub.clock.now() - idle_for if idle_for else math.inf
                self._query(command, queries.FindConversations(since), answers.Conversations)
            case commands.GetRuns(None, _, run_id, limit):
                self._query(command, queries.FindRuns(None, run_id, limit), self._runs)
            case _:
                self._route(command.conversation, command)  # type: ignore[attr-defined]

    def _forget_in_model(self, names: tuple[str, ...], then: Callable[[Any], None]) -> None:
        location = self._hub.setup.store

        def forget(model: Any) -> None:
            for name in names if hasattr(model, "forget") else ():
                model.forget(name, location)

        self._hub.job(ModelActor, forget, then)

    def _query(self, command: Command, read: queries.Query[Any], then: Any) -> None:
        """Answer a command with what `then` makes of a read."""

        def replied(reply: Any) -> None:
            if isinstance(reply, Broken):
                refuse(command, reply.error)
            else:
                answer(command, then(reply))

        self._ask_store(read, replied)

    def _look_up(
        self, command: Command, read: queries.Query[Any], then: Callable[[Any], None]
    ) -> None:
        """Find the conversations that a command is for, before any later command is taken."""

        def replied(reply: Any) -> None:
            self._looking_up = None
            if isinstance(reply, Broken):
                refuse(command, reply.error)
            else:
                then(reply)

        self._looking_up = command
        self._ask_store(read, replied)

    def _ask_store(self, order: Any, replied: Callable[[Any], None]) -> None:
        for save in list(self._hub.unsaved.values()):
            save()
        self._hub.job(StoreActor, order, replied)

    def _runs(self, runs: Iterable[answers.RunInfo]) -> answers.Runs:
        return answers.Runs(
            tuple(
                desk.as_it_stands(run) if (desk := self._desks.get(run.conversation)) else run
                for run in runs
            )
        )

    def _resume(
        self, command: commands.Resume, runs: Iterable[answers.RunInfo], scope: contextvars.Context
    ) -> None:
        suspended = tuple(run for run in self._runs(runs).runs if run.state == "suspended")
        answer(command, answers.Runs(suspended))
        gone = results.refused("refused", "its conversation was forgotten before it was resumed")
        for run in suspended:
            order = Admit(
                RunSpec(run.run_id), command.reply_to, scope, refusal=gone, purpose="resume"
            )
            self._route(run.conversation, order)

    def _decide(self, command: commands.Decide, name: str | None) -> None:
        if name is None:
            answer(command, answers.Decided(command.approval_id, "unknown"))
        else:
            self._route(name, command)

    def _status(self) -> answers.Status:
        hub = self._hub
        states = [desk.session.state for desk in self._desks.values() if desk.session.state]
        return answers.Status(
            accepting=not (self._shutdowns or hub.closing),
            running=sum(state.run is not None for state in states),
            queued=sum(len(state.queue) for state in states),
            states=dict(Counter(state.state.value for state in states)),
            restarts=dict(hub.crew.restarts),
            abandoned_threads=hub.crew.abandoned_threads,
            store_error=hub.store_error,
            dormant=len(hub.dormant),
        )

    def _stop_soon(self) -> None:
        if not self._hub.closing:
            self._hub.closing = True
            self.stop()

    def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        self._crash = exception_value
        self.on_stop()

    def on_stop(self) -> None:
        """Let the store finish, end every run, and only then answer those who asked us to stop."""
        hub, inbox = self._hub, self.actor_inbox
        hub.closing = True
        inbox.close()
        deadline, others = time.monotonic() + CLOSE_TIMEOUT_S, []
        try:
            while not inbox.empty() or (hub.crew.storing and self._crash is None):
                envelope = inbox.get(max(deadline - time.monotonic(), 0))
                if envelope.reply_to:
                    others.append(envelope.reply_to)
                if isinstance(envelope.message, Job | ChildDied | Sent):
                    self._guarded(partial(self.on_receive, envelope.message))
        except queue.Empty:
            pass
        self._guarded(self._end_runs)
        self._guarded(hub.crew.close)
        for command in self._shutdowns:
            answer(command, answers.Done(command))
        for future in others:
            future.set(None)

    def _guarded(self, part: Callable[[], None]) -> None:
        """One part of stopping. Its failure must not leave those who wait for the rest waiting."""
        try:
            part()
        except BaseException:
            log.exception("shutdown_step_failed")

    def _end_runs(self) -> None:
        hub, ending = self._hub, results.suspended(durable=self._hub.setup.store is not None)
        error: BaseException = RefusedError(SHUTTING_DOWN)
        if self._crash is not None:
            error = self._crash
            log.error("supervisor_failed", exc_info=self._crash)
            ending = results.failed("internal_error", "The supervisor stopped", self._crash)
        # After a crash, the store may never answer what the held commands wait for.
        while job := next((job for job in hub.crew.owed if not job.owner.conversation), None):
            job.finish(Broken(error))
            self.on_receive(job)
        for desk in list(self._desks.values()):
            self._guarded(partial(desk.session.drop, ending, self._crash))
            while desk.orders:
                desk.turn_down(desk.orders.popleft(), error)
        self._desks.clear()
        self._eraser.close(error)
