"""The actor that starts hooks and the other user code that steers a run."""

import functools
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from loopl_actors.actors.tool_pool import BadArgumentsError, arguments_for
from loopl_actors.cycle.effects import RunHooks
from loopl_actors.cycle.inputs import HooksDone, OutputChecked
from loopl_actors.log import log
from loopl_actors.protocol.content import Message, ToolUse, checked, history_fault, new_call_id
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.hooks import (
    AfterInvocationEvent,
    AfterModelCallEvent,
    BeforeInvocationEvent,
    BeforeModelCallEvent,
    BeforeToolCallEvent,
    Hook,
    HookEvent,
    ModelStopResponse,
)
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.child import Starter
from loopl_actors.runtime.executor import Runner, TimedOutError, Work
from loopl_actors.runtime.job import Job
from loopl_actors.tools.arguments.coercion import coerce
from loopl_actors.tools.arguments.type_adapter import TypeAdapter


class ParseOutput(NamedTuple):
    job: str
    shape: TypeAdapter
    text: str


class HookTimes:
    """What one run's hooks have cost, so that a hook that hangs is not waited for once a call.

    It is no longer called for an event at which it has timed out twice since the last model call,
    nor at all once it has held up a stop for a whole timeout.
    """

    def __init__(self) -> None:
        self.stopping = False
        self.timeouts: Counter[tuple[int, type]] = Counter()
        self._since_stop: defaultdict[int, float] = defaultdict(float)

    def allows(self, hook: Hook, event: HookEvent, timeout: float | None) -> bool:
        used_up = timeout is not None and self._since_stop[id(hook)] >= timeout
        return self.timeouts[id(hook), type(event)] < 2 and not used_up

    def note(self, hook: Hook, event: HookEvent, seconds: float, timed_out: bool) -> None:
        self.timeouts[id(hook), type(event)] += timed_out
        if self.stopping:
            self._since_stop[id(hook)] += math.inf if timed_out else seconds


class TimedHooks(RunHooks, frozen=True):
    times: HookTimes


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
        chain = HookChain(self._runner, job, order, job.finish)
        self._runner.lanes.borrow(job.owner.conversation, job, chain.start)


class HookChain:
    """The hooks of one event, called in turn on a copy of it."""

    def __init__(
        self, runner: Runner, job: Job, order: TimedHooks, done: Callable[[HooksDone[Any]], None]
    ) -> None:
        self._runner, self._job, self._order, self._done = runner, job, order, done
        self._event = _copy(order.event)
        self._error: BaseException | None = None
        self._hooks = self._in_order()

    def start(self) -> None:
        order = self._order
        if order.times.stopping and isinstance(order.event, BeforeToolCallEvent):
            self._done(HooksDone(order.job, order.event, skipped=True))
        else:
            self._next()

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
            and (tool.needs_approval is not False or event.needs_approval)
        ):
            yield _test_approval

    def _next(self) -> None:
        runner, event = self._runner, self._event
        for hook in self._hooks if event.UNWINDS or self._error is None else ():
            if self._order.times.allows(hook, event, runner.timeout):
                self._call(hook)
                return
            self._fail(TimedOutError("it was not called, since it has been timing out"))
            if not event.UNWINDS:
                break
        self._finish()

    def _call(self, hook: Hook) -> None:
        runner, event, began = self._runner, self._event, self._runner.clock.now()

        def returned(value: Any, error: BaseException | None) -> None:
            self._job.scope = work.scope  # The context variables that a hook sets are handed on.
            timed_out = isinstance(error, TimedOutError)
            self._order.times.note(hook, event, runner.clock.now() - began, timed_out)
            if error is not None:
                self._fail(error)
            self._next()

        call, is_async = functools.partial(hook, event), inspect.iscoroutinefunction(hook)
        (work := Work(runner, self._job, call, returned, runner.timeout, is_async)).start()

    def _fail(self, error: BaseException) -> None:
        log.warning("hook_failed", hook=type(self._event).__name__, error=type(error).__name__)
        if self._error is None:
            self._error = error

    def _finish(self) -> None:
        event = self._order.event
        # What one hook took out of a prompt stays out, even if the next one fails.
        if self._error is None or isinstance(event, BeforeInvocationEvent):
            try:
                event = _changed(event, self._event)
            except Exception as invalid:
                self._fail(invalid)
        self._done(HooksDone(self._order.job, event, self._error))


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
    if isinstance(event, AfterInvocationEvent):
        fields["result"] = detached(event.result)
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
    if isinstance(sent, AfterModelCallEvent) and (response := changes.get("stop_response")):
        changes["stop_response"] = _with_own_ids(response, sent.stop_response)
    event = replace(sent, **changes)
    if changes and (fault := _fault(event)):
        raise ValueError(f"{type(event).__name__} was left with bad messages: {fault}")
    return event


def _with_own_ids(response: ModelStopResponse, old: ModelStopResponse | None) -> ModelStopResponse:
    """A hook's ids may repeat, as a model's may, so only those of the old reply stay, once each."""
    unused = {use.id for use in old.message.tool_uses} if old else set()
    blocks = []
    for block in response.message.content:
        if isinstance(block, ToolUse):
            block = block if block.id in unused else replace(block, id=new_call_id())
            unused.discard(block.id)
        blocks.append(block)
    return replace(response, message=Message(response.message.role, blocks))


def _fault(event: HookEvent) -> str | None:
    if isinstance(event, BeforeInvocationEvent | BeforeModelCallEvent):
        return history_fault(event.messages)
    if isinstance(event, AfterModelCallEvent) and event.stop_response:
        message = event.stop_response.message
        if message.role != "assistant" or message.tool_results:
            return "a reply must be the assistant's, and hold no results"
    return None
