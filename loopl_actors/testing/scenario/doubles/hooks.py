"""The hooks of a scenario."""

import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from loopl_actors.hooks import hook, register
from loopl_actors.protocol.content import ToolSpec, ToolUse
from loopl_actors.protocol.hooks import Hook, HookEvent, ModelStopResponse
from loopl_actors.protocol.tool import Tool
from loopl_actors.testing.scenario.doubles.playback import Playback
from loopl_actors.testing.scenario.real_checks import hook_faults, hook_name
from loopl_actors.testing.scenario.script import HookScript, messages_of
from loopl_actors.testing.scenario.steps import AddHook
from loopl_actors.testing.scenario.yaml_reader import unknown


class HookDoubles:
    """`hooks` lists the initial ones. A real hook replaces scripts of its name, and runs last."""

    def __init__(
        self, playback: Playback, real: Iterable[Any] | None, tools: Mapping[str, Tool]
    ) -> None:
        self._playback, self._tools, spec = playback, tools, playback.scenario.spec
        later = [step.hook for step in spec.steps if isinstance(step, AddHook)]
        # The script of a real hook never pauses, so that the order of events is the real one's.
        marked = () if playback.scenario.migrated else [*spec.hooks, *later]
        self._instant = {script.name for script in marked if script.real}
        self._added_later: dict[int, list[Hook]] = {}
        registry = register({}, real or ())
        found = [(event, each) for event, functions in registry.items() for each in functions]
        keys = [(event, hook_name(each)) for event, each in found]
        timed = dict(enumerate(itertools.starmap(self._timed_hook, found)))
        self._real_names = {name for _, name in keys}
        if real is not None:
            playback.real_faults += hook_faults([*spec.hooks, *later], keys)
        for script in reversed(later):
            for event in script.events if script.real else ():
                if own := [index for index in timed if keys[index] == (event, script.name)]:
                    self._added_later.setdefault(id(script), []).append(timed.pop(own[-1]))
        self.hooks = [*itertools.chain(*map(self.hooks_for, spec.hooks)), *timed.values()]

    def hooks_for(self, script: HookScript) -> list[Hook]:
        """The scripted hook, or else the real ones that have waited for its `add_hook` step."""
        if script.name in self._real_names:
            return self._added_later.get(id(script), [])
        return [self._scripted_hook(script)]

    def _timed_hook(self, kind: type[HookEvent], real: Hook) -> Hook:
        timeout = self._playback.config.hook_timeout
        timed = functools.partial(self._playback.timed, hook_name(real), timeout)

        def plain(event: Any) -> Any:
            with timed():
                return real(event)

        async def awaited(event: Any) -> Any:
            with timed():
                return await real(event)

        return hook(kind)(awaited if inspect.iscoroutinefunction(real) else plain)

    def _scripted_hook(self, script: HookScript) -> Hook:
        playback, count = self._playback, itertools.count(1)
        instant = script.name in self._instant and not script.takes

        @hook(*script.events)
        def scripted(event: Any) -> None:
            playback.scheduler.pause()
            tool = event.tool_use.name if hasattr(event, "tool_use") else None
            why = getattr(event, "cancel_message", None)
            kind = type(event).__name__
            playback.note("HookRan", event=kind, name=script.name, tool=tool, cancel_message=why)
            here = script.conversation in (None, playback.trace.name(event.conversation))
            acts = here and script.tool in (None, tool)
            acts = acts and (next(count) in script.nth or not script.nth)
            if not instant:
                playback.scheduler.pause(script.takes if acts else 0)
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
                        why = unknown(value, self._tools, "tool")
                        self._playback.faults.append((script.line, why))
                    yield key, self._tools.get(value)
                case "result":
                    yield key, replace(event.result, content=value)
                case "status":
                    yield "result", replace(event.result, status=value)
                case _:
                    yield key, value
