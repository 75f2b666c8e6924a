"""Checks that the tools and hooks which a file marks `real` are there, as the file has them."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from loopl_actors.protocol.hooks import Hook, HookEvent
from loopl_actors.protocol.tool import SubAgent, Tool
from loopl_actors.testing.scenario.script import HookScript, ToolScript
from loopl_actors.tools.decorator import by_name

# A line of the file, and what is wrong there.
Fault = tuple[int, str]
_REMEDY = "bring it back, remove it here, or write `real: false` to play its script"


def tool_faults(scripts: Mapping[str, ToolScript], real: Mapping[str, Tool]) -> Iterator[Fault]:
    for name, script in scripts.items():
        if not (tool := real.get(name)):
            if script.real:
                why = f"there is no real tool {name!r} among {list(real)}"
                yield script.line, f"{why}; {_REMEDY}"
            continue
        for key, value in _changed_settings(script, tool) if script.real else ():
            why = f"the {key} of {name!r} is now {value}"
            yield script.line, f"{why}; put it back, or change it here too"
        if script.agent:
            own = tool.handler.tools if isinstance(tool.handler, SubAgent) else ()
            yield from tool_faults(script.agent.tools, by_name(own))


def _changed_settings(script: ToolScript, tool: Tool) -> Iterator[tuple[str, object]]:
    """Safeguards that the tool has lost. The trace would not show that unless one came to act."""
    if script.timeout not in (None, tool.timeout):
        yield "timeout", tool.timeout
    if script.exclusive and not tool.exclusive:
        yield "exclusive", False
    if script.needs_approval is True and tool.needs_approval is not True:
        yield "needs_approval", tool.needs_approval and "a function"
    if script.needs_approval == [] and not tool.needs_approval:
        yield "needs_approval", False
    budget = tool.handler.budget if isinstance(tool.handler, SubAgent) else None
    if script.agent and script.agent.budget not in (None, budget):
        yield "budget", budget


def hook_name(function: Hook) -> str:
    return str(getattr(inspect.unwrap(function), "__name__", type(function).__name__))


def hook_faults(
    scripts: Iterable[HookScript], real: Iterable[tuple[type[HookEvent], str]]
) -> Iterator[Fault]:
    """`real` has the event and name of each hook. Two of one name count as two."""
    left = Counter(real)
    for script in scripts:
        for event in script.events if script.real else ():
            left[event, script.name] -= 1
            if left[event, script.name] < 0:
                why = f"there is no real hook {script.name!r} of {event.__name__}"
                yield script.line, f"{why}; {_REMEDY}"


def hides_real_values(hooks: list[HookScript], tools: object, system_prompt: str | None) -> bool:
    """Whether a real hook's script would overwrite the real results or system prompt."""
    needed = {hook.name for hook in hooks if hook.real}
    return any(
        (tools is not None and hook.changes.result is not None)
        or (system_prompt is not None and hook.changes.system_prompt is not None)
        for hook in hooks
        if hook.name in needed
    )
