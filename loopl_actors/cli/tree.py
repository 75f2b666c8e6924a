"""Sub-agents drawn as a tree: the calls that they make, and the tools that they have."""

from collections import Counter
from collections.abc import Iterable, Iterator

from loopl_actors.cli import formatting
from loopl_actors.protocol.events import Event
from loopl_actors.protocol.tool import SubAgent, Tool

BRANCH, LAST_BRANCH, TRUNK, GAP = "├─ ", "└─ ", "│  ", "   "


class CallTree:
    """Places the lines of a run as they come, each below the name of the sub-agent that it is from.

    Sub-agents work side by side, so a name is given again whenever another has come between.
    """

    def __init__(self) -> None:
        self._paths: dict[str, tuple[str, ...]] = {}
        self._seen = Counter[tuple[str, ...]]()
        self._open: tuple[str, ...] = ()

    def place(self, event: Event) -> tuple[list[str], str]:
        """The headings that must come before an event's line, and what that line starts with."""
        path, before = self._path(event), self._open
        self._open = path
        new = (depth for depth in range(len(path)) if path[: depth + 1] != before[: depth + 1])
        return [TRUNK * depth + BRANCH + path[depth] for depth in new], TRUNK * len(path)

    def _path(self, event: Event) -> tuple[str, ...]:
        if event.parent and event.conversation not in self._paths:
            above = self._paths.get(event.parent.conversation, ())
            # A sub-agent's conversation is named for its tool.
            name = event.conversation.partition("/")[0]
            self._seen[*above, name] += 1
            number = self._seen[*above, name]
            self._paths[event.conversation] = (*above, f"{name} {number}" if number > 1 else name)
        return self._paths.get(event.conversation, ())


def tool_lines(tools: Iterable[Tool], indent: str | None = None) -> Iterator[str]:
    """A line for each tool, with a sub-agent's own tools below it."""
    tools = list(tools)
    for tool in tools:
        branch, below = (LAST_BRANCH, GAP) if tool is tools[-1] else (BRANCH, TRUNK)
        yield ("" if indent is None else indent + branch) + _describe(tool)
        if isinstance(tool.handler, SubAgent):
            yield from tool_lines(tool.handler.tools, "" if indent is None else indent + below)


def _describe(tool: Tool) -> str:
    asks = "may need approval" if callable(tool.needs_approval) else "needs approval"
    name = f"{tool.name} ({asks})" if tool.needs_approval else tool.name
    summary = formatting.brief(tool.description.strip().partition("\n\n")[0])
    return f"{name}: {summary}" if summary else name
