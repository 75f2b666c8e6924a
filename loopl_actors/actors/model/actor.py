"""The actor that starts model calls and context reductions."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.model.reduction import Reduction
from loopl_actors.cycle.effects import CallModel, ReduceContext
from loopl_actors.cycle.inputs import ModelEnded
from loopl_actors.models.adapter import read
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import checked, clean, new_call_id
from loopl_actors.protocol.model import Model
from loopl_actors.protocol.stream import ContentBlockDelta, ContentBlockStart, Loading, StreamEvent
from loopl_actors.runtime.child import ChildDied, Starter
from loopl_actors.runtime.executor import Runner, Work
from loopl_actors.runtime.job import Broken, Job


class ModelActor(Starter):
    """Besides its two effects it takes any function of the model, such as a hint."""

    def __init__(
        self,
        report: Callable[[ChildDied], None],
        runner: Runner,
        hook_runner: Runner,
        model: Model,
        config: AgentConfig,
    ) -> None:
        super().__init__(report, runner)
        self._hook_runner, self._model, self._config = hook_runner, model, config

    def begin(self, job: Job) -> None:
        order, runner, model = job.order, self._runner, self._model
        if isinstance(order, CallModel):
            Work(
                runner,
                job,
                _Pump(job, model).run,
                lambda _, error: job.finish(ModelEnded(order.job, error)),
                is_async=inspect.isasyncgenfunction(model.stream),
            ).start()
        elif isinstance(order, ReduceContext):
            Reduction(job, runner, self._hook_runner, model, self._config).start()
        else:
            Work(
                runner,
                job,
                lambda: order(model),
                lambda _, error: job.finish(None if error is None else Broken(error)),
                runner.timeout,
            ).start()


class _Pump:
    """Moves a model's events to its job until either ends."""

    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._model = job, model
        self._may_block = False

    def run(self) -> Awaitable[None] | None:
        stream = self._model.stream(self._job.order.request)
        self._may_block = not isinstance(stream, AsyncIterator)
        return read(stream, self._take, lambda: self._job.backlogged)

    def _take(self, event: Any) -> bool:
        if isinstance(event, ContentBlockDelta):
            event = ContentBlockDelta(clean(event.delta))
        elif isinstance(event, StreamEvent | Loading):
            event = checked(event, type(event), "a stream event")
        else:
            raise TypeError(f"a model must yield stream events, not {type(event).__name__}")
        if isinstance(event, ContentBlockStart) and event.kind == "tool_use":
            # A model's ids may repeat, so they cannot serve as keys. Test doubles see to theirs.
            own = getattr(self._model, "unique_call_ids", False) and event.tool_use_id
            theirs = "" if own else event.provider_id or event.tool_use_id
            event = replace(event, tool_use_id=own or new_call_id(), provider_id=theirs)
        self._job.stream(event)
        if self._may_block and self._job.backlogged:
            self._job.wait_for_room()
        return not self._job.over
