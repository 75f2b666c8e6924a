"""What the supervisor's children have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

from loopl_actors.log import log
from loopl_actors.runtime.actor import Actor
from loopl_actors.runtime.executor import Runner
from loopl_actors.runtime.job import Broken, Job


class ChildDied(NamedTuple):
    child: "Child"
    cause: BaseException | None


class Child(Actor):
    """Takes jobs, and reports its own death however it comes, since pykka would not."""

    def __init__(self, report: Callable[[ChildDied], None]) -> None:
        super().__init__()
        self._report = report

    def on_receive(self, message: Any) -> None:
        if not isinstance(message, Job):
            self.ignore(message)  # The host may broadcast to every actor.
            return
        try:
            self.perform(message)
        except BaseException as error:
            message.finish(Broken(error))
            # Left as it is, a BaseException would make pykka stop every actor in the process.
            raise RuntimeError(f"{type(self).__name__} failed on a job") from error
        finally:
            message.busy(message, False)

    def perform(self, job: Job) -> None:
        raise NotImplementedError

    def ignore(self, message: Any) -> None:
        log.debug("not_a_job", child=type(self).__name__, message=type(message).__name__)

    def on_stop(self) -> None:
        self._report(ChildDied(self, None))

    def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        self._report(ChildDied(self, exception_value))


class Starter(Child):
    """A child that hands user code to a runner, which outlives it."""

    def __init__(self, report: Callable[[ChildDied], None], runner: Runner) -> None:
        super().__init__(report)
        self._runner = runner

    def perform(self, job: Job) -> None:
        if job.claim():
            self.begin(job)

    def begin(self, job: Job) -> None:
        raise NotImplementedError
