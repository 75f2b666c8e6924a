"""Shows a run to its end, puts its approvals and questions to the user, and stops it on Ctrl-C."""

import asyncio
import contextlib
import functools
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from loopl_actors import events
from loopl_actors.agent import Agent
from loopl_actors.cli.terminal import PIPE_CLOSED, can_ask
from loopl_actors.cli.views import JsonView, View
from loopl_actors.mailbox import Mailbox
from loopl_actors.protocol.answers import Refused
from loopl_actors.protocol.commands import Resume
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.result import AgentResult
from loopl_actors.tools.ask_user import ask_user

NO_TERMINAL = "It needs approval, and there is no terminal to ask at."
NO_USER = "Nobody is there to answer. Go on without asking, or say what you need to know."

T = TypeVar("T")


class Follower:
    def __init__(self, agent: Agent, conversation: str, view: View | JsonView) -> None:
        self._agent, self._conversation, self._view = agent, conversation, view
        self._question: asyncio.Task[Any] | None = None
        self.stopped = False

    async def follow(self, text: str | None, images: Sequence[Image] = ()) -> AgentResult:
        """Show a run and return its result, failed or not. SIGINT stops it."""
        stream = self._agent.stream_async(
            text, conversation=self._conversation, images=images or None
        )
        async with contextlib.aclosing(stream):
            return await self._show(functools.partial(anext, stream), runs=1)

    async def resume(self) -> AgentResult:
        """As `follow`, for the conversation's suspended runs. Returns the last one's result."""
        self._agent.supervisor.tell(Resume(self._conversation, mailbox := Mailbox()))
        if isinstance(answer := await mailbox.get_async(), Refused):
            raise answer.error
        if not answer.runs:
            return await self.follow(None)
        return await self._show(mailbox.get_async, len(answer.runs))

    async def _show(self, take: Callable[[], Awaitable[events.Event]], runs: int) -> AgentResult:
        with self._view.screen, self._interruptible():
            while True:
                event = await take()
                try:
                    self._view.show(event)
                except SystemExit as leaving:
                    if leaving.code == PIPE_CLOSED:
                        self.stop()
                    raise
                if isinstance(event, events.Terminal) and not (runs := runs - 1):
                    return event.result
                if isinstance(event, events.ApprovalNeeded) and not self.stopped:
                    await self._decide(event)
                if (
                    isinstance(event, events.ResultNeeded)
                    and _is_question(event)
                    and not self.stopped
                ):
                    await self._answer(event)
                # Yield to the loop, or a backlog of events would hold up keys and signals.
                await asyncio.sleep(0)

    def stop(self) -> None:
        self.stopped = True
        self._agent.stop(self._conversation)
        if self._question:
            self._question.cancel()

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()

        def interrupt() -> None:
            if self.stopped:  # A second Ctrl-C exits at once. The run's state is in the store.
                self._view.screen.stop_spinner()
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.raise_signal(signal.SIGINT)
            self.stop()

        loop.add_signal_handler(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            loop.remove_signal_handler(signal.SIGINT)

    async def _decide(self, approval: events.ApprovalNeeded) -> None:
        screen = self._view.screen
        if not can_ask(screen.stream):
            self._agent.decide(approval.approval_id, False, NO_TERMINAL)
            return
        from loopl_actors.cli.approval import ask

        decision = await self._until(approval.deadline, ask(screen, approval))
        if decision and self._agent.decide(approval.approval_id, *decision) != "applied":
            screen.say("That call had stopped waiting, so it was not run.", "yellow")

    async def _answer(self, needed: events.ResultNeeded) -> None:
        screen = self._view.screen
        if not can_ask(screen.stream):
            self._agent.deliver(needed.tool_use_id, NO_USER, error=True)
            return
        from loopl_actors.cli.approval import ask_for_model

        answer = await self._until(needed.deadline, ask_for_model(screen, needed))
        if answer and self._agent.deliver(needed.tool_use_id, *answer) != "applied":
            screen.say("That question had stopped waiting for an answer.", "yellow")

    async def _until(self, deadline: float, asking: Coroutine[Any, Any, T | None]) -> T | None:
        """What the user answers in time. If they cancel the question, the run is stopped."""
        self._question = question = asyncio.create_task(asking)
        try:
            answer = await asyncio.wait_for(question, deadline - time.time())
        except (TimeoutError, asyncio.CancelledError):
            return None
        if answer is None:
            self.stop()
        return answer


def _is_question(needed: events.ResultNeeded) -> bool:
    use = needed.tool_use
    return use.name == ask_user.name and isinstance(use.input, dict) and "question" in use.input
