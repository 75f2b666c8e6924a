"""Markdown that arrives in pieces, rendered in time linear in its length.

Each block is rendered for good once the next one starts. Only the unfinished block is rendered
again as it grows, and one that outgrows `OPEN_CHARS` is cut in two.
"""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Markdown, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table

from loopl_actors.protocol.content import printable

OPEN_CHARS = 2000
Lines = list[list[Segment]]
# CommonMark would read these as emphasis, which is never meant: 2*3*4, 2**8, __init__.py.
_LITERAL = re.compile(r"(?<=[\d)])\*+(?=[\d(])|__\w+__(?=\.\w|\()")


def _literal(state: StateInline, silent: bool) -> bool:
    if found := _LITERAL.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else found[0]
        state.pos = found.end()
    return bool(found)


def _parser() -> MarkdownIt:
    # HTML, images and link definitions stay text, since rich would show little or nothing of them.
    parser = MarkdownIt(options_update={"html": False})
    parser.inline.ruler.before("emphasis", "literal", _literal)
    return parser.enable(["strikethrough", "table"]).disable(["reference", "image"])


_FULL, _BLOCKS = _parser(), _parser().disable("inline")


class _Code(CodeBlock):
    """With no frame, so that it can be copied and a cut does not show."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).removesuffix("\n")
        yield Syntax(code, self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(TableElement):
    """Wraps a word that is wider than its column, where rich would drop its end."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements = Markdown.elements | {"fence": _Code, "code_block": _Code, "table_open": _Table}

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False, justify="default")
        self.parsed = _FULL.parse(source)
        _make_safe(self.parsed)


def _make_safe(tokens: list[Token]) -> None:
    """Parsing decodes `&#x202e;` and `<http://a/%1b>`, so the text is filtered once more."""
    for token in tokens:
        token.content = printable(token.content)
        if token.type == "softbreak":  # In a chat, a new line is meant as one.
            token.type = "hardbreak"
        _make_safe(token.children or [])


class MarkdownStream:
    """One text. `add` and `finish` give the lines that are final, and `unfinished` the rest."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._open = ""
        self._gap = False

    def add(self, text: str) -> Iterator[Lines]:
        text = printable(text)
        for start in range(0, len(text), OPEN_CHARS):
            piece = text[start : start + OPEN_CHARS]
            self._open = _break_long_line(self._open + piece)
            if "\n" in piece or len(self._open) > OPEN_CHARS:
                yield from self._finished_blocks()

    def finish(self) -> Lines:
        lines, self._open, self._gap = self.unfinished(), "", False
        return lines

    def unfinished(self) -> Lines:
        return self._render(self._open)

    def _finished_blocks(self) -> Iterator[Lines]:
        # The last line may be incomplete, and could still turn out to continue the block above.
        *whole, partial = self._open.split("\n")
        tokens = _BLOCKS.parse("\n".join([*whole, ""]))
        starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
        head: list[str] = []
        if len(starts) > 1:
            cut = starts[-1]
        elif len(self._open) > OPEN_CHARS:
            cut, head = _cut(tokens, whole)
        else:
            return
        if cut > len(head):
            lines = self._render("\n".join(whole[:cut]) + "\n")
            self._open = "\n".join([*head, *whole[cut:], partial])
            self._gap = len(starts) > 1
            yield lines

    def _render(self, source: str) -> Lines:
        lines = self._console.render_lines(_Markdown(source), pad=False)
        # Rich starts a list or a quote with a blank line. In code, a blank line is content.
        if not source.lstrip().startswith(("```", "~~~")):
            while lines and not any(segment.text.strip() for segment in lines[0]):
                del lines[0]
        return [[], *lines] if lines and self._gap else lines


def _break_long_line(text: str) -> str:
    start = text.rfind("\n") + 1
    if len(text) - start <= OPEN_CHARS:
        return text
    at = text.rfind(" ", start + OPEN_CHARS // 2) + 1 or len(text)
    return f"{text[:at]}\n{text[at:]}"


def _cut(tokens: list[Token], lines: list[str]) -> tuple[int, list[str]]:
    """The line at which to cut one long block, and the lines that open it again after the cut."""
    spans = [(token, token.map[0], token.map[1]) for token in tokens if token.map]
    last = len(lines) - 1
    for token, start, _ in reversed(spans):
        if token.type == "list_item_open" and token.level == 1 and start > spans[0][1]:
            return start, []
    for token, start, end in spans:
        if (size := {"fence": 1, "table_open": 2}.get(token.type)) and start < last < end:
            return last, lines[start : start + size]
    return last, []
