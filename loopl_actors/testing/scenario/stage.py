"""Plays a scenario on the real actors."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pykka

from loopl_actors.protocol import commands
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.records import Batch
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.actor import join
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.testing.clock import DeterministicScheduler
from loopl_actors.testing.scenario import steps
from loopl_actors.testing.scenario.client import Client
from loopl_actors.testing.scenario.doubles.hooks import HookDoubles
from loopl_actors.testing.scenario.doubles.model import ModelDouble
from loopl_actors.testing.scenario.doubles.playback import Playback
from loopl_actors.testing.scenario.doubles.tools import ToolDoubles
from loopl_actors.testing.scenario.file import Scenario, load
from loopl_actors.testing.scenario.migration import system_prompt_faults, without_masking
from loopl_actors.testing.scenario.real_checks import hides_real_values
from loopl_actors.testing.scenario.report import Report
from loopl_actors.testing.scenario.supervisor import (
    Answer,
    ScheduledInbox,
    ScheduledSupervisor,
    SimulatedCrash,
    wait_for,
)
from loopl_actors.testing.scenario.trace import Trace

# How long, in real seconds, real code may run before the replay gives up on it.
HANG_TIMEOUT_S = 60
# How often time may move on with no step in sight, before a schedule is taken to be endless.
MAX_JUMPS = 2000


class _Scheduler(DeterministicScheduler):
    disk_full = False

    def hold_replies(self, job: Job[object]) -> None:
        super().hold_replies(job)
        if self.disk_full and isinstance(job.message, Batch):
            job.finish(JobFailed(StoreError("the disk is full")))


class Stage(contextlib.AbstractContextManager["Stage"]):
    """A running supervisor whose model, tools and clock follow a scenario. Use it from one thread.

    Real `tools` and `hooks` replace the scripted ones of their names, and must include those that
    the file marks `real`. `system_prompt` and `config` replace the file's. `store` is an empty
    store to play on, such as a PostgreSQL database.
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
        store: str | os.PathLike[str] | None = None,
    ) -> None:
        self._scenario = scenario if isinstance(scenario, Scenario) else load(scenario)
        spec = self._scenario.spec
        self._scheduler, self._trace = _Scheduler(), Trace()
        own = spec.config if isinstance(spec.config, AgentConfig) else AgentConfig.guarded()
        config = config or own
        config = without_masking(config) if self._scenario.version == 1 else config
        if hooks is None and hides_real_values(spec.hooks, tools, system_prompt):
            hooks = ()
        system_prompt = spec.system_prompt if system_prompt is None else system_prompt
        playback = self._playback = Playback(self._scenario, config, self._scheduler, self._trace)
        self._model, self._tools = ModelDouble(playback), ToolDoubles(playback, tools)
        named = self._tools.tools
        self._hooks = HookDoubles(playback, hooks, named)
        self._client = Client(self._trace, self._scheduler.elapsed)
        self._setup: dict[str, Any] = {"tools": list(named.values()), "hooks": self._hooks.hooks}
        self._setup |= {"system_prompt": system_prompt, "config": config, "store": store}
        self._setup["models"] = {name: self._model.named(name) for name in spec.models}
        self._steps = spec.steps[::-1]
        # For the next step: the first entry that `on` may match, and when `after` starts from.
        self._cursor, self._since, self._triggered = 0, 0.0, False
        self._actors: tuple[pykka.ActorRef[Any], ...] = ()
        self._stalled = False
        with contextlib.ExitStack() as stack:
            on_disk = any(isinstance(step, steps.Restart | steps.Disk) for step in spec.steps)
            if on_disk and store is None:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="loopl-"))
                self._setup["store"] = Path(folder, "store.db")
            self._start()
            self._cleanup = stack.pop_all()

    def __exit__(self, *raised: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.muted = True
        self._end(SimulatedCrash() if self._stalled else commands.Shutdown())
        self._cleanup.close()

    def play(self, *actors: pykka.ActorRef[Any]) -> Report:
        """Go on until nothing more can happen, and compare the trace so far with the file's.

        Name the actors that talk to the supervisor: the clock waits while they work.
        """
        self._actors = actors
        self._drive(lambda: False)
        faults = self._playback.faults or [
            *((turn.line, "this turn was never played") for turn in self._model.unplayed[-1:]),
            *((step.line, "the trigger of this step never came") for step in self._steps[-1:]),
        ]
        entries, real_faults = list(self._trace.entries), list(self._playback.real_faults)
        if self._scenario.migrated:
            real_faults += system_prompt_faults(self._scenario.spec, entries)
        return Report(self._scenario, entries, real_faults + faults[:1])

    def _start(self) -> None:
        self._inbox = ScheduledInbox(self._scheduler, self._serve)
        self.supervisor: pykka.ActorRef[Any] = ScheduledSupervisor.start(
            self._inbox, self._model, **self._setup
        )
        self.supervisor.tell(commands.Subscribe(self._client, deltas=True, states=True))

    def _end(self, message: object) -> None:
        with contextlib.suppress(pykka.ActorDeadError):
            self.supervisor.tell(message)
        while self._settle() and self._scheduler.release_one():
            pass
        join(self.supervisor, HANG_TIMEOUT_S)

    def _serve(self, answer: Answer) -> None:
        """Play on until the test's own `ask` has its answer."""
        self._drive(lambda: answer.given)
        if not answer.given:
            raise TimeoutError(f"the scenario ended without an answer\n{self.play()}".rstrip())

    def _drive(self, done: Callable[[], bool]) -> None:
        scheduler, jumps = self._scheduler, 0
        while self._settle() and not (done() or self._playback.faults):
            due = self._next_step_time()
            is_due = due is not None and due <= scheduler.elapsed()
            # A step that an entry has just triggered runs before any further reply.
            urgent = is_due and self._triggered and not self._steps[-1].after
            if scheduler.start_one() or (not urgent and scheduler.release_one()):
                continue
            if is_due:
                self._take_step()
            elif not scheduler.jump(due):
                return
            elif due is None and (jumps := jumps + 1) == MAX_JUMPS:
                why = "this schedule never ends; add a `shutdown` or `unschedule` with an `at`"
                every_step = self._scenario.spec.steps
                found = (step for step in every_step if isinstance(step, steps.Schedule))
                self._playback.faults += [(step.line, why) for step in found if step.once is None]

    def _settle(self) -> bool:
        """Wait until every thread is idle, and the test's actors too. False if one hangs."""
        scheduler, before = self._scheduler, None
        while not self._stalled and scheduler.settle(HANG_TIMEOUT_S):
            idle = [ref for ref in self._actors if ref.is_alive() and not scheduler.is_busy(ref)]
            if not idle or before == [_received(ref) for ref in self._actors]:
                return True
            before = [_received(ref) + (ref in idle) for ref in self._actors]
            for ref in idle:
                wait_for(scheduler, ref, ref)
        self._stalled = True
        why = f"a real tool, hook or actor is still at work after {HANG_TIMEOUT_S} s; does it hang?"
        self._playback.faults.append((self._scenario.spec.line, why))
        return False

    def _next_step_time(self) -> float | None:
        """When the next step is due, if that is known yet."""
        if not self._steps:
            return None
        step, entries = self._steps[-1], self._trace.entries
        while step.on and not self._triggered and self._cursor < len(entries):
            self._triggered = step.on.matches(entries[self._cursor])
            self._since = self._scheduler.elapsed()
            self._cursor += 1
        if step.on and not self._triggered:
            return None
        return round(self._since + (step.after or 0) if step.at is None else step.at, 6)

    def _take_step(self) -> None:
        step = self._steps.pop()
        if not step.on:
            self._cursor = len(self._trace.entries)
        self._since, self._triggered = self._scheduler.elapsed(), False
        try:
            self._perform(step)
        except pykka.ActorDeadError:
            self._playback.faults.append(
                (step.line, "the supervisor has stopped; `restart` it first")
            )
        except (ValueError, TypeError) as error:
            self._playback.faults.append((step.line, str(error)))

    def _perform(self, step: steps.Step) -> None:
        match step:
            case steps.Crash():
                self._client.muted = True
                self._end(SimulatedCrash())
                self._client.muted = False
            case steps.Restart():
                self._end(commands.Shutdown())
                self._start()
            case steps.Kill(child):
                refs = {kind.__name__: ref for kind, ref in self._inbox.children.items()}
                refs[child].stop()
            case steps.SetClock(time):
                self._scheduler.set_time(time)
            case steps.Disk(state):
                self._scheduler.disk_full = state == "full"
            case steps.AddHook(script):
                for hook in self._hooks.hooks_for(script):
                    self.supervisor.tell(commands.AddHook(hook))
            case steps.AddTool(name, script):
                self.supervisor.tell(
                    commands.AddTool(self._tools.added(name, script), self._client)
                )
            case _:
                self.supervisor.tell(step.command(self._client))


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
    """Play a scenario to its end on a `Stage`. A bad file raises `ScenarioError`."""
    stage = Stage(scenario, tools=tools, hooks=hooks, system_prompt=system_prompt, config=config)
    with stage:
        return stage.play()
