"""Every way that a run can end short of an answer: a reason for code, a summary for a person."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from loopl_actors.cycle.inputs import HooksDone
from loopl_actors.protocol.errors import RefusedError, StoreError, describe
from loopl_actors.protocol.events import LoopWarning
from loopl_actors.protocol.result import AgentResult

CANCELLED = AgentResult(
    "halted", "cancelled", "The run was stopped. Send a prompt to go on.", "cancelled"
)
SUPERSEDED = AgentResult(
    "halted",
    "superseded",
    "The run was suspended, and a prompt with if_busy='replace' took its place.",
)
NO_ANSWER = AgentResult(
    "halted",
    "no_answer",
    "The model twice replied with no text and no call. Reword the prompt, or try another model.",
)
OUTPUT_LIMIT = AgentResult(
    "halted",
    "output_limit",
    "The reply reached the output limit, so none of its calls ran. What was written is kept: "
    "continue with no prompt, ask for smaller pieces, or raise the model's limit.",
)
FILTERED = AgentResult(
    "halted", "content_filtered", "The model's provider filtered the reply. Reword the prompt."
)
OVERFLOW = AgentResult(
    "failed",
    "context_overflow",
    "The request does not fit the model's context, and nothing more can be trimmed. "
    "Shorten the prompt, offer fewer tools, or raise context_length.",
)
NOTHING_TO_CONTINUE = AgentResult(
    "failed", "empty", "The conversation has nothing to continue. Give the prompt a text."
)
TAKEN_OVER = AgentResult(
    "failed", "taken_over", "This replica counted as dead, and another goes on with the run."
)
DISCONNECTED = AgentResult(
    "halted",
    "shutdown",
    "This process disconnected before the run's end. Send the prompt again with its run_id.",
)


def no_daemon(why: str) -> AgentResult:
    summary = f"The prompt has no result yet: {why}. Then send it again with its run_id."
    return AgentResult("failed", "no_daemon", summary)


def out_of_budget(limit: str) -> AgentResult:
    return AgentResult(
        "halted",
        "budget",
        f"The run reached its budget ({limit}) before it had an answer. "
        "Its steps are kept: continue with no prompt, or raise the budget.",
    )


def repeated(warning: LoopWarning) -> AgentResult:
    return AgentResult(
        "halted",
        "repeated_action",
        f"The model asked for {', '.join(warning.tools)} with the same arguments "
        f"{warning.repeats} times in a row, so the run was halted as a loop. "
        "It may lack a tool for this task: add one, or say how to go about it.",
    )


def by_hook(why: bool | str) -> AgentResult:
    summary = f"A hook ended the run: {why}" if isinstance(why, str) else "A hook ended the run."
    return AgentResult("halted", "hook", summary)


def suspended(durable: bool) -> AgentResult:
    remedy = "Send Resume after a restart." if durable else "Use a store file to resume such runs."
    return AgentResult("halted", "shutdown", f"The supervisor shut down during the run. {remedy}")


def failed(reason: str, what: str, error: BaseException) -> AgentResult:
    return AgentResult("failed", reason, f"{what}: {describe(error)}")


def outage(reason: str, what: str, error: BaseException) -> AgentResult:
    return replace(failed(reason, what, error), suspended=True)


def broken(error: BaseException) -> AgentResult:
    if isinstance(error, RefusedError):
        return refused("refused", str(error))
    if isinstance(error, StoreError):
        return failed("store_error", "The run could not be recorded", error)
    return failed("internal_error", "The loop itself failed", error)


def hook_failed(event: object, error: BaseException) -> AgentResult:
    return failed("hook_error", f"A hook of {type(event).__name__} failed", error)


def hooks_refusal(done: HooksDone[Any], cancel: bool | str = False) -> AgentResult | None:
    """The ending that follows if one of these hooks raised or set `cancel`."""
    if done.error is not None:
        return hook_failed(done.event, done.error)
    return by_hook(cancel) if cancel else None


def refused(reason: str, why: str) -> AgentResult:
    return AgentResult("failed", reason, f"The prompt was refused: {why}.")


def no_vision(error: BaseException) -> AgentResult:
    return refused("no_vision", f"{error}; leave the images out, or choose a model that can see")


def unknown_model(name: str, known: Iterable[str]) -> AgentResult:
    return refused("unknown_model", f"it names the model {name!r}, but there are {list(known)}")


def model_gone(name: str) -> AgentResult:
    summary = (
        f"The run needs the model {name!r}, which this agent does not have. It is kept: "
        "start an agent that has a model of that name and send Resume, or send Stop."
    )
    return AgentResult("failed", "unknown_model", summary, suspended=True)
