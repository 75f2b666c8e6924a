"""The actor that users talk to. It gives each command and reply to the part that handles it."""

import asyncio
import contextvars
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import msgspec

from loopl_actors.actors import messages
from loopl_actors.actors.conversation.deadlines import DeadlineTimer
from loopl_actors.actors.conversation.live_runs import Dormant
from loopl_actors.actors.conversation.resuming import Resuming
from loopl_actors.actors.conversation.router import Router
from loopl_actors.actors.conversation.scheduler import Scheduler
from loopl_actors.actors.eraser import Eraser
from loopl_actors.actors.messages import AskStore, Envelope, ForgetInModel, StartOrAttach
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.replicas.cluster import Cluster, SingleNode
from loopl_actors.actors.replicas.messages import ForgetCached
from loopl_actors.actors.resources import Resources
from loopl_actors.actors.stopping import SHUTTING_DOWN, Stopping
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle import effects, results
from loopl_actors.cycle.state import State
from loopl_actors.cycle.tool_search import first_specs
from loopl_actors.log import log
from loopl_actors.protocol import answers, commands, queries
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.errors import EventLoopError, RefusedError, describe
from loopl_actors.protocol.hooks import BeforeModelCallEvent
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.records import Batch, RunSpec
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.actor import Actor
from loopl_actors.runtime.children import ChildDied
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.subscribers import Subscribers, answer, refuse
from loopl_actors.storage.channel import Daemons, Letter, Lost


