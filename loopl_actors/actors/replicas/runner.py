"""A conversation's runner in a store that several supervisors share.

It claims the conversation before it loads it, and releases it when it has nothing left to do. If
another replica is the owner, it forwards each command. If another takes the conversation, it drops
its work, and puts back in line its listeners and the commands that are not in the store.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.conversation.jobs import ChildSuspended, SubAgentCommand
from loopl_actors.actors.conversation.line import Pending, RequestFailedError, Waiting
from loopl_actors.actors.conversation.resuming import wake
from loopl_actors.actors.conversation.runner import ConversationRunner
from loopl_actors.actors.messages import (
    ChangeSchedule,
    Leave,
    Lookup,
    StartOrAttach,
    StopSubAgent,
    SuspendChild,
)
from loopl_actors.actors.remoting.replies import innermost, recipient_of, refusal
from loopl_actors.actors.repeats import RepeatableStop, TakesReceipt, with_receipt
from loopl_actors.actors.replicas.forwarding import Forwarding
from loopl_actors.actors.replicas.messages import (
    ChangeMade,
    CheckOwner,
    Forwarded,
    PlannedChange,
    RepeatedChange,
    TakeOver,
    not_ours,
    unanswered,
)
from loopl_actors.actors.replicas.replica import ATTEMPTS, RETRY_S, Replica
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle import effects, inputs, results
from loopl_actors.cycle.inputs import ScheduleChange
from loopl_actors.log import log
from loopl_actors.protocol import answers, events, ownership, queries
from loopl_actors.protocol.commands import Stop
from loopl_actors.protocol.errors import ConflictError
from loopl_actors.protocol.records import Write
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.job import JobFailed
from loopl_actors.runtime.subscribers import answer, deliver
from loopl_actors.storage.interface import StoreLockedError, UnreachableError

Change = Stop | TakesReceipt


class _OwnedElsewhereError(Exception):
    """Its argument is the owner's address."""


