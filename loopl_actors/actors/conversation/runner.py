"""Runs one conversation's commands in order, and performs each step's effects once committed.

A runner exists only while it has something to do, so a run that only waits is parked in the store.
When a runner cannot go on, because a commit or our own code failed, it ends its runs and forgets
its state. The store then has what a crash would have left, and the next command loads that.
"""

import os
from collections import deque
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, overload

from msgspec.structs import replace

from loopl_actors.actors import repeats
from loopl_actors.actors.conversation.commits import Commits
from loopl_actors.actors.conversation.jobs import ChildSuspended, JobReply, RunJobs, SubAgentCommand
from loopl_actors.actors.conversation.line import (
    Pending,
    Reply,
    RequestFailedError,
    Waiting,
    may_overtake,
    open_wait_ids,
)
from loopl_actors.actors.conversation.live_runs import LiveRuns
from loopl_actors.actors.conversation.packing import Packer
from loopl_actors.actors.conversation.parked import Parked
from loopl_actors.actors.eraser import Erasure
from loopl_actors.actors.hook_bus import HookBus
from loopl_actors.actors.messages import (
    ChangeSchedule,
    CheckArguments,
    Leave,
    Lookup,
    ParseOutput,
    StartOrAttach,
    SuspendChild,
    Unpark,
)
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle import effects, inputs, parking, results
from loopl_actors.cycle.agent_spec import AgentSpec, config_for
from loopl_actors.cycle.linked_list import unroll
from loopl_actors.cycle.output import with_output
from loopl_actors.cycle.state import Conversation, State, restore
from loopl_actors.cycle.step import step
from loopl_actors.log import log
from loopl_actors.protocol import answers, events, queries
from loopl_actors.protocol.commands import (
    Command,
    Decide,
    Deliver,
    GetMessages,
    GetRuns,
    GetState,
    ReplaceMessages,
    RunState,
    Stop,
)
from loopl_actors.protocol.errors import RefusedError, StoreError, describe
from loopl_actors.protocol.output import json_in
from loopl_actors.protocol.records import Wait, Write
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.children import Child, ChildSupervisor
from loopl_actors.runtime.job import JobFailed, PartialReply
from loopl_actors.runtime.subscribers import answer, deliver, refuse


