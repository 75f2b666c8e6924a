"""The actor that users talk to. It routes their commands, and supervises the four children."""

import asyncio
import contextlib
import contextvars
import itertools
import math
import os
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from loopl_actors.actors import messages
from loopl_actors.actors.conversation.deadlines import DeadlineTimer
from loopl_actors.actors.conversation.jobs import RunJobs
from loopl_actors.actors.conversation.live_runs import Dormant, LiveRuns
from loopl_actors.actors.conversation.parked import ParkedConversations
from loopl_actors.actors.conversation.resuming import Resuming
from loopl_actors.actors.conversation.runner import ConversationRunner, Pending
from loopl_actors.actors.conversation.scheduler import Scheduler
from loopl_actors.actors.eraser import Eraser
from loopl_actors.actors.hook_bus import HookBus, HookRegistry
from loopl_actors.actors.messages import AskStore, Envelope, Lookup, StartOrAttach, Unpark
from loopl_actors.actors.model.actor import ModelActor, ModelRegistry
from loopl_actors.actors.store import StoreActor
from loopl_actors.actors.tool_pool import ToolPool, ToolRegistry
from loopl_actors.cycle import effects, results
from loopl_actors.cycle.agent_spec import AgentSpec
from loopl_actors.cycle.state import State
from loopl_actors.cycle.tool_search import first_specs
from loopl_actors.log import log
from loopl_actors.protocol import answers, commands, queries
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import clean
from loopl_actors.protocol.errors import EventLoopError, RefusedError, describe
from loopl_actors.protocol.events import RunRef
from loopl_actors.protocol.hooks import BeforeModelCallEvent
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import DEFAULT_MODEL, Model, ModelRequest
from loopl_actors.protocol.records import Batch, RunSpec, WaitKind
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.actor import Actor
from loopl_actors.runtime.children import CLOSE_TIMEOUT_S, ChildDied, ChildSupervisor
from loopl_actors.runtime.clock import Clock, SystemClock
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.subscribers import Subscribers, answer, refuse
from loopl_actors.runtime.threads import DaemonThreadPool, LoopThread
from loopl_actors.storage import open_store
from loopl_actors.window.sliding import SlidingWindowConversationManager

SHUTTING_DOWN = "the supervisor is shutting down; send it to a new one"
# How many slow reads of a store file go on at once.
READERS = 2

RUN_WAITS: tuple[WaitKind, ...] = ("approval", "result", "sub-agent", "time limit")

Reply = TypeVar("Reply")
Runs = Iterable[answers.RunInfo]


