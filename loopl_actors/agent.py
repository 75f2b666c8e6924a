"""A supervisor behind plain calls, blocking or under asyncio."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from datetime import datetime
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

import pykka
from msgspec.structs import replace

from loopl_actors.actors.messages import CommandInbox, Leave, UseLoop
from loopl_actors.actors.remoting.client import Acknowledge, Client
from loopl_actors.actors.supervisor import Supervisor
from loopl_actors.hooks import register
from loopl_actors.mailbox import Mailbox
from loopl_actors.protocol import answers, commands
from loopl_actors.protocol.commands import Command, Prompt, Recipient
from loopl_actors.protocol.content import Message, StoredMessage
from loopl_actors.protocol.errors import RefusedError
from loopl_actors.protocol.events import ApprovalNeeded, Event, ForceStop, ResultNeeded, Terminal
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import Model
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.actor import join
from loopl_actors.runtime.threads import on_loop_thread
from loopl_actors.tools.decorator import by_name

# No conversation at all, as when a list of old ones is empty.
NOTHING: Any = object()
P = ParamSpec("P")
R = TypeVar("R")


def _signature_of(
    kind: Callable[P, object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """Tell type checkers and editors that a method takes the arguments of a class."""
    return lambda method: method


class Hooks:
    """An agent's `hooks`."""

    def __init__(self, send: Callable[[Command], None]) -> None:
        self._send = send

    def add(self, hook: Any) -> Any:
        """Register a `@hook` for the runs that start from now on, and return it."""
        register({}, [hook])
        self._send(commands.AddHook(hook))
        return hook


