"""A run as the chat shows it."""

import functools

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import SegmentLines

from loopl_actors import events
from loopl_actors.cli.markdown import Lines, MarkdownStream
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.views import View
from loopl_actors.protocol.stream import Usage


class ReplyView(View):
    """Text as Markdown. `usage` is that of the latest model call that reported any."""

    how_to_stop = "press Esc"

    def __init__(self, screen: Screen) -> None:
        super().__init__(screen)
        self.usage: Usage | None = None
        self._markdown = MarkdownStream(screen.console)

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.ModelResponded):
            self.usage = event.usage or self.usage
        super().show(event)

    def add_text(self, delta: str) -> None:
        for finished in self._markdown.add(delta):
            self._print(finished)
        self.screen.spin("Esc to stop", _UnfinishedBlock(self._markdown))

    def spin(self, label: str) -> None:
        self.end_text()
        super().spin(label)

    def end_text(self, event: events.Event | None = None) -> None:
        self._print(self._markdown.finish())

    def _print(self, lines: Lines) -> None:
        if lines:
            self.screen.spin("Esc to stop", now=True)  # Clears the unfinished copy of these lines.
            self.screen.console.print(SegmentLines(lines, new_lines=True))


class _UnfinishedBlock:
    """As much of the unfinished block as fits on the screen, rendered only if a frame shows it."""

    def __init__(self, markdown: MarkdownStream) -> None:
        self._lines = functools.cache(markdown.unfinished)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield SegmentLines(self._lines()[-max(console.height - 3, 1) :], new_lines=True)
