"""Commands on their way from a sender's thread to a conversation."""

import asyncio
import contextvars
import threading
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import pykka
from msgspec.structs import replace
from pykka._envelope import Envelope

from loopl_actors.cycle import results
from loopl_actors.protocol.commands import Command, IfBusy, Prompt, Recipient, Stop
from loopl_actors.protocol.config import Limits
from loopl_actors.protocol.errors import RefusedError, describe
from loopl_actors.protocol.records import RunSpec
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.actor import Inbox
from loopl_actors.runtime.job import within
from loopl_actors.runtime.subscribers import Waiter
from loopl_actors.tools.arguments.type_adapter import TypeAdapter


class UseLoop(Command, frozen=True):
    """Run async tools and hooks on this loop from now on."""

    loop: asyncio.AbstractEventLoop


class Leave(Stop, frozen=True):
    """The `listener` has gone. That stops its run if it started it and nobody else follows it."""

    listener: Recipient | None = None


class Abandon(Command, frozen=True):
    """A sub-agent's parent has failed. The child stays suspended, to be resumed with it."""

    cause: BaseException


@dataclass
class Sent:
    """A command, with the context variables of its sender and the shape of its output."""

    command: Command
    scope: contextvars.Context
    output: TypeAdapter | BaseException | None

    @classmethod
    def here(cls, command: Command) -> "Sent":
        return cls(command, contextvars.copy_context(), _output(command))


@dataclass
class Admit:
    """Start a run, or follow the one that has this id. With a `refusal`, never start one.

    `purpose` says whether it stands for a prompt, for `Resume`, or for a parent's stop.
    """

    spec: RunSpec
    listener: Recipient | None
    scope: contextvars.Context
    if_busy: IfBusy = "queue"
    shape: TypeAdapter | None = None
    refusal: AgentResult | None = None
    purpose: Literal["prompt", "resume", "stop"] = "prompt"
    # What the store knows of the id, once it has been asked.
    looked_up: bool = field(default=False, init=False)
    result: AgentResult | None = field(default=None, init=False)


def admission(prompt: Prompt, sent: Sent, limits: Limits) -> Admit:
    """A prompt as an order, with the refusal if it can be refused at sight."""
    shape, refusal = sent.output, None
    if isinstance(shape, BaseException):
        refusal = results.refused("bad_output", f"its output is no JSON type ({describe(shape)})")
        shape = None
    schema = shape.schema if shape else None
    task = RunSpec(prompt.run_id, prompt.text, schema, **prompt.options())
    size = len(task.text or "") + len(task.system_prompt or "")
    size += 0 if task.context is None else len(msgspec.json.encode(task.context))
    if size > limits.max_prompt_chars:
        why = (
            f"it has {size} characters, and max_prompt_chars is {limits.max_prompt_chars}; "
            "shorten it or raise that limit"
        )
        refusal = results.refused("too_large", why)
    return Admit(task, prompt.reply_to, sent.scope, prompt.if_busy, shape, refusal)


class _Asker(Waiter):
    """Gives an `ask` its command's answer, or its prompt's terminal event."""

    def __init__(self, future: pykka.Future[Any]) -> None:
        self._future: pykka.Future[Any] | None = future

    def tell(self, message: Any) -> None:
        if self._future:
            future, self._future = self._future, None
            future.set(message)


class CommandInbox(Inbox):
    def put(self, envelope: Envelope[Any], /) -> None:
        command, future = envelope.message, envelope.reply_to
        if isinstance(command, Command):
            if self.forked:
                raise RefusedError(
                    "this agent was started before fork(), so its threads are in the parent "
                    "process; start it after the fork, as in gunicorn's post_fork hook"
                )
            if future and getattr(command, "reply_to", True) is None:
                refuse_deadlock(self, command)
                command, future = replace(command, reply_to=_Asker(future)), None
            envelope = Envelope(Sent.here(command), future)
        elif future and type(command).__module__ != "pykka.messages":
            raise TypeError(
                f"{type(command).__name__} is no command; send one such as Prompt(text)"
            )
        super().put(envelope)


def _output(command: Command) -> TypeAdapter | BaseException | None:
    """Made in the sender's thread, since describing a type may run its code."""
    if not isinstance(command, Prompt) or command.output is None:
        return None
    try:
        return TypeAdapter(command.output)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return error


def refuse_deadlock(supervisor: Any, command: Command) -> None:
    """Raise if the caller is about to wait for something that is waiting for the caller."""
    if threading.current_thread() is supervisor.thread:
        raise RefusedError(
            "a recipient's tell runs in the supervisor's thread, so it cannot wait for the "
            f"supervisor; use supervisor.tell({type(command).__name__}(...)) instead"
        )
    if isinstance(command, Prompt) and any(
        job.owner == (supervisor, command.conversation) and not job.over for job in within.get()
    ):
        raise RefusedError(
            f"a tool or hook of the conversation {command.conversation!r} cannot wait for a prompt "
            "to it, which would wait for that same tool or hook; use another conversation, or "
            "send it with supervisor.tell"
        )
