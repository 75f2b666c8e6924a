"""A client's subscriptions, which every daemon must have, since each tells only of its own runs."""

import itertools
from collections.abc import Callable
from functools import partial

from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.protocol import events
from loopl_actors.protocol.answers import Done, Refused
from loopl_actors.protocol.commands import Recipient, Subscribe, Unsubscribe
from loopl_actors.protocol.errors import NoDaemonError
from loopl_actors.runtime.subscribers import deliver
from loopl_actors.storage.channel import Address


class _Subscriber:
    """What one recipient has asked for, by conversation, and the daemons that know of it."""

    def __init__(self, recipient: Recipient) -> None:
        self.recipient = recipient
        self.wishes: dict[str | None, Subscribe] = {}
        self.daemons: set[Address] = set()
        # A daemon for each wish that it has yet to acknowledge, and those who wait for that.
        self.unacknowledged: list[Address] = []
        self.waiters: list[tuple[Recipient, Subscribe]] = []

    def answer_waiters(self, error: NoDaemonError | None = None) -> None:
        waiters, self.waiters = self.waiters, []
        for waiter, command in waiters:
            deliver(waiter, Refused(command, error) if error else Done(command))


class Subscriptions:
    """A subscriber gets `EventsMissed` whenever a daemon is lost or another is found."""

    def __init__(self, remoting: Remoting, find_daemons: Callable[[], None]) -> None:
        self._remoting, self._find_daemons = remoting, find_daemons
        self._subscribers: dict[int, _Subscriber] = {}

    def take(self, command: Subscribe | Unsubscribe, waiter: Recipient | None) -> None:
        """A `waiter` is answered once every known daemon has the subscription."""
        recipient = command.reply_to
        if isinstance(command, Unsubscribe):
            self._end(recipient)
            self._remoting.leave(command)
        else:
            subscriber = self._subscribers.setdefault(id(recipient), _Subscriber(recipient))
            subscriber.wishes[command.conversation] = command
            subscriber.waiters += [(waiter, command)] if waiter else []
            for address in self._remoting.daemons:
                self._send(subscriber, address, command)
            self._answer_if_subscribed(subscriber)

    def renew(self, why: str) -> None:
        """Subscribe at the daemons that are new. If there is no daemon, `why` says so."""
        for subscriber in list(self._subscribers.values()):
            if new := set(self._remoting.daemons) - subscriber.daemons:
                for address, wish in itertools.product(new, subscriber.wishes.values()):
                    self._send(subscriber, address, wish)
                deliver(subscriber.recipient, events.EventsMissed(connected=True))
            elif not subscriber.daemons:
                subscriber.answer_waiters(NoDaemonError(why))

    def close(self) -> None:
        for subscriber in self._subscribers.values():
            subscriber.answer_waiters(NoDaemonError("this agent was disconnected"))

    def _send(self, subscriber: _Subscriber, address: Address, wish: Subscribe) -> None:
        subscriber.daemons.add(address)
        subscriber.unacknowledged.append(address)
        self._remoting.send(
            address,
            wish,
            on_lost=partial(self._on_lost, subscriber, address),
            on_done=partial(self._end, subscriber.recipient),
            on_subscribed=partial(self._on_subscribed, subscriber, address),
        )

    def _on_subscribed(self, subscriber: _Subscriber, address: Address) -> None:
        subscriber.unacknowledged.remove(address)
        self._answer_if_subscribed(subscriber)

    def _on_lost(self, subscriber: _Subscriber, address: Address) -> None:
        subscriber.daemons.remove(address)
        subscriber.unacknowledged = [each for each in subscriber.unacknowledged if each != address]
        deliver(subscriber.recipient, events.EventsMissed(connected=bool(self._remoting.daemons)))
        self._answer_if_subscribed(subscriber)

    def _answer_if_subscribed(self, subscriber: _Subscriber) -> None:
        if subscriber.waiters and not subscriber.daemons:
            self._find_daemons()
        elif not subscriber.unacknowledged:
            subscriber.answer_waiters()

    def _end(self, recipient: Recipient) -> None:
        if subscriber := self._subscribers.pop(id(recipient), None):
            subscriber.answer_waiters()
