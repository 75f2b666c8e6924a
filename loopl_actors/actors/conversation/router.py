"""Takes each command to its conversation, in order, and keeps in memory only those at work."""

import contextvars
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from loopl_actors.actors.conversation.deadlines import DeadlineTimer
from loopl_actors.actors.conversation.jobs import RunJobs
from loopl_actors.actors.conversation.line import Pending
from loopl_actors.actors.conversation.live_runs import Dormant, LiveRuns
from loopl_actors.actors.conversation.parked import ParkedConversations
from loopl_actors.actors.conversation.resuming import Resuming
from loopl_actors.actors.conversation.runner import ConversationRunner
from loopl_actors.actors.eraser import Eraser
from loopl_actors.actors.messages import Lookup, Unpark
from loopl_actors.actors.replicas.replica import Replica
from loopl_actors.actors.replicas.runner import ReplicaRunner
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle.agent_spec import AgentSpec
from loopl_actors.protocol import answers, commands, queries
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.events import RunRef
from loopl_actors.protocol.records import Wait, WaitKind
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import JobFailed
from loopl_actors.runtime.subscribers import Subscribers, answer, refuse

RUN_WAITS: tuple[WaitKind, ...] = ("approval", "result", "sub-agent", "time limit")

Reply = TypeVar("Reply")
Runs = Iterable[answers.RunInfo]


