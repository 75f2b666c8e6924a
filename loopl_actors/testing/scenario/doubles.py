"""The model, tools and hooks that play a scenario's script."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from time import monotonic
from typing import Any

from msgspec.structs import replace

from loopl_actors.hooks import hook, register
from loopl_actors.protocol import stream
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import ReasoningBlock, ToolResult, ToolSpec, ToolUse
from loopl_actors.protocol.errors import ModelThrottledError
from loopl_actors.protocol.hooks import Hook, HookEvent, ModelStopResponse
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.tool import SubAgent, Tool
from loopl_actors.runtime.job import within
from loopl_actors.testing.clock import Director
from loopl_actors.testing.scenario.file import Scenario
from loopl_actors.testing.scenario.real_checks import Fault, hook_faults, tool_faults
from loopl_actors.testing.scenario.script import (
    ANY_ARGUMENTS,
    HookScript,
    Outcome,
    ToolScript,
    Turn,
    messages_of,
)
from loopl_actors.testing.scenario.steps import AddHook
from loopl_actors.testing.scenario.trace import Trace, fits, of_call
from loopl_actors.testing.scenario.yaml_reader import ScenarioError, unknown
from loopl_actors.testing.scripted_model import play
from loopl_actors.tools import sub_agent
from loopl_actors.tools.arguments.type_adapter import TypeAdapter
from loopl_actors.tools.decorator import by_name

# A hook that always asks for a retry would never let the scenario end.
MAX_RERUNS = 100


class ScenarioDoubles(Model):
    """It lasts through restarts.

    `faults` are where the script and the run did not agree, so that the scenario cannot go on.
    `real_faults` are where the real tools and hooks are not what the file needs.
    """

    # Scenario files refer to calls as c1, c2 and so on, so the loop must keep those ids.
    unique_call_ids = True

    def __init__(
        self, scenario: Scenario, config: AgentConfig, director: Director, trace: Trace
    ) -> None:
        self._path, self._spec, self._config = scenario.path, scenario.spec, config
        self._director, self._trace = director, trace
        self.context_length = self._spec.context_length
        self.faults: list[Fault] = []
        self.real_faults: list[Fault] = []
        self.unplayed = [turn for turn in reversed(self._spec.model) if turn.times]
        self._call_ids = (f"c{number}" for number in itertools.count(1))
        self._real_names: set[str] = set()
        self._later = [step.hook for step in self._spec.steps if isinstance(step, AddHook)]
        # These reply as a real hook does, so that ties fall alike with or without the real ones.
        marked = () if scenario.migrated else [*self._spec.hooks, *self._later]
        self._instant = {script.name for script in marked if script.real}
        self._added_later: dict[int, list[Hook]] = {}
        self._runs: Counter[str] = Counter()
        self._tools: dict[str, Tool] = {}

    def _note(self, kind: str, **fields: Any) -> None:
        job = within.get()[-1]
        task = job.order.spec
        fields["parent"] = task.parent and self._trace.name(task.parent.conversation)
        self._trace.add(kind, self._director.now(), job.owner.conversation, task.run_id, **fields)

    async def stream(self, request: ModelRequest) -> AsyncIterator[Any]:
        pause = self._director.pause_async
        await pause()
        self._note("ModelCalled", **self._trace.of_request(request))
        turn = self._next_turn(self._trace.name(request.conversation))
        parts = self._parts(turn)
        if turn.loading is not None:
            yield stream.Loading("load", "scenario", 0)
            await pause(turn.loading)
            yield stream.Loading("load", "scenario", 1)
        await pause(turn.prefill)
        for event in play(parts):
            if isinstance(event, stream.MessageStop):
                await pause(turn.takes)
                _raise(turn)
            yield event
            if isinstance(event, stream.ContentBlockDelta):
                await pause(0)

    def _next_turn(self, conversation: str) -> Turn:
        for index in reversed(range(len(self.unplayed))):
            if (turn := self.unplayed[index]).conversation in (None, conversation):
                left = [replace(turn, times=turn.times - 1)] if turn.times > 1 else []
                self.unplayed[index : index + 1] = left
                return turn
        last = self._spec.model[-1] if self._spec.model else self._spec
        self.faults.append((last.line, f"the model has no turn left for {conversation!r}; add one"))
        raise LookupError("the scenario has no turn for this model call")

    def _parts(self, turn: Turn) -> list[Any]:
        calls = [ToolUse(call.name, call.input, next(self._call_ids)) for call in turn.call]
        ending = [turn.usage, turn.stop_reason and stream.MessageStop(turn.stop_reason)]
        return [*map(ReasoningBlock, turn.think), *turn.say, *calls, *filter(None, ending)]

    def tools(self, real: Iterable[Tool | Callable[..., Any]] | None) -> list[Tool]:
        """A real tool does the work of the scripted one of its name, which keeps its timing."""
        named = by_name(real or ())
        if real is not None:
            self.real_faults += tool_faults(self._spec.tools, named)
        self._tools = self._merged(self._spec.tools, named)
        return list(self._tools.values())

    def _merged(self, scripts: Mapping[str, ToolScript], real: dict[str, Tool]) -> dict[str, Tool]:
        tools = {}
        for name in dict.fromkeys([*scripts, *real]):
            script = scripts.get(name, ToolScript())
            try:
                tools[name] = self._tool(name, script, real.get(name))
            except ValueError as error:
                raise ScenarioError(f"{self._path}:{script.line}: {error}") from None
        return tools

    def _tool(self, name: str, script: ToolScript, real: Tool | None) -> Tool:
        if real and isinstance(real.handler, SubAgent):
            own = self._merged(
                script.agent.tools if script.agent else {}, by_name(real.handler.tools)
            )
            agent = dataclasses.replace(real.handler, tools=tuple(own.values()))
            return dataclasses.replace(real, handler=agent)
        if real:
            return dataclasses.replace(real, handler=self._handler(script, real))
        options: dict[str, Any] = {"timeout": script.timeout, "needs_approval": _approval(script)}
        if agent_script := script.agent:
            options["tools"] = self._merged(agent_script.tools, {}).values()
            options |= {"system_prompt": agent_script.system_prompt, "budget": agent_script.budget}
            return sub_agent(name, script.description, **options)
        bind = functools.partial(_bind, script, TypeAdapter(script.schema))
        options |= {"exclusive": script.exclusive, "bind": bind}
        return Tool(name, script.description, script.schema, self._handler(script, None), **options)

    def _handler(self, script: ToolScript, real: Tool | None) -> Callable[..., Any]:
        director, unused = self._director, list(script.calls)
        timeout = (real and real.timeout) or self._config.tool_timeout

        def begin() -> Outcome:
            order = within.get()[-1].order
            self._note("ToolRan", **of_call(order.use), context=order.spec.context)
            self._runs[order.use.id] += 1
            if self._runs[order.use.id] > MAX_RERUNS:
                self.faults.append((script.line, "one call is retried for ever; give the hook nth"))
            for index, outcome in enumerate(unused):
                if _has(order.use.input, outcome.input or {}):
                    return unused.pop(index)
            return script

        def handler(**arguments: Any) -> Any:
            director.pause()
            director.pause((outcome := begin()).takes)
            if not real:
                return _result(outcome)
            with self._timed(real.name, timeout):
                return real(**arguments)

        async def async_handler(**arguments: Any) -> Any:
            await director.pause_async()
            await director.pause_async((outcome := begin()).takes)
            if not real:
                return _result(outcome)
            with self._timed(real.name, timeout):
                return await real(**arguments)

        chosen = async_handler if (real or script).is_async else handler
        return functools.wraps(real.handler)(chosen) if real else chosen  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _timed(self, name: str, timeout: float | None) -> Iterator[None]:
        """Real code takes no virtual time, so its timer would never notice that it is slow."""
        began = monotonic()
        try:
            yield
        finally:
            if timeout and (took := monotonic() - began) > timeout:
                why = f"the real {name!r} took {took:.3g} s, which is past its timeout of"
                remedy = "make it quicker, or raise the timeout"
                self.real_faults.append((self._spec.line, f"{why} {timeout:g} s; {remedy}"))

    def hooks(self, real: Iterable[Any] | None) -> list[Hook]:
        """A real hook takes the place of the scripted ones of its name, and follows the others."""
        registry = register({}, real or ())
        found = [(event, each) for event, functions in registry.items() for each in functions]
        keys = [(event, hook_name(each)) for event, each in found]
        timed = dict(enumerate(itertools.starmap(self._timed_hook, found)))
        self._real_names = {name for _, name in keys}
        if real is not None:
            self.real_faults += hook_faults([*self._spec.hooks, *self._later], keys)
        for script in reversed(self._later):
            for event in script.events if script.real else ():
                if own := [index for index in timed if keys[index] == (event, script.name)]:
                    self._added_later.setdefault(id(script), []).append(timed.pop(own[-1]))
        return [*itertools.chain(*map(self.hooks_for, self._spec.hooks)), *timed.values()]

    def hooks_for(self, script: HookScript) -> list[Hook]:
        """The scripted hook, or else the real ones that have waited for its `add_hook` step."""
        if script.name in self._real_names:
            return self._added_later.get(id(script), [])
        return [self._scripted_hook(script)]

    def _timed_hook(self, kind: type[HookEvent], real: Hook) -> Hook:
        timed = functools.partial(self._timed, hook_name(real), self._config.hook_timeout)

        def plain(event: Any) -> Any:
            with timed():
                return real(event)

        async def awaited(event: Any) -> Any:
            with timed():
                return await real(event)

        return hook(kind)(awaited if inspect.iscoroutinefunction(real) else plain)

    def _scripted_hook(self, script: HookScript) -> Hook:
        count = itertools.count(1)
        instant = script.name in self._instant and not script.takes

        @hook(*script.events)
        def scripted(event: Any) -> None:
            self._director.pause()
            tool = event.tool_use.name if hasattr(event, "tool_use") else None
            why = getattr(event, "cancel_message", None)
            kind = type(event).__name__
            self._note("HookRan", event=kind, name=script.name, tool=tool, cancel_message=why)
            here = script.conversation in (None, self._trace.name(event.conversation))
            acts = here and script.tool in (None, tool)
            acts = acts and (next(count) in script.nth or not script.nth)
            if not instant:
                self._director.pause(script.takes if acts else 0)
            if acts and script.raises:
                raise script.raises.build()
            for key, value in self._changes(script, event) if acts else ():
                setattr(event, key, value)

        return scripted

    def _changes(self, script: HookScript, event: Any) -> Iterator[tuple[str, Any]]:
        for key, value in script.changes.given.items():
            match key:
                case "messages":
                    yield key, messages_of(value)
                case "tools" if isinstance(value, dict):
                    yield key, [ToolSpec(n, s.description, s.schema) for n, s in value.items()]
                case "tools":
                    yield key, [spec for spec in event.tools if spec.name in value]
                case "stop_response":
                    message = messages_of([value])[0]
                    reason: Any = "tool_use" if message.tool_uses else "end_turn"
                    yield key, ModelStopResponse(message, reason)
                case "tool_use":
                    yield key, ToolUse(value.name, value.input, event.tool_use.id)
                case "selected_tool":
                    if value not in self._tools:
                        self.faults.append((script.line, unknown(value, self._tools, "tool")))
                    yield key, self._tools.get(value)
                case "result":
                    yield key, replace(event.result, content=value)
                case "status":
                    yield "result", replace(event.result, status=value)
                case _:
                    yield key, value


def hook_name(function: Hook) -> str:
    return str(getattr(inspect.unwrap(function), "__name__", type(function).__name__))


def _raise(turn: Turn) -> None:
    if turn.raises:
        error = turn.raises.build()
        if isinstance(error, ModelThrottledError):
            error.retry_after = turn.retry_after
        raise error


def _result(outcome: Outcome) -> Any:
    if outcome.raises:
        raise outcome.raises.build()
    return outcome.returns if outcome.error is None else ToolResult("", outcome.error, "error")


def _bind(script: ToolScript, adapter: TypeAdapter, arguments: dict[str, Any]) -> Any:
    """Arguments that the script spells out have the outcome that it gives them, fit or not."""
    spelled = any(outcome.input == arguments for outcome in script.calls)
    return arguments if spelled or script.schema == ANY_ARGUMENTS else adapter.convert(arguments)


def _has(arguments: dict[str, Any], wanted: dict[str, Any]) -> bool:
    return all(key in arguments and fits(value, arguments[key]) for key, value in wanted.items())


def _approval(script: ToolScript) -> bool | Callable[[dict[str, Any], Any], bool]:
    if isinstance(cases := script.needs_approval, bool):
        return cases
    return lambda arguments, context: any(_has(arguments, case) for case in cases)
