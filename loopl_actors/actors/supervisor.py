"""The actor that users talk to. It routes their commands, and supervises the four children."""

import asyncio
import contextlib
import contextvars
import math
import os
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from loopl_actors.actors import messages
from loopl_actors.actors.conversation.deadlines import DeadlineTimer
from loopl_actors.actors.conversation.live_runs import Dormant
from loopl_actors.actors.conversation.resuming import Resuming
from loopl_actors.actors.conversation.router import Router
from loopl_actors.actors.conversation.runner import ConversationRunner
from loopl_actors.actors.conversation.scheduler import Scheduler
from loopl_actors.actors.eraser import Eraser
from loopl_actors.actors.hook_bus import HookBus, HookRegistry
from loopl_actors.actors.messages import AskStore, Envelope, StartOrAttach
from loopl_actors.actors.model.actor import ModelActor, ModelRegistry
from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.replicas.failover import Failover
from loopl_actors.actors.replicas.messages import ForgetCached
from loopl_actors.actors.replicas.replica import Replica
from loopl_actors.actors.store import StoreActor
from loopl_actors.actors.tool_pool import ToolPool, ToolRegistry
from loopl_actors.cycle import effects, results
from loopl_actors.cycle.agent_spec import AgentSpec
from loopl_actors.cycle.state import State
from loopl_actors.cycle.tool_search import first_specs
from loopl_actors.log import log
from loopl_actors.protocol import answers, commands, ownership, queries
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import clean
from loopl_actors.protocol.errors import EventLoopError, RefusedError, describe
from loopl_actors.protocol.hooks import BeforeModelCallEvent
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.records import Batch, RunSpec
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.actor import Actor
from loopl_actors.runtime.children import CLOSE_TIMEOUT_S, ChildDied, ChildSupervisor
from loopl_actors.runtime.clock import Clock, SystemClock
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.subscribers import Subscribers, answer, refuse
from loopl_actors.runtime.threads import DaemonThreadPool, LoopThread
from loopl_actors.storage import open_channel, open_store
from loopl_actors.storage.channel import Daemons, Letter, Lost
from loopl_actors.window.sliding import SlidingWindowConversationManager

SHUTTING_DOWN = "the supervisor is shutting down; send it to a new one"
# How many slow reads of a store file go on at once.
READERS = 2
# What is still handled once the inbox has been closed.
LAST_MESSAGES = Job, ChildDied, StartOrAttach, Envelope, Command, Letter, Lost


