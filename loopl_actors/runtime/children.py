"""The supervisor's children: starting them, sending them jobs, and replacing those that die."""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import pykka

from loopl_actors.actors.hook_bus import HookBus
from loopl_actors.actors.model.actor import ModelActor
from loopl_actors.actors.store import StoreActor
from loopl_actors.actors.tool_pool import ToolPool
from loopl_actors.log import log
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.errors import EventLoopError, describe
from loopl_actors.protocol.model import Model
from loopl_actors.runtime.actor import join
from loopl_actors.runtime.child import Child, ChildDied
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.executor import Runner
from loopl_actors.runtime.job import Job
from loopl_actors.runtime.threads import LoopThread, Threads
from loopl_actors.storage.interface import Store

# More than `max_restarts` deaths of one child within this time are a crash loop.
CRASH_LOOP_S = 10
# How long closing waits for a child's last job, or for the model to let go.
CLOSE_TIMEOUT_S = 30
# How many long reads of a store file go on at once.
READERS = 2


class Crew:
    """Used from the supervisor's thread alone."""

    def __init__(
        self,
        model: Model,
        store: Store,
        config: AgentConfig,
        clock: Clock,
        loop: asyncio.AbstractEventLoop | None,
        report: Callable[[ChildDied], None],
    ) -> None:
        limits = config.limits
        self._model, self._store, self._clock, self._report = model, store, clock, report
        self._max_restarts = limits.max_restarts
        # Models have a loop of their own, so that a tool that blocks its loop stalls no stream.
        self._loops = [LoopThread(f"loopl-{n}-loop", limits.threads) for n in ("model", "tool")]
        self.loop = loop
        self._runners = models, tools, hooks = [
            Runner("loopl-model", limits, clock, self._loops[0].get, config.tool_timeout),
            Runner("loopl-tool", limits, clock, self._user_loop, config.tool_timeout),
            Runner("loopl-hook", limits, clock, self._user_loop, config.hook_timeout),
        ]
        self._readers = Threads("loopl-reader", READERS)
        self._arguments: dict[type[Child], tuple[Any, ...]] = {
            StoreActor: (store, self._readers),
            ModelActor: (models, hooks, model, config),
            ToolPool: (tools,),
            HookBus: (hooks,),
        }
        self.refs: dict[type[Child], pykka.ActorRef[Any]] = {}
        self._deaths: defaultdict[type[Child], deque[float]] = defaultdict(deque)
        self.restarts = {kind.__name__: 0 for kind in self._arguments}
        self.owed: dict[Job, type[Child]] = {}

    def start(self) -> None:
        for kind, arguments in self._arguments.items():
            self.refs[kind] = kind.start(self._report, *arguments)

    def _user_loop(self) -> asyncio.AbstractEventLoop:
        return self.loop or self._loops[1].get()

    @property
    def abandoned_threads(self) -> int:
        return sum(len(runner.abandoned) for runner in self._runners)

    @property
    def storing(self) -> bool:
        return StoreActor in self.owed.values()

    def send(self, kind: type[Child], job: Job) -> None:
        self.owed[job] = kind
        self._clock.track(job)
        self._tell(kind, job)

    def _tell(self, kind: type[Child], job: Job) -> None:
        # If the child is dead, word of that is on its way, and the job is sent again then.
        with contextlib.suppress(pykka.ActorDeadError):
            self.refs[kind].tell(job)

    def replace(self, death: ChildDied) -> None:
        """Restart a child and send it what it owed. Raises `EventLoopError` for a crash loop."""
        kind, now = type(death.child), time.monotonic()
        if self.refs[kind] is not death.child.actor_ref:
            return
        cause = "it was stopped" if death.cause is None else describe(death.cause)
        write = log.info if death.cause is None else log.error
        write("child_died", child=kind.__name__, cause=cause)
        deaths = self._deaths[kind]
        deaths.append(now)
        while deaths[0] < now - CRASH_LOOP_S:
            deaths.popleft()
        if len(deaths) > self._max_restarts:
            raise EventLoopError(
                f"{kind.__name__} died {len(deaths)} times in {CRASH_LOOP_S} s ({cause}); "
                "fix that cause and start a new supervisor"
            ) from death.cause
        self.restarts[kind.__name__] += 1
        self.refs[kind] = kind.start(self._report, *self._arguments[kind])
        for job, owing in self.owed.items():
            if owing is kind:
                self._tell(kind, job)

    def close(self) -> None:
        for job in list(self.owed):
            job.cancel()
        self._clock.close()
        for ref in self.refs.values():
            ref.stop(block=False)
        for ref in self.refs.values():
            join(ref, CLOSE_TIMEOUT_S)
        for loop in self._loops:
            loop.close()
        for runner in self._runners:
            runner.threads.close()
        self._readers.close()
        try:
            self._store.close()
        except Exception as error:
            log.error("store_close_failed", error=type(error).__name__)
        if hasattr(self._model, "close"):
            closer = threading.Thread(target=self._close_model, name="loopl-model", daemon=True)
            try:
                closer.start()
            except RuntimeError:
                self._close_model()
            else:
                closer.join(CLOSE_TIMEOUT_S)

    def _close_model(self) -> None:
        try:
            self._model.close()
        except BaseException as error:
            log.error("model_close_failed", error=type(error).__name__)
