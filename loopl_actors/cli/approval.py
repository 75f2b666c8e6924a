"""Asking at the terminal whether a call may run, and the model's own questions."""

import sys
import termios

from prompt_toolkit import PromptSession
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from loopl_actors.cli import formatting
from loopl_actors.cli.screen import Screen
from loopl_actors.protocol.events import ApprovalNeeded, ResultNeeded

_keys = KeyBindings()


@_keys.add("escape", eager=True)
def _stop(event: KeyPressEvent) -> None:
    event.app.exit(exception=KeyboardInterrupt)


async def ask(screen: Screen, approval: ApprovalNeeded) -> tuple[bool, str] | None:
    """Whether to allow the call, and why not. `None` is Esc or Ctrl-C, to stop the whole run."""
    screen.stop_spinner()
    asker = f" for the sub-agent {approval.sub_agent}" if approval.sub_agent else ""
    screen.say(f"Approval needed{asker}:", "bold yellow")
    screen.say(f"  {formatting.call(approval.tool_use)}", "bold", exact=True)
    try:
        typed = await question(screen, "Allow? [y/N, or a reason] ")
    except EOFError:
        return False, ""
    except KeyboardInterrupt:
        return None
    word = typed.lower()
    return word in ("y", "yes"), "" if word in ("y", "yes", "n", "no") else typed


async def ask_for_model(screen: Screen, needed: ResultNeeded) -> tuple[str, bool] | None:
    """The answer to an `ask_user` call, and whether there was none. `None` is as for `ask`."""
    screen.stop_spinner()
    arguments = needed.tool_use.input
    assert isinstance(arguments, dict)
    asker = f"The sub-agent {needed.sub_agent} asks:" if needed.sub_agent else "Question:"
    screen.say(asker, "bold yellow")
    for line in str(arguments["question"]).splitlines():
        screen.say(f"  {line}", "bold", exact=True)
    try:
        typed = await question(screen, "Answer: ")
    except EOFError:
        typed = ""
    except KeyboardInterrupt:
        return None
    return (typed, False) if typed else ("The user chose not to answer.", True)


async def question(screen: Screen, words: str) -> str:
    """Raises `KeyboardInterrupt` for Esc or Ctrl-C, and `EOFError` for Ctrl-D."""
    # What was typed before the question could be read is no answer to it.
    keyboard = create_input()
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    clear_typeahead(keyboard)
    session = PromptSession[str](
        input=keyboard, output=create_output(screen.stream), key_bindings=_keys
    )
    return (await session.prompt_async(words, handle_sigint=False)).strip()
