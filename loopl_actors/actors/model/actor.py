"""The actor that owns the models, and starts their calls and the window's reductions."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, cast

from msgspec.structs import replace

from loopl_actors.actors.messages import ForgetInModel, ModelMessage
from loopl_actors.actors.model.reduction import Reduction
from loopl_actors.cycle.agent_spec import ModelSpec
from loopl_actors.cycle.effects import CallModel, Prepare, ReduceContext
from loopl_actors.cycle.inputs import ModelEnded
from loopl_actors.log import log
from loopl_actors.models.adapter import ModelAdapter, attributed
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import checked, clean, new_call_id
from loopl_actors.protocol.model import DEFAULT_MODEL, Model, ModelRequest
from loopl_actors.protocol.stream import ContentBlockDelta, ContentBlockStart, ModelEvent
from loopl_actors.protocol.tool import SubAgent, Tool
from loopl_actors.runtime.children import CLOSE_TIMEOUT_S, Child, ChildDied
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.executor import Invocation, UserCodeExecutor
from loopl_actors.runtime.job import Job, JobFailed
from loopl_actors.runtime.threads import GRACE_S, LoopThread


class ModelRegistry:
    """What the ModelActor owns: the models by name, and the threads and the loop that they run on.

    The loop is not the tools', so that a tool that blocks its loop stalls no stream. Background
    calls have threads of their own, so that an interactive call never waits for one.
    """

    def __init__(
        self,
        model: Model,
        named: Mapping[str, Model] | None,
        config: AgentConfig,
        clock: Clock,
        hook_executor: UserCodeExecutor,
    ) -> None:
        if not isinstance(named := {} if named is None else named, Mapping):
            raise TypeError('models must be a mapping, such as {"strong": model}')
        for name in named:
            if not (isinstance(name, str) and name.strip()) or name == DEFAULT_MODEL:
                raise ValueError(f"{name!r} cannot name a model; use text other than 'default'")
        self.by_name = {n: ModelAdapter(m) for n, m in {DEFAULT_MODEL: model, **named}.items()}
        self.config, self.hook_executor = config, hook_executor
        limits, loop = config.limits, LoopThread("loopl-model-loop", config.limits.threads)
        self.executor = UserCodeExecutor("loopl-model", limits, clock, loop, config.tool_timeout)
        self.background = UserCodeExecutor("loopl-model", limits, clock, loop, config.tool_timeout)
        self.background.abandoned = self.executor.abandoned
        self._opened: list[ModelAdapter] = []
        # Is given the conversation of each request, and its run's id if it has one.
        self.on_request: Callable[[str, str | None], None] = lambda conversation, run_id: None

    def specs(self) -> dict[str, ModelSpec]:
        """What is known of each model now."""
        models = self.by_name.items()
        return {name: ModelSpec(m.context_length, m.vision, m.takes_hints) for name, m in models}

    def check_sub_agents(self, tools: Iterable[Tool]) -> None:
        """Raise `ValueError` if a sub-agent, however deep, names a model that is not here."""
        for tool in tools:
            if isinstance(agent := tool.handler, SubAgent):
                if agent.model is not None and agent.model not in self.by_name:
                    raise ValueError(
                        f"the sub-agent {tool.name} names the model {agent.model!r}, but there "
                        f"are {list(self.by_name)}; add it to models"
                    )
                self.check_sub_agents(agent.tools)

    def open(self) -> None:
        for model in self.by_name.values():
            model.call("open")
            self._opened.append(model)

    def forget(self, conversations: Iterable[str], store: str | None) -> None:
        """Reaches every model, even if one raises."""
        with contextlib.ExitStack() as calls:
            for model in self.by_name.values():
                calls.callback(_forget, model, conversations, store)

    def close(self) -> None:
        """A model's `close` is user code that may hang, so it gets a thread and a time limit."""
        self.executor.loop.close()
        self.executor.threads.close()
        self.background.threads.close()
        closer = threading.Thread(target=self._close_models, name="loopl-model", daemon=True)
        try:
            closer.start()
        except RuntimeError:
            self._close_models()
        else:
            closer.join(CLOSE_TIMEOUT_S)

    def _close_models(self) -> None:
        for model in self._opened:
            try:
                model.call("close")
            except BaseException as error:
                log.error("model_close_failed", error=type(error).__name__)


def _forget(model: ModelAdapter, conversations: Iterable[str], store: str | None) -> None:
    for name in conversations:
        model.call("forget", name, store)


class ModelActor(Child[ModelMessage]):
    """Streams a `CallModel`'s events and ends it with `ModelEnded`. A reduction gives `Reduced`."""

    def __init__(self, report: Callable[[ChildDied], None], models: ModelRegistry) -> None:
        super().__init__(report)
        self._models = models

    def perform(self, job: Job[ModelMessage]) -> None:
        models = self._models
        match job.message:
            case CallModel(job_id, spec, request):
                model = models.by_name[spec.model_name]
                models.on_request(request.conversation, spec.run_id)

                def ended(_: None, error: BaseException | None) -> None:
                    job.finish(ModelEnded(job_id, error))

                stream = _StreamReader(job, model, request).run
                background = request.priority == "background"
                executor = models.background if background else models.executor
                executor.submit(Invocation(job, stream, ended, is_async=model.is_async))
            case ReduceContext(_, spec):
                models.on_request(job.owner.conversation, spec.run_id)
                reducing, model = cast(Job[ReduceContext], job), models.by_name[spec.model_name]
                reduction = Reduction(reducing, models.hook_executor, model.model, models.config)
                reduction.start(models.executor)
            case Prepare(request, _, name):
                if request.conversation:
                    models.on_request(request.conversation, None)
                self._call(job, lambda: models.by_name[name].call("prepare", request))
            case ForgetInModel(names, store):
                self._call(job, lambda: models.forget(names, store))

    def _call(self, job: Job[ModelMessage], function: Callable[[], object]) -> None:
        def done(_: object, error: BaseException | None) -> None:
            job.finish(None if error is None else JobFailed(error))

        executor = self._models.executor
        executor.submit(Invocation(job, function, done, executor.timeout))


class _StreamReader:
    """Checks a model's events and passes them to its job, until either ends."""

    def __init__(self, job: Job[object], model: ModelAdapter, request: ModelRequest) -> None:
        self._job, self._model, self._request = job, model, request

    def run(self) -> Awaitable[None] | None:
        """A sync stream is read here and now, and an async one by awaiting the result."""
        stream = self._model.model.stream(self._request)
        if isinstance(stream, AsyncIterator):
            return self._read_async(stream)
        try:
            for event in stream:
                self._pass_on(event)
                if self._job.backlogged:
                    self._job.wait_for_room()
                if self._job.over:
                    break
        finally:
            if hasattr(stream, "close"):
                stream.close()
        return None

    async def _read_async(self, stream: AsyncIterator[Any]) -> None:
        try:
            async for event in stream:
                self._pass_on(event)
                while self._job.backlogged:
                    await asyncio.sleep(0.001)
                if self._job.over:
                    # This task is about to be cancelled, which must not hit the model's cleanup.
                    await asyncio.sleep(GRACE_S)
                    break
        finally:
            if hasattr(stream, "aclose"):
                await stream.aclose()

    def _pass_on(self, event: Any) -> None:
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
