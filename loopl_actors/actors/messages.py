"""The messages of the shell, and the inbox that makes them from a user's commands.

The supervisor takes `protocol.commands` and those below. The StoreActor takes `protocol.queries`.
The others take `ModelMessage`, `ToolMessage` and `HookMessage`, and reply with `cycle.inputs`.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

import pykka
from msgspec.structs import replace

from loopl_actors.cycle import effects, results
from loopl_actors.cycle.inputs import ScheduleChange
from loopl_actors.protocol.answers import Refused
from loopl_actors.protocol.commands import (
    Command,
    Deliver,
    IfBusy,
    Prompt,
    Recipient,
    Resume,
    Schedule,
    Stop,
)
from loopl_actors.protocol.errors import RefusedError, describe
from loopl_actors.protocol.events import Accepted
from loopl_actors.protocol.queries import Query
from loopl_actors.protocol.records import RunSpec, StoredSchedule
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.actor import Inbox
from loopl_actors.runtime.job import Owner, within
from loopl_actors.runtime.subscribers import Waiter, deliver
from loopl_actors.tools.arguments.type_adapter import TypeAdapter
from loopl_actors.tools.results import to_result


@dataclass
class StartOrAttach:
    """Start a run, or follow the one that has this id. With a `refusal`, never start one.

    `scope` has the sender's context variables. `purpose` says whether it stands for a user's
    prompt, for picking up a run that may be stored, or for stopping a sub-agent. It is `accepted`
    if its listener has been told so before.
    """

    conversation: str
    spec: RunSpec
    listener: Recipient | None
    scope: contextvars.Context
    if_busy: IfBusy = "queue"
    output: TypeAdapter | None = None
    refusal: AgentResult | None = None
    purpose: Literal["prompt", "resume", "stop"] = "prompt"
    accepted: bool = False

    def acknowledge(self) -> None:
        """Tell the listener that the run is in the store."""
        if not self.accepted:
            event = Accepted(conversation=self.conversation, run_id=self.spec.run_id)
            deliver(self.listener, event)


class Envelope(NamedTuple):
    """A `Resume`, with its sender's context variables for the runs that it picks up."""

    command: Resume
    scope: contextvars.Context


class UseLoop(Command, frozen=True):
    """Run async tools and hooks on this loop from now on."""

    loop: asyncio.AbstractEventLoop


class AskStore(Command, frozen=True):
    """A built-in tool's question or change. Answer: the store's reply, alone in a list."""

    message: Query[object]
    reply_to: Recipient | None = None


def ask_store(owner: Owner, message: Query[object]) -> object:
    """In a tool's thread, wait for the store's reply. Raises the store's error."""
    future: pykka.Future[Any] = pykka.ThreadingFuture()
    cast(Inbox, owner.supervisor).accept(AskStore(message), future)
    if isinstance(answer := future.get(), Refused):
        raise answer.error
    return answer[0]


class Leave(Stop, frozen=True):
    """The `listener` has gone. That stops its run if it started it and nobody else follows it.

    It is still sent the run's events only if it `passes_on` those to another recipient.
    """

    listener: Recipient | None = None
    passes_on: bool = False


class StopSubAgent(Stop, frozen=True):
    """A parent's `Stop` for its sub-agent. It is void if another replica has taken the family."""


class SuspendChild(Command, frozen=True):
    """A sub-agent's parent has failed. The child stays suspended, to be resumed with it."""

    conversation: str
    cause: BaseException


class Unpark:
    """Load a parked conversation, and start its timers again. It is first in that one's line."""


class ChangeSchedule(Command, frozen=True):
    """Read a schedule, and commit what `plan` makes of it. The answer is that change, or None."""

    schedule_id: str
    plan: Callable[[StoredSchedule | None], ScheduleChange | None]
    reply_to: Recipient


@dataclass(eq=False)
class Lookup:
    """Keeps the place of a command while the store says which conversation it is for.

    Lookups are numbered as they come. `then` is what the supervisor does once this one is `done`.
    """

    number: int
    done: bool = False
    then: list[Callable[[], None]] = field(default_factory=list)


