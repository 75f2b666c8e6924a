"""An agent's tools, which change as they are added and removed, and as their servers change."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from loopl_actors.protocol.errors import RefusedError
from loopl_actors.protocol.tool import Tool, ToolSource
from loopl_actors.tools.decorator import by_name


class ToolSet:
    """For one thread. What `by_name` gives is replaced when the tools change, and never changed."""

    def __init__(self, tools: Iterable[Tool | Callable[..., Any]]) -> None:
        self._given, self._removed = by_name(tools), set[str]()
        # The sources whose new tools are taken too, and what each source had when last looked at.
        self._followed: set[ToolSource] = set()
        self._seen: dict[ToolSource, Mapping[str, Tool]] = {}
        self._update()

    @property
    def by_name(self) -> Mapping[str, Tool]:
        for source, seen in self._seen.items():
            if source.tools is not seen:
                self._update()
                break
        return self._current

    def add(self, tool: Tool) -> None:
        if self.by_name.get(tool.name, tool) is not tool:
            raise RefusedError(f"there is a tool named {tool.name}; remove it, or rename this one")
        self._given |= by_name([tool])
        self._update()

    def remove(self, name: str) -> None:
        if name not in self.by_name:
            raise RefusedError(f"there is no tool named {name!r:.200} to remove; check the name")
        self._given.pop(name, None)
        self._removed.add(name)
        self._update()

    def _update(self) -> None:
        origins = (tool.origin[0] for tool in self._given.values() if tool.origin)
        self._seen = {source: source.tools for source in dict.fromkeys([*self._seen, *origins])}
        latest = {name: self._latest(tool) for name, tool in self._given.items()}
        tools = {name: tool for name, tool in latest.items() if tool}
        for source, seen in self._seen.items():
            # Whoever picked among a source's tools, or altered one, has not vetted its new ones.
            if all(self._given.get(name) is tool for name, tool in source.first.items()):
                self._followed.add(source)
            if source in self._followed:
                unwanted = {*tools, *source.first, *self._removed}
                tools |= {name: tool for name, tool in seen.items() if name not in unwanted}
        self._current = tools

    def _latest(self, tool: Tool) -> Tool | None:
        """The tool as its source has it now, with what the user has changed in it."""
        if not tool.origin:
            return tool
        source, name = tool.origin
        latest, first = self._seen[source].get(name), source.first.get(name)
        if latest is None or tool is first:
            return latest
        if latest is first:
            return tool
        return dataclasses.replace(tool, input_schema=latest.input_schema, bind=latest.bind)