class Supervisor(Actor):
    """Runs any number of conversations. Start it with `Supervisor.start`, and `tell` it commands.

    `models` are others that a prompt or a sub-agent can choose by name.
    `store` is a path or a `postgresql://` URL; with `None`, conversations last as long as the
    supervisor. Async tools and hooks run on `loop`, or else on a loop of our own. `start` raises
    `StoreError` for a store that cannot be written, and `TypeError` or `ValueError` for a bad tool
    or hook.
    """

    def __init__(
        self,
        model: Model,
        *,
        models: Mapping[str, Model] | None = None,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        system_prompt: str = "",
        hooks: Iterable[Any] = (),
        store: str | os.PathLike[str] | None = None,
        config: AgentConfig = AgentConfig(),  # noqa: B008
        loop: asyncio.AbstractEventLoop | None = None,
        clock: Clock | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, AgentConfig):
            raise TypeError(f"config must be an AgentConfig, not {type(config).__name__}")
        with contextlib.ExitStack() as resources:
            self._clock = SystemClock() if clock is None else clock
            resources.callback(self._clock.close)
            self._loop = LoopThread("loopl-tool-loop", config.limits.threads)
            self._loop.host_loop = loop
            self._tools = ToolRegistry(tools, config, self._clock, self._loop)
            self._hooks = HookRegistry(hooks, config, self._clock, self._loop)
            self._models = ModelRegistry(model, models, config, self._clock, self._hooks.executor)
            self._models.check_sub_agents(self._tools.by_name.values())
            sliding = SlidingWindowConversationManager().reduce_context
            pure = sliding if config.conversation_manager is None else None
            self._spec = AgentSpec(config, clean(system_prompt), pure_manager=pure)
            self._start_children(store, resources)
            self._resources = resources.pop_all()
        self._start_routing()
        self._store_error: str | None = None
        self._shutdowns: list[commands.Shutdown] = []
        self._drain_ends = math.inf
        self._crash: BaseException | None = None

    def _start_children(
        self, location: str | os.PathLike[str] | None, resources: contextlib.ExitStack
    ) -> None:
        """Open what each child owns, and start the child. `resources` closes them in reverse."""
        readers = DaemonThreadPool("loopl-reader", READERS)
        pools = self._hooks.executor.threads, self._tools.executor.threads
        for resource in (self._models, *pools, self._tools.searcher.threads, self._loop):
            resources.callback(resource.close)
        store = self._store = resources.enter_context(contextlib.closing(open_store(location)))
        channel = open_channel(location, daemon=True) if store.location else None
        if channel:
            channel.start(self.actor_inbox.post)
            resources.callback(channel.close)
        resources.callback(readers.close)
        self._spec = replace(self._spec, durable=bool(store.location), state_path=store.state_path)
        self._dormant = Dormant(store.read(queries.CountUnfinished()))
        self._orphans = () if store.is_shared else store.read(queries.FindOrphans())
        self._stored_schedules = store.read(queries.CountSchedules())
        self._models.open()
        max_restarts = self._spec.config.limits.max_restarts
        self._children = ChildSupervisor(self.actor_inbox, self._clock, max_restarts)
        resources.callback(self._children.close)
        self._children.start(StoreActor, store, readers)
        self._children.start(ModelActor, self._models)
        self._children.start(ToolPool, self._tools)
        self._children.start(HookBus, self._hooks)
        self._remoting = Remoting(channel, self._children, self.on_receive) if channel else None
        self._replica = None
        if self._remoting and store.is_shared:
            real_time = resources.enter_context(contextlib.closing(SystemClock()))
            self._replica = Replica(self._remoting, self._children, real_time)

    def _start_routing(self) -> None:
        children, deadlines, replica = self._children, DeadlineTimer(self._children), self._replica
        self._subscribers = Subscribers()
        self._eraser = Eraser(children, self._spec.state_path, replica)
        spec = partial(_current_spec, self._spec, self._models, self._tools, self._hooks)
        parts = children, self._subscribers, deadlines, self._eraser, spec, self._dormant, replica
        self._router = router = Router(*parts)
        address = replica.address if replica else None
        self._schedules = Scheduler(
            children,
            deadlines,
            router.route,
            lambda: self._accepting,
            self._stored_schedules,
            address,
        )
        self._failover = replica and Failover(replica, children, router, self._schedules)

    def new_inbox(self) -> messages.CommandInbox:
        return messages.CommandInbox()

    def on_start(self) -> None:
        # A hook may redact the request, so the model gets nothing that has not passed it.
        for name, model in self._models.by_name.items():
            if model.prepares and BeforeModelCallEvent not in self._hooks.by_event:
                spec = _current_spec(self._spec, self._models, self._tools, self._hooks)
                prefix = ModelRequest("", (), spec.system_prompt, first_specs(spec, name))
                hint = effects.Prepare(prefix, model=name)
                self._children.request(ModelActor, hint, lambda reply: None)
        # In a store of format 1, a parent could end before its sub-agent was stopped.
        for name in self._orphans:
            self._router.route(name, commands.Stop(name))
        if self._failover:
            self._failover.poll()

    def on_receive(self, message: object) -> None:
        match message:
            case Job():
                self._on_job(message)
            case StartOrAttach():
                self._on_prompt(message)
            case Envelope(command, scope):
                self._on_resume(command, scope)
            case Command():
                try:
                    self._on_command(message)
                except BaseException as error:
                    refuse(message, error)
            case Letter() | Lost() | Daemons() if self._remoting:
                daemons = self._remoting.daemons
                self._remoting.take(message)
                if self._failover and self._remoting.daemons != daemons:
                    self._failover.on_replicas_changed()
            case ChildDied():
                try:
                    self._children.restart(message)
                except (EventLoopError, RuntimeError) as beyond_repair:
                    self._crash = beyond_repair
                    self._stop_soon()
            case _:
                log.warning("not_a_command", message=type(message).__name__)
        if not self._children.closing:
            self._router.go_on_resuming()
        if self._shutdowns and self._drained():
            self._stop_soon()

    def _on_job(self, job: Job[object]) -> None:
        name = job.owner.conversation
        from_store = name and self._children.in_flight.get(job) is StoreActor
        for reply in self._children.collect(job):
            if from_store and isinstance(reply, JobFailed):
                self._store_error = describe(reply.error)
            elif isinstance(job.message, Batch):
                self._store_error = None
            if isinstance(job.message, queries.Erase):
                self._schedules.recount()
            job.on_reply(reply)
        self._router.advance(name)
        while self._eraser.released:
            self._router.advance(self._eraser.released.popleft())

    def _on_prompt(self, prompt: StartOrAttach) -> None:
        prompt.refusal = self._refusal(prompt.spec) or prompt.refusal
        self._router.route(prompt.conversation, prompt)

    def _refusal(self, spec: RunSpec | commands.Schedule) -> AgentResult | None:
        limit = self._spec.config.limits.max_prompt_chars
        size = len(spec.text or "") + len(spec.system_prompt or "")
        size += 0 if spec.context is None else len(msgspec.json.encode(spec.context))
        if not self._accepting:
            return results.refused("shutdown", SHUTTING_DOWN)
        if size > limit:
            why = f"it has {size} characters, and max_prompt_chars is {limit}"
            return results.refused("too_large", f"{why}; shorten it or raise that limit")
        return None

    def _on_command(self, command: Command) -> None:
        now = self._clock.now()
        match command:
            case commands.Decide(wait_id) | commands.Deliver(wait_id):
                self._router.route_by_wait(wait_id, command)
            case commands.GetPending(name):
                self._router.query(command, queries.FindPending(now, name), answers.Pending)
            case commands.GetDecisions(name, _, approval_id):
                self._router.query(
                    command, queries.FindDecisions(name, approval_id), answers.Decisions
                )
            case commands.Schedule() if refusal := self._refusal(command):
                raise RefusedError(refusal.summary)
            case commands.Schedule() | commands.Unschedule() | commands.GetSchedules():
                self._schedules.take(command)
            case commands.GetStatus() if self._failover:
                self._failover.answer_status(command, self._status())
            case commands.GetStatus():
                answer(command, self._status())
            case commands.GetApprovals():
                self._router.query(command, queries.FindApprovals(now), answers.Approvals)
            case commands.ListConversations(idle_for):
                since = now - idle_for if idle_for else math.inf
                self._router.query(command, queries.FindConversations(since), answers.Conversations)
            case commands.GetRuns(None):
                self._router.after_lookups(partial(self._router.list_runs, command))
            case commands.GetImage(image_id):
                self._router.query(
                    command, queries.ReadImages((image_id,)), partial(_image, command)
                )
            case commands.Forget():
                if not self._accepting:
                    raise RefusedError(SHUTTING_DOWN)
                erasure = self._eraser.begin(command, self._router.runners.__contains__)
                for name in list(erasure.awaited):
                    self._router.route(name, erasure)
            case commands.ForgetNotes():
                if not self._accepting:
                    raise RefusedError(SHUTTING_DOWN)
                self._eraser.forget_notes(command)
            case ForgetCached() if self._replica:
                self._replica.forget_here(command)
            case AskStore(message):
                self._router.query(command, message, lambda reply: [reply])
            case commands.Subscribe():
                self._subscribers.subscribe(command)
            case commands.Unsubscribe(recipient):
                self._subscribers.unsubscribe(recipient)
            case commands.AddHook(hook):
                self._hooks.add(hook)
            case commands.AddTool(tool):
                self._models.check_sub_agents([tool])
                self._tools.add(tool)
                answer(command, answers.Done(command))
            case commands.RemoveTool(name):
                self._tools.remove(name)
                answer(command, answers.Done(command))
            case messages.UseLoop(loop):
                self._loop.host_loop = loop
            case commands.Shutdown(drain):
                self._shutdowns.append(command)
                self._store.stop_waiting(drain)
                if self._failover:
                    self._failover.take_over(None)
                self._drain_ends = min(self._drain_ends, now + drain)
                self._router.after_lookups(
                    partial(self._children.call_later, drain, self._stop_soon)
                )
            case _:
                self._router.route(command.conversation, command)  # type: ignore[attr-defined]

    def _status(self) -> answers.Status:
        states = [runner.state for runner in self._router.runners.values() if runner.state]
        registries, parked = (self._models, self._tools, self._hooks), self._router.parked
        waiting = Counter({State.RUNNING_TOOLS.value: parked.running})
        return answers.Status(
            accepting=self._accepting,
            running=sum(state.run is not None for state in states) + parked.running,
            queued=sum(len(state.queue) for state in states) + parked.queued,
            states=dict(Counter(state.state.value for state in states) + waiting),
            restarts=dict(self._children.restarts),
            abandoned_threads=sum(len(each.executor.abandoned) for each in registries),
            store_error=self._store.outage or self._store_error,
            dormant=self._dormant.count + self._schedules.dormant,
        )

    def _on_resume(self, command: commands.Resume, scope: contextvars.Context) -> None:
        if not self._accepting:
            refuse(command, RefusedError(SHUTTING_DOWN))
        elif command.conversation is None:
            self._router.resume(Resuming(command, scope), self._schedules.arm)
            if self._failover:
                self._failover.take_over(scope)
        else:
            self._router.resume(Resuming(command, scope))

    # Stopping

    @property
    def _accepting(self) -> bool:
        return not (self._shutdowns or self._children.closing)

    def _drained(self) -> bool:
        """Whether waiting longer would finish nothing, as when runs wait only for commands."""
        if self._router.is_routing or self._eraser.unanswered:
            return False
        if self._replica and self._replica.forwarder.can_progress:
            return False
        busy = (runner.can_progress(self._drain_ends) for runner in self._router.runners.values())
        return not self._router.runners or (self.actor_inbox.empty() and not any(busy))

    def _stop_soon(self) -> None:
        if not self._children.closing:
            self._children.closing = True
            self.stop()

    def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        self._crash = exception_value
        self.on_stop()

    def on_stop(self) -> None:
        """Let the store finish, end every run, and only then answer those who asked us to stop."""
        self._children.closing = True
        self.actor_inbox.close()
        self._store.stop_waiting(0)
        askers = self._let_store_finish()
        _log_failure(self._end_runs)
        _log_failure(self._hand_over)
        _log_failure(self._resources.close)
        for command in self._shutdowns:
            answer(command, answers.Done(command))
        for future in askers:
            future.set(None)

    def _let_store_finish(self) -> list[Any]:
        """Empty the closed inbox. Returns the futures of the `ask`s that were in it."""
        inbox = self.actor_inbox
        deadline, askers = time.monotonic() + CLOSE_TIMEOUT_S, []
        with contextlib.suppress(queue.Empty):
            while not inbox.empty() or (self._crash is None and self._awaits_store):
                letter = inbox.get(max(deadline - time.monotonic(), 0))
                askers += [letter.reply_to] if letter.reply_to else []
                if isinstance(letter.message, LAST_MESSAGES):
                    _log_failure(partial(self.on_receive, letter.message))
        return askers

    @property
    def _awaits_store(self) -> bool:
        """A command that is on its way to another replica counts too."""
        forwarding = bool(self._replica and self._replica.forwarder.unsettled)
        return forwarding or StoreActor in self._children.in_flight.values()

    def _hand_over(self) -> None:
        """The other replicas then need not first make sure that this one is dead."""
        if self._replica:
            self._store.read(ownership.Release(None, self._replica.address, hand_over=True))

    def on_exit(self) -> None:
        self._resources.close()

    def _end_runs(self) -> None:
        ending = results.suspended(self._spec.durable)
        error: BaseException = RefusedError(SHUTTING_DOWN)
        if self._crash is not None:
            error = self._crash
            log.error("supervisor_failed", exc_info=error)
            ending = results.failed("internal_error", "The supervisor stopped", error)
        self._schedules.close(error)
        if self._replica:
            self._replica.forwarder.close(ending)
        # After a crash, the store may never answer the supervisor's own jobs.
        in_flight = self._children.in_flight
        while job := next((job for job in in_flight if not job.owner.conversation), None):
            job.finish(JobFailed(error))
            self._on_job(job)

        def close(runner: ConversationRunner) -> None:
            _log_failure(partial(runner.close, ending, self._crash, error))

        self._router.close(ending, close, self._let_store_finish)
        self._eraser.close(error)


def _current_spec(
    spec: AgentSpec, models: ModelRegistry, tools: ToolRegistry, hooks: HookRegistry
) -> AgentSpec:
    """The agent as the children have it now, for the cycle's next step."""
    return replace(spec, tools=tools.by_name, hooks=hooks.by_event, models=models.specs())


def _image(command: Command, found: tuple[Image, ...]) -> Image | answers.Refused:
    missing = RefusedError("the store has no image with this id; it may have been forgotten")
    return found[0] if found else answers.Refused(command, missing)


def _log_failure(part: Callable[[], None]) -> None:
    """Do one part of stopping, whose failure must not keep the others from being done."""
    try:
        part()
    except BaseException as error:
        log.error("shutdown_step_failed", exc_info=error)
