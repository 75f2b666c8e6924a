"""The model, tools and hooks that play a scenario's script."""

import dataclasses
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.job import within
from loopl_actors.hooks import hook, register
from loopl_actors.protocol import stream
from loopl_actors.protocol.content import Message, ReasoningBlock, ToolResult, ToolUse
from loopl_actors.protocol.errors import ModelThrottledError
from loopl_actors.protocol.hooks import Hook, ModelStopResponse
from loopl_actors.protocol.model import Model, ModelRequest
from loopl_actors.protocol.tool import SubAgent, Tool
from loopl_actors.testing.clock import Director
from loopl_actors.testing.reading import ScenarioError, unknown
from loopl_actors.testing.scenario import Scenario
from loopl_actors.testing.script import (
    ANY_ARGUMENTS,
    HookScript,
    Outcome,
    ToolScript,
    Turn,
    messages_of,
)
from loopl_actors.testing.scripted import play
from loopl_actors.testing.trace import Trace, fits, of_call, said
from loopl_actors.tools import sub_agent
from loopl_actors.tools.decorator import by_name
from loopl_actors.tools.shape import Shape

# A hook that always asks for a retry would never let the scenario end.
MAX_RERUNS = 100


class Cast(Model):
    """It lasts through restarts. `faults` are where the script and the run did not agree."""

    # Scenario files refer to calls as c1, c2 and so on, so the loop must keep those ids.
    unique_call_ids = True

    def __init__(self, scenario: Scenario, director: Director, trace: Trace) -> None:
        self._path, self._story = scenario.path, scenario.story
        self._director, self._trace = director, trace
        self.context_length = self._story.context_length
        self.faults: list[tuple[int, str]] = []
        self.unplayed = [turn for turn in reversed(self._story.model) if turn.times]
        self._call_ids = (f"c{number}" for number in itertools.count(1))
        self._windows: dict[str, dict[int, tuple[Message, dict[str, Any]]]] = {}
        self._runs: Counter[str] = Counter()
        self._tools: dict[str, Tool] = {}

    def _note(self, kind: str, **fields: Any) -> None:
        job = within.get()[-1]
        task = job.order.task
        fields["parent"] = task.parent and self._trace.name(task.parent.conversation)
        self._trace.add(kind, self._director.now(), job.owner.conversation, task.run_id, **fields)

    async def stream(self, request: ModelRequest) -> AsyncIterator[Any]:
        pause = self._director.pause_async
        await pause()
        self._note(
            "ModelCalled",
            messages=self._window(request),
            system_prompt=request.system_prompt,
            tools=[spec.name for spec in request.tools],
            output_schema=request.output_schema,
        )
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

    def _window(self, request: ModelRequest) -> list[dict[str, Any]]:
        """Requests share their common messages, or a long run would hold each of them often."""
        known = self._windows.get(request.conversation, {})
        window = {id(m): known.get(id(m)) or (m, said(m)) for m in request.messages}
        self._windows[request.conversation] = window
        return [window[id(message)][1] for message in request.messages]

    def _next_turn(self, conversation: str) -> Turn:
        for index in reversed(range(len(self.unplayed))):
            if (turn := self.unplayed[index]).conversation in (None, conversation):
                left = [replace(turn, times=turn.times - 1)] if turn.times > 1 else []
                self.unplayed[index : index + 1] = left
                return turn
        last = self._story.model[-1] if self._story.model else self._story
        self.faults.append((last.line, f"the model has no turn left for {conversation!r}; add one"))
        raise LookupError("the scenario has no turn for this model call")

    def _parts(self, turn: Turn) -> list[Any]:
        calls = [ToolUse(call.name, call.input, next(self._call_ids)) for call in turn.call]
        ending = [turn.usage, turn.stop_reason and stream.MessageStop(turn.stop_reason)]
        return [*map(ReasoningBlock, turn.think), *turn.say, *calls, *filter(None, ending)]

    def tools(self, real: Iterable[Tool | Callable[..., Any]]) -> list[Tool]:
        """A real tool does the work of the scripted one of its name, which keeps its timing."""
        self._tools = self._merged(self._story.tools, by_name(real))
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
        bind = functools.partial(_bind, script, Shape(script.schema))
        options |= {"exclusive": script.exclusive, "bind": bind}
        return Tool(name, script.description, script.schema, self._handler(script, None), **options)

    def _handler(self, script: ToolScript, real: Tool | None) -> Callable[..., Any]:
        director, unused = self._director, list(script.calls)

        def begin() -> Outcome:
            order = within.get()[-1].order
            self._note("ToolRan", **of_call(order.use), context=order.task.context)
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
            return real(**arguments) if real else _result(outcome)

        async def async_handler(**arguments: Any) -> Any:
            await director.pause_async()
            await director.pause_async((outcome := begin()).takes)
            return await real(**arguments) if real else _result(outcome)

        chosen = async_handler if (real or script).is_async else handler
        return functools.wraps(real.handler)(chosen) if real else chosen  # type: ignore[arg-type]

    def hooks(self, real: Iterable[Any]) -> list[Any]:
        """A real hook takes the place of the scripted ones of its name, and follows the others."""
        real = list(real)
        names = {hook_name(each) for found in register({}, real).values() for each in found}
        return [self.hook(each) for each in self._story.hooks if each.name not in names] + real

    def hook(self, script: HookScript) -> Hook:
        count = itertools.count(1)

        @hook(*script.events)
        def scripted(event: Any) -> None:
            self._director.pause()
            tool = event.tool_use.name if hasattr(event, "tool_use") else None
            why = getattr(event, "cancel_message", None)
            kind = type(event).__name__
            self._note("HookRan", event=kind, name=script.name, tool=tool, cancel_message=why)
            acts = script.tool in (None, tool) and (next(count) in script.nth or not script.nth)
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


def _bind(script: ToolScript, shape: Shape, arguments: dict[str, Any]) -> Any:
    """Arguments that the script spells out have the outcome that it gives them, fit or not."""
    spelled = any(outcome.input == arguments for outcome in script.calls)
    return arguments if spelled or script.schema == ANY_ARGUMENTS else shape.convert(arguments)


def _has(arguments: dict[str, Any], wanted: dict[str, Any]) -> bool:
    return all(key in arguments and fits(value, arguments[key]) for key, value in wanted.items())


def _approval(script: ToolScript) -> bool | Callable[[dict[str, Any], Any], bool]:
    if isinstance(cases := script.needs_approval, bool):
        return cases
    return lambda arguments, context: any(_has(arguments, case) for case in cases)
