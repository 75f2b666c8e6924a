"""One call of the conversation manager, whose own requests pass the run's hooks and budget."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any, TypeVar

from msgspec.structs import replace

from loopl_actors.actors.hook_bus import HookChain, HookTimes, TimedHooks
from loopl_actors.cycle import assembler, results
from loopl_actors.cycle.effects import ReduceContext
from loopl_actors.cycle.inputs import HooksDone, Reduced
from loopl_actors.models.adapter import ModelAdapter
from loopl_actors.protocol import stream, vision
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import Message, checked
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.errors import RefusedError
from loopl_actors.protocol.hooks import (
    AfterModelCallEvent,
    BeforeModelCallEvent,
    ModelStopResponse,
)
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.records import Progress
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.executor import Invocation, UserCodeExecutor
from loopl_actors.runtime.job import Job
from loopl_actors.window.reading import read_whole
from loopl_actors.window.sliding import SlidingWindowConversationManager

E = TypeVar("E", BeforeModelCallEvent, AfterModelCallEvent)


class Reduction:
    """Runs the manager for a `ReduceContext` job, and finishes the job with `Reduced`."""

    def __init__(
        self,
        job: Job[ReduceContext],
        hook_executor: UserCodeExecutor,
        model: Model,
        config: AgentConfig,
    ) -> None:
        self._job, self._effect, self._hook_executor = job, job.message, hook_executor
        self._model, self._config = model, config
        self._spent, self._times = Progress(), HookTimes()
        # The ending that a hook has chosen, and the error behind it.
        self._refusal: tuple[AgentResult, BaseException | None] | None = None

    def start(self, executor: UserCodeExecutor) -> None:
        executor.submit(Invocation(self._job, self._reduce, self._finish, executor.timeout))

    def _reduce(self) -> Any:
        manager, window = self._config.conversation_manager, self._effect.window
        if manager is None:
            return SlidingWindowConversationManager().reduce_context(window)
        window = replace(
            window,
            messages=tuple(map(detached, window.messages)),
            model=_Guarded(self, self._model),
            timeout=self._config.tool_timeout,
            guard=lambda model: _Guarded(self, model),
            unguarded=self._model,
        )
        return manager.reduce_context(window)

    def _finish(self, messages: Any, error: BaseException | None) -> None:
        refusal, error = self._refusal or (None, error)
        try:
            usable = error is None and refusal is None
            messages = checked(messages, tuple[Message, ...], "the new window") if usable else ()
        except ValueError as invalid:
            messages, error = (), invalid
        spent, unreported = self._spent.metrics(), self._spent.unreported_tokens
        self._job.finish(Reduced(self._effect.job, messages, error, spent, unreported, refusal))

    async def ask(self, model: Model, request: ModelRequest) -> ModelStopResponse:
        """One request, between its hooks. Raises what the model does, or `RefusedError`."""
        left = self._effect.tokens_left
        if self._refusal or (left is not None and self._spent.generated_tokens >= left):
            raise RefusedError("the run is ending, by a hook's wish or at its budget")
        tokens = round(sum(map(self._effect.window.tokens, request.messages)))
        before = await self._hooks(BeforeModelCallEvent.about(request, tokens))
        if before.cancel:
            self._refusal = (results.by_hook(before.cancel), None)
        request = before.applied_to(request)
        response = error = None
        try:
            response = None if self._refusal else await self._call(model, request)
        except Exception as raised:
            error = raised
        after = await self._hooks(AfterModelCallEvent(response, error))
        if error is not None:
            raise error
        if self._refusal or after.retry or after.stop_response is None:
            raise RefusedError("a hook refused the request or discarded its reply")
        return after.stop_response

    async def _call(self, model: Model, request: ModelRequest) -> ModelStopResponse:
        limits, sees = self._config.limits, ModelAdapter(model).vision
        # The window names its images, and a manager's request does not get their bytes.
        messages = vision.map_images(
            request.messages, lambda image: image if sees and image.data else vision.NOT_SHOWN
        )
        request = replace(request, messages=messages)
        priority = self._effect.spec.priority
        request = replace(request, max_reply_chars=limits.max_reply_chars, priority=priority)
        reply = await read_whole(model, request)
        message = assembler.assemble(reply, limits.max_argument_depth)
        self._spent.count(reply.metadata.usage, self._effect.window.tokens(message))
        if reply.stop_reason is None:
            raise ValueError("the model's stream ended without a MessageStop")
        return ModelStopResponse(message, reply.stop_reason)

    async def _hooks(self, event: E) -> E:
        job, spec, future = self._job, self._effect.spec, Future[HooksDone[E]]()
        event.conversation, event.run_id = job.owner.conversation, spec.run_id
        event.context = spec.context
        hooks = self._effect.hooks.get(type(event), ())
        future.set_running_or_notify_cancel()
        message = TimedHooks(self._effect.job, spec, hooks, event, {}, times=self._times)
        HookChain(self._hook_executor, job, message, future.set_result).start()
        reply = await asyncio.wrap_future(future)
        if reply.error is not None and not self._refusal:
            self._refusal = (results.hook_failed(event, reply.error), reply.error)
        return reply.event


class _Guarded(Model):
    """Streams the text of a reply once the hooks have passed all of it."""

    def __init__(self, reduction: Reduction, model: Model) -> None:
        self._reduction, self._model = reduction, model
        self.context_length = ModelAdapter(model).context_length

    async def stream(self, request: ModelRequest) -> AsyncIterator[stream.StreamEvent]:
        response = await self._reduction.ask(self._model, request)
        yield stream.MessageStart()
        yield stream.ContentBlockStart()
        yield stream.ContentBlockDelta(response.message.text)
        yield stream.ContentBlockStop()
        yield stream.MessageStop(response.stop_reason)
