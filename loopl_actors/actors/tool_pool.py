"""The actor that owns the tools and their locks, starts their calls and searches them."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.messages import ToolMessage, ask_store
from loopl_actors.cycle.effects import ChooseTools, FindMatches, RunTool
from loopl_actors.cycle.inputs import MatchesFound, ToolDone, ToolsChosen
from loopl_actors.cycle.tool_state import not_kept
from loopl_actors.log import log
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import clean
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.tool import Deferred, Tool, ToolContext
from loopl_actors.runtime.children import Child, ChildDied
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.executor import Invocation, TimedOutError, UserCodeExecutor
from loopl_actors.runtime.job import Job, KeyedLock
from loopl_actors.runtime.threads import LoopThread
from loopl_actors.storage import ToolIndex
from loopl_actors.tools.arguments.binding import arguments_for
from loopl_actors.tools.progress import ProgressReporter
from loopl_actors.tools.redaction import masked
from loopl_actors.tools.results import to_result
from loopl_actors.tools.selection import Selection
from loopl_actors.tools.state import CallState
from loopl_actors.tools.tool_set import ToolSet

# How many sets of tools keep their index. Prompts, hooks and sub-agents may each have their own.
MAX_INDEXES = 16


class ToolRegistry(ToolSet):
    """What the ToolPool owns: the tools, their locks, and the threads that they run on.

    Searches have threads of their own, so that slow tools hold up no other run's model call.
    """

    def __init__(
        self,
        tools: Iterable[Tool | Callable[..., Any]],
        config: AgentConfig,
        clock: Clock,
        loop: LoopThread,
    ) -> None:
        super().__init__(tools)
        self.locks, self._index = KeyedLock(), lru_cache(MAX_INDEXES)(ToolIndex)
        limits, timeout = config.limits, config.tool_timeout
        self.executor = UserCodeExecutor("loopl-tool", limits, clock, loop, timeout)
        self.searcher = UserCodeExecutor("loopl-tool-search", limits, clock, loop, None)

    def narrowed(self, effect: ChooseTools) -> ModelRequest:
        return Selection(effect, self._index(effect.request.tools).matches).request()


class ToolPool(Child[ToolMessage]):
    """Replies to a `RunTool` with `ToolDone`, whether the tool returns, raises or times out.

    It replies to `FindMatches` with `MatchesFound`, which is empty if a search fails, and to
    `ChooseTools` with `ToolsChosen`.
    """

    def __init__(self, report: Callable[[ChildDied], None], tools: ToolRegistry) -> None:
        super().__init__(report)
        self._tools, self._executor, self._locks = tools, tools.executor, tools.locks

    def perform(self, job: Job[Any]) -> None:
        match job.message:
            case ChooseTools():
                self._choose_tools(job)
            case FindMatches():
                self._find_matches(job)
            case _:
                self._run_tool(job)

    def _choose_tools(self, job: Job[ChooseTools]) -> None:
        def chosen(request: ModelRequest | None, error: BaseException | None) -> None:
            job.finish(ToolsChosen(job.message.job, request, error))

        choose = partial(self._tools.narrowed, job.message)
        self._tools.searcher.submit(Invocation(job, choose, chosen))

    def _find_matches(self, job: Job[FindMatches]) -> None:
        wanted, spec = job.message, job.message.spec

        def find() -> list[str]:
            ask, context = partial(ask_store, job.owner), detached(spec.context)
            ctx = ToolContext(job.owner.conversation, spec.run_id, "", context, ask_store=ask)
            offers = (
                tool.offer(wanted.prompt, wanted.window, ctx) for tool in wanted.tools if tool.offer
            )
            return [clean(line) for lines in offers for line in lines]

        def found(lines: list[str] | None, error: BaseException | None) -> None:
            if error is not None:
                log.warning(
                    "offer_failed", conversation=job.owner.conversation, error=type(error).__name__
                )
            job.finish(MatchesFound(wanted.job, lines or ()))

        self._executor.submit(Invocation(job, find, found, self._executor.timeout))

    def _run_tool(self, job: Job[RunTool]) -> None:
        call, tool, running = job.message, job.message.tool, _RunningCall(job, self._executor)
        invocation = Invocation(
            job,
            running.run,
            running.done,
            timeout=tool.timeout or self._executor.timeout,
            is_async=tool.is_async,
            cancelled=running.cancelled.set,
        )
        start = partial(self._executor.submit, invocation)
        if tool.exclusive:
            invocation.exited = partial(self._locks.release, tool.name)
            self._locks.acquire(tool.name, job, start)
            self._watch_lock(job, invocation.timeout)
        elif tool.is_async:
            start()
        else:
            # One reply gets half of the threads at most, so that it cannot starve the others.
            slot = call.index % max(self._executor.limits.threads // 2, 1)
            self._locks.acquire_until_over(f"{slot} {job.owner.conversation}", job, start)

    def _watch_lock(self, job: Job[RunTool], timeout: float | None) -> None:
        """A call waits its turn for any time, but for an abandoned call only its own timeout."""
        name, holders = job.message.tool.name, self._locks.holders
        holder = holders.get(name)
        if timeout is None or job.over or holder is job:
            return

        def look() -> None:
            if holder and holder.over and holders.get(name) is holder:
                why = "Not run: an abandoned call of this tool is still running."
                job.finish(ToolDone(job.message.job, why, failed=True))
            self._watch_lock(job, timeout)

        job.when_over(self._executor.clock.call_later(timeout, look))


class _RunningCall:
    """One call of a tool's handler. Only a tool that takes a `ToolContext` pays for its parts."""

    def __init__(self, job: Job[RunTool], executor: UserCodeExecutor) -> None:
        self._job, self._call, self._executor = job, job.message, executor
        self.cancelled = threading.Event()
        self._state: CallState | None = None
        self._progress: ProgressReporter | None = None

    def run(self) -> Any:
        tool = self._call.tool
        keywords = arguments_for(tool, self._call.use.input)
        if tool.context_parameter:
            keywords[tool.context_parameter] = self._context()
        value = tool.handler(**keywords)  # type: ignore[operator]
        return self._awaited(value) if inspect.isawaitable(value) else self._returned(value)

    def done(self, reply: ToolDone, error: BaseException | None) -> None:
        if self._progress:
            self._progress.flush()
        self._job.finish(reply if error is None else _failure(self._call, error))

    def _context(self) -> ToolContext:
        job, call = self._job, self._call
        self._state = CallState(call.state, self._executor.limits.max_state_bytes)
        self._progress = ProgressReporter(job, call.use, self._executor.clock)
        return ToolContext(
            job.owner.conversation,
            call.spec.run_id,
            call.use.id,
            detached(call.spec.context),
            self.cancelled,
            state=self._state,
            on_progress=self._progress.report,
            ask_store=partial(ask_store, job.owner),
        )

    async def _awaited(self, value: Awaitable[Any]) -> ToolDone:
        return self._returned(await value)

    def _returned(self, value: Any) -> ToolDone:
        reply = _result(self._call, value)
        try:
            return reply if self._state is None else replace(reply, changes=self._state.changes())
        except ValueError as error:
            return ToolDone(reply.job, not_kept(error, reply.content), failed=True, error=error)


def _result(call: RunTool, value: Any) -> ToolDone:
    if isinstance(value, Deferred):
        return ToolDone(call.job, "", deferred_s=value.timeout)
    try:
        result = to_result(value)
    except (TypeError, ValueError, RecursionError) as error:
        why = f"The tool ran, but what it returned cannot be shown as JSON ({describe(error)})."
        return ToolDone(call.job, why, failed=True, error=error)
    return ToolDone(call.job, result.content, result.status == "error", images=tuple(result.images))


def _failure(call: RunTool, error: BaseException) -> ToolDone:
    why = masked(describe(error))
    if isinstance(error, TimedOutError):
        fate = "was cancelled" if call.tool.is_async else "may still be running"
        why = f"No result: {why}, and {fate}."
    return ToolDone(call.job, why, failed=True, error=error)