class Supervisor(Actor):
    """Runs any number of conversations. Start it with `Supervisor.start`, and `tell` it commands.

    `models` are others that a prompt or a sub-agent can choose by name.
    `store` is a path or a `postgresql://` URL; with `None`, conversations last as long as the
    supervisor. With `private`, no other process can connect to it or share its store. Async tools
    and hooks run on `loop`, or else on a loop of our own. `start` raises `StoreError` for a store
    that cannot be written, and `TypeError` or `ValueError` for a bad tool or hook.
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
        private: bool = False,
        config: AgentConfig = AgentConfig(),  # noqa: B008
        loop: asyncio.AbstractEventLoop | None = None,
        clock: Clock | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, AgentConfig):
            raise TypeError(f"config must be an AgentConfig, not {type(config).__name__}")
        given = model, models, tools, system_prompt, hooks, store, private, config, loop, clock
        resources = self._resources = Resources(self.actor_inbox, *given)
        children = self._children = resources.children
        channel = resources.channel
        remoting = self._remoting = channel and Remoting(channel, children, self.on_receive)
        shared = resources.store.is_shared
        cluster = Cluster(resources, remoting) if remoting and shared else SingleNode(resources)
        self._cluster, self._subscribers = cluster, Subscribers()
        self._dormant, deadlines = Dormant(resources.unfinished), DeadlineTimer(children)
        eraser = self._eraser = Eraser(
            children, resources.spec.state_path, cluster.forget_everywhere
        )
        parts = children, self._subscribers, deadlines, eraser, resources.agent_spec, self._dormant
        router = self._router = Router(*parts, cluster.replica)
        self._schedules = Scheduler(
            children,
            deadlines,
            router.route,
            lambda: self._accepting,
            resources.stored_schedules,
            cluster.address,
        )
        self._stopping: Stopping = Stopping(
            self, resources, router, self._schedules, eraser, cluster
        )
        self._store_error: str | None = None

    def new_inbox(self) -> messages.CommandInbox:
        return messages.CommandInbox()

    def on_start(self) -> None:
        self._cluster.start(self._router, self._schedules)
        # A hook may redact the request, so the model gets nothing that has not passed it.
        for name, model in self._resources.models.by_name.items():
            if model.prepares and BeforeModelCallEvent not in self._resources.hooks.by_event:
                spec = self._resources.agent_spec()
                prefix = ModelRequest("", (), spec.system_prompt, first_specs(spec, name))
                hint = effects.Prepare(prefix, model=name)
                self._children.request(ModelActor, hint, lambda reply: None)
        # In a store of format 1, a parent could end before its sub-agent was stopped.
        for name in self._resources.orphans:
            self._router.route(name, commands.Stop(name))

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
                if self._remoting.daemons != daemons:
                    self._cluster.on_daemons_changed()
            case ChildDied():
                try:
                    self._children.restart(message)
                except (EventLoopError, RuntimeError) as beyond_repair:
                    self._stopping.crash = beyond_repair
                    self._stopping.stop()
            case _:
                log.warning("not_a_command", message=type(message).__name__)
        if not self._children.closing:
            self._router.go_on_resuming()
        self._stopping.stop_if_drained()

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
        limit = self._resources.spec.config.limits.max_prompt_chars
        size = len(spec.text or "") + len(spec.system_prompt or "")
        size += 0 if spec.context is None else len(msgspec.json.encode(spec.context))
        if not self._accepting:
            return results.refused("shutdown", SHUTTING_DOWN)
        if size > limit:
            why = f"it has {size} characters, and max_prompt_chars is {limit}"
            return results.refused("too_large", f"{why}; shorten it or raise that limit")
        return None

    def _on_command(self, command: Command) -> None:
        now = self._children.clock.now()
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
            case commands.GetStatus():
                self._cluster.answer_status(command, self._status())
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
            case commands.Forget() | commands.ForgetNotes() if not self._accepting:
                raise RefusedError(SHUTTING_DOWN)
            case commands.Forget():
                erasure = self._eraser.begin(command, self._router.runners.__contains__)
                for name in list(erasure.awaited):
                    self._router.route(name, erasure)
            case commands.ForgetNotes():
                self._eraser.forget_notes(command)
            case ForgetCached(names):
                self._cluster.forget_here(ForgetInModel(names, None), partial(_report, command))
            case AskStore(message):
                self._router.query(command, message, lambda reply: [reply])
            case commands.Subscribe():
                self._subscribers.subscribe(command)
            case commands.Unsubscribe(recipient):
                self._subscribers.unsubscribe(recipient)
            case commands.AddHook(hook):
                self._resources.hooks.add(hook)
            case commands.AddTool(tool):
                self._resources.models.check_sub_agents([tool])
                self._resources.tools.add(tool)
                answer(command, answers.Done(command))
            case commands.RemoveTool(name):
                self._resources.tools.remove(name)
                answer(command, answers.Done(command))
            case messages.UseLoop(loop):
                self._resources.loop.host_loop = loop
            case commands.Shutdown():
                self._stopping.drain(command)
            case _:
                self._router.route(command.conversation, command)  # type: ignore[attr-defined]

    def _status(self) -> answers.Status:
        states = [runner.state for runner in self._router.runners.values() if runner.state]
        parked = self._router.parked
        waiting = Counter({State.RUNNING_TOOLS.value: parked.running})
        return answers.Status(
            accepting=self._accepting,
            running=sum(state.run is not None for state in states) + parked.running,
            queued=sum(len(state.queue) for state in states) + parked.queued,
            states=dict(Counter(state.state.value for state in states) + waiting),
            restarts=dict(self._children.restarts),
            abandoned_threads=self._resources.abandoned_threads,
            store_error=self._resources.store.outage or self._store_error,
            dormant=self._dormant.count + self._schedules.dormant,
        )

    def _on_resume(self, command: commands.Resume, scope: contextvars.Context) -> None:
        if not self._accepting:
            refuse(command, RefusedError(SHUTTING_DOWN))
        elif command.conversation is None:
            self._router.resume(Resuming(command, scope), self._schedules.arm)
            self._cluster.take_over(scope)
        else:
            self._router.resume(Resuming(command, scope))

    @property
    def _accepting(self) -> bool:
        return not self._stopping.has_begun

    def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        self._stopping.crash = exception_value
        self.on_stop()

    def on_stop(self) -> None:
        self._stopping.finish(self._on_job)

    def on_exit(self) -> None:
        self._resources.close()


def _image(command: Command, found: tuple[Image, ...]) -> Image | answers.Refused:
    missing = RefusedError("the store has no image with this id; it may have been forgotten")
    return found[0] if found else answers.Refused(command, missing)


def _report(command: Command, failure: JobFailed | None) -> None:
    refuse(command, failure.error) if failure else answer(command, answers.Done(command))
