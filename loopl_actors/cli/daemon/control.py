"""`loopl approve`, `loopl deliver` and `loopl stop`."""

import getpass
import sys
from typing import Any, cast

from loopl_actors.actors.repeats import RepeatableStop, with_receipt
from loopl_actors.agent import Agent
from loopl_actors.cli import formatting
from loopl_actors.cli.daemon.connection import unfinished_runs, with_daemon
from loopl_actors.cli.inputs import parse_json, read_stdin
from loopl_actors.cli.terminal import (
    TooLateError,
    TryAgainError,
    UsageError,
    as_usage_errors,
    write,
)
from loopl_actors.cycle.approvals import repeats
from loopl_actors.mailbox import Mailbox
from loopl_actors.protocol.answers import Decision, Refused, RunInfo
from loopl_actors.protocol.commands import Decide, Deliver, Prompt, Stop
from loopl_actors.protocol.config import Limits
from loopl_actors.protocol.content import ToolUse
from loopl_actors.protocol.errors import LooplError, NoDaemonError, StoreError
from loopl_actors.protocol.events import Terminal


def decide(
    store: str,
    retry: float,
    approval_id: str,
    allow: bool,
    reason: str,
    by: str | None,
    arguments: str | None,
) -> None:
    """The same decision may be made twice, since the answer to the first may have been lost."""
    if reason and allow:
        raise UsageError("a reason is for a denial; add --deny, or leave the reason out")
    by, corrected = _login() if by is None else by, parse_json(arguments, "--arguments")
    with as_usage_errors():
        ours = Decide(approval_id, allow, reason, by=by, arguments=corrected)

    def work(agent: Agent) -> list[Decision]:
        status = agent.decide(approval_id, allow, ours.reason, by=ours.by, arguments=ours.arguments)
        if status == "unknown":
            raise LooplError(f"there is no approval {approval_id!r}; loopl status lists them")
        return agent.decisions(approval_id=approval_id)

    if not (made := with_daemon(store, retry, work)):
        raise TooLateError("that call was stopped or passed its deadline, so it was not run")
    decision = made[-1]
    if not repeats(ours, decision):
        raise TooLateError(f"that call was decided already. {_describe(decision)}")
    write(sys.stdout, f"{_describe(decision)}\n")


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise UsageError("this user has no login name; say who decides with --by") from None


def _describe(decision: Decision) -> str:
    asked = decision.tool_use
    use = asked if decision.arguments is None else ToolUse(asked.name, decision.arguments)
    who = f" by {decision.by}" if decision.by else ""
    verdict = "Allowed" if decision.allow else "Denied"
    return f"{verdict}{who} in {decision.conversation}: {formatting.call(use)}"


def deliver_result(store: str, retry: float, call_id: str, result: str, error: bool) -> None:
    with as_usage_errors():
        Deliver(call_id, "")  # Never sent: making a command checks the id.
    if result == "-":
        # A stray byte in a job's output must not cost it its report.
        result = read_stdin(Limits().max_stored_result_chars, errors="replace")
    command = with_receipt(Deliver(call_id, result, error, mailbox := Mailbox()))

    def work(agent: Agent) -> str:
        agent.supervisor.tell(command)
        return str(_unless_refused(mailbox.get()).status)

    status = with_daemon(store, retry, work)
    if status == "unknown":
        raise LooplError(f"no call {call_id!r} waits for a result; loopl status lists them")
    if status == "expired":
        raise TooLateError("that call has a result already, was stopped or passed its deadline")
    write(sys.stdout, "Delivered.\n")


def stop_runs(store: str, retry: float, conversation: str, run_id: str | None) -> None:
    """Returns once the runs have ended, which their hooks may delay. A retry spares later ones."""
    with as_usage_errors():
        Stop(conversation, run_id)  # Never sent: making a command checks the names.
    found: list[RunInfo] = []

    def work(agent: Agent) -> list[RunInfo]:
        if not found:
            runs = unfinished_runs(agent, conversation)
            found.extend(run for run in runs if run_id in (None, run.run_id))
        stop = RepeatableStop(conversation, run_id).only(tuple(run.run_id for run in found))
        try:
            if found:
                _unless_refused(agent.supervisor.ask(stop))
        except StoreError as error:
            raise TryAgainError(f"the runs may not have stopped: {error}") from error
        return [run for run in found if _was_cancelled(agent, run)]

    if not (stopped := with_daemon(store, retry, work)):
        what = "run" if run_id is None else f"run {run_id!r}"
        raise TooLateError(f"{conversation!r} has no unfinished {what}; loopl status lists them")
    for run in stopped:
        write(sys.stdout, f"Stopped {run.run_id}: {formatting.prompt_of(run)}\n")


def _unless_refused(answer: Any) -> Any:
    if isinstance(answer, Refused):
        raise answer.error
    return answer


def _was_cancelled(agent: Agent, run: RunInfo) -> bool:
    """A prompt with a run's id waits for that run's end."""
    last = agent.supervisor.ask(Prompt(None, run.conversation, run_id=run.run_id))
    result = cast(Terminal, last).result
    if not result.final:
        # While its store fails, a daemon stays up, so waiting for another would never end.
        error = TryAgainError if result.reason == "store_error" else NoDaemonError
        raise error(f"the run {run.run_id!r} may not have stopped: {result.summary}")
    return result.reason == "cancelled"
