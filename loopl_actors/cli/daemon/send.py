"""`loopl send`."""

import os
import shlex
import sys
from pathlib import Path

from msgspec.structs import replace

from loopl_actors import events
from loopl_actors.agent import Agent
from loopl_actors.cli import formatting
from loopl_actors.cli.daemon.connection import with_daemon
from loopl_actors.cli.inputs import parse_json, read_prompt
from loopl_actors.cli.screen import Screen
from loopl_actors.cli.terminal import (
    FAILED,
    HALTED,
    TryAgainError,
    as_usage_errors,
    print_error,
    write,
)
from loopl_actors.cli.views import AnswerView, JsonView
from loopl_actors.mailbox import Mailbox
from loopl_actors.protocol.commands import IfBusy, Prompt
from loopl_actors.protocol.content import new_id
from loopl_actors.protocol.errors import LooplError, NoDaemonError
from loopl_actors.protocol.result import AgentResult
from loopl_actors.storage import locate


def make_prompt(
    text: str | None,
    files: list[Path],
    conversation: str,
    context: str | None,
    run_id: str | None,
    if_busy: IfBusy,
) -> Prompt:
    text, images = read_prompt(text, files)
    with as_usage_errors():
        return Prompt(
            text,
            conversation,
            run_id=new_id() if run_id is None else run_id,
            if_busy=if_busy,
            images=images or None,
            context=parse_json(context, "--context"),
        )


class Sender:
    """Sends one prompt, and again if its daemon is lost. One that `follows` starts no run."""

    def __init__(self, store: str, prompt: Prompt, follows: bool, wait: bool, json: bool) -> None:
        self._prompt, self._follows, self._wait, self._json = prompt, follows, wait, json
        self._store = store
        self._stop = _command("stop", store, prompt.conversation, "--run-id", prompt.run_id)
        self._screen, self._sent = Screen(sys.stderr), False
        self._view = (
            JsonView(self._screen, sys.stdout)
            if json
            else _DaemonView(self._screen, store, self._stop)
        )

    def send(self, retry: float) -> int:
        """Returns the exit status."""
        try:
            result = with_daemon(self._store, retry, self._follow)
            if result and not result.final:
                raise TryAgainError(result.summary)
        except KeyboardInterrupt:
            if self._sent:
                self._screen.say(f"The run goes on. To stop it: {self._stop}", "yellow", exact=True)
            raise
        except TryAgainError as error:
            again = f" (--run-id {shlex.quote(self._prompt.run_id)})" if self._sent else ""
            raise TryAgainError(f"{error}{again}") from None
        if result is None or result.outcome == "answered":
            return 0
        print_error(result.summary)
        return HALTED if result.outcome == "halted" else FAILED

    def _follow(self, agent: Agent) -> AgentResult | None:
        """Show the run, and return its result if it is waited for or comes at once."""
        name, run_id = self._prompt.conversation, self._prompt.run_id
        if self._follows and not agent.runs(name, run_id):
            raise LooplError(f"{name!r} has no run {run_id!r}; check both, or give a prompt")
        agent.supervisor.tell(replace(self._prompt, reply_to=(mailbox := Mailbox())))
        self._sent = True
        with self._screen:
            while True:
                event = mailbox.get()
                result = event.result if isinstance(event, events.Terminal) else None
                if result and result.reason in ("no_daemon", "shutdown"):
                    raise NoDaemonError(result.summary)
                if self._wait or self._json:
                    self._view.show(event)
                elif result is None or result.outcome == "answered":
                    write(sys.stdout, f"{run_id}\n")
                if result or not self._wait:
                    return result
                if isinstance(event, events.Accepted) and agent.runs(name, run_id, state="queued"):
                    self._screen.say("Queued behind another run, which loopl status shows.")


class _DaemonView(AnswerView):
    """Shows each reply whole, as no deltas come. It asks nothing, since anyone may answer."""

    def __init__(self, screen: Screen, store: str, stop: str) -> None:
        super().__init__(screen, sys.stdout)
        self._store, self.how_to_stop = store, f"run {stop}"

    def show(self, event: events.Event) -> None:
        super().show(event)
        match event:
            case events.MessageAdded(message) if message.tool_uses and message.text.strip():
                self.say(event, message.text.strip())
            case events.ApprovalNeeded(approval_id, use):
                self.say(event, f"Approval needed: {formatting.call(use)}", "yellow", exact=True)
                approve = _command("approve", self._store, approval_id)
                self.say(event, f"  {approve}", "bold", exact=True)
                self.spin("Waiting for approval")
            case events.ResultNeeded(use):
                deliver = _command("deliver", self._store, use.id, "RESULT")
                self.say(event, f"{use.name} waits for: {deliver}", exact=True)


def _command(name: str, store: str, *words: str) -> str:
    """A command to paste. It names the store, without a password, unless `LOOPL_STORE` does."""
    option = [] if store == os.environ.get("LOOPL_STORE") else ["--store", str(locate(store))]
    return shlex.join(["loopl", name, *option, *words])
