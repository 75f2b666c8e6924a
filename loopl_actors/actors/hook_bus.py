"""The actor that starts hooks and the other user code that steers a run."""

import functools
import inspect
from collections.abc import Awaitable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from loopl_actors.actors.child import Starter
from loopl_actors.actors.job import Job
from loopl_actors.actors.runner import Runner, Work
from loopl_actors.actors.tool_pool import BadArgumentsError, arguments_for
from loopl_actors.cycle.effects import RunHooks
from loopl_actors.cycle.inputs import HooksDone, OutputChecked
from loopl_actors.log import log
from loopl_actors.protocol.content import ToolUse, checked, history_fault
from loopl_actors.protocol.hooks import (
    AfterModelCallEvent,
    BeforeInvocationEvent,
    BeforeModelCallEvent,
    BeforeToolCallEvent,
    Hook,
    HookEvent,
)
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.tool import Tool
from loopl_actors.tools.coercion import coerce
from loopl_actors.tools.shape import Shape


class ParseOutput(NamedTuple):
    job: str
    shape: Shape
    text: str


class HookBus(Starter):
    """The hooks of one conversation run one at a time."""

    def begin(self, job: Job) -> None:
        if isinstance(order := job.order, ParseOutput):
            Work(
                self._runner,
                job,
                lambda: [order.shape.parse(order.text)],
                lambda value, error: job.finish(
                    OutputChecked(order.job, value and value[0], error)
                ),
                self._runner.timeout,
            ).start()
            return
        chain = _Chain(self._runner, job)
        self._runner.lanes.borrow(job.owner.conversation, job, lambda: chain.next(None, None))


class _Chain:
    """The hooks of one event, called in turn on a copy of it."""

    def __init__(self, runner: Runner, job: Job) -> None:
        self._runner, self._job = runner, job
        self._order: RunHooks = job.order
        self._event = _copy(self._order.event)
        self._error: BaseException | None = None
        self._hooks = self._in_order()
        self._work: Work | None = None

    def _in_order(self) -> Iterator[Hook]:
        event = self._event
        if not isinstance(event, BeforeToolCallEvent):
            yield from self._order.hooks[:: -1 if event.UNWINDS else 1]
            return
        if self._order.hooks and (tool := event.selected_tool):
            # A guard must judge what the tool will get, and not another spelling of it.
            if isinstance(given := event.tool_use.input, dict):
                given = coerce(given, tool.spec.input_schema, defaults=not tool.bind)
            event.tool_use = msgspec.structs.replace(event.tool_use, input=given)
        for hook in self._order.hooks:
            name, tool = event.tool_use.name, event.selected_tool
            yield hook
            if not isinstance(event.tool_use, ToolUse):
                return
            if event.tool_use.name != name and event.selected_tool is tool:
                event.selected_tool = self._order.tools.get(event.tool_use.name)
        tool = event.selected_tool
        callable_at_all = not event.cancel_tool and isinstance(event.tool_use.input, dict)
        if (
            callable_at_all
            and isinstance(tool, Tool)
            and (tool.needs_approval or event.needs_approval)
        ):
            yield _test_approval

    def next(self, value: Any, error: BaseException | None) -> None:
        if self._work:
            # The context variables that a hook sets are handed on.
            self._job.scope = self._work.scope
        if error:
            log.warning("hook_failed", hook=type(self._event).__name__, error=type(error).__name__)
            self._error = self._error or error
        if (self._event.UNWINDS or not error) and (hook := next(self._hooks, None)):
            call, is_async = functools.partial(hook, self._event), inspect.iscoroutinefunction(hook)
            work = Work(self._runner, self._job, call, self.next, self._runner.timeout, is_async)
            self._work = work
            work.start()
            return
        event = self._order.event
        try:
            event = event if self._error else _changed(event, self._event)
        except ValueError as invalid:
            self._error = invalid
        self._job.finish(HooksDone(self._order.job, event, self._error))


def _test_approval(event: BeforeToolCallEvent) -> Awaitable[None] | None:
    """Nobody is asked about bad arguments. A test sees them as the tool will, so that no other
    spelling gets past it."""
    tool = event.selected_tool
    assert tool is not None
    try:
        arguments = arguments_for(tool, event.tool_use.input)
    except BadArgumentsError as error:
        event.cancel_tool = str(error)
        return None
    if event.needs_approval or not callable(tool.needs_approval):
        return None
    verdict = tool.needs_approval(arguments, event.context)

    async def awaited() -> None:
        event.needs_approval = bool(await verdict)

    if inspect.isawaitable(verdict):
        return awaited()
    event.needs_approval = bool(verdict)
    return None


@functools.cache
def _types(kind: type[HookEvent]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


def _copy(event: HookEvent) -> HookEvent:
    """A copy that a hook can change in place without touching the conversation."""
    fields = {
        name: checked(value, kind, name)
        for name, kind in _types(type(event)).items()
        if not isinstance(value := getattr(event, name), Tool | BaseException | AgentResult | None)
    }
    return replace(event, **fields)


def _changed(sent: HookEvent, event: HookEvent) -> HookEvent:
    """The event as the hooks left it. Raises `ValueError` for a change that cannot stand."""
    changes = {}
    for name, kind in _types(type(sent)).items():
        value, label = getattr(event, name), f"{type(sent).__name__}.{name}"
        if name == "context" or value is getattr(sent, name) or value == getattr(sent, name):
            continue
        if name not in sent.WRITABLE:
            raise ValueError(f"{label} is read-only; a hook may set {list(sent.WRITABLE)}")
        if name == "selected_tool" and not isinstance(value, Tool | None):
            raise ValueError(f"{label} must be a Tool; wrap a function with tool(...)")
        changes[name] = value if name == "selected_tool" else checked(value, kind, label)
    event = replace(sent, **changes)
    if changes and (fault := _fault(event)):
        raise ValueError(f"{type(event).__name__} was left with bad messages: {fault}")
    return event


def _fault(event: HookEvent) -> str | None:
    if isinstance(event, BeforeInvocationEvent | BeforeModelCallEvent):
        return history_fault(event.messages)
    if isinstance(event, AfterModelCallEvent) and event.stop_response:
        message = event.stop_response.message
        if message.role != "assistant" or message.tool_results:
            return "a reply must be the assistant's, and hold no results"
    return None
