"""Replaces a file's expected entries. Every other byte stays, and so does every comment."""

import codecs
from collections.abc import Iterator

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from loopl_actors.testing.scenario.file import Scenario, parse
from loopl_actors.testing.scenario.yaml_reader import ScenarioError
from loopl_actors.testing.scenario.yaml_writer import save

# For each entry: whether the file has it, its new text if it stays, and whether it is unchanged.
Rows = list[tuple[bool, str | None, bool]]


def rewrite(scenario: Scenario, rows: Rows) -> None:
    path, raw = scenario.path, scenario.path.read_bytes()
    if path.read_text("utf-8-sig") != scenario.text:
        raise ScenarioError(f"{path}:1: the file changed while it was replayed; replay it again")
    text = "\n".join(_FileText(scenario).with_rows(rows)) + "\n"
    try:
        sound = len(parse(path, text).spec.expect) == sum(new is not None for _, new, _ in rows)
    except ScenarioError:
        sound = False
    if not sound:
        why = "`expect` cannot be rewritten as it is laid out; put each entry on its own `- ` line"
        raise ScenarioError(f"{path}:{scenario.spec.line}: {why}")
    text = text.replace("\n", "\r\n") if b"\r\n" in raw else text
    save(path, text.encode("utf-8-sig" if raw.startswith(codecs.BOM_UTF8) else "utf-8"))


class _FileText:
    """A file's lines, and the comment on each: what follows a `#` that is in no scalar."""

    def __init__(self, scenario: Scenario) -> None:
        self._root, self._text = scenario.root, scenario.text
        self._lines = scenario.text.removesuffix("\n").split("\n")
        bare = list(scenario.text)
        for node in _nodes(scenario.root, set()):
            start, end = node.start_mark.index, node.end_mark.index
            if isinstance(node, ScalarNode):
                # The first line of a block scalar holds no text, and may hold a comment.
                if node.style in ("|", ">"):
                    start = scenario.text.find("\n", start, end)
                bare[start:end] = (c if c == "\n" else "x" for c in scenario.text[start:end])
        marks = (line.find("#") for line in "".join(bare).split("\n"))
        self._comments = [
            line[mark:] if mark >= 0 else "" for line, mark in zip(self._lines, marks, strict=False)
        ]

    def with_rows(self, rows: Rows) -> Iterator[str]:
        margin = " " * self._root.start_mark.column
        key, value = next((p for p in self._root.value if p[0].value == "expect"), (None, None))
        if key is None or value is None:
            done = self._last_line(self._root) + 1
            yield from [*self._lines[:done], f"{margin}expect:"]
            yield from (f"{margin}  - {new}" for _, new, _ in rows)
        elif isinstance(value, SequenceNode) and not value.flow_style:
            done = self._last_line(value) + 1
            yield from self._lines[: key.start_mark.line + 1]
            yield from self._in_block(key.start_mark.line + 1, value, rows)
        else:
            first, done = key.start_mark.line, max(map(self._last_line, (key, value))) + 1
            yield from [*self._lines[:first], f"{margin}expect:  {self._comments[first]}".rstrip()]
            yield from (f"{margin}  {c}" for c in self._comments[first + 1 : done] if c)
            yield from (f"{margin}  - {new}" for _, new, _ in rows if new)
        yield from self._lines[done:]

    def _in_block(self, line: int, block: Node, rows: Rows) -> Iterator[str]:
        first = next(text for text in self._lines[line:] if text.lstrip().startswith("-"))
        indent, items = first[: first.index("-")], iter(block.value)
        for old, new, unchanged in rows:
            comments = []
            if old:
                end = self._last_line(next(items)) + 1
                while line < end and (unchanged or self._is_comment(line)):
                    yield self._lines[line]
                    line += 1
                comments, line = [c for c in self._comments[line:end] if c], max(line, end)
            beside = f"  {comments.pop(0)}" if new and comments else ""
            yield from (indent + comment for comment in comments)
            if new and not unchanged:
                yield f"{indent}- {new}{beside}"

    def _is_comment(self, line: int) -> bool:
        return self._lines[line].strip() == self._comments[line].strip()

    def _last_line(self, node: Node) -> int:
        """The last line with content. A block's `end_mark` would include the comments after it."""
        if isinstance(node, MappingNode | SequenceNode) and not node.flow_style:
            return max(map(self._last_line, _children(node)))
        held = self._text[node.start_mark.index : node.end_mark.index].rstrip()
        return int(node.start_mark.line) + held.count("\n") if held else 0


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, SequenceNode) else []


def _nodes(node: Node, seen: set[int]) -> Iterator[Node]:
    if id(node) not in seen:
        seen.add(id(node))
        yield node
        for child in _children(node):
            yield from _nodes(child, seen)
