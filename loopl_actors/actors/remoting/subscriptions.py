"""A client's subscriptions, which every daemon must have, since each tells only of its own runs."""

import itertools
from functools import partial

from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.protocol import events
from loopl_actors.protocol.commands import Recipient, Subscribe, Unsubscribe
from loopl_actors.runtime.subscribers import deliver
from loopl_actors.storage.channel import Address


class _Subscriber:
    """What one recipient has asked for, by conversation, and the daemons that know of it."""

    def __init__(self, recipient: Recipient) -> None:
        self.recipient = recipient
        self.wishes: dict[str | None, Subscribe] = {}
        self.daemons: set[Address] = set()


class Subscriptions:
    """A subscriber gets `EventsMissed` whenever a daemon is lost or another is found."""

    def __init__(self, remoting: Remoting) -> None:
        self._remoting = remoting
        self._subscribers: dict[int, _Subscriber] = {}

    def take(self, command: Subscribe | Unsubscribe) -> None:
        recipient = command.reply_to
        if isinstance(command, Unsubscribe):
            self._subscribers.pop(id(recipient), None)
            self._remoting.leave(command)
        else:
            subscriber = self._subscribers.setdefault(id(recipient), _Subscriber(recipient))
            subscriber.wishes[command.conversation] = command
            for address in self._remoting.daemons:
                self._send(subscriber, address, command)

    def renew(self) -> None:
        """Subscribe at the daemons that are new."""
        for subscriber in list(self._subscribers.values()):
            if new := set(self._remoting.daemons) - subscriber.daemons:
                for address, wish in itertools.product(new, subscriber.wishes.values()):
                    self._send(subscriber, address, wish)
                deliver(subscriber.recipient, events.EventsMissed(connected=True))

    def _send(self, subscriber: _Subscriber, address: Address, wish: Subscribe) -> None:
        subscriber.daemons.add(address)
        ended = partial(self._subscribers.pop, id(subscriber.recipient), None)
        self._remoting.send(address, wish, partial(self._on_lost, subscriber, address), ended)

    def _on_lost(self, subscriber: _Subscriber, address: Address) -> None:
        subscriber.daemons.remove(address)
        deliver(subscriber.recipient, events.EventsMissed(connected=bool(self._remoting.daemons)))
