"""Carries out the commands of other processes, and sends their replies back."""

import contextvars
from collections.abc import Callable
from typing import Any

from loopl_actors.actors.messages import Leave
from loopl_actors.actors.remoting import encoding
from loopl_actors.actors.remoting.encoding import Reply, Request
from loopl_actors.actors.remoting.replies import Owed
from loopl_actors.log import log
from loopl_actors.protocol import answers, events
from loopl_actors.protocol.commands import Subscribe, Unsubscribe
from loopl_actors.protocol.errors import RefusedError, describe
from loopl_actors.runtime.subscribers import Waiter
from loopl_actors.storage.channel import Address, Channel


class Relay(Waiter):
    """Stands in for a recipient in another process. It is silent once it has left `relays`."""

    needs = events.Accepted, events.Terminal

    def __init__(
        self, channel: Channel, sender: Address, request: Request, relays: dict[int, "Relay"]
    ) -> None:
        self._channel, self._sender, self._id, self._relays = channel, sender, request.id, relays
        self.follows_events, self.receipt = request.follows_events, request.receipt
        self.owed = Owed(None)

    def tell(self, message: Any) -> None:
        of_deltas = isinstance(message, events.Delta | events.Discarded)
        if of_deltas or self._relays.get(self._id) is not self:
            return
        if last := self.owed.is_last(message):
            del self._relays[self._id]
        try:
            self.send(message, last, _error_of(message))
        except Exception as error:
            log.error("reply_not_sent", message=type(message).__name__, exc_info=error)
            self.send(None, last, RefusedError(f"its reply could not be sent: {describe(error)}"))

    def send(self, message: object, last: bool, error: BaseException | None) -> None:
        packed = None if message is None else encoding.pack(message)
        reply = Reply(self._id, packed, last, encoding.pack_error(error))
        self._channel.send(self._sender, encoding.encode(reply))


class Server:
    """Gives each command to `carry_out`, with a `Relay` as its recipient.

    One that has no answer is acknowledged once it has been given. The commands have the context
    variables of the place where this was made.
    """

    def __init__(self, channel: Channel, carry_out: Callable[[Any], None]) -> None:
        self._channel, self._carry_out = channel, carry_out
        self._scope = contextvars.copy_context()
        self._relays: dict[Address, dict[int, Relay]] = {}

    def take(self, sender: Address, request: Request, orphaned: bool) -> None:
        """Nobody waits for a command that is `orphaned`, so it must not run, however late."""
        if orphaned and request.command.kind != Leave.__name__:
            log.warning("orphaned_command", command=request.command.kind)
            return
        relays = self._relays.get(sender, {})
        relay = relays.get(request.id) or Relay(self._channel, sender, request, relays)
        try:
            recipient = relay if request.has_recipient else None
            local = {"reply_to": recipient, "listener": recipient, "scope": self._scope}
            command = encoding.unpack(request.command, local)
        except RefusedError as error:
            relay.send(None, last=True, error=error)
            return
        if not isinstance(command, Leave | Unsubscribe):
            relay.owed, relays[request.id], self._relays[sender] = Owed(command), relay, relays
        elif not (isinstance(command, Leave) and command.passes_on):
            relays.pop(request.id, None)
        self._carry_out(command)
        if recipient is None:
            relay.tell(None)
        elif isinstance(command, Subscribe):
            relay.send(None, last=False, error=None)

    def drop(self, address: Address | None) -> None:
        """Send no more replies to this address or, with None, to any. Its runs go on."""
        for sender in list(self._relays) if address is None else [address]:
            relays = self._relays.pop(sender, {})
            while relays:
                if isinstance((relay := relays.popitem()[1]).owed.command, Subscribe):
                    self._carry_out(Unsubscribe(relay))


def _error_of(message: object) -> BaseException | None:
    if isinstance(message, events.ForceStop):
        return message.error.__cause__
    return message.error if isinstance(message, answers.Refused) else None