class Supervisor(Actor):
    """Runs any number of conversations. Start it with `Supervisor.start`, and `tell` it commands.

    `models` are others that a prompt or a sub-agent can choose by name.
    `store` is a path; with `None`, conversations last as long as the supervisor. Async tools and
    hooks run on `loop`, or else on a loop of our own. `start` raises `StoreError` for a store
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
        self._scope, self._subscribers = contextvars.copy_context(), Subscribers()
        self._deadlines = DeadlineTimer(self._children)
        self._deadlines.on_failure = self._unpark_overdue
        parts = self._children, self._deadlines, self._route
        self._schedules = Scheduler(*parts, lambda: self._accepting, self._stored_schedules)
        self._runners: dict[str, ConversationRunner] = {}
        self._parked = ParkedConversations()
        self._resumes: list[Resuming] = []
        # The latest lookup under way for each wait, or for "" if it is a `Resume`'s.
        self._lookups: dict[str, Lookup] = {}
        self._lookup_numbers = itertools.count()
        self._eraser = Eraser(self._children, self._spec.state_path)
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
        store = resources.enter_context(contextlib.closing(open_store(location)))
        resources.callback(readers.close)
        self._spec = replace(self._spec, durable=bool(store.location), state_path=store.location)
        self._dormant = Dormant(store.read(queries.CountUnfinished()))
        self._orphans = store.read(queries.FindOrphans())
        self._stored_schedules = store.read(queries.CountSchedules())
        self._models.open()
        max_restarts = self._spec.config.limits.max_restarts
        self._children = ChildSupervisor(self.actor_inbox, self._clock, max_restarts)
        resources.callback(self._children.close)
        self._children.start(StoreActor, store, readers)
        self._children.start(ModelActor, self._models)
        self._children.start(ToolPool, self._tools)
        self._children.start(HookBus, self._hooks)

    def new_inbox(self) -> messages.CommandInbox:
        return messages.CommandInbox()

    def on_start(self) -> None:
        # A hook may redact the request, so the model gets nothing that has not passed it.
        takes_hints = self._models.by_name[DEFAULT_MODEL].takes_hints
        if takes_hints and BeforeModelCallEvent not in self._hooks.by_event:
            specs = first_specs(_current_spec(self._spec, self._models, self._tools, self._hooks))
            hint = effects.Prepare(ModelRequest("", (), self._spec.system_prompt, specs))
            self._children.request(ModelActor, hint, lambda reply: None)
        # In a store of format 1, a parent could end before its sub-agent was stopped.
        for name in self._orphans:
            self._route(name, commands.Stop(name))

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
            case ChildDied():
                try:
                    self._children.restart(message)
                except (EventLoopError, RuntimeError) as beyond_repair:
                    self._crash = beyond_repair
                    self._stop_soon()
            case _:
                log.warning("not_a_command", message=type(message).__name__)
        for resuming in self._resumes[:]:
            self._go_on_resuming(resuming)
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
        self._advance(name)
        while self._eraser.released:
            self._advance(self._eraser.released.popleft())

    def _on_prompt(self, prompt: StartOrAttach) -> None:
        prompt.refusal = self._refusal(prompt.spec) or prompt.refusal
        self._route(prompt.conversation, prompt)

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
                found = partial(self._end_wait, command, wait_id)
                self._look_up(command, wait_id, queries.LocateWait(wait_id), found)
            case commands.GetPending(name):
                self._query(command, queries.FindPending(now, name), answers.Pending)
            case commands.GetDecisions(name, _, approval_id):
                self._query(command, queries.FindDecisions(name, approval_id), answers.Decisions)
            case commands.Schedule() if refusal := self._refusal(command):
                raise RefusedError(refusal.summary)
            case commands.Schedule() | commands.Unschedule() | commands.GetSchedules():
                self._schedules.take(command)
            case commands.GetStatus():
                answer(command, self._status())
            case commands.GetApprovals():
                self._query(command, queries.FindApprovals(now), answers.Approvals)
            case commands.ListConversations(idle_for):
                since = now - idle_for if idle_for else math.inf
                self._query(command, queries.FindConversations(since), answers.Conversations)
            case commands.GetRuns(None):
                self._after_lookups(partial(self._list_runs, command))
            case commands.GetImage(image_id):
                self._query(command, queries.ReadImages((image_id,)), partial(_image, command))
            case commands.Forget():
                if not self._accepting:
                    raise RefusedError(SHUTTING_DOWN)
                erasure = self._eraser.begin(command, self._runners.__contains__)
                for name in list(erasure.awaited):
                    self._route(name, erasure)
            case commands.ForgetNotes():
                if not self._accepting:
                    raise RefusedError(SHUTTING_DOWN)
                self._eraser.forget_notes(command)
            case AskStore(message):
                self._query(command, message, lambda reply: [reply])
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
                self._drain_ends = min(self._drain_ends, now + drain)
                self._after_lookups(partial(self._children.call_later, drain, self._stop_soon))
            case _:
                self._route(command.conversation, command)  # type: ignore[attr-defined]

    # Conversations

    def _route(self, name: str, command: Pending, found_by: Lookup | None = None) -> None:
        """Put a command in a conversation's line, behind any lookup that may be meant for it."""
        runner = self._runners.get(name) or self._new_runner(name)
        if self._lookups and not found_by and runner.may_be_meant(self._lookups):
            runner.enqueue(next(reversed(self._lookups.values())))
            self._after_lookups(partial(self._advance, name))
        runner.enqueue(command, found_by)
        self._advance(name)

    def _new_runner(self, name: str) -> ConversationRunner:
        runs = LiveRuns(name, self._subscribers, self._dormant, self._scope)
        jobs = RunJobs(name, self._children)
        spec = partial(_current_spec, self._spec, self._models, self._tools, self._hooks)
        runner = ConversationRunner(name, spec, self._children, runs, jobs, self._is_parked)
        self._runners[name] = runner
        if parked := self._parked.get(name):
            runner.parked = parked
            runner.pending.append(Unpark())
            self._unpark(parked.parent or "")
        runner.pending += self._eraser.holding(name)
        return runner

    def _is_parked(self, name: str) -> bool:
        return name not in self._runners and self._parked.get(name) is not None

    def _unpark(self, name: str) -> None:
        if self._is_parked(name):
            self._new_runner(name)
            self._advance(name)

    def _unpark_overdue(self, now: float) -> None:
        """The stored deadlines cannot be read, and that must not keep a listener waiting."""
        for name in self._parked.names():
            if (parked := self._parked.get(name)) and parked.runs and parked.deadline <= now:
                self._unpark(name)

    def _advance(self, name: str) -> None:
        """Let a conversation go on. It leaves memory once the store has all that there is of it."""
        if not (runner := self._runners.get(name)):
            return
        outgoing = runner.advance()
        parked = runner.park()
        self._parked.put(name, parked or runner.parked)
        if parked:
            del self._runners[name]
            self._deadlines.on_due |= dict.fromkeys(
                RUN_WAITS, lambda w: self._unpark(w.conversation)
            )
            self._deadlines.expect(parked.deadline)
            self._advance(parked.parent or "")
        elif runner.evictable:
            del self._runners[name]
            self._parked.remove(name)
        if self._deadlines.on_due and not self._parked.running:
            self._deadlines.ignore(*RUN_WAITS)
        for resuming in self._resumes if runner.under_way else ():
            resuming.opening.discard(name)
        for command in outgoing:
            self._route(command.conversation, command)

    def _live_states(self) -> dict[RunRef, commands.RunState]:
        return dict(pair for each in self._runners.values() for pair in each.live_states().items())

    def _list_runs(self, command: commands.GetRuns) -> None:
        def with_newer_states(runs: Runs) -> answers.Runs:
            runs = self._with_live_states(runs)
            return answers.Runs(tuple(run for run in runs if command.state in (None, run.state)))

        find = queries.FindRuns.of(command, self._live_states())
        if command.state not in (None, "finished"):
            find = replace(find, parked=frozenset(filter(self._parked.get, self._parked.names())))
        self._query(command, find, with_newer_states)

    def _with_live_states(self, runs: Runs) -> Runs:
        live = self._live_states()
        for run in runs:
            parked, ref = self._parked.get(run.conversation), RunRef(run.conversation, run.run_id)
            state = parked.state_of(run.run_id) if parked else live.get(ref)
            yield replace(run, state=state) if state and not run.result else run

    def _status(self) -> answers.Status:
        states = [runner.state for runner in self._runners.values() if runner.state]
        registries, parked = (self._models, self._tools, self._hooks), self._parked
        waiting = Counter({State.RUNNING_TOOLS.value: parked.running})
        return answers.Status(
            accepting=self._accepting,
            running=sum(state.run is not None for state in states) + parked.running,
            queued=sum(len(state.queue) for state in states) + parked.queued,
            states=dict(Counter(state.state.value for state in states) + waiting),
            restarts=dict(self._children.restarts),
            abandoned_threads=sum(len(each.executor.abandoned) for each in registries),
            store_error=self._store_error,
            dormant=self._dormant.count + self._schedules.dormant,
        )

    # Commands that ask the store first

    def _query(
        self, command: Command, query: queries.Query[Reply], then: Callable[[Reply], object]
    ) -> None:
        """Answer a command with what `then` makes of a query's reply."""
        replied = partial(_unless_failed, command, lambda reply: answer(command, then(reply)))

        def ask(_: object = None) -> None:
            self._children.query(StoreActor, query, replied)

        def after_earlier_commands() -> None:
            if any(runner.is_moving for runner in self._runners.values()):
                self._children.query(StoreActor, queries.Barrier(), ask)
            else:
                ask()

        self._after_lookups(after_earlier_commands)

    def _look_up(
        self,
        command: Command,
        key: str,
        query: queries.Query[Reply],
        then: Callable[[Reply, Lookup], None],
    ) -> None:
        """Ask the store which conversations a command is for. It answers lookups in order."""
        self._lookups.pop(key, None)
        lookup = self._lookups[key] = Lookup(next(self._lookup_numbers))

        def replied(reply: Reply | JobFailed) -> None:
            _unless_failed(command, lambda found: then(found, lookup), reply)
            lookup.done = True
            if self._lookups.get(key) is lookup:
                del self._lookups[key]
            for action in lookup.then:
                action()

        self._children.query(StoreActor, query, replied)

    def _after_lookups(self, action: Callable[[], Any]) -> None:
        """Act once every earlier `Decide`, `Deliver` and `Resume` has reached its conversation."""
        if self._lookups:
            next(reversed(self._lookups.values())).then.append(action)
        else:
            action()

    def _end_wait(self, command: Command, wait_id: str, name: str | None, lookup: Lookup) -> None:
        if name is None:
            kind = answers.Decided if isinstance(command, commands.Decide) else answers.Delivered
            answer(command, kind(wait_id, "unknown"))
        else:
            self._route(name, command, lookup)

    def _on_resume(self, command: commands.Resume, scope: contextvars.Context) -> None:
        if self._accepting:
            self._find_suspended(Resuming(command, scope))
        else:
            refuse(command, RefusedError(SHUTTING_DOWN))

    def _find_suspended(self, resuming: Resuming) -> None:
        def pick_up(unfinished: tuple[answers.RunInfo, ...], lookup: Lookup) -> None:
            runs = [run for run in self._with_live_states(unfinished) if run.state == "suspended"]
            answer(resuming.command, answers.Runs(tuple(runs)))
            resuming.found(unfinished, runs)
            self._resumes.append(resuming)
            for wake in resuming.next_page():
                self._route(wake.conversation, wake, lookup)
            if resuming.command.conversation is None:
                self._schedules.arm()

        self._look_up(resuming.command, "", resuming.query(), pick_up)

    def _go_on_resuming(self, resuming: Resuming) -> None:
        if not resuming.has_room or self._children.closing:
            return
        if not resuming.left:
            self._resumes.remove(resuming)
            if resuming.after:
                self._find_suspended(resuming)
        for wake in resuming.next_page():
            self._route(wake.conversation, wake)

    # Stopping

    @property
    def _accepting(self) -> bool:
        return not (self._shutdowns or self._children.closing)

    def _drained(self) -> bool:
        """Whether waiting longer would finish nothing, as when runs wait only for commands."""
        if self._lookups or self._resumes or self._eraser.unanswered:
            return False
        busy = (runner.can_progress(self._drain_ends) for runner in self._runners.values())
        return not self._runners or (self.actor_inbox.empty() and not any(busy))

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
        askers = self._let_store_finish()
        _log_failure(self._end_runs)
        _log_failure(self._resources.close)
        for command in self._shutdowns:
            answer(command, answers.Done(command))
        for future in askers:
            future.set(None)

    def _let_store_finish(self) -> list[Any]:
        """Empty the closed inbox. Returns the futures of the `ask`s that were in it."""
        inbox, in_flight = self.actor_inbox, self._children.in_flight
        deadline, askers = time.monotonic() + CLOSE_TIMEOUT_S, []
        with contextlib.suppress(queue.Empty):
            while not inbox.empty() or (self._crash is None and StoreActor in in_flight.values()):
                letter = inbox.get(max(deadline - time.monotonic(), 0))
                askers += [letter.reply_to] if letter.reply_to else []
                if isinstance(letter.message, Job | ChildDied | StartOrAttach | Envelope | Command):
                    _log_failure(partial(self.on_receive, letter.message))
        return askers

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
        # After a crash, the store may never answer the supervisor's own jobs.
        in_flight = self._children.in_flight
        while job := next((job for job in in_flight if not job.owner.conversation), None):
            job.finish(JobFailed(error))
            self._on_job(job)
        for name in self._parked.names():
            parked = self._parked.get(name)
            if parked and (parked.has_listeners or self._subscribers.hears_of(name)):
                store_answers = StoreActor not in in_flight.values()
                self._unpark(name)
                if store_answers:
                    self._let_store_finish()
            if runner := self._runners.pop(name, None):
                _log_failure(partial(runner.close, ending, self._crash, error))
            self._parked.put(name, None)
        for resuming in self._resumes:
            resuming.close(ending)
        self._eraser.close(error)


def _current_spec(
    spec: AgentSpec, models: ModelRegistry, tools: ToolRegistry, hooks: HookRegistry
) -> AgentSpec:
    """The agent as the children have it now, for the cycle's next step."""
    return replace(spec, tools=tools.by_name, hooks=hooks.by_event, models=models.specs())


def _image(command: Command, found: tuple[Image, ...]) -> Image | answers.Refused:
    missing = RefusedError("the store has no image with this id; it may have been forgotten")
    return found[0] if found else answers.Refused(command, missing)


def _unless_failed(
    command: Command, then: Callable[[Reply], None], reply: Reply | JobFailed
) -> None:
    """Go on with the store's reply, or refuse the command that needed it."""
    if isinstance(reply, JobFailed):
        refuse(command, reply.error)
    else:
        then(reply)


def _log_failure(part: Callable[[], None]) -> None:
    """Do one part of stopping, whose failure must not keep the others from being done."""
    try:
        part()
    except BaseException as error:
        log.error("shutdown_step_failed", exc_info=error)
