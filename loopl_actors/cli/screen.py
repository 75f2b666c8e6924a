"""Prints lines of text, with a spinner below them while work is going on."""

import sys
from contextlib import AbstractContextManager
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from loopl_actors.protocol.content import printable
from loopl_actors.protocol.events import ModelLoading
from loopl_actors.protocol.stream import Loading

STAGES = {"download": "Downloading", "import": "Importing", "load": "Loading"}


class Screen(AbstractContextManager["Screen"]):
    """On a stream that is not a terminal there is no spinner and no colour."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.console = Console(
            file=stream, force_terminal=stream.isatty(), markup=False, emoji=False, highlight=False
        )
        self._spinner = Spinner("dots", style="cyan")
        self._live: Live | None = None
        self._reported: dict[str, int] = {}

    def __exit__(self, *raised: object) -> None:
        self.stop_spinner()

    def say(self, text: str, style: str = "dim", exact: bool = False) -> None:
        """Print a line. A terminal wraps it between words, unless `exact` is set."""
        unwrapped = exact or not self.console.is_terminal
        self.console.print(Text(printable(text), style), soft_wrap=unwrapped)

    def spin(self, label: str, above: RenderableType | None = None, now: bool = False) -> None:
        """Spin beside a label. Unless it is wanted `now`, a change shows at the next frame."""
        if not self.console.is_interactive:
            return
        self._spinner.update(text=Text(printable(label), "dim"))
        shown = self._spinner if above is None else Group(above, self._spinner)
        if self._live:
            self._live.update(shown, refresh=now)
            return
        self._live = Live(
            shown,
            console=self.console,
            transient=True,
            refresh_per_second=10,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )
        self._live.start()

    def stop_spinner(self) -> None:
        """Take the spinner away, so that something else can write to the terminal."""
        if self._live:
            self._live.stop()
            self._live = None

    def loading(self, progress: Loading | ModelLoading) -> None:
        """Print a line for each stage or, with no spinner, for each tenth of a slow stage."""
        if progress.stage == "download" and progress.fraction is None:
            self.spin(f"Looking for {progress.name}")
            return
        if progress.stage == "read":
            self._reading(progress.fraction or 0)
            return
        stage = STAGES[progress.stage]
        line, fraction = f"{stage} {progress.name}", progress.fraction or 0
        if progress.device:
            line += f" on {progress.device}"
        by_lines = not self.console.is_interactive and progress.stage != "load"
        tenth = int(fraction * 10) if by_lines else 0
        if self._reported.get(line) != tenth:
            self._reported[line] = tenth
            self.say(f"{line}: {fraction:.0%}" if tenth else line)
        if progress.warning:
            self.say(progress.warning, "yellow")
        self.spin(f"{stage} {fraction:.0%}" if fraction else stage)

    def _reading(self, fraction: float) -> None:
        label = f"Reading the prompt: {fraction:.0%}"
        self.spin(label if fraction < 1 else "Thinking")
        # A prompt that is all read by its first report gets no line.
        tenth = int(fraction * 10)
        if not self.console.is_interactive and self._reported.get("read", 10) != tenth:
            self._reported["read"] = tenth
            self.say(label)
