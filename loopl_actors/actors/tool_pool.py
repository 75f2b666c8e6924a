"""The actor that starts tools."""

import inspect
import threading
from collections.abc import Awaitable
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from loopl_actors.cycle.effects import RunTool
from loopl_actors.cycle.inputs import ToolDone
from loopl_actors.protocol.content import ToolResult, clean, clip
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.errors import LooplError, describe
from loopl_actors.protocol.tool import Tool, ToolContext
from loopl_actors.runtime.child import Starter
from loopl_actors.runtime.executor import TimedOutError, Work
from loopl_actors.runtime.job import Job
from loopl_actors.tools.arguments.type_adapter import TypeAdapter
from loopl_actors.tools.redaction import masked
from loopl_actors.tools.results import to_text

_shapes: WeakKeyDictionary[Tool, TypeAdapter] = WeakKeyDictionary()


class BadArgumentsError(LooplError):
    pass


def arguments_for(tool: Tool, given: Any) -> dict[str, Any]:
    """The keywords for a tool's handler. This may run a user's validators."""
    try:
        if not tool.bind and tool not in _shapes:
            _shapes[tool] = TypeAdapter(tool.spec.input_schema)
        return (tool.bind or _shapes[tool].convert)(detached(given))
    except ValueError as error:
        schema = clip(msgspec.json.encode(tool.spec.input_schema).decode(), 2000)
        raise BadArgumentsError(
            f"Bad arguments: {clip(str(error), 1000)}. Those of {tool.name} must fit {schema}"
        ) from error


class ToolPool(Starter):
    def begin(self, job: Job) -> None:
        order: RunTool = job.order
        tool, cancelled = order.tool, threading.Event()
        work = Work(
            self._runner,
            job,
            lambda: _call(order, job.owner.conversation, cancelled),
            lambda done, error: job.finish(done if error is None else _failure(order, error)),
            timeout=tool.timeout or self._runner.timeout,
            is_async=tool.is_async,
            cancelled=cancelled,
        )
        if tool.exclusive:
            work.gone = lambda: self._runner.lanes.leave(tool.name)
            self._runner.lanes.enter(tool.name, job, work.start)
            self._watch_lock(job, work.timeout)
        elif tool.is_async:
            work.start()
        else:
            # One reply gets half of the threads at most, so that it cannot starve the others.
            seat = f"{order.index % max(self._runner.size // 2, 1)} {job.owner.conversation}"
            self._runner.lanes.borrow(seat, job, work.start)

    def _watch_lock(self, job: Job, timeout: float | None) -> None:
        """A call waits its turn for any time, but for an abandoned call only its own timeout."""
        order: RunTool = job.order
        holder = self._runner.lanes.holder(order.tool.name)
        if timeout is None or job.over or holder is job:
            return

        def look() -> None:
            if holder and holder.over and self._runner.lanes.holder(order.tool.name) is holder:
                why = "Not run: an abandoned call of this tool is still running."
                job.finish(ToolDone(order.job, why, failed=True))
            self._watch_lock(job, timeout)

        job.when_over(self._runner.clock.call_later(timeout, look))


def _call(order: RunTool, conversation: str, cancelled: threading.Event) -> Any:
    tool = order.tool
    keywords = arguments_for(tool, order.use.input)
    if tool.context_parameter:
        context = detached(order.spec.context)
        keywords[tool.context_parameter] = ToolContext(
            conversation, order.spec.run_id, order.use.id, context, cancelled
        )
    value = tool.handler(**keywords)  # type: ignore[operator]
    return _awaited(order, value) if inspect.isawaitable(value) else _result(order, value)


async def _awaited(order: RunTool, value: Awaitable[Any]) -> ToolDone:
    return _result(order, await value)


def _result(order: RunTool, value: Any) -> ToolDone:
    if isinstance(value, ToolResult):
        return ToolDone(order.job, value.content, failed=value.status == "error")
    try:
        return ToolDone(order.job, str(clean(to_text(value))))
    except (TypeError, ValueError, RecursionError) as error:
        why = f"The tool ran, but what it returned cannot be shown as JSON ({describe(error)})."
        return ToolDone(order.job, why, failed=True, error=error)


def _failure(order: RunTool, error: BaseException) -> ToolDone:
    why = masked(describe(error))
    if isinstance(error, TimedOutError):
        fate = "was cancelled" if order.tool.is_async else "may still be running"
        why = f"No result: {why}, and {fate}."
    return ToolDone(order.job, why, failed=True, error=error)
