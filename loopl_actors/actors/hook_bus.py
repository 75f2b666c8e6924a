"""The actor that owns the hooks, and starts them and the other user code that steers a run."""

import functools
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec.json import decode, encode
from msgspec.structs import replace

from loopl_actors.actors.messages import CheckArguments, ParseOutput
from loopl_actors.cycle.effects import RunHooks
from loopl_actors.cycle.inputs import HooksDone, OutputChecked
from loopl_actors.hooks import register
from loopl_actors.log import log
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import (
    Message,
    ToolSpec,
    ToolUse,
    checked,
    history_fault,
    new_call_id,
)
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
from loopl_actors.runtime.children import Child, ChildDied
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.executor import Invocation, TimedOutError, UserCodeExecutor
from loopl_actors.runtime.job import Job, KeyedLock
from loopl_actors.runtime.threads import LoopThread
from loopl_actors.tools.arguments.binding import BadArgumentsError, arguments_for
from loopl_actors.tools.arguments.coercion import coerce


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


class TimedHooks(RunHooks, frozen=True, kw_only=True):
    """A `RunHooks`, with what its run's hooks have cost so far."""

    times: HookTimes


HookMessage = TimedHooks | ParseOutput | CheckArguments


class HookRegistry:
    """What the HookBus owns: the hooks, a lock for each conversation, and their threads.

    `by_event` is replaced and never changed, so a run keeps the hooks that it started with.
    """

    def __init__(
        self, hooks: Iterable[Any], config: AgentConfig, clock: Clock, loop: LoopThread
    ) -> None:
        self.by_event, self.locks = register({}, hooks), KeyedLock()
        limits, timeout = config.limits, config.hook_timeout
        self.executor = UserCodeExecutor("loopl-hook", limits, clock, loop, timeout)

    def add(self, hook: Hook) -> None:
        self.by_event = register(self.by_event, [hook])


class HookBus(Child[HookMessage]):
    """Replies with `HooksDone` or `OutputChecked`. One conversation's hooks run one at a time."""

    def __init__(self, report: Callable[[ChildDied], None], hooks: HookRegistry) -> None:
        super().__init__(report)
        self._executor, self._locks = hooks.executor, hooks.locks

    def perform(self, job: Job[HookMessage]) -> None:
        executor, message = self._executor, job.message
        if isinstance(message, TimedHooks):
            chain = HookChain(executor, job, message, job.finish)
            self._locks.acquire_until_over(job.owner.conversation, job, chain.start)
            return
        if isinstance(message, CheckArguments):
            check = functools.partial(arguments_for, *message)
            executor.submit(Invocation(job, check, lambda _, e: job.finish(e), executor.timeout))
            return

        # The output travels in a list, so that one that can be awaited is not.
        def parsed(output: list[Any] | None, error: BaseException | None) -> None:
            job.finish(OutputChecked(message.job, output and output[0], error))

        executor.submit(
            Invocation(job, lambda: [message.output.parse(message.text)], parsed, executor.timeout)
        )


