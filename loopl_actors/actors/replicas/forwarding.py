"""Sends commands to their conversation's owner, and follows their runs from owner to owner."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from loopl_actors.actors.conversation.resuming import wake
from loopl_actors.actors.messages import Leave, StartOrAttach
from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.repeats import receipt_of
from loopl_actors.actors.replicas.messages import Forwarded
from loopl_actors.protocol import answers, events
from loopl_actors.protocol.commands import Recipient
from loopl_actors.protocol.errors import ConflictError
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.subscribers import deliver


class Forwarding:
    """One command that has been sent. It stands in for that command's recipient.

    `reply` is the owner's first, which says that the command is in the store or was refused.
    Without one, the command may be stored all the same, unless it `is_sent_back`.
    """

    def __init__(self, conversation: str, command: Any, forwarder: "Forwarder") -> None:
        self.conversation, self.command, self._forwarder = conversation, command, forwarder
        self.listener: Recipient | None = getattr(command, "listener", None)
        self.receipt = receipt_of(command)
        self.reply: Any = None
        self.is_settled = self.is_over = self.is_sent_back = False
        # Whether the run's last event says that it waits for a command.
        self.waits = False

    def tell(self, message: Any) -> None:
        if self.is_over:
            return
        if _is_sent_back(message):
            self.is_sent_back = True
            self._forwarder.lose(self)
            return
        self.waits = isinstance(message, events.ApprovalNeeded | events.ResultNeeded)
        if not (isinstance(message, events.Accepted) and self.command.accepted):
            deliver(self.listener, message)
        if not self.is_settled:
            self.reply = message
            self._forwarder.settle(self)
        if isinstance(message, events.Terminal) or not isinstance(message, events.Event):
            self._forwarder.end(self)


class Forwarder:
    """A conversation's line waits until its forwarded command `is_settled`, which keeps the order.

    If it then has no `reply`, the line sends it again. A run that was accepted is followed here,
    and goes back to the line by `route` if its owner is lost.
    """

    def __init__(self, remoting: Remoting, children: ChildSupervisor) -> None:
        self._remoting, self._children = remoting, children
        self.route: Callable[[str, StartOrAttach], None] = lambda name, command: None
        self._open: dict[str, dict[Forwarding, None]] = {}
        self.unsettled = 0
        self._closed = False

    def send(self, owner: str, conversation: str, command: Any) -> Forwarding:
        """After `close`, nobody would end its run, so it stays in a line that is about to close."""
        forwarding = Forwarding(conversation, command, self)
        if self._closed:
            return forwarding
        self._open.setdefault(conversation, {})[forwarding] = None
        self.unsettled += 1
        if isinstance(command, StartOrAttach):
            command = dataclasses.replace(command, listener=forwarding, accepted=False)
        else:
            command = replace(command, reply_to=forwarding)
        self._remoting.send(owner, Forwarded(conversation, command), partial(self.lose, forwarding))
        return forwarding

    def settle(self, forwarding: Forwarding) -> None:
        """Let its line go on."""
        forwarding.is_settled = True
        self.unsettled -= 1
        self._children.new_job(None, lambda _: None, forwarding.conversation).finish(None)

    def end(self, forwarding: Forwarding) -> None:
        forwarding.is_over = True
        del (others := self._open[forwarding.conversation])[forwarding]
        if not others:
            del self._open[forwarding.conversation]

    def lose(self, forwarding: Forwarding) -> None:
        """Its owner has died, or has given up the conversation."""
        if forwarding.is_over:
            return
        self.end(forwarding)
        if not forwarding.is_settled:
            self.settle(forwarding)
        elif forwarding.listener is not None:
            name, prompt = forwarding.conversation, forwarding.command
            again = wake(events.RunRef(name, prompt.spec.run_id), forwarding.listener, prompt.scope)
            again.output, again.accepted = prompt.output, True
            self.route(name, again)

    def leave(self, command: Leave) -> None:
        for forwarding in list(self._open.get(command.conversation, ())):
            if forwarding.listener is command.listener and not forwarding.is_over:
                left = self._remoting.leave(replace(command, listener=forwarding))
                if left and not command.passes_on:
                    self.end(forwarding)

    @property
    def can_progress(self) -> bool:
        """Whether a listener here follows a run that may end without a command."""
        followed = (each for others in self._open.values() for each in others)
        return any(each.listener is not None and not each.waits for each in followed)

    def close(self, ending: AgentResult) -> None:
        """End each accepted run for its listener. The others are still in their lines."""
        for forwarding in [each for others in self._open.values() for each in others]:
            self.end(forwarding)
            if forwarding.is_settled:
                run = events.RunRef(forwarding.conversation, forwarding.command.spec.run_id)
                deliver(forwarding.listener, events.terminal(ending, run))
        self.unsettled, self._closed = 0, True


def _is_sent_back(reply: object) -> bool:
    """Whether a reply only says that the conversation is no longer its sender's."""
    match reply:
        case answers.Refused(_, error):
            return isinstance(error, ConflictError)
        case events.ForceStop():
            return isinstance(reply.error.__cause__, ConflictError)
        case events.Finished(result):
            return result.reason == "shutdown"
    return False
