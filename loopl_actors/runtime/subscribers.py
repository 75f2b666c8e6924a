"""Delivery of events and answers. A recipient that is dead or broken harms no one."""

import logging
from collections.abc import Sequence
from typing import Any

import pykka

from loopl_actors.log import log, logger
from loopl_actors.protocol import events
from loopl_actors.protocol.answers import Refused
from loopl_actors.protocol.commands import Command, Recipient, Subscribe
from loopl_actors.protocol.copies import detached
from loopl_actors.protocol.errors import LooplError, RefusedError, describe


class Waiter:
    """A recipient of ours. Unless it `follows_events`, it is sent only those that it `needs`."""

    follows_events = False
    needs: tuple[type[events.Event], ...] = (events.Terminal,)

    def skips(self, message: object) -> bool:
        wanted = self.follows_events or isinstance(message, self.needs)
        return isinstance(message, events.Event) and not wanted


def deliver(recipient: Recipient | None, message: Any) -> bool:
    """Send a recipient its own copy of a message. False if the recipient is dead."""
    if isinstance(recipient, Waiter) and recipient.skips(message):
        return True
    try:
        if recipient is not None:
            recipient.tell(detached(message))
    except pykka.ActorDeadError:
        return False
    except BaseException as error:
        log.error("recipient_failed", message=type(message).__name__, exc_info=error)
    return True


def answer(command: Command, message: Any) -> None:
    deliver(getattr(command, "reply_to", None), message)


def refuse(command: Command, error: BaseException) -> None:
    """Tell a command's sender that it was not carried out, and why."""
    log.warning("refused", command=type(command).__name__, error=type(error).__name__)
    if not isinstance(error, LooplError):
        cause, error = error, RefusedError(describe(error))
        error.__cause__ = cause
    answer(command, Refused(command, error))


class Subscribers:
    """Those who have sent `Subscribe`, by the conversation that they follow."""

    def __init__(self) -> None:
        self._subscribers: dict[str | None, dict[int, Subscribe]] = {}
        self._followed: dict[int, set[str | None]] = {}

    def subscribe(self, command: Subscribe) -> None:
        self._subscribers.setdefault(command.conversation, {})[id(command.reply_to)] = command
        self._followed.setdefault(id(command.reply_to), set()).add(command.conversation)

    def unsubscribe(self, recipient: Recipient) -> None:
        for conversation in self._followed.pop(id(recipient), ()):
            del self._subscribers[conversation][id(recipient)]
            if not self._subscribers[conversation]:
                del self._subscribers[conversation]

    def hears_of(self, conversation: str) -> bool:
        """Whether a subscriber or the log would be told of this conversation's events."""
        followed = conversation in self._subscribers or None in self._subscribers
        return followed or logger.isEnabledFor(logging.INFO)

    def publish(self, event: events.Event, listeners: Sequence[Recipient] = ()) -> None:
        """Send an event to its run's listeners and to the subscribers, once each.

        A listener that sent the same prompt twice gets a terminal event for each.
        """
        if logger.isEnabledFor(logging.INFO):
            _log(event)
        is_state, told = isinstance(event, events.StateChanged), set()
        for listener in () if is_state else listeners:
            if id(listener) not in told or isinstance(event, events.Terminal):
                told.add(id(listener))
                deliver(listener, event)
        for conversation in (event.conversation, None) if self._subscribers else ():
            for key, wish in list(self._subscribers.get(conversation, {}).items()):
                unwanted = isinstance(event, events.Delta) and not wish.deltas
                if key not in told and not unwanted and (wish.states or not is_state):
                    told.add(key)
                    if not deliver(wish.reply_to, event):
                        self.unsubscribe(wish.reply_to)

    def forward(self, event: events.Event, parent: str, listeners: Sequence[Recipient]) -> None:
        """Send a sub-agent's event to a parent's listeners, and subscribers who have not had it."""
        recipients = {id(each): each for each in listeners}
        for key, wish in self._subscribers.get(parent, {}).items():
            if self._followed[key].isdisjoint((None, event.conversation)):
                recipients[key] = wish.reply_to
        for recipient in recipients.values():
            deliver(recipient, event)


def _log(event: events.Event) -> None:
    """Names and numbers only: no text of a prompt, a reply or a result."""
    fields: dict[str, Any]
    match event:
        case events.Terminal(result):
            name, fields = "run_ended", {"outcome": result.outcome, "reason": result.reason}
        case events.ModelResponded(stop_reason, _, duration_s):
            name, fields = "model_responded", {"stop": stop_reason, "seconds": round(duration_s, 3)}
        case events.ToolFinished(use, result):
            name, fields = "tool_finished", {"call": use.id, "status": result.status}
        case events.ModelFallback(model):
            name, fields = "falling_back", {"model": model}
        case events.Throttle(delay):
            name, fields = "backing_off", {"seconds": delay}
        case events.ContextReduced(before, after):
            name, fields = "context_reduced", {"before": before, "after": after}
        case _:
            return
    log.info(name, conversation=event.conversation, run_id=event.run_id, **fields)