class HookChain:
    """The hooks of one event, called in turn on a copy of it."""

    def __init__(
        self,
        executor: UserCodeExecutor,
        job: Job[object],
        message: TimedHooks,
        done: Callable[[HooksDone[Any]], None],
    ) -> None:
        self._executor, self._job, self._message, self._done = executor, job, message, done
        self._event = _copy(message.event)
        self._error: BaseException | None = None
        self._hooks = self._in_turn()

    def start(self) -> None:
        message = self._message
        if message.times.stopping and message.skip_if_stopping:
            self._done(HooksDone(message.job, message.event, skipped=True))
        else:
            self._next()

    def _in_turn(self) -> Iterator[Hook]:
        event = self._event
        if not isinstance(event, BeforeToolCallEvent):
            yield from self._message.hooks[:: -1 if event.UNWINDS else 1]
            return
        if self._message.hooks and (tool := event.selected_tool):
            # A guard must judge what the tool will get, and not another spelling of it.
            if isinstance(given := event.tool_use.input, dict):
                given = coerce(given, tool.spec.input_schema, defaults=not tool.bind)
            event.tool_use = msgspec.structs.replace(event.tool_use, input=given)
        for hook in self._message.hooks:
            name, tool = event.tool_use.name, event.selected_tool
            yield hook
            if not isinstance(event.tool_use, ToolUse):
                return
            if event.tool_use.name != name and event.selected_tool is tool:
                event.selected_tool = self._message.tools.get(event.tool_use.name)
        tool = event.selected_tool
        callable_at_all = not event.cancel_tool and isinstance(event.tool_use.input, dict)
        if (
            callable_at_all
            and isinstance(tool, Tool)
            and (tool.needs_approval is not False or event.needs_approval)
        ):
            yield _test_approval

    def _next(self) -> None:
        executor, event = self._executor, self._event
        for hook in self._hooks if event.UNWINDS or self._error is None else ():
            if self._message.times.allows(hook, event, executor.timeout):
                self._call(hook)
                return
            self._fail(TimedOutError("it was not called, since it has been timing out"))
            if not event.UNWINDS:
                break
        self._finish()

    def _call(self, hook: Hook) -> None:
        executor, event, began = self._executor, self._event, self._executor.clock.now()

        def returned(value: Any, error: BaseException | None) -> None:
            self._job.scope = invocation.scope  # The variables that a hook sets are handed on.
            timed_out = isinstance(error, TimedOutError)
            self._message.times.note(hook, event, executor.clock.now() - began, timed_out)
            if error is not None:
                self._fail(error)
            self._next()

        call, is_async = functools.partial(hook, event), inspect.iscoroutinefunction(hook)
        invocation = Invocation(self._job, call, returned, executor.timeout, is_async)
        executor.submit(invocation)

    def _fail(self, error: BaseException) -> None:
        log.warning("hook_failed", hook=type(self._event).__name__, error=type(error).__name__)
        if self._error is None:
            self._error = error

    def _finish(self) -> None:
        event = self._message.event
        # What one hook took out of a prompt stays out, even if the next one fails.
        if self._error is None or isinstance(event, BeforeInvocationEvent):
            try:
                event = _changed(event, self._event)
            except Exception as invalid:
                self._fail(invalid)
        self._done(HooksDone(self._message.job, event, self._error))


def _test_approval(event: BeforeToolCallEvent) -> Awaitable[None] | None:
    """Run a tool's `needs_approval` test, on the arguments as the tool would get them.

    Bad arguments cancel the call instead, so that nobody is asked about them.
    """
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
        name: decode(encode(value), type=kind)
        for name, kind in _types(type(event)).items()
        if not isinstance(value := getattr(event, name), Tool | BaseException | AgentResult | None)
    }
    if isinstance(event, AfterInvocationEvent):
        fields["result"] = detached(event.result)
    return replace(event, **fields)


def _changed(sent: HookEvent, event: HookEvent) -> HookEvent:
    """The event as the hooks left it. Raises `ValueError` for a change that cannot stand."""
    changes: dict[str, Any] = {}
    for name, kind in _types(type(sent)).items():
        value, label = getattr(event, name), f"{type(sent).__name__}.{name}"
        if name == "context" or value is getattr(sent, name) or value == getattr(sent, name):
            continue
        if name not in sent.WRITABLE:
            raise ValueError(f"{label} is read-only; a hook may set {list(sent.WRITABLE)}")
        if name == "selected_tool" and not isinstance(value, Tool | None):
            raise ValueError(f"{label} must be a Tool; wrap a function with tool(...)")
        if isinstance(sent, BeforeModelCallEvent) and name == "tools" and type(value) is list:
            changes[name] = _checked_tools(value, sent.tools, label)
        else:
            changes[name] = value if name == "selected_tool" else checked(value, kind, label)
    if isinstance(sent, AfterModelCallEvent) and (response := changes.get("stop_response")):
        changes["stop_response"] = _with_own_ids(response, sent.stop_response)
    event = replace(sent, **changes)
    if changes and (fault := _fault(event)):
        raise ValueError(f"{type(event).__name__} was left with bad messages: {fault}")
    return event


def _checked_tools(left: list[Any], sent: list[ToolSpec], label: str) -> list[ToolSpec]:
    """A tool that the hooks left as it was needs no check, and is the run's own object again."""
    own = {encode(spec): spec for spec in sent}

    def unchanged(spec: object) -> ToolSpec | None:
        try:
            return own.get(encode(spec))
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
            return None  # `checked` says what is wrong with it.

    return [unchanged(spec) or checked(spec, ToolSpec, label) for spec in left]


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
        if message.role != "assistant" or message.tool_results or message.images:
            return "a reply must be the assistant's, and hold no results or images"
    return None
