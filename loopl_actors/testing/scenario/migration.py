"""Reading the files of the first release.

Its recordings hold no requests and mark nothing as `real` or `!exact`, but their layout shows that
a recorder wrote them.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from loopl_actors.protocol.config import AgentConfig
from loopl_actors.testing.scenario.real_checks import Fault
from loopl_actors.testing.scenario.script import ANY_ARGUMENTS, ToolScript
from loopl_actors.testing.scenario.spec import ScenarioSpec
from loopl_actors.testing.scenario.trace import Entry, Pattern
from loopl_actors.testing.scenario.yaml_reader import Exact
from loopl_actors.window.sliding import SlidingWindowConversationManager


def without_masking(config: AgentConfig) -> AgentConfig:
    """In a file of format 1, the default conversation manager drops turns and masks nothing."""
    manager = config.conversation_manager or SlidingWindowConversationManager(mask_results=False)
    return replace(config, conversation_manager=manager)


def is_early_recording(spec: ScenarioSpec, keys: Collection[str]) -> bool:
    """Whether that release's recorder wrote it: it set keys that people leave at their defaults."""
    return (
        "context_length" in keys
        and bool(spec.model and (spec.tools or spec.hooks))
        and all(turn.takes for turn in spec.model)
        and all(len(hook.nth) == 1 and hook.name != "hook" for hook in spec.hooks)
        and all(map(_looks_recorded, _all(spec.tools)))
        and "ModelCalled" not in {*spec.watch, *(pattern.kind for pattern in spec.expect)}
    )


def _looks_recorded(tool: ToolScript) -> bool:
    outcome = tool.takes or tool.returns != "" or tool.error or tool.raises
    calls = all(call.input is not None and call.takes for call in tool.calls)
    return calls and not outcome and bool(tool.agent or tool.schema != ANY_ARGUMENTS)


def _all(tools: Mapping[str, ToolScript]) -> Iterator[ToolScript]:
    for tool in tools.values():
        yield tool
        yield from _all(tool.agent.tools if tool.agent else {})


def migrate(spec: ScenarioSpec) -> ScenarioSpec:
    """Add `real` and `!exact` as a recorder does today. A `...` that the user added stays."""
    first = {(hook.name, *hook.on): hook for hook in reversed(spec.hooks)}
    hooks = [
        replace(hook, real=hook is first[hook.name, *hook.on] and hook.real is not False)
        for hook in spec.hooks
    ]
    calls = [call for tool in _all(spec.tools) for call in tool.calls]
    results = [call.error or call.returns for call in calls]
    results += [hook.changes.result for hook in spec.hooks]

    def exact(pattern: Pattern) -> Pattern:
        if isinstance(result := pattern.fields.get("result"), str) and result in results:
            return replace(pattern, fields=pattern.fields | {"result": Exact(result)})
        return pattern

    expect = [exact(pattern) for pattern in spec.expect]
    return replace(spec, tools=_marked(spec.tools), hooks=hooks, expect=expect)


def _marked(tools: Mapping[str, ToolScript]) -> dict[str, ToolScript]:
    return {
        name: replace(
            tool,
            real=tool.real is not False,
            agent=tool.agent and replace(tool.agent, tools=_marked(tool.agent.tools)),
        )
        for name, tool in tools.items()
    }


def system_prompt_faults(spec: ScenarioSpec, entries: list[Entry]) -> Iterator[Fault]:
    """Check that hooks change as many system prompts as recorded, and empty as many of them."""
    given: set[str | None] = {spec.system_prompt}
    given |= {tool.agent.system_prompt for tool in _all(spec.tools) if tool.agent}
    given |= {getattr(step, "system_prompt", None) for step in spec.steps} | {None}
    then = [hook.changes.system_prompt for hook in spec.hooks if not hook.changes.cancel]
    now = [entry.fields["system_prompt"] for entry in entries if entry.kind == "ModelCalled"]
    old, new = ([text for text in texts if text not in given] for texts in (then, now))
    if len(now) == len(spec.model) and sorted(map(bool, old)) != sorted(map(bool, new)):
        sent = next((text for text in new if text not in old), now[0])
        why = f"the model got the system_prompt {sent!r:.200}, which is not as it was recorded"
        yield spec.line, f"{why}; correct the agent or its hooks, or record the run again"


def in_first_order(expected: list[Pattern], entries: list[Entry]) -> list[Entry]:
    """The entries as expected, if they differ only in that a stopped sub-agent ends too early.

    A run now ends after its sub-agents, and in the first release it ended before them.
    """
    stopped = {
        (fields["conversation"], fields["at"])
        for _, fields in entries
        if fields.get("parent") and fields.get("reason") == "cancelled"
    }
    left, ordered = list(entries), []

    def may_wait(entry: Entry) -> bool:
        return (entry.fields.get("conversation"), entry.fields["at"]) in stopped

    for pattern in expected if stopped else ():
        waiting = list(itertools.takewhile(may_wait, left))
        choices = [*left[len(waiting) : len(waiting) + 1], *waiting]
        if (entry := next(filter(pattern.matches, choices), None)) is None:
            return entries
        left.remove(entry)
        ordered.append(entry)
    return entries if left else ordered
