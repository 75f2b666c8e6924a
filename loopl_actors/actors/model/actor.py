"""The actor that owns the models, and starts their calls and the window's reductions."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

from msgspec.structs import replace

from loopl_actors.actors.messages import ForgetInModel, ModelMessage
from loopl_actors.actors.model.reduction import Reduction
from loopl_actors.cycle.effects import CallModel, Prepare, ReduceContext
from loopl_actors.cycle.inputs import ModelEnded
from loopl_actors.log import log
from loopl_actors.models.adapter import ModelAdapter, attributed, read
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import checked, clean, new_call_id
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.stream import ContentBlockDelta, ContentBlockStart, ModelEvent
from loopl_actors.runtime.children import CLOSE_TIMEOUT_S, Child, ChildDied
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.executor import Invocation, UserCodeExecutor
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.threads import LoopThread


class ModelRegistry:
    """What the ModelActor owns: the model, and the threads and the event loop that it runs on.

    The loop is not the tools', so that a tool that blocks its loop stalls no stream. Background
    calls have threads of their own, so that an interactive call never waits for one.
    """

    def __init__(
        self, model: Model, config: AgentConfig, clock: Clock, hook_executor: UserCodeExecutor
    ) -> None:
        self.default, self.config, self.hook_executor = ModelAdapter(model), config, hook_executor
        limits, loop = config.limits, LoopThread("loopl-model-loop", config.limits.threads)
        self.executor = UserCodeExecutor("loopl-model", limits, clock, loop, config.tool_timeout)
        self.background = UserCodeExecutor("loopl-model", limits, clock, loop, config.tool_timeout)
        self.background.abandoned = self.executor.abandoned
        self._opened = False

    def open(self) -> None:
        self.default.call("open")
        self._opened = True

    def close(self) -> None:
        """The model's `close` is user code that may hang, so it gets a thread and a time limit."""
        self.executor.loop.close()
        self.executor.threads.close()
        self.background.threads.close()
        closer = threading.Thread(target=self._close_model, name="loopl-model", daemon=True)
        try:
            closer.start()
        except RuntimeError:
            self._close_model()
        else:
            closer.join(CLOSE_TIMEOUT_S)

    def _close_model(self) -> None:
        try:
            if self._opened:
                self.default.call("close")
        except BaseException as error:
            log.error("model_close_failed", error=type(error).__name__)


class ModelActor(Child[ModelMessage]):
    """Streams a `CallModel`'s events and ends it with `ModelEnded`. A reduction gives `Reduced`."""

    def __init__(self, report: Callable[[ChildDied], None], models: ModelRegistry) -> None:
        super().__init__(report)
        self._models = models

    def perform(self, job: Job[ModelMessage]) -> None:
        models, model = self._models, self._models.default
        match job.message:
            case CallModel(job=job_id, request=request):

                def ended(_: None, error: BaseException | None) -> None:
                    job.finish(ModelEnded(job_id, error))

                stream = _StreamReader(job, model, request).run
                background = request.priority == "background"
                executor = models.background if background else models.executor
                executor.submit(Invocation(job, stream, ended, is_async=model.is_async))
            case ReduceContext():
                reducing = cast(Job[ReduceContext], job)
                reduction = Reduction(reducing, models.hook_executor, model.model, models.config)
                reduction.start(models.executor)
            case Prepare(request):
                self._call(job, lambda: model.call("prepare", request))
            case ForgetInModel(names, store):
                self._call(job, lambda: [model.call("forget", name, store) for name in names])

    def _call(self, job: Job[ModelMessage], function: Callable[[], object]) -> None:
        def done(_: object, error: BaseException | None) -> None:
            job.finish(None if error is None else JobFailed(error))

        executor = self._models.executor
        executor.submit(Invocation(job, function, done, executor.timeout))


class _StreamReader:
    """Checks a model's events and passes them to its job, until either ends."""

    def __init__(self, job: Job[object], model: ModelAdapter, request: ModelRequest) -> None:
        self._job, self._model, self._request = job, model, request
        self._may_block = False

    def run(self) -> Awaitable[None] | None:
        stream = self._model.model.stream(self._request)
        self._may_block = not isinstance(stream, AsyncIterator)
        return read(stream, self._take, lambda: self._job.backlogged)

    def _take(self, event: Any) -> bool:
        if isinstance(event, ContentBlockDelta):
            event = ContentBlockDelta(clean(event.delta))
        elif isinstance(event, ModelEvent):
            event = checked(attributed(event, self._model.model), type(event), "a stream event")
        else:
            raise TypeError(f"a model must yield stream events, not {type(event).__name__}")
        if isinstance(event, ContentBlockStart) and event.kind == "tool_use":
            # A model's ids may repeat, so they cannot serve as keys.
            own = self._model.unique_call_ids and event.tool_use_id
            theirs = "" if own else event.provider_id or event.tool_use_id
            event = replace(event, tool_use_id=own or new_call_id(), provider_id=theirs)
        self._job.stream(event)
        if self._may_block and self._job.backlogged:
            self._job.wait_for_room()
        return not self._job.over