class ReplicaRunner(ConversationRunner):
    def __init__(self, replica: Replica, *parts: Any) -> None:
        super().__init__(*parts)
        self._replica, self._commits.owner = replica, replica.address
        # Whether the store may name us as the owner, and whether a release leaves runs to others.
        self._claimed = self._hand_over = False
        self._forwarding: Forwarding | None = None
        # The commands that have been carried out, each with the revision that makes it durable.
        self._unstored: deque[tuple[int, Pending]] = deque()
        # The latest change to a schedule that was made here.
        self._schedule_change: ScheduleChange | None = None
        # After a loss, what goes to the head of the line.
        self._again: list[Pending] | None = None

    # The line

    def enqueue(self, command: Pending, found_by: Lookup | None = None) -> None:
        if isinstance(command, TakesReceipt):
            command = with_receipt(command)
        # Two replicas must never wait for each other.
        if isinstance(command, Forwarded) and (self._forwarding or self._children.closing):
            self._reject(command, not_ours())
        else:
            super().enqueue(command, found_by)

    def advance(self) -> list[SubAgentCommand]:
        self._start_again()
        outgoing = super().advance()
        while self._start_again():
            outgoing += super().advance()
        if self._claimed and self.evictable:
            self._replica.release(self.name, self._hand_over)
        return outgoing

    def _start_again(self) -> bool:
        again, self._again = self._again, None
        if again is not None:
            self.pending.extendleft(reversed(again))
            self._current = None
        return again is not None

    def _carry_out(self, command: Pending) -> Iterator[None]:
        for attempt in range(ATTEMPTS):
            try:
                return (yield from self._carry_out_here(command))
            except _OwnedElsewhereError as elsewhere:
                (owner,) = elsewhere.args
            if isinstance(command, Forwarded) or _is_for_sub_agent(command):
                raise RequestFailedError(not_ours())
            if not (again := (yield from self._forward(command, owner))):
                return
            command = again
            if attempt:
                yield from self._pause()
        raise RequestFailedError(unanswered(f"the replica that owns {self.name!r}"))

    def _carry_out_here(self, pending: Pending) -> Iterator[None]:
        command = pending.in_local_form() if isinstance(pending, Forwarded) else pending
        match command:
            case TakeOver():
                yield from self._take_over(command)
            case CheckOwner():
                yield from self._check_owner()
            case SuspendChild() if not self.state:
                pass
            case Leave():
                self._replica.forwarder.leave(command)
                yield from super()._carry_out(command)
            case StartOrAttach(spec=spec):
                if command.refusal and spec.run_id not in self._runs.by_id:
                    yield from self._check_owner()  # A new owner may have this run.
                yield from super()._carry_out(command)
                if self._is_unaccepted(spec.run_id):
                    self._keep_until_stored(pending)
            case _:
                yield from super()._carry_out(command)
                if isinstance(command, Change | ChangeSchedule):
                    self._keep_until_stored(pending)

    def _keep_until_stored(self, command: Pending) -> None:
        if self._commits.under_way:
            self._unstored.append((self._commits.next_revision, self._to_repeat(command)))

    def _to_repeat(self, command: Pending) -> Pending:
        """What to carry out in place of this command, if its commit is reported lost."""
        match command, self._schedule_change:
            case Stop(_, None), _:
                # The prompts that are repeated ahead of it will be accepted later than now.
                earlier = [each for _, each in self._unstored if isinstance(each, StartOrAttach)]
                run_ids = tuple(each.spec.run_id for each in earlier)
                return RepeatableStop.of(command).only(run_ids, self._children.clock.now())
            case ChangeSchedule(), ScheduleChange() as change if change.command is command:
                return RepeatedChange(command, change).command
        return command

    def _is_unaccepted(self, run_id: str) -> bool:
        run = self._runs.by_id.get(run_id)
        return bool(run and not (run.accepted or run.spec.parent))

    def _take_over(self, command: TakeOver) -> Iterator[None]:
        """A run that we have just suspended stays so, and a sub-agent's is left for its parent."""
        yield from self._load()
        assert self.state is not None
        queue = self.state.queue if self._hand_over else ()
        for run_id in [each.spec.run_id for each in queue if not each.spec.parent]:
            log.info("run_taken_over", conversation=self.name, run_id=run_id)
            self._start_or_attach(wake(events.RunRef(self.name, run_id), None, command.scope))
        answer(command, answers.Done(command))

    def _change_schedule(self, command: ChangeSchedule) -> Iterator[None]:
        """Most replicas find that a tick has been made. The owner must look again after that."""
        # Another replica's change to the same schedule may be on its way to the store.
        yield from self._commits.until_durable()
        if not self.state:
            if not (yield from self._plan(command)):
                return
            yield from self._load()
        yield from super()._change_schedule(command)

    def _plan(self, command: ChangeSchedule) -> Waiting[ScheduleChange | None]:
        """The change to make. If there is none, the command has been answered."""
        stored = yield from self._ask(StoreActor, queries.ReadSchedule(command.schedule_id))
        if not (change := command.plan(stored)):
            answer(command, None)
        return change

    def _reject(self, command: Pending, error: BaseException) -> None:
        self._hand_over |= _is_outage(error)
        if isinstance(command, Forwarded) and self._children.closing:
            error = not_ours()
        if isinstance(error, ConflictError):  # Subscribers hear of it from the owner.
            deliver(recipient_of(command), refusal(command, error))
        else:
            super()._reject(command.command if isinstance(command, Forwarded) else command, error)

    # Owning

    def _load(self, run_id: str | None = None) -> Waiting[AgentResult | None]:
        while self._commits.under_way and not self.state:
            yield
        if self.state:
            return (yield from super()._load(run_id))
        yield from self._claim()
        result = yield from super()._load(run_id)
        # Suspended runs that we leave asleep are still there for the next takeover.
        state = self.state
        self._hand_over = bool(
            state and state.dormant and not all(each.spec.parent for each in state.queue)
        )
        return result

    def _claim(self) -> Iterator[None]:
        self._claimed = True
        if self.parked:
            if (yield from self._is_lost()):
                raise not_ours()
            return
        first, address = self.pending[0], self._replica.address
        caller = first.spec.parent if isinstance(first, StartOrAttach) else None
        parent = caller.conversation if caller else None
        # A command that was under way while this replica was frozen must not make it the owner.
        only_if_ours = isinstance(first, Forwarded | StopSubAgent) or parent is not None
        claim = ownership.Claim(self.name, address, parent, only_if_ours)
        if (owner := (yield from self._ask(StoreActor, claim))) != address:
            self._claimed = False
            raise _OwnedElsewhereError(owner)

    def _check_owner(self) -> Iterator[None]:
        if self.state and (yield from self._is_lost()):
            while self._commits.under_way:
                yield
            self._fail(not_ours())

    def _is_lost(self) -> Waiting[bool]:
        lost = ownership.FindLost((self.name,), self._replica.address)
        return bool((yield from self._ask(StoreActor, lost)))

    def _step(self, message: inputs.Input) -> None:
        # Even a refusal must come from the owner, and a commit proves that we still are.
        if self.state and self.state.run and isinstance(message, Change | inputs.Submit):
            self._commits.held.append(effects.Commit(()))
        if isinstance(message, ScheduleChange):
            self._schedule_change = message
        super()._step(message)
        if isinstance(message, inputs.Wake) or not (self.state and self.state.dormant):
            self._hand_over = False

    def _commit(self, writes: list[Write]) -> None:
        """The last commit releases the conversation too."""
        state = self.state
        last = state is not None and not (state.run or state.queue or self.pending)
        self._commits.send(writes, self._on_committed, release=last)
        if last:
            self.state, self._claimed = None, False

    def _on_committed(self, failure: JobFailed | None) -> None:
        while self._unstored and self._unstored[0][0] <= self._commits.revision:
            self._unstored.popleft()
        super()._on_committed(failure)

    # Forwarding

    def _forward(self, command: Pending, owner: str) -> Waiting[Pending | None]:
        """If the owner dies or sends the command back, returns what to carry out in its place."""
        sent: object = command
        change = None
        match command:
            case TakeOver():
                answer(command, answers.Done(command))
                return None
            case StartOrAttach(listener=None, purpose="resume"):
                return None
            case Stop():
                sent = command = RepeatableStop.of(command)
                if command.run_id is None:
                    sent = command = command.only((yield from self._find_unfinished()))
            case ChangeSchedule():
                if not (change := (yield from self._plan(command))):
                    return None
                sent = PlannedChange.of(change)
        for each in [each for each in self.pending if isinstance(each, Forwarded)]:
            self._reject(each, not_ours())
        kept = [each for each in self.pending if not isinstance(each, Forwarded)]
        self.pending = deque(kept)
        forwarding = self._forwarding = self._replica.forwarder.send(owner, self.name, sent)
        while not forwarding.is_settled:
            yield
        self._forwarding, reply = None, forwarding.reply
        if reply is None:
            if isinstance(command, ChangeSchedule) and change and not forwarding.is_sent_back:
                return RepeatedChange(command, change).command
            return command
        if isinstance(reply, ChangeMade) and change:
            reply = replace(change, skipped=reply.skipped)
        elif isinstance(reply, answers.Done | answers.Refused):
            reply = replace(reply, command=command)
        if not isinstance(command, StartOrAttach):
            deliver(recipient_of(command), reply)
        return None

    def _pause(self) -> Iterator[None]:
        job = self._replica.call_later(RETRY_S, lambda: None, self.name)
        while not job.over:
            yield

    # Losing

    def _follow_suspended_child(self, child: ChildSuspended) -> None:
        awaited = self.state and self.state.awaits(child.job)
        if not (awaited and isinstance(child.cause, ConflictError)):
            super()._follow_suspended_child(child)
        elif not self._commits.under_way:
            self._fail(child.cause)

    def _fail(self, error: BaseException) -> None:
        unstored, self._unstored = [command for _, command in self._unstored], deque()
        self._claimed = True
        if not isinstance(error, ConflictError):
            super()._fail(error)
            return
        log.warning("conversation_lost", conversation=self.name)
        if self.parked:
            self._unpark(self.parked)
        again = [each for each in unstored if self._must_repeat(innermost(each))]
        self._again = [*(self._again or ()), *again, *self._take_listeners()]
        self._commits.held.clear()
        self._jobs.suspend_sub_agents(error)
        self._suspend(results.TAKEN_OVER, error)

    def _suspend(self, ending: AgentResult, cause: BaseException | None) -> None:
        self._hand_over = _is_outage(cause)
        super()._suspend(ending, cause)

    def _must_repeat(self, command: Pending) -> bool:
        return not isinstance(command, StartOrAttach) or self._is_unaccepted(command.spec.run_id)

    def _take_listeners(self) -> Iterator[StartOrAttach]:
        """The commands with which they follow their runs. A parent is told of the loss instead."""
        for run_id, run in list(self._runs.by_id.items()):
            if self._is_unaccepted(run_id):
                del self._runs.by_id[run_id]  # Nobody has heard of it, and it is sent again.
            elif not run.spec.parent:
                listeners, run.listeners = run.listeners, []
                scope = self._runs.scope if run.scope is None else run.scope
                for listener in listeners or (None,):
                    again = wake(events.RunRef(self.name, run_id), listener, scope)
                    again.output, again.accepted = run.output, True
                    yield again

    def close(self, ending: AgentResult, cause: BaseException | None, error: BaseException) -> None:
        """A prompt in line may be in the store, so its end is the `ending`, which is not final."""
        if self._forwarding and isinstance(self._forwarding.reply, events.Event):
            self.pending.popleft()
        self._start_again()
        for prompt in [each for each in self.pending if isinstance(each, StartOrAttach)]:
            deliver(prompt.listener, self._runs.terminal(prompt.spec, ending, cause))
        self.pending = deque(each for each in self.pending if not isinstance(each, StartOrAttach))
        super().close(ending, cause, error)


def _is_for_sub_agent(command: Pending) -> bool:
    """Whether a parent has sent it, which has then lost its family."""
    if isinstance(command, StartOrAttach):
        return bool(command.spec.parent) or command.purpose == "stop"
    return isinstance(command, StopSubAgent | SuspendChild)


def _is_outage(error: BaseException | None) -> bool:
    """Runs that fail for want of the database go on by themselves once it is back."""
    return isinstance(error, UnreachableError | StoreLockedError)