class ConversationRunner:
    """The router gives it commands and replies, and calls `advance` after each."""

    def __init__(
        self,
        name: str,
        agent_spec: Callable[[], AgentSpec],
        children: ChildSupervisor,
        runs: LiveRuns,
        jobs: RunJobs,
        is_parked: Callable[[str], bool],
    ) -> None:
        self.name, self._agent_spec, self._children = name, agent_spec, children
        self._runs, self._jobs, self._commits = runs, jobs, Commits(name, children)
        self._packer = Packer(runs, jobs, self._commits, is_parked)
        self.state: Conversation | None = None
        # The commands in line, and the first one's progress: it yields whenever it has to wait.
        self.pending: deque[Pending] = deque()
        self._current: Iterator[None] | None = None
        self._suspended_child: ChildSuspended | None = None
        # What was kept of a parked conversation, until it is loaded.
        self.parked: Parked | None = None

    # What the router asks

    @property
    def evictable(self) -> bool:
        """Whether all that there is to know of the conversation is in the store."""
        return not (self.pending or self._runs.by_id or self._commits.under_way)

    @property
    def is_moving(self) -> bool:
        """Whether it is on its way into or out of memory, which holds up its next commit."""
        return bool(self.parked) or self._packer.packing

    @property
    def under_way(self) -> bool:
        """Whether it waits for something other than the store or its hooks."""
        hooks = (isinstance(job.message, effects.RunHooks) for job in self._jobs.by_id.values())
        return not (self.pending or self._commits.under_way or any(hooks))

    def can_progress(self, until: float) -> bool:
        """Whether anything could happen here by then without a decision."""
        return bool(self.pending) or self._commits.under_way or self._jobs.can_progress(until)

    def may_be_meant(self, wait_ids: Container[str]) -> bool:
        """Whether a `Resume`, or a command for one of these waits, could change anything."""
        if not self.state or self.state.dormant:
            return True
        return any(each in wait_ids for each in open_wait_ids(self.state))

    def live_states(self) -> dict[events.RunRef, RunState]:
        """The store takes every unfinished run for suspended, which a live one is not."""
        if not self.state:
            return {}
        queued = {each.spec.run_id for each in self.state.queue if not each.progress.host}
        return {
            events.RunRef(self.name, run_id): "queued" if run_id in queued else "running"
            for run_id in self._runs.by_id
        }

    # Commands

    def enqueue(self, command: Pending, found_by: Lookup | None = None) -> None:
        """Put a command at the end of the line, or in the place that its lookup has kept."""
        if isinstance(command, Stop) and may_overtake(command, self.pending, self.state):
            self._guard(self._step, Stop(self.name, command.run_id))
        if found_by:
            for place, each in enumerate(self.pending):
                if isinstance(each, Lookup) and each.number >= found_by.number:
                    self.pending.insert(place, command)
                    return
        self.pending.append(command)

    def advance(self) -> list[SubAgentCommand]:
        """Carry out commands until one has to wait. Returns those for other conversations."""
        while self.pending:
            command = self.pending[0]
            if isinstance(command, Lookup) and not command.done:
                break
            self._current = self._current or self._carry_out(command)
            try:
                if next(self._current, True) is None:
                    break
            except RequestFailedError as failed:
                self._reject(command, failed.args[0])
            except BaseException as error:
                self._fail(error)
                self._reject(command, error)
            self.pending.popleft()
            self._current = None
        if self._suspended_child:
            self._guard(self._follow_suspended_child, self._suspended_child)
        if self.state is not self._packer.packed:
            self._guard(self._pack)
        outgoing, self._jobs.outgoing = self._jobs.outgoing, []
        return outgoing

    def _carry_out(self, command: Pending) -> Iterator[None]:
        while self._commits.under_way and isinstance(
            command, GetMessages | GetRuns | GetState | Erasure
        ):
            yield
        name = self.name
        match command:
            case StartOrAttach():
                if result := (yield from self._load(command.spec.run_id)):
                    yield from self._repeat(command, result)
                else:
                    self._guard(self._start_or_attach, command)
            case Unpark():
                yield from self._load()
            case Leave(_, run_id):
                run, state = self._runs.by_id.get(run_id or ""), self.state
                if run and state and run.leave(command) and not state.is_steered(run.spec.run_id):
                    self._step(Stop(name, run_id))
            case repeats.RepeatableStop():
                yield from self._stop_and_answer(command)
            case Stop(_, run_id):
                yield from self._load()
                self._step(Stop(name, run_id))
            case Decide() | Deliver() | ReplaceMessages():
                if (yield from self._was_applied(command)):
                    self._answer_once_stored(command, repeats.applied(command))
                    return
                yield from self._load()
                if isinstance(command, Decide) and command.arguments is not None:
                    yield from self._check_arguments(command.approval_id, command.arguments)
                    yield from self._load()
                self._step(command)
            case ChangeSchedule():
                yield from self._change_schedule(command)
            case SuspendChild(_, cause):
                yield from self._load()
                self._fail(cause)
            case GetMessages():
                read = (queries.ReadStoredMessages if command.history else queries.ReadWindow)(name)
                answer(command, answers.Messages(name, (yield from self._ask(StoreActor, read))))
            case GetState():
                kept = yield from self._ask(StoreActor, queries.ReadToolState(name))
                answer(command, answers.ToolState(name, kept))
            case GetRuns():
                find = queries.FindRuns.of(command, self.live_states(), self._commits.owner)
                answer(command, answers.Runs((yield from self._ask(StoreActor, find))))
            case Erasure() if name in command.holds:
                command.reach(name, busy=bool(self._runs.by_id))
                while name in command.holds:
                    self.state = None
                    yield

    @overload
    def _ask(self, child: type[StoreActor], message: queries.Query[Reply]) -> Waiting[Reply]: ...
    @overload
    def _ask(self, child: type[HookBus], message: ParseOutput) -> Waiting[inputs.OutputChecked]: ...
    @overload
    def _ask(self, child: type[HookBus], message: CheckArguments) -> Waiting[Exception | None]: ...
    def _ask(self, child: type[Child[Any]], message: object) -> Waiting[object]:
        """Send a child a message, and wait for its reply."""
        replies: list[object] = []
        self._children.send(child, self._children.new_job(message, replies.append, self.name))
        while not replies:
            yield
        if isinstance(replies[0], JobFailed):
            raise RequestFailedError(replies[0].error)
        return replies[0]

    def _load(self, run_id: str | None = None) -> Waiting[AgentResult | None]:
        """Wait until the state is in memory. Returns the stored result of `run_id`, if any."""
        result, asked = None, run_id is None
        while True:
            # The commit under way may end a suspended run, which has nothing live to show for it.
            unsettled = not self.state or self.state.dormant or run_id in self._runs.restored
            if self._commits.under_way and unsettled:
                yield
            elif self.state and (asked or run_id in self._runs.by_id):
                return result
            else:
                load = queries.Load(self.name, run_id, with_snapshot=not self.state)
                (snapshot, result), asked = (yield from self._ask(StoreActor, load)), True
                if snapshot:
                    nonce = os.urandom(8).hex()
                    self.state = restore(self.name, self._agent_spec(), snapshot, nonce)
                    self._commits.revision = snapshot.revision
                    self._runs.restored = {each.spec.run_id for each in snapshot.queue}
                    self._unpack(snapshot.parked)

    def _stop_and_answer(self, stop: repeats.RepeatableStop) -> Iterator[None]:
        before = stop.accepted_before
        earlier = () if before is None else (yield from self._find_unfinished(before))
        yield from self._load()
        assert self.state is not None
        for run_id in stop.targets(earlier, self.state):
            self._step(Stop(self.name, run_id))
        self._answer_once_stored(stop, answers.Done(stop))

    def _find_unfinished(self, before: float | None = None) -> Waiting[tuple[str, ...]]:
        """The ids of the stored runs that have not ended, which the store takes for suspended."""
        find = queries.FindRuns(self.name, state="suspended", until=before)
        return tuple(run.run_id for run in (yield from self._ask(StoreActor, find)))

    def _was_applied(self, command: repeats.TakesReceipt) -> Waiting[bool]:
        """Whether it has come before. The load keeps a former owner from storing it after this."""
        if not ((receipt := repeats.receipt_of(command)) and receipt.may_be_stored):
            return False
        yield from self._load()
        yield from self._commits.until_durable()
        return (yield from self._ask(StoreActor, queries.LocateWait(receipt.id))) is not None

    def _answer_once_stored(self, command: Command, message: object) -> None:
        self._commits.held.append(effects.Answer(command, message))
        self._release_effects()

    def _check_arguments(self, approval_id: str, arguments: dict[str, Any]) -> Iterator[None]:
        """Refuse a correction that does not fit its tool, so that the approval stays open."""
        state = self.state
        assert state is not None
        for index, call in enumerate(state.calls):
            if call.approval and call.approval.approval_id == approval_id and call.allowed is None:
                run = state.run
                config = run.config if run else config_for(self._agent_spec(), state.queue[0].spec)
                tool = (run and run.selected.get(index)) or config.tools.get(call.use.name)
                if tool and (
                    error := (yield from self._ask(HookBus, CheckArguments(tool, arguments)))
                ):
                    why = f"the call still waits for a decision. {describe(error)}"
                    raise RequestFailedError(RefusedError(why))

    def _start_or_attach(self, command: StartOrAttach) -> None:
        assert self.state is not None
        run_id, stored = command.spec.run_id, self.state.queue if self.state.dormant else ()
        suspended = [q.spec for q in stored if q.spec.run_id == run_id and not q.closing]
        for spec in suspended:
            self._runs.revive(spec)
        if run := self._runs.by_id.get(run_id):
            run.attach(command)
            if command.purpose == "stop":
                self._step(Stop(self.name, run_id))
            elif suspended:
                self._step(inputs.Wake())
        elif command.refusal:
            self._runs.reject(command, command.refusal)
        else:
            self._runs.add(command)
            self._step(inputs.Submit(command.spec, command.if_busy))

    def _change_schedule(self, command: ChangeSchedule) -> Iterator[None]:
        old = yield from self._ask(StoreActor, queries.ReadSchedule(command.schedule_id))
        if not (change := command.plan(old)):
            answer(command, None)
            return
        has_run = yield from self._load(change.run_id)
        state = self.state
        assert state is not None
        if change.run_id:
            unfinished = {each.spec.run_id for each in (state.run, *state.queue) if each}
            earlier = unfinished & {change.new.last_run_id, change.run_id}
            if earlier and state.dormant:
                self._step(inputs.Wake())  # The suspended tick goes on in this one's place.
            full = len(state.queue) >= state.agent.config.limits.max_queued_prompts
            if has_run or earlier:
                change = replace(change, run_id=None, skipped=change.run_id)
            elif full and change.new.if_busy in ("queue", "steer"):
                raise RequestFailedError(RefusedError("the conversation's queue is full"))
            else:
                self._runs.add(StartOrAttach(self.name, change.prompt.spec, None, self._runs.scope))
                change = replace(change, new=replace(change.new, last_run_id=change.run_id))
        self._step(replace(change, command=command))

    def _repeat(self, command: StartOrAttach, result: AgentResult) -> Iterator[None]:
        """Give a prompt that has run before its result, with the output as its type again."""
        spec, cause = command.spec, None
        if command.output and result.output is not None and not self._children.closing:
            parse = ParseOutput("", command.output, json_in(result.text))
            checked = yield from self._ask(HookBus, parse)
            result, cause = with_output(result, checked), checked.error
        command.acknowledge()
        deliver(command.listener, self._runs.terminal(spec, result, cause))

    def _reject(self, command: Pending, error: BaseException) -> None:
        match command:
            case StartOrAttach():
                self._runs.reject(command, results.broken(error), error)
            case Unpark() if self.parked:
                self._fail(error)
            case Erasure():
                command.reach(self.name, busy=True)
            case Command():
                refuse(command, error)

    # Steps and their effects

    def _step(self, message: inputs.Input) -> None:
        assert self.state is not None
        before, now = replace(self.state, agent=self._agent_spec()), self._children.clock.now()
        self.state, todo = step(before, message, now)
        if receipt := repeats.receipt_of(message):
            todo = receipt.add_to(todo, self.name)
        for spec in self.state.active() if before.dormant else ():
            self._runs.revive(spec)
        if self.state.run and self.state.state is State.CANCELLING:
            self._runs.by_id[self.state.run.spec.run_id].hook_times.stopping = True
        if todo and isinstance(todo[0], effects.Commit):
            self._commits.changed_at = now
        self._commits.held += [effect for effect in todo if not isinstance(effect, effects.Cancel)]
        # A cancel does not wait for the store. The last goes first, so that no call that waits
        # behind another starts in between.
        for job_id in [each.job for each in reversed(todo) if isinstance(each, effects.Cancel)]:
            if job_id in self._jobs.by_id:
                self._jobs.cancel(job_id)
            else:
                self._commits.withdraw(job_id)
        self._release_effects()

    def _release_effects(self) -> None:
        """Perform the held effects in order, as far as the next commit."""
        while self._commits.held and not self._commits.under_way:
            match effect := self._commits.held.popleft():
                case events.Event():
                    self._runs.publish(effect)
                case effects.Commit():
                    later = self._commits.take_writes()
                    self._commit([*self._packer.outdate(), *effect.writes, *later])
                case effects.Answer():
                    answer(effect.command, effect.answer)
                case effects.Dropped(message, reason):
                    log.debug("dropped", message=type(message).__name__, reason=reason)
                case _ if self._children.closing:
                    pass
                case effects.Prepare():
                    self._jobs.prepare(effect)
                case queries.Update():
                    self._children.request(StoreActor, effect, lambda reply: None)
                case effects.Start():
                    run, scope = self._runs.by_id[effect.spec.run_id], self._runs.scope_for(effect)
                    self._jobs.start(effect, run, scope, partial(self._on_reply, effect.job))

    def _commit(self, writes: list[Write]) -> None:
        self._commits.send(writes, self._on_committed)

    def _on_committed(self, failure: JobFailed | None) -> None:
        if failure:
            self._fail(failure.error)
        else:
            self._guard(self._release_effects)

    def _on_reply(self, job_id: str, reply: JobReply) -> None:
        if isinstance(reply, PartialReply):
            reply = inputs.Streamed(job_id, reply.events)
        else:
            self._jobs.by_id.pop(job_id, None)
        # At shutdown a finished tool's result is still recorded, but nothing new is begun.
        if not self.state or (self._children.closing and not isinstance(reply, inputs.ToolDone)):
            return
        if isinstance(reply, JobFailed):
            self._fail(reply.error)
        elif isinstance(reply, ChildSuspended):
            self._suspended_child = reply
        else:
            self._guard(self._step, reply)

    # Parking

    def _waits(self) -> list[Wait]:
        state, children = self.state, self._children
        busy = self.pending or self._suspended_child or children.closing
        return self._packer.waits(state, children.clock.now()) if state and not busy else []

    def park(self) -> Parked | None:
        """If the run only waits and the store has it packed, what to keep instead of the runner."""
        if self.state and self.state is self._packer.packed and (waits := self._waits()):
            return self._packer.park(self.state, waits)
        return None

    def _pack(self) -> None:
        if self.state and (waits := self._waits()):
            self._packer.pack(self.state, waits, partial(self._guard, self._release_effects))

    def _unpack(self, packed: str | None) -> None:
        """After a load. What an earlier supervisor packed is only dropped, by the next commit."""
        assert self.state is not None
        restored, parked = self.state, self.parked
        if parked:
            self.state = None
            if packed is None:
                raise StoreError(f"another program changed {self.name!r} while its run waited")
            self.state = parking.unpack(restored, packed, parked.agent, parked.substitutes or {})
            self._unpark(parked)
            self._commits.held += [timer for _, timer in parking.timers(self.state)]
            self._release_effects()
        self._packer.packed = self.state if packed else None

    def _unpark(self, parked: Parked) -> None:
        self.parked = None
        self._packer.unpark(parked, self.state, self._on_reply)

    # Giving up

    def close(self, ending: AgentResult, cause: BaseException | None, error: BaseException) -> None:
        """The supervisor is stopping: suspend the runs, and reject the commands with `error`."""
        try:
            if self.parked:
                self._unpark(self.parked)
            self._suspend(ending, cause)
        finally:
            while self.pending:
                command = self.pending.popleft()
                if not isinstance(command, StartOrAttach):
                    self._reject(command, error)
                elif cause is None and command.purpose == "prompt":
                    self._runs.reject(command, results.refused("shutdown", str(error)))
                else:
                    self._runs.reject(command, ending, cause)

    def _follow_suspended_child(self, child: ChildSuspended) -> None:
        """Suspend the run with its sub-agent, once its other calls have done what they can."""
        if not (self.state and self.state.awaits(child.job)):
            self._suspended_child = None
        elif self._jobs.only_timers() and not self._commits.under_way:
            self._suspend(child.ending, child.cause)

    def _guard(self, action: Callable[..., None], *arguments: object) -> None:
        """A fault in our own code fails this conversation, and no other."""
        try:
            action(*arguments)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        log.error("conversation_failed", conversation=self.name, exc_info=error)
        if self.parked:
            self._unpark(self.parked)
        self._jobs.suspend_sub_agents(error)
        self._suspend(results.broken(error), error)

    def _suspend(self, ending: AgentResult, cause: BaseException | None) -> None:
        """End every run for its listeners, but not in the store, and forget the state."""
        current = self.state.run if self.state else None
        self.state, held, self._commits.held = None, self._commits.held, deque()
        self._jobs.drop()
        for effect in held:
            if isinstance(effect, effects.Answer):
                refuse(effect.command, StoreError(ending.summary))
        for run in list(self._runs.by_id.values()):
            result = ending
            if current and current.spec.run_id == run.spec.run_id:
                metrics = current.progress.metrics()
                result = replace(ending, messages=unroll(current.added), metrics=metrics)
            self._runs.publish(self._runs.terminal(run.spec, result, cause))
