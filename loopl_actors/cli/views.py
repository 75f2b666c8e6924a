"""The ways to show a run's events: as text for a person, or as JSON."""

import math
import time
from abc import ABC, abstractmethod
from typing import IO

from loopl_actors import events
from loopl_actors.cli import formatting
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import one_line, write
from loopl_actors.cli.tree import CallTree
from loopl_actors.protocol.content import ToolUse

# Where there is no spinner, a call's progress gets a line this often at most.
PROGRESS_LINE_S = 1


class View(ABC):
    """Shows calls, results and notices. A subclass decides what becomes of the model's text."""

    # How the user stops a run that repeats itself. With none, the loop detector halts it.
    how_to_stop = ""

    def __init__(self, screen: Screen) -> None:
        self.screen, self._tree = screen, CallTree()
        self._running: dict[tuple[str, str], ToolUse] = {}
        self._reported: dict[str, tuple[str, float]] = {}
        self._fallback: events.ModelFallback | None = None

    @abstractmethod
    def add_text(self, delta: str) -> None: ...

    @abstractmethod
    def end_text(self, event: events.Event) -> None:
        """Called with each event that is not a piece of a reply, before it is shown."""

    def spin(self, label: str) -> None:
        self.screen.spin(formatting.brief(label))

    def say(self, event: events.Event, line: str, style: str = "dim", exact: bool = False) -> None:
        """Print a line on the branch of the agent that the event is from."""
        headings, indent = self._tree.place(event)
        for heading in headings:
            self.screen.say(heading)
        self.screen.say(indent + line, style, exact)

    def show(self, event: events.Event) -> None:
        if not isinstance(event, events.Delta):
            self.end_text(event)
        match event:
            case events.Text(delta):
                self.add_text(delta)
            case events.CycleStarted() | events.Reasoning():
                self.spin("Thinking")
            case events.ToolUseStream(name=name):
                self.spin(f"Writing a call of {name}")
            case events.ModelLoading():
                self.screen.loading(event)
            case events.ToolStarted() | events.ToolFinished():
                self._show_tool(event)
            case events.ResultNeeded(use):
                self.spin(f"Waiting for the result of {use.name}")
            case events.ToolProgress():
                self._show_progress(event)
            case events.LoopWarning(tools, repeats) if self.how_to_stop:
                what = f"The model has made the same call of {', '.join(tools)} {repeats} times"
                advice = f"If it is stuck, {self.how_to_stop}, and tell it what to do instead."
                self.say(event, one_line(f"{what} in a row. {advice}"), "yellow")
            case events.ModelFallback(name, cause) if event != self._fallback:
                self._fallback = event  # It comes again before each reply of an outage.
                self.say(event, one_line(f"Asking {name} in place of {cause}"), "yellow")
            case _ if notice := _notice(event):
                self.say(event, one_line(notice), "yellow")

    def _show_tool(self, event: events.ToolStarted | events.ToolFinished) -> None:
        use = event.tool_use
        if self._running.pop((event.run_id, use.id), None) is None:
            self.say(event, f"→ {formatting.brief(formatting.call(use))}", "cyan")
        if isinstance(event, events.ToolStarted):
            self._running[event.run_id, use.id] = use
        else:
            self._reported.pop(use.id, None)
            result = event.result
            text = formatting.brief(f"{use.name}: {formatting.content(result)}")
            line = f"{formatting.mark(result)} {text}"
            self.say(event, line, "dim" if result.status == "success" else "red")
        names = ", ".join(dict.fromkeys(each.name for each in self._running.values()))
        self.spin(f"Running {names}" if names else "Thinking")

    def _show_progress(self, event: events.ToolProgress) -> None:
        use, percent = event.tool_use, "" if event.fraction is None else f" {event.fraction:.0%}"
        line, now = f"{use.name}{percent}: {event.message}".removesuffix(": "), time.monotonic()
        last, since = self._reported.get(use.id, ("", -math.inf))
        if self.screen.console.is_interactive:
            self.spin(f"Running {line}")
        elif line != last and now - since >= PROGRESS_LINE_S:
            self._reported[use.id] = line, now
            self.say(event, f"  {formatting.brief(line)}")


def _notice(event: events.Event) -> str | None:
    match event:
        case events.Discarded():
            return "That attempt at a reply was discarded."
        case events.Throttle(delay, cause):
            return f"Trying again in {delay:g} s: {cause}"
        case events.ContextReduced(before, after):
            return f"The context was cut from about {before:,} to {after:,} tokens."
    return None


class AnswerView(View):
    """A terminal gets the text as it comes. A file or a pipe gets the answer alone.

    Text is known to be the answer only when the run ends, and a pipe cannot take it back.
    """

    def __init__(self, screen: Screen, out: IO[str]) -> None:
        super().__init__(screen)
        self._out, self._streams = out, out.isatty()
        self._pieces: list[str] = []
        self._reply = ""

    def add_text(self, delta: str) -> None:
        self._pieces.append(delta)
        if self._streams:
            self.screen.stop_spinner()
            write(self._out, delta)
        else:
            self.spin("Writing")

    def spin(self, label: str) -> None:
        if not (self._streams and self._pieces):  # A spinner would erase the unfinished line.
            super().spin(label)

    def end_text(self, event: events.Event) -> None:
        if self._pieces:
            self._reply, self._pieces = "".join(self._pieces), []
            if self._streams and not self._reply.endswith("\n"):
                write(self._out, "\n")
        match event:
            case events.Terminal(result) if result.outcome == "answered":
                self.screen.stop_spinner()
                if not (self._streams and result.text == self._reply):
                    write(self._out, result.text.removesuffix("\n") + "\n")
            case events.MessageAdded(message) if message.tool_uses:
                self._drop_reply()
            case events.Discarded() | events.Terminal():
                self._drop_reply()

    def _drop_reply(self) -> None:
        if self._reply.strip() and not self._streams:
            self.screen.say(self._reply.strip())
        self._reply = ""


class JsonView:
    def __init__(self, screen: Screen, out: IO[str]) -> None:
        self.screen, self._out = screen, out

    def show(self, event: events.Event) -> None:
        write(self._out, events.encode(event).decode() + "\n")