class ForgetInModel(NamedTuple):
    """Have the models erase what they keep of these conversations. The reply is None."""

    conversations: tuple[str, ...]
    store: str | None


class ParseOutput(NamedTuple):
    """Convert an answer to its prompt's output type, which may run the type's validators."""

    job: str
    output: TypeAdapter
    text: str


class CheckArguments(NamedTuple):
    """Check corrected arguments, which may run the tool's validators. The reply is the error."""

    tool: Tool
    arguments: dict[str, Any]


ModelMessage = effects.CallModel | effects.ReduceContext | effects.Prepare | ForgetInModel
ToolMessage = effects.RunTool | effects.FindMatches | effects.ChooseTools


class CommandInbox(Inbox):
    """The supervisor's inbox. It does, in the sender's thread, what cannot be done in another."""

    def accept(self, message: object, future: pykka.Future[Any] | None) -> None:
        if isinstance(message, Command):
            if self.forked:
                raise RefusedError(
                    "this agent was started before fork(), so its threads are in the parent "
                    "process; start it after the fork, as in gunicorn's post_fork hook"
                )
            if future and getattr(message, "reply_to", True) is None:
                self.refuse_deadlock(message)
                message, future = replace(message, reply_to=_Asker(future)), None
            if isinstance(message, Prompt):
                message = _start_or_attach(message)
            elif isinstance(message, Schedule) and message.output is not None:
                message = replace(message, output=TypeAdapter(message.output).schema)
            elif isinstance(message, Deliver):
                message = _with_result(message)
            elif isinstance(message, Resume):
                message = Envelope(message, contextvars.copy_context())
        elif future and type(message).__module__ != "pykka.messages":
            raise TypeError(
                f"{type(message).__name__} is no command; send one such as Prompt(text)"
            )
        super().accept(message, future)

    def refuse_deadlock(self, command: Command) -> None:
        """Raise if the caller is about to wait for something that is waiting for the caller."""
        if threading.current_thread() is self.thread:
            raise RefusedError(
                "a recipient's tell runs in the supervisor's thread, so it cannot wait for the "
                f"supervisor; use supervisor.tell({type(command).__name__}(...)) instead"
            )
        if isinstance(command, Prompt) and any(
            job.owner == (self, command.conversation) and not job.over for job in within.get()
        ):
            raise RefusedError(
                f"a tool or hook of the conversation {command.conversation!r} cannot wait for a "
                "prompt to it, which would wait for that same tool or hook; use another "
                "conversation, or send it with supervisor.tell"
            )


def _with_result(command: Deliver) -> Deliver:
    """Make a `ToolResult` of its value, which may run that one's code. Raises `TypeError`."""
    result = to_result(command.result)
    status = "error" if command.error or result.status == "error" else "success"
    return replace(command, result=replace(result, tool_use_id=command.tool_use_id, status=status))


def _start_or_attach(prompt: Prompt) -> StartOrAttach:
    """Split a prompt into what is stored and what is not. Describing a type may run its code."""
    output = refusal = None
    try:
        output = None if prompt.output is None else TypeAdapter(prompt.output)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        refusal = results.refused("bad_output", f"its output is no JSON type ({describe(error)})")
    schema = output.schema if output else None
    spec = RunSpec(prompt.run_id, prompt.text, schema, **prompt.options())
    scope = contextvars.copy_context()
    return StartOrAttach(
        prompt.conversation, spec, prompt.reply_to, scope, prompt.if_busy, output, refusal
    )


class _Asker(Waiter):
    """Gives an `ask` its command's answer, or its prompt's terminal event."""

    def __init__(self, future: pykka.Future[Any]) -> None:
        self._future: pykka.Future[Any] | None = future

    def tell(self, message: Any) -> None:
        if self._future:
            future, self._future = self._future, None
            future.set(message)