class Tools:
    """An agent's `tools`. A change counts from each run's next model call."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def add(self, tool: Callable[..., Any]) -> Tool:
        """Add a tool or a plain function, and return it as a tool. Its name must be free."""
        (made,) = by_name([tool]).values()
        self._ask(commands.AddTool, made)
        return made

    def remove(self, name: str) -> None:
        self._ask(commands.RemoveTool, name)


class Agent:
    """Takes the arguments of `Supervisor.start`. Safe to use from any number of threads and tasks.

    A run that fails or hits the output limit raises an error that carries its `result`. A command
    that is refused raises `RefusedError`, or `StoreError` if the store is the cause.
    """

    _start_supervisor: Callable[..., pykka.ActorRef[Any]] = staticmethod(Supervisor.start)

    @_signature_of(Supervisor)
    def __init__(self, model: Model, **options: Any) -> None:
        self._drive(self._start_supervisor(model, **options), options.get("loop"))

    def _drive(self, ref: pykka.ActorRef[Any], loop: asyncio.AbstractEventLoop | None) -> None:
        self.supervisor: pykka.ActorRef[Supervisor] = ref
        self._inbox, self._loop = cast(CommandInbox, ref.actor_inbox), loop
        self.hooks, self.tools = Hooks(self._send), Tools(self._ask)

    @staticmethod
    def connect(store: str | os.PathLike[str]) -> "Agent":
        """An agent whose commands go to the daemon that runs this store, a path or a URL.

        Raises `NoDaemonError` if there is none. Its `shutdown` leaves the daemon running.
        """
        return _ConnectedAgent(store)

    @_signature_of(Prompt)
    def __call__(self, text: str | None = None, **options: Any) -> AgentResult:
        """Run a prompt to its end. With no text, continue the conversation."""
        (last,) = self._follow(Prompt(text, **options), streaming=False)
        assert isinstance(last, Terminal)
        return last.result

    @_signature_of(Prompt)
    def stream(self, text: str | None = None, **options: Any) -> Generator[Event, None, None]:
        """The events of a run, which starts with the loop. Leaving the loop early cancels it.

        That is, if this call started the run and nobody else follows it.
        """
        return self._follow(Prompt(text, **options), streaming=True)

    def _follow(self, prompt: Prompt, streaming: bool) -> Generator[Event, None, None]:
        self._refuse_on_own_loop()
        with self._running(prompt, streaming) as mailbox:
            while not mailbox.ended:
                yield mailbox.get()

    @_signature_of(Prompt)
    async def invoke_async(self, text: str | None = None, **options: Any) -> AgentResult:
        """Run a prompt to its end. Cancelling the task cancels the run."""
        with self._running(Prompt(text, **options), streaming=False) as mailbox:
            last = await mailbox.get_async()
        assert isinstance(last, Terminal)
        return last.result

    @_signature_of(Prompt)
    def stream_async(self, text: str | None = None, **options: Any) -> AsyncGenerator[Event, None]:
        """As `stream`. Cancelling the task cancels the run too."""
        return self._follow_async(Prompt(text, **options))

    async def _follow_async(self, prompt: Prompt) -> AsyncGenerator[Event, None]:
        with self._running(prompt, streaming=True) as mailbox:
            while not mailbox.ended:
                yield await mailbox.get_async()

    @contextlib.contextmanager
    def _running(self, prompt: Prompt, streaming: bool) -> Iterator[Mailbox]:
        """Send a prompt. If the block is left before the run's end, so is the run."""
        mailbox = Mailbox(streaming, also=prompt.reply_to)
        self._inbox.refuse_deadlock(prompt)
        try:
            self._send(replace(prompt, reply_to=mailbox))
            yield mailbox
        except BaseException as error:
            mailbox.close()
            # A process that is told to exit leaves its runs for its shutdown to suspend.
            if not (mailbox.ended or _is_exiting(error)):
                with contextlib.suppress(RefusedError):
                    passes_on = prompt.reply_to is not None
                    self._send(Leave(prompt.conversation, prompt.run_id, mailbox, passes_on))
            raise
        if isinstance(mailbox.ended, ForceStop):
            raise mailbox.ended.error

    def stop(self, conversation: str = "default", run_id: str | None = None) -> None:
        """Cancel one run or, with no `run_id`, the current run and the queue. Does not wait."""
        self._send(commands.Stop(conversation, run_id))

    def decide(
        self,
        approval_id: str,
        allow: bool,
        reason: str = "",
        *,
        by: str | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> str:
        """Returns `"applied"`, `"expired"` or `"unknown"`. Bad `arguments` are refused."""
        more = {"by": by, "arguments": arguments}
        return str(self._ask(commands.Decide, approval_id, allow, reason, **more).status)

    def decisions(
        self, conversation: str | None = None, approval_id: str | None = None
    ) -> list[answers.Decision]:
        return list(
            self._ask(commands.GetDecisions, conversation, approval_id=approval_id).decisions
        )

    def deliver(self, tool_use_id: str, result: Any, error: bool = False) -> str:
        """Returns `"applied"` once the result is in the store, or `"expired"` or `"unknown"`."""
        return str(self._ask(commands.Deliver, tool_use_id, result, error).status)

    def pending(self, conversation: str | None = None) -> list[ResultNeeded]:
        return list(self._ask(commands.GetPending, conversation).calls)

    def approvals(self) -> list[ApprovalNeeded]:
        return list(self._ask(commands.GetApprovals).approvals)

    def resume(self, conversation: str | None = None, *, wait: bool = True) -> list[AgentResult]:
        """Pick up suspended runs. If it waits, it returns their results, failures included."""
        if not wait:
            self._send(commands.Resume(conversation))
            return []
        self._refuse_on_own_loop()
        mailbox = self._request(commands.Resume, conversation)
        runs = [(run.conversation, run.run_id) for run in _answer(mailbox).runs]
        results: dict[tuple[str, str], AgentResult] = {}
        while len(results) < len(runs):
            if isinstance(event := mailbox.get(), Terminal):
                results[event.conversation, event.run_id] = event.result
        return [results[run] for run in runs]

    async def resume_async(self, conversation: str | None = None) -> list[AgentResult]:
        return await asyncio.to_thread(self.resume, conversation)

    @_signature_of(commands.Schedule)
    def schedule(self, text: str, **options: Any) -> answers.ScheduleInfo:
        """Store a schedule, and return it. Its ticks' events go to subscribers."""
        stored: answers.ScheduleInfo = self._ask(commands.Schedule, text, **options).schedules[0]
        return stored

    def schedules(self, conversation: str | None = None) -> list[answers.ScheduleInfo]:
        return list(self._ask(commands.GetSchedules, conversation).schedules)

    def unschedule(self, schedule_id: str) -> bool:
        """Returns whether there was such a schedule."""
        return bool(self._ask(commands.Unschedule, schedule_id).schedules)

    def messages(self, conversation: str = "default") -> list[Message]:
        """The window: what the model sees."""
        return list(self._ask(commands.GetMessages, conversation).messages)

    def history(self, conversation: str = "default") -> list[StoredMessage]:
        """Every message that the conversation has held, each with its `time`."""
        return list(self._ask(commands.GetMessages, conversation, history=True).messages)

    def state(self, conversation: str = "default") -> dict[str, Any]:
        """A copy of what the conversation's tools keep in `ToolContext.state`."""
        return dict(self._ask(commands.GetState, conversation).state)

    def image(self, image: Image | str) -> Image:
        """An image of a message or an event, or that of an `id`, with its `data`."""
        image_id = image.id if isinstance(image, Image) else image
        return cast(Image, self._ask(commands.GetImage, image_id))

    def replace_messages(self, conversation: str, messages: Sequence[Message]) -> None:
        self._ask(commands.ReplaceMessages, conversation, messages)

    def runs(
        self,
        conversation: str | None = None,
        run_id: str | None = None,
        limit: int | None = None,
        *,
        state: commands.RunState | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
        before: str | None = None,
    ) -> list[answers.RunInfo]:
        """The newest `limit` runs that match, oldest first. `GetRuns` explains the filters."""
        filters = {"state": state, "since": since, "until": until, "before": before}
        found = self._ask(commands.GetRuns, conversation, run_id=run_id, limit=limit, **filters)
        return list(found.runs)

    def conversations(self, idle_for: float = 0) -> list[answers.ConversationInfo]:
        return list(self._ask(commands.ListConversations, idle_for).conversations)

    def forget(self, conversation: str = NOTHING, *more: str) -> None:
        """Erase conversations. That goes through the store's whole file, so name many at once.

        If some have unfinished runs, the others are erased and `BusyError` names those.
        """
        if conversation is not NOTHING:
            self._ask(commands.Forget, conversation, more=more)

    def forget_notes(self, scope: str | int) -> None:
        """Erase all that `memory` keeps for a scope. That too goes through the whole file."""
        self._ask(commands.ForgetNotes, scope)

    def status(self) -> answers.Status:
        status: answers.Status = self._ask(commands.GetStatus)
        return status

    def subscribe(
        self,
        recipient: Recipient,
        conversation: str | None = None,
        *,
        deltas: bool = False,
        states: bool = False,
    ) -> None:
        self._send(commands.Subscribe(recipient, conversation, deltas, states))

    def unsubscribe(self, recipient: Recipient) -> None:
        self._send(commands.Unsubscribe(recipient))

    def wait(self) -> None:
        """Block until the agent has stopped, or a signal handler raises, as on Ctrl-C."""
        # A join that is interrupted takes its thread for ended, and `shutdown` would not wait.
        self.supervisor.actor_stopped.wait()

    def shutdown(self, drain: float = 0) -> None:
        """Wait up to `drain` seconds for the runs, suspend the rest, and release everything."""
        self._inbox.refuse_deadlock(command := commands.Shutdown(drain))
        with contextlib.suppress(RefusedError):
            self._send(command)
        join(self.supervisor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.shutdown()

    async def __aenter__(self) -> Self:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._send(UseLoop(self._loop))
        return self

    async def __aexit__(self, *raised: object) -> None:
        await asyncio.to_thread(self.shutdown)

    def _send(self, command: Command) -> None:
        try:
            self.supervisor.tell(command)
        except pykka.ActorDeadError:
            raise RefusedError("this agent has shut down; start a new one") from None

    def _ask(self, kind: Callable[..., Command], *arguments: Any, **keywords: Any) -> Any:
        return _answer(self._request(kind, *arguments, **keywords))

    def _request(self, kind: Callable[..., Command], *arguments: Any, **keywords: Any) -> Mailbox:
        mailbox = Mailbox(streaming=False)
        command = kind(*arguments, reply_to=mailbox, **keywords)
        self._inbox.refuse_deadlock(command)
        self._send(command)
        return mailbox

    def _refuse_on_own_loop(self) -> None:
        if on_loop_thread(self._loop):
            raise RefusedError(
                "a blocking call would stall the event loop that async tools and hooks run on; "
                "await invoke_async, stream_async or resume_async instead"
            )


class _ConnectedAgent(Agent):
    def __init__(self, store: str | os.PathLike[str]) -> None:
        self._drive(Client.start(store), None)
        try:
            self.status()
        except BaseException:
            self.supervisor.stop()
            raise

    def _send(self, command: Command) -> None:
        """Wait for the daemon to acknowledge a command that has no answer."""
        unanswered = type(command) in (commands.Stop, commands.Subscribe) or (
            isinstance(command, commands.Resume) and command.reply_to is None
        )
        if unanswered and threading.current_thread() is not self._inbox.thread:
            self._ask(Acknowledge, command)
        else:
            super()._send(command)


def _is_exiting(error: BaseException | None) -> bool:
    """Whether `SystemExit` is behind this, as when `asyncio.run` cancels its tasks for it."""
    seen = set()
    while error is not None and not isinstance(error, SystemExit) and id(error) not in seen:
        seen.add(id(error))
        error = error.__context__
    return isinstance(error, SystemExit)


def _answer(mailbox: Mailbox) -> Any:
    answer = mailbox.get()
    if isinstance(answer, answers.Refused):
        raise answer.error
    return answer
