"""Stops a supervisor, after a drain or a crash, so that every run ends and every sender hears."""

import contextlib
import math
import queue
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from loopl_actors.actors.conversation.router import Router
from loopl_actors.actors.conversation.runner import ConversationRunner
from loopl_actors.actors.conversation.scheduler import Scheduler
from loopl_actors.actors.eraser import Eraser
from loopl_actors.actors.messages import Envelope, StartOrAttach
from loopl_actors.actors.replicas.cluster import SingleNode
from loopl_actors.actors.resources import Resources
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle import results
from loopl_actors.log import log
from loopl_actors.protocol.answers import Done
from loopl_actors.protocol.commands import Command, Shutdown
from loopl_actors.protocol.errors import RefusedError
from loopl_actors.runtime.actor import Actor
from loopl_actors.runtime.children import CLOSE_TIMEOUT_S, ChildDied
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.subscribers import answer
from loopl_actors.storage.channel import Letter, Lost

SHUTTING_DOWN = "the supervisor is shutting down; send it to a new one"
# What is still handled once the inbox has been closed.
LAST_MESSAGES = Job, ChildDied, StartOrAttach, Envelope, Command, Letter, Lost


class Stopping:
    """For the supervisor's thread. `crash` is what has broken that actor, if anything has."""

    def __init__(
        self,
        supervisor: Actor,
        resources: Resources,
        router: Router,
        scheduler: Scheduler,
        eraser: Eraser,
        cluster: SingleNode,
    ) -> None:
        self._supervisor, self._inbox = supervisor, supervisor.actor_inbox
        self._resources, self._children = resources, resources.children
        self._router, self._scheduler = router, scheduler
        self._eraser, self._cluster = eraser, cluster
        self._shutdowns: list[Shutdown] = []
        self._drain_ends = math.inf
        self.crash: BaseException | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self._shutdowns) or self._children.closing

    def drain(self, command: Shutdown) -> None:
        self._shutdowns.append(command)
        self._resources.store.stop_waiting(command.drain)
        self._cluster.take_over(None)
        self._drain_ends = min(self._drain_ends, self._children.clock.now() + command.drain)
        self._router.after_lookups(partial(self._children.call_later, command.drain, self.stop))

    def stop_if_drained(self) -> None:
        if self._shutdowns and self._is_drained():
            self.stop()

    def _is_drained(self) -> bool:
        """Whether waiting longer would finish nothing, as when runs wait only for commands."""
        if self._router.is_routing or self._eraser.unanswered or self._cluster.can_progress:
            return False
        busy = (runner.can_progress(self._drain_ends) for runner in self._router.runners.values())
        return not self._router.runners or (self._inbox.empty() and not any(busy))

    def stop(self) -> None:
        """The actor calls `finish` once it has come to the end of its inbox."""
        if not self._children.closing:
            self._children.closing = True
            self._supervisor.stop()

    def finish(self, on_job: Callable[[Job[object]], None]) -> None:
        """Let the store finish, end every run, and only then answer those who asked us to stop."""
        self._children.closing = True
        self._inbox.close()
        self._resources.store.stop_waiting(0)
        askers = self._let_store_finish()
        _log_failure(partial(self._end_runs, on_job))
        _log_failure(self._cluster.hand_over)
        _log_failure(self._resources.close)
        for command in self._shutdowns:
            answer(command, Done(command))
        for future in askers:
            future.set(None)

    def _let_store_finish(self) -> list[Any]:
        """Empty the closed inbox. Returns the futures of the `ask`s that were in it."""
        deadline, askers = time.monotonic() + CLOSE_TIMEOUT_S, []
        with contextlib.suppress(queue.Empty):
            while not self._inbox.empty() or (self.crash is None and self._awaits_store):
                letter = self._inbox.get(max(deadline - time.monotonic(), 0))
                askers += [letter.reply_to] if letter.reply_to else []
                if isinstance(letter.message, LAST_MESSAGES):
                    _log_failure(partial(self._supervisor.on_receive, letter.message))
        return askers

    @property
    def _awaits_store(self) -> bool:
        return self._cluster.is_forwarding or StoreActor in self._children.in_flight.values()

    def _end_runs(self, on_job: Callable[[Job[object]], None]) -> None:
        ending = results.suspended(self._resources.spec.durable)
        error: BaseException = RefusedError(SHUTTING_DOWN)
        if self.crash is not None:
            error = self.crash
            log.error("supervisor_failed", exc_info=error)
            ending = results.failed("internal_error", "The supervisor stopped", error)
        self._scheduler.close(error)
        self._cluster.close(ending)
        # After a crash, the store may never answer the supervisor's own jobs.
        in_flight = self._children.in_flight
        while job := next((job for job in in_flight if not job.owner.conversation), None):
            job.finish(JobFailed(error))
            on_job(job)

        def close(runner: ConversationRunner) -> None:
            _log_failure(partial(runner.close, ending, self.crash, error))

        self._router.close(ending, close, self._let_store_finish)
        self._eraser.close(error)


def _log_failure(part: Callable[[], None]) -> None:
    """Do one part of stopping, whose failure must not keep the others from being done."""
    try:
        part()
    except BaseException as error:
        log.error("shutdown_step_failed", exc_info=error)
