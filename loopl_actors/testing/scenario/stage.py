"""Plays a scenario on the real actors."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import msgspec
import pykka
from pykka._envelope import Envelope
from pykka.messages import ProxyGetAttr

from loopl_actors.actors.delegation import FORWARDED
from loopl_actors.protocol import commands, events
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.records import Batch
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.inbox import join
from loopl_actors.runtime.job import Broken, Job
from loopl_actors.testing.clock import Director
from loopl_actors.testing.scenario import steps
from loopl_actors.testing.scenario.doubles import ScenarioDoubles
from loopl_actors.testing.scenario.file import Scenario, load
from loopl_actors.testing.scenario.migration import system_prompt_faults
from loopl_actors.testing.scenario.real_checks import hides_real_values
from loopl_actors.testing.scenario.report import Report
from loopl_actors.testing.scenario.script import messages_of
from loopl_actors.testing.scenario.supervisor import (
    Answer,
    DirectedInbox,
    DirectedSupervisor,
    SimulatedCrash,
)
from loopl_actors.testing.scenario.trace import Trace

# How long, in real seconds, real code may run before the replay gives up on it.
PATIENCE_S = 60


class _Listener:
    def __init__(self, tell: Callable[[Any], None]) -> None:
        self.tell = tell


class _Director(Director):
    disk_full = False

    def track(self, job: Job) -> None:
        super().track(job)
        if self.disk_full and isinstance(job.order, Batch):
            job.finish(Broken(StoreError("the disk is full")))


class Stage:
    """A running supervisor whose model, tools and clock follow a scenario. Use it from one thread.

    Real `tools` and `hooks` replace the scripted ones of their names, and must include those that
    the file marks `real`. `system_prompt` and `config` replace the file's.
    Nothing moves until `play`, or until this thread waits on an `ask` of `supervisor`.
    """

    def __init__(
        self,
        scenario: str | os.PathLike[str] | Scenario,
        *,
        tools: Iterable[Tool | Callable[..., Any]] | None = None,
        hooks: Iterable[Any] | None = None,
        system_prompt: str | None = None,
        config: AgentConfig | None = None,
    ) -> None:
        self._scenario = scenario if isinstance(scenario, Scenario) else load(scenario)
        spec = self._scenario.spec
        self._director, self._trace = _Director(), Trace()
        own = spec.config if isinstance(spec.config, AgentConfig) else AgentConfig.guarded()
        config = config or own
        if hooks is None and hides_real_values(spec.hooks, tools, system_prompt):
            hooks = ()
        system_prompt = spec.system_prompt if system_prompt is None else system_prompt
        doubles = self._doubles = ScenarioDoubles(
            self._scenario, config, self._director, self._trace
        )
        self._setup: dict[str, Any] = {"tools": doubles.tools(tools), "hooks": doubles.hooks(hooks)}
        self._setup |= {"system_prompt": system_prompt, "config": config}
        self._steps = spec.steps[::-1]
        # Where the next step's trigger is looked for, and when the wait of its `after` began.
        self._cursor, self._since, self._triggered = 0, 0.0, False
        self._subscribers: dict[str, _Listener] = {}
        self._approvals: dict[str, str] = {}
        self._decided: set[str] = set()
        self._last: object = None
        self._actors: tuple[pykka.ActorRef[Any], ...] = ()
        self._deaf = self._stalled = False
        self._listener = _Listener(self._hear)
        with contextlib.ExitStack() as stack:
            if any(isinstance(step, steps.Restart | steps.Disk) for step in spec.steps):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="loopl-"))
                self._setup["store"] = Path(folder, "store.db")
            self._start()
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def close(self) -> None:
        self._deaf = True
        self._end(SimulatedCrash() if self._stalled else commands.Shutdown())
        self._cleanup.close()

    def play(self, *actors: pykka.ActorRef[Any]) -> Report:
        """Go on until nothing more can happen, and compare the trace so far with the file's.

        Name the actors that talk to the supervisor: the clock waits while they work.
        """
        self._actors = actors
        self._drive(lambda: False)
        faults = self._doubles.faults or [
            *((turn.line, "this turn was never played") for turn in self._doubles.unplayed[-1:]),
            *((step.line, "the trigger of this step never came") for step in self._steps[-1:]),
        ]
        entries, real_faults = list(self._trace.entries), list(self._doubles.real_faults)
        if self._scenario.migrated:
            real_faults += system_prompt_faults(self._scenario.spec, entries)
        return Report(self._scenario, entries, real_faults + faults[:1])

    def _start(self) -> None:
        self._inbox = DirectedInbox(self._director, self._serve)
        self.supervisor: pykka.ActorRef[Any] = DirectedSupervisor.start(
            self._inbox, self._doubles, clock=self._director, **self._setup
        )
        self.supervisor.tell(commands.Subscribe(self._listener, deltas=True, states=True))

    def _end(self, message: object) -> None:
        with contextlib.suppress(pykka.ActorDeadError):
            self.supervisor.tell(message)
        while self._settle() and self._director.release_one():
            pass
        join(self.supervisor, PATIENCE_S)

    def _hear(self, message: Any) -> None:
        # A sub-agent's event comes twice: to its parent's `reply_to`, and to the subscriber.
        if self._deaf or (isinstance(message, FORWARDED) and message == self._last):
            return
        self._last = message
        if isinstance(message, events.ApprovalNeeded):
            self._approvals[message.tool_use.id] = message.approval_id
        self._trace.add_message(message, self._director.now())

    def _serve(self, answer: Answer) -> None:
        self._drive(lambda: answer.given)
        if not answer.given:
            raise TimeoutError(f"the scenario ended without an answer\n{self.play()}".rstrip())

    def _drive(self, done: Callable[[], bool]) -> None:
        director = self._director
        while self._settle() and not (done() or self._doubles.faults):
            due = self._next_step_time()
            is_due = due is not None and due <= director.now()
            # A step that follows at once on an entry comes before the next reply does.
            urgent = is_due and self._triggered and not self._steps[-1].after
            if director.start_one() or (not urgent and director.release_one()):
                continue
            if is_due:
                self._take_step()
            elif not director.jump(due):
                return

    def _settle(self) -> bool:
        """Wait until only the driver can move anything. Each of the test's actors is pinged."""
        director, before = self._director, None
        while not self._stalled and director.settle(PATIENCE_S):
            idle = [ref for ref in self._actors if ref.is_alive() and not director.is_busy(ref)]
            if not idle or before == [_received(ref) for ref in self._actors]:
                return True
            before = [_received(ref) + (ref in idle) for ref in self._actors]
            for ref in idle:
                self._ping(ref)
        self._stalled = True
        why = f"a real tool, hook or actor is still at work after {PATIENCE_S} s; does it hang?"
        self._doubles.faults.append((self._scenario.spec.line, why))
        return False

    def _ping(self, ref: pykka.ActorRef[Any]) -> None:
        self._director.busy(ref, True)
        answer = Answer(pykka.ThreadingFuture(), lambda: self._director.busy(ref, False))
        ref.actor_inbox.put(Envelope(ProxyGetAttr(("actor_urn",)), answer))
        if not ref.is_alive():
            answer.give()

    def _next_step_time(self) -> float | None:
        """When the next step is due, if that is known yet."""
        if not self._steps:
            return None
        step, entries = self._steps[-1], self._trace.entries
        while step.on and not self._triggered and self._cursor < len(entries):
            self._triggered, self._since = (
                step.on.matches(entries[self._cursor]),
                self._director.now(),
            )
            self._cursor += 1
        if step.on and not self._triggered:
            return None
        return round(self._since + (step.after or 0) if step.at is None else step.at, 6)

    def _take_step(self) -> None:
        step = self._steps.pop()
        if not step.on:
            self._cursor = len(self._trace.entries)
        self._since, self._triggered = self._director.now(), False
        try:
            self._perform(step)
        except pykka.ActorDeadError:
            self._doubles.faults.append(
                (step.line, "the supervisor has stopped; `restart` it first")
            )
        except (ValueError, TypeError) as error:
            self._doubles.faults.append((step.line, str(error)))

    def _perform(self, step: steps.Step) -> None:
        match step:
            case steps.Crash():
                self._deaf = True
                self._end(SimulatedCrash())
                self._deaf = False
            case steps.Restart():
                self._end(commands.Shutdown())
                self._start()
            case steps.Kill(child):
                refs = {kind.__name__: ref for kind, ref in self._inbox.children().items()}
                refs[child].stop()
            case steps.Disk(state):
                self._director.disk_full = state == "full"
            case steps.AddHook(script):
                for hook in self._doubles.hooks_for(script):
                    self.supervisor.tell(commands.AddHook(hook))
            case _:
                self.supervisor.tell(self._command(step))

    def _command(self, step: steps.Step) -> commands.Command:
        kind: type[commands.Command] = getattr(commands, type(step).__name__)
        given: dict[str, Any] = msgspec.structs.asdict(step) | {"reply_to": self._listener}
        for key in ("conversation", "run_id"):
            if (name := given.pop(key, None)) is not None:
                given[key] = self._trace.id_of(name)
        match step:
            case steps.Decide():
                given["approval_id"] = step.approval_id or self._approval(step.call)
            case steps.Subscribe(name) | steps.Unsubscribe(name):
                given["reply_to"] = self._subscribers.setdefault(name, self._subscriber(name))
            case steps.ReplaceMessages(messages):
                given["messages"] = messages_of(messages)
        return kind(**{key: given[key] for key in kind.__struct_fields__ if key in given})

    def _approval(self, call: str | None) -> str:
        open_calls = (c for c, asked in self._approvals.items() if asked not in self._decided)
        if (call := call or next(open_calls, None)) is None or call not in self._approvals:
            raise ValueError("no such call has asked for approval; add `on: ApprovalNeeded`")
        self._decided.add(self._approvals[call])
        return self._approvals[call]

    def _subscriber(self, name: str) -> _Listener:
        def hear(event: events.Event) -> None:
            if not self._deaf:
                now, kind = self._director.now(), type(event).__name__
                self._trace.add("Heard", now, event.conversation, event.run_id, by=name, event=kind)

        return _Listener(hear)


def _received(ref: pykka.ActorRef[Any]) -> int:
    """Pykka never marks a message as done, so its queue counts all that were ever put in it."""
    return int(getattr(ref.actor_inbox, "unfinished_tasks", 0))


def replay(
    scenario: str | os.PathLike[str] | Scenario,
    *,
    tools: Iterable[Tool | Callable[..., Any]] | None = None,
    hooks: Iterable[Any] | None = None,
    system_prompt: str | None = None,
    config: AgentConfig | None = None,
) -> Report:
    """Play a scenario to its end. Raises `ScenarioError` for a file that is not valid."""
    with Stage(
        scenario, tools=tools, hooks=hooks, system_prompt=system_prompt, config=config
    ) as stage:
        return stage.play()
