"""Shows a run to its end, asks the user about its approvals, and stops it on Ctrl-C."""

import asyncio
import contextlib
import functools
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from loopl_actors import events
from loopl_actors.agent import Agent
from loopl_actors.cli.terminal import PIPE_CLOSED, can_ask
from loopl_actors.cli.views import JsonView, View
from loopl_actors.mailbox import Mailbox
from loopl_actors.protocol.answers import Refused
from loopl_actors.protocol.commands import Resume
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.result import AgentResult

NO_TERMINAL = "It needs approval, and there is no terminal to ask at."


class Follower:
    def __init__(self, agent: Agent, conversation: str, view: View | JsonView) -> None:
        self._agent, self._conversation, self._view = agent, conversation, view
        self._question: asyncio.Task[tuple[bool, str] | None] | None = None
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

        self._question = asyncio.create_task(ask(screen, approval))
        try:
            decision = await asyncio.wait_for(self._question, approval.deadline - time.time())
        except (TimeoutError, asyncio.CancelledError):
            return
        if decision is None:
            self.stop()
        elif self._agent.decide(approval.approval_id, *decision) != "applied":
            screen.say("That call had stopped waiting, so it was not run.", "yellow")
