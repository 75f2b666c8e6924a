"""Which of many tools a request shows, and where.

The choice follows from the request's messages and tools alone, a message at a time. So it is the
same after a restart, and a new message adds to it without changing what the model has read.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain

from msgspec.json import encode
from msgspec.structs import replace

from loopl_actors.cycle.agent_spec import MAX_SHOWN_SHARE, TOOLS_SHARE, bytes_in
from loopl_actors.cycle.effects import ChooseTools
from loopl_actors.protocol.content import Message, ToolResult, ToolUse
from loopl_actors.protocol.model import ModelRequest


class Selection:
    """`matches` gives the names of the tools that match a text, the best first."""

    def __init__(self, effect: ChooseTools, matches: Callable[[str], Sequence[str]]) -> None:
        self._effect, self._matches = effect, matches
        self._specs = specs = {spec.name: spec for spec in effect.request.tools}
        self._size = cache(lambda name: len(encode(specs[name])))
        self._always = [name for name in self._specs if name in effect.always]
        # The tools in the request's own list, and those that each later message brought.
        self._listed: list[str] = []
        self._found: dict[int, tuple[str, ...]] = {}
        # All that are shown, with the most recently wanted first.
        self._recent: list[str] = []

    def request(self) -> ModelRequest:
        messages, calls, replied = list(self._effect.request.messages), dict[str, ToolUse](), False
        for index, message in enumerate(messages):
            if message.role == "assistant":
                calls, replied = {use.id: use for use in message.tool_uses}, True
                continue
            wanted, messages[index] = self._wanted(message, calls)
            self._show([name for name in wanted if name not in self._effect.always], index, replied)
        finder = self._effect.finder
        names = chain(self._always, [finder.name], self._listed, *self._found.values())
        tools = tuple(self._specs.get(name, finder) for name in names)
        return replace(
            self._effect.request, messages=tuple(messages), tools=tools, found=self._found
        )

    def _wanted(self, message: Message, calls: dict[str, ToolUse]) -> tuple[list[str], Message]:
        """The tools that a message asks for, and the message with the answers to its searches."""
        wanted = self._search("" if message.is_offer else message.text)
        blocks = list(message.content)
        for place, block in enumerate(blocks):
            if not (isinstance(block, ToolResult) and (use := calls.get(block.tool_use_id))):
                continue
            if use.name in self._specs:
                wanted.append(use.name)
            elif use.name == self._effect.finder.name and block.status == "success":
                wanted += (names := self._search(str(use.arguments.get("query"))))
                answer = f"These match: {', '.join(names)}." if names else "None matches."
                blocks[place] = replace(block, content=f"{block.content} {answer}")
                message = Message(message.role, blocks)
        return list(dict.fromkeys(wanted)), message

    def _search(self, text: str) -> list[str]:
        return self._fitting(self._matches(text), TOOLS_SHARE) if text else []

    def _show(self, wanted: list[str], index: int, replied: bool) -> None:
        new = [name for name in wanted if name not in self._recent]
        self._recent = [*wanted, *(name for name in self._recent if name not in wanted)]
        if not new:
            return
        if self._fitting(self._recent, MAX_SHOWN_SHARE) != self._recent:
            # The list starts afresh, and leaves room so that it need not do so again soon.
            recent = self._fitting(self._recent, TOOLS_SHARE / 2)
            self._recent = max(self._fitting(wanted, MAX_SHOWN_SHARE), recent, key=len)
            self._listed, self._found = list(self._recent), {}
        elif replied:
            self._found[index] = tuple(new)
        else:
            self._listed += new

    def _fitting(self, names: Iterable[str], share: float) -> list[str]:
        """The first of the tools whatever its size, and the others that fit in this share."""
        room = bytes_in(self._effect.context_length, share) - len(encode(self._effect.finder))
        room -= sum(map(self._size, self._always))
        fitting: list[str] = []
        for name in names:
            if (size := self._size(name)) <= room or not fitting:
                fitting.append(name)
                room -= size
        return fitting
