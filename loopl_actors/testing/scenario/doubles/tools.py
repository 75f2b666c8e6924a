"""The tools of a scenario."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from loopl_actors.protocol.content import ToolResult
from loopl_actors.protocol.tool import CONTEXT_KEYWORD, Deferred, SubAgent, Tool, ToolContext
from loopl_actors.runtime.job import within
from loopl_actors.testing.scenario.doubles.playback import Playback
from loopl_actors.testing.scenario.real_checks import tool_faults
from loopl_actors.testing.scenario.script import ANY_ARGUMENTS, Outcome, ToolScript
from loopl_actors.testing.scenario.steps import AddTool
from loopl_actors.testing.scenario.trace import fits, of_call
from loopl_actors.testing.scenario.yaml_reader import ScenarioError
from loopl_actors.tools import sub_agent
from loopl_actors.tools.arguments.binding import BadArgumentsError
from loopl_actors.tools.arguments.type_adapter import TypeAdapter
from loopl_actors.tools.decorator import by_name
from loopl_actors.tools.results import to_text

# A hook that always asks for a retry would never let the scenario end.
MAX_RERUNS = 100


class ToolDoubles:
    """Builds `tools`. A real tool replaces its script's outcome, but takes the script's time."""

    def __init__(
        self, playback: Playback, real: Iterable[Tool | Callable[..., Any]] | None
    ) -> None:
        self._playback, self._runs = playback, Counter[str]()
        scripts, named = playback.scenario.spec.tools, by_name(real or ())
        later = {s.name: s.tool for s in playback.scenario.spec.steps if isinstance(s, AddTool)}
        if real is not None:
            playback.real_faults += tool_faults(later | scripts, named)
        self._real = named
        at_once = {name: t for name, t in named.items() if name in scripts or name not in later}
        self.tools = self._merged(scripts, at_once)

    def added(self, name: str, script: ToolScript) -> Tool:
        """The tool of an `add_tool` step."""
        return self._tool(name, script, self._real.get(name))

    def _merged(self, scripts: Mapping[str, ToolScript], real: dict[str, Tool]) -> dict[str, Tool]:
        tools = {}
        for name in dict.fromkeys([*scripts, *real]):
            script = scripts.get(name, ToolScript())
            try:
                tools[name] = self._tool(name, script, real.get(name))
            except ValueError as error:
                path = self._playback.scenario.path
                raise ScenarioError(f"{path}:{script.line}: {error}") from None
        return tools

    def _tool(self, name: str, script: ToolScript, real: Tool | None) -> Tool:
        if real and isinstance(real.handler, SubAgent):
            scripts = script.agent.tools if script.agent else {}
            own = self._merged(scripts, by_name(real.handler.tools))
            agent = dataclasses.replace(real.handler, tools=tuple(own.values()))
            return dataclasses.replace(real, handler=agent)
        if real and real.offer and script.real:
            # It searched a store that the recording does not hold, so its script stands.
            return dataclasses.replace(real, handler=self._handler(script, None), offer=None)
        if real:
            return dataclasses.replace(real, handler=self._handler(script, real))
        options: dict[str, Any] = {"timeout": script.timeout, "needs_approval": _approval(script)}
        if agent_script := script.agent:
            options["tools"] = self._merged(agent_script.tools, {}).values()
            options |= {"system_prompt": agent_script.system_prompt, "budget": agent_script.budget}
            return sub_agent(name, script.description, model=agent_script.model, **options)
        bind = functools.partial(_bind, script, TypeAdapter(script.schema))
        options |= {"exclusive": script.exclusive, "bind": bind, "idempotent": script.idempotent}
        options["always_shown"] = script.always_shown
        outcomes = (script, *script.calls)
        if any(o.progress or o.unset or o.defer or o.state is not None for o in outcomes):
            options["context_parameter"] = CONTEXT_KEYWORD
        return Tool(name, script.description, script.schema, self._handler(script, None), **options)

    def _handler(self, script: ToolScript, real: Tool | None) -> Callable[..., Any]:
        playback, scheduler = self._playback, self._playback.scheduler
        unused = [outcome for outcome in script.calls if not outcome.refused]
        timeout = (real and real.timeout) or playback.config.tool_timeout

        def begin(arguments: dict[str, Any]) -> Outcome:
            call = within.get()[-1].message
            playback.note(
                "ToolRan", **of_call(call.use), context=call.spec.context, state=call.state
            )
            self._runs[call.use.id] += 1
            if self._runs[call.use.id] > MAX_RERUNS:
                why = "one call is retried for ever; give the hook nth"
                playback.faults.append((script.line, why))
            fitting = (i for i, each in enumerate(unused) if _has(call.use.input, each.input or {}))
            outcome = script if (index := next(fitting, None)) is None else unused.pop(index)
            if not real and CONTEXT_KEYWORD in arguments:
                _use_context(outcome, arguments[CONTEXT_KEYWORD])
            return outcome

        def handler(**arguments: Any) -> Any:
            scheduler.pause()
            scheduler.pause((outcome := begin(arguments)).takes)
            if not real:
                return _result(outcome)
            with playback.timed(real.name, timeout):
                return real(**arguments)

        async def async_handler(**arguments: Any) -> Any:
            await scheduler.pause_async()
            await scheduler.pause_async((outcome := begin(arguments)).takes)
            if not real:
                return _result(outcome)
            with playback.timed(real.name, timeout):
                return await real(**arguments)

        chosen = async_handler if (real or script).is_async else handler
        return functools.wraps(real.handler)(chosen) if real else chosen  # type: ignore[arg-type]


def _use_context(outcome: Outcome, context: ToolContext) -> None:
    for report in outcome.progress:
        context.progress(report.message, report.fraction)
    context.state.update(outcome.state or {})
    for key in outcome.unset:
        context.state.pop(key, None)


def _result(outcome: Outcome) -> Any:
    if outcome.raises:
        raise outcome.raises.build()
    if outcome.defer:
        return Deferred(outcome.defer)
    if outcome.error is not None:
        return ToolResult("", outcome.error, "error", outcome.images)
    return ToolResult("", to_text(outcome.returns), images=outcome.images)


def _bind(script: ToolScript, adapter: TypeAdapter, arguments: dict[str, Any]) -> Any:
    """Check arguments against the schema, unless `calls` lists exactly these."""
    listed = [outcome for outcome in script.calls if outcome.input == arguments]
    if listed and all(outcome.refused for outcome in listed):
        raise BadArgumentsError(listed[0].error)
    return arguments if listed or script.schema == ANY_ARGUMENTS else adapter.convert(arguments)


def _has(arguments: dict[str, Any], wanted: dict[str, Any]) -> bool:
    return all(key in arguments and fits(value, arguments[key]) for key, value in wanted.items())


def _approval(script: ToolScript) -> bool | Callable[[dict[str, Any], Any], bool]:
    if isinstance(cases := script.needs_approval, bool):
        return cases
    return lambda arguments, context: any(_has(arguments, case) for case in cases)