class Router:
    """Has a runner for each conversation that is at work, and a record of each that is parked.

    It runs in the supervisor's thread. `agent_spec` gives the agent as it is at that moment.
    """

    def __init__(
        self,
        children: ChildSupervisor,
        subscribers: Subscribers,
        deadlines: DeadlineTimer,
        eraser: Eraser,
        agent_spec: Callable[[], AgentSpec],
        dormant: Dormant,
        replica: Replica | None,
    ) -> None:
        self._children, self._subscribers, self._deadlines = children, subscribers, deadlines
        self._eraser, self._agent_spec, self._dormant = eraser, agent_spec, dormant
        self._scope, deadlines.on_failure = contextvars.copy_context(), self._unpark_overdue
        self._address = replica.address if replica else None
        self._runner = partial(ReplicaRunner, replica) if replica else ConversationRunner
        self.runners: dict[str, ConversationRunner] = {}
        self.parked = ParkedConversations()
        self._moving: set[str] = set()
        self._resumes: list[Resuming] = []
        # The latest lookup under way for each wait, or for "" if it is a `Resume`'s.
        self._lookups: dict[str, Lookup] = {}
        self._lookup_numbers = itertools.count()

    # Conversations

    def route(self, name: str, command: Pending, found_by: Lookup | None = None) -> None:
        """Put a command in a conversation's line, behind any lookup that may be meant for it."""
        runner = self.runners.get(name) or self._new_runner(name)
        if self._lookups and not found_by and runner.may_be_meant(self._lookups):
            runner.enqueue(next(reversed(self._lookups.values())))
            self.after_lookups(partial(self.advance, name))
        runner.enqueue(command, found_by)
        self.advance(name)

    def _new_runner(self, name: str) -> ConversationRunner:
        runs = LiveRuns(name, self._subscribers, self._dormant, self._scope)
        jobs = RunJobs(name, self._children, runs)
        spec = self._agent_spec
        runner = self._runner(name, spec, self._children, runs, jobs, self._is_parked)
        self.runners[name] = runner
        if parked := self.parked.get(name):
            runner.parked = parked
            runner.pending.append(Unpark())
            self._unpark(parked.parent or "")
        runner.pending += self._eraser.holding(name)
        return runner

    def _is_parked(self, name: str) -> bool:
        return name not in self.runners and self.parked.get(name) is not None

    def _unpark(self, name: str) -> None:
        if self._is_parked(name):
            self._new_runner(name)
            self.advance(name)

    def drop_if_unheard(self, name: str) -> bool:
        """Forget a parked conversation, unless it has a listener, a queue or a family."""
        parked = self.parked.get(name)
        if unheard := bool(parked and not parked.runs and name not in self.runners):
            self.parked.remove(name)
        return unheard

    def _on_due(self, wait: Wait) -> None:
        """A conversation that is in memory has its own timers, and a suspended one has none."""
        self._unpark(wait.conversation)

    def _unpark_overdue(self, now: float) -> None:
        """The stored deadlines cannot be read, and that must not keep a listener waiting."""
        for name in self.parked.names():
            if (parked := self.parked.get(name)) and parked.runs and parked.deadline <= now:
                self._unpark(name)

    def advance(self, name: str) -> None:
        """Let a conversation go on. It leaves memory once the store has all that there is of it."""
        if not (runner := self.runners.get(name)):
            return
        outgoing = runner.advance()
        parked = runner.park()
        self.parked.put(name, parked or runner.parked)
        (self._moving.add if runner.is_moving else self._moving.discard)(name)
        if parked:
            del self.runners[name]
            self._deadlines.on_due |= dict.fromkeys(RUN_WAITS, self._on_due)
            self._deadlines.expect(parked.deadline)
            self.advance(parked.parent or "")
        elif runner.evictable:
            del self.runners[name]
            self.parked.remove(name)
        if self._deadlines.on_due and not self.parked.running:
            self._deadlines.ignore(*RUN_WAITS)
        for resuming in self._resumes:
            if runner.under_way:
                resuming.opening.discard(name)
        for command in outgoing:
            self.route(command.conversation, command)

    def _live_states(self) -> dict[RunRef, commands.RunState]:
        return dict(pair for each in self.runners.values() for pair in each.live_states().items())

    def list_runs(self, command: commands.GetRuns) -> None:
        def with_newer_states(runs: Runs) -> answers.Runs:
            runs = self._with_live_states(runs)
            return answers.Runs(tuple(run for run in runs if command.state in (None, run.state)))

        find = queries.FindRuns.of(command, self._live_states(), self._address)
        if command.state not in (None, "finished"):
            find = replace(find, parked=self.parked.snapshot())
        self.query(command, find, with_newer_states)

    def _with_live_states(self, runs: Runs) -> Runs:
        live = self._live_states()
        for run in runs:
            parked, ref = self.parked.get(run.conversation), RunRef(run.conversation, run.run_id)
            state = parked.state_of(run.run_id) if parked else live.get(ref)
            yield replace(run, state=state) if state and not run.result else run

    # Commands that ask the store first

    def query(
        self, command: Command, query: queries.Query[Reply], then: Callable[[Reply], object]
    ) -> None:
        """Answer a command with what `then` makes of a query's reply."""
        replied = partial(_unless_failed, command, lambda reply: answer(command, then(reply)))

        def ask(_: object = None) -> None:
            self._children.query(StoreActor, query, replied)

        def after_earlier_commands() -> None:
            if self._moving:
                self._children.query(StoreActor, queries.Barrier(), ask)
            else:
                ask()

        self.after_lookups(after_earlier_commands)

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

    def after_lookups(self, action: Callable[[], Any]) -> None:
        """Act once every earlier `Decide`, `Deliver` and `Resume` has reached its conversation."""
        if self._lookups:
            next(reversed(self._lookups.values())).then.append(action)
        else:
            action()

    def route_by_wait(self, wait_id: str, command: commands.Decide | commands.Deliver) -> None:
        """Route a command to the conversation that has, or once had, the wait with this id."""
        kind = answers.Decided if isinstance(command, commands.Decide) else answers.Delivered

        def found(name: str | None, lookup: Lookup) -> None:
            if name is None:
                answer(command, kind(wait_id, "unknown"))
            else:
                self.route(name, command, lookup)

        self._look_up(command, wait_id, queries.LocateWait(wait_id), found)

    # Resuming

    def resume(self, resuming: Resuming, then: Callable[[], None] = lambda: None) -> None:
        """Read the suspended runs, wake a first page of them, and `then` call back."""

        def pick_up(unfinished: tuple[answers.RunInfo, ...], lookup: Lookup) -> None:
            runs = [run for run in self._with_live_states(unfinished) if run.state == "suspended"]
            answer(resuming.command, answers.Runs(tuple(runs)))
            resuming.found(unfinished, runs)
            self._resumes.append(resuming)
            for wake in resuming.next_page():
                self.route(wake.conversation, wake, lookup)
            then()

        find = replace(resuming.query(), replica=self._address)
        self._look_up(resuming.command, "", find, pick_up)

    def go_on_resuming(self) -> None:
        """Wake the next page of each `Resume` whose last one is under way."""
        for resuming in [each for each in self._resumes if each.has_room]:
            if not resuming.left:
                self._resumes.remove(resuming)
                if resuming.after:
                    self.resume(resuming)
            for wake in resuming.next_page():
                self.route(wake.conversation, wake)

    # Stopping

    @property
    def is_routing(self) -> bool:
        """Whether a command has yet to reach its conversations."""
        return bool(self._lookups or self._resumes)

    def close(
        self,
        ending: AgentResult,
        close: Callable[[ConversationRunner], None],
        let_store_finish: Callable[[], object],
    ) -> None:
        """Close each conversation. One that is parked is loaded first, if anyone would hear."""
        for name in self.parked.names():
            parked = self.parked.get(name)
            if parked and (parked.has_listeners or self._subscribers.hears_of(name)):
                store_answers = StoreActor not in self._children.in_flight.values()
                self._unpark(name)
                if store_answers:
                    let_store_finish()
            if runner := self.runners.pop(name, None):
                close(runner)
            self.parked.put(name, None)
        for resuming in self._resumes:
            resuming.close(ending)


def _unless_failed(
    command: Command, then: Callable[[Reply], None], reply: Reply | JobFailed
) -> None:
    """Go on with the store's reply, or refuse the command that needed it."""
    if isinstance(reply, JobFailed):
        refuse(command, reply.error)
    else:
        then(reply)
