"""`loopl chat`."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys

from loopl_actors.agent import Agent
from loopl_actors.cli import formatting, suspended
from loopl_actors.cli.follow import Follower
from loopl_actors.cli.launch import open_agent
from loopl_actors.cli.models import choose_model
from loopl_actors.cli.options import IfSuspended, Options
from loopl_actors.cli.reply import ReplyView
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import UsageError, can_ask, one_line
from loopl_actors.cli.tree import tool_lines
from loopl_actors.models.local.model import LocalModel
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import Message, printable
from loopl_actors.protocol.errors import LooplError
from loopl_actors.protocol.model import Model
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.stream import Usage
from loopl_actors.tools.tool_set import ToolSet
from loopl_actors.window.sliding import trim_history

TRIM_TURNS = 4
RECAP_MESSAGES = 6
HELP = f"""\
/continue    go on after a stop, a limit or a crash
/trim [N]    keep the first prompt and the last N turns ({TRIM_TURNS})
/clear       start afresh, with no messages for the model to see
/tools       list the tools
/exit        leave, as does Ctrl-D
Esc, Ctrl-C  stop the run
Alt-Enter    start a new line"""

_keys = KeyBindings()


@_keys.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def start_chat(options: Options) -> None:
    if not can_ask(sys.stdout):
        raise UsageError("chat needs a terminal; in a script, use loopl run")
    model = choose_model(options)
    name = options.model
    if isinstance(model, LocalModel):
        # Loaded now, since nothing would show its progress or its failure before the first prompt.
        with Screen(sys.stderr) as screen:
            model.load(screen.loading)
        name = model.name.removesuffix(".gguf")
    with open_agent(options, model, AgentConfig()) as (agent, tools):
        screen = Screen(sys.stdout)
        screen.say(f"{name} · /help lists the commands")
        asyncio.run(Chat(agent, ToolSet(tools), options, model, screen).talk())


class Chat:
    def __init__(
        self, agent: Agent, tools: ToolSet, options: Options, model: Model, screen: Screen
    ) -> None:
        conversation = self._conversation = options.conversation
        self._agent, self._if_suspended = agent, options.suspended
        self._tools, self._model, self._screen = tools, model, screen
        window = agent.messages(conversation)
        asked = [printable(m.text) for m in window if m.is_prompt]
        self._session = PromptSession[str](
            [("bold ansigreen", "> ")], history=InMemoryHistory(asked), key_bindings=_keys
        )
        # An Esc that comes just too late for its run must not turn the next key into Alt-key.
        self._session.app.timeoutlen = self._session.app.ttimeoutlen = 0.05
        if window:
            screen.say(f"Resuming {conversation}, which ends:")
        for message in window[-RECAP_MESSAGES:]:
            for block in formatting.transcript(message):
                screen.say(formatting.brief(block))
        if suspended.show_runs(agent, conversation, screen):
            screen.say("/continue resumes them.", "yellow")

    async def talk(self) -> None:
        while True:
            self._screen.say("")
            try:
                await self._handle(await self._session.prompt_async())
            except KeyboardInterrupt:
                self._screen.say("Ctrl-D or /exit leaves.")
            except LooplError as error:
                self._screen.say(str(error), "red")
            except EOFError:
                return

    async def _handle(self, text: str) -> None:
        if not re.match(r"/\w+(\s|$)", text):
            if text.strip():
                await self._send(text.strip())
            return
        match text.lower().split():
            case ["/continue"]:
                await self._run(None)
            case ["/trim"]:
                self._cut(lambda window: trim_history(window, TRIM_TURNS))
            case ["/trim", turns] if re.fullmatch("[0-9]{1,9}", turns):
                self._cut(lambda window: trim_history(window, int(turns)))
            case ["/clear"]:
                self._cut(lambda window: [])
            case ["/tools"]:
                lines = tool_lines(self._tools.by_name.values())
                self._screen.say("\n".join(lines) or "The model has no tools.")
            case ["/exit" | "/quit"]:
                raise EOFError
            case ["/help"]:
                self._screen.say(HELP)
            case _:
                self._screen.say("Not a command. To send it as text, start with a space.", "yellow")
                self._screen.say(HELP)

    async def _send(self, text: str) -> None:
        if suspended.show_runs(self._agent, self._conversation, self._screen):
            if await suspended.choose(self._screen, self._if_suspended) is IfSuspended.DISCARD:
                self._agent.stop(self._conversation)
            elif not await self._run(None):
                self._screen.say("Your prompt was not sent. The up arrow brings it back.", "yellow")
                return
        await self._run(text)

    async def _run(self, text: str | None) -> bool:
        """With no text, resume or continue. False if it was stopped or is left suspended."""
        view = ReplyView(self._screen)
        follower = Follower(self._agent, self._conversation, view)
        with _stop_keys(self._session.input, follower.stop):
            result = await (follower.resume() if text is None else follower.follow(text))
        if result.reason == "cancelled":
            self._screen.say("Stopped. /continue goes on.", "yellow")
        elif result.outcome == "halted":
            self._screen.say(f"{one_line(result.summary)} /continue goes on.", "yellow")
        elif result.outcome == "failed":
            self._screen.say(one_line(result.summary), "red")
        if view.usage:
            self._screen.say(_usage_line(result, view.usage, self._model.context_length))
        return result.final and not follower.stopped

    def _cut(self, keep: Callable[[list[Message]], Sequence[Message]]) -> None:
        window = self._agent.messages(self._conversation)
        kept = keep(window)
        if len(kept) < len(window):
            self._agent.replace_messages(self._conversation, kept)
        self._screen.say(f"The model now sees {len(kept)} of {len(window)} messages.")


def _usage_line(result: AgentResult, usage: Usage, context_length: int) -> str:
    used, speed = usage.input_tokens + usage.output_tokens, result.metrics.tokens_per_second
    context = f"context {used:,}/{context_length:,} ({used / context_length:.0%})"
    return f"{speed:.1f} tokens/s · {context}" if speed else context


@contextlib.contextmanager
def _stop_keys(keyboard: Input, stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on Esc or Ctrl-C. Other keys are kept for the next prompt."""
    typed = get_typeahead(keyboard)

    def read() -> None:
        # An arrow key starts with ESC too, but arrives whole: flushing leaves only a real Esc.
        for press in keyboard.read_keys() + keyboard.flush_keys():
            if press.key in (Keys.Escape, Keys.ControlC):
                typed.clear()
                stop()
            else:
                typed.append(press)
        if keyboard.closed:
            stop()

    with keyboard.raw_mode(), keyboard.attach(read):
        yield
    store_typeahead(keyboard, typed)
