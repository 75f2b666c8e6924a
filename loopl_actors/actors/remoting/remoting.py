"""Sends commands to other processes, and brings their replies to the local recipients."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from loopl_actors.actors.hook_bus import HookBus
from loopl_actors.actors.messages import Leave, ParseOutput, StartOrAttach
from loopl_actors.actors.remoting import encoding
from loopl_actors.actors.remoting.encoding import Reply, Request
from loopl_actors.actors.remoting.replies import follows_events, innermost, recipient_of, refusal
from loopl_actors.actors.remoting.serving import Server
from loopl_actors.actors.repeats import receipt_of
from loopl_actors.cycle import results
from loopl_actors.cycle.inputs import OutputChecked
from loopl_actors.cycle.output import with_output
from loopl_actors.log import log
from loopl_actors.protocol import answers, events
from loopl_actors.protocol.commands import Subscribe, Unsubscribe
from loopl_actors.protocol.errors import LooplError, RefusedError, describe
from loopl_actors.protocol.output import json_in
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import JobFailed
from loopl_actors.runtime.subscribers import deliver
from loopl_actors.storage.channel import Address, Channel, Daemons, Letter, Lost, Notice


@dataclass(eq=False)
class _Sent:
    """A command whose last reply has not come."""

    id: int
    address: Address
    command: Any
    on_lost: Callable[[], object]
    on_done: Callable[[], object]
    on_subscribed: Callable[[], object]


class Remoting:
    """One process's commands to others, and theirs to it. For the thread of one actor alone.

    That actor gives `take` each notice that the channel posts to it. `carry_out` gets the commands
    that come in, in the forms that `CommandInbox` makes. `children` must have a `HookBus`.
    """

    def __init__(
        self, channel: Channel, children: ChildSupervisor, carry_out: Callable[[Any], None]
    ) -> None:
        self._channel, self._children = channel, children
        self._server = Server(channel, carry_out)
        self.address = channel.address
        # The live daemons as last known. A daemon in PostgreSQL finds itself among them.
        self.daemons: tuple[Address, ...] = ()
        self._ids = itertools.count(1)
        self._sent: dict[int, _Sent] = {}
        self._by_recipient: dict[int, dict[int, _Sent]] = {}

    def send(
        self,
        address: Address,
        command: Any,
        on_lost: Callable[[], object],
        on_done: Callable[[], object] = lambda: None,
        on_subscribed: Callable[[], object] = lambda: None,
    ) -> None:
        """Have another process carry out a command, in one of the forms of `encoding.KINDS`.

        Its recipient gets the answer, or the events but for deltas and then the terminal one, with
        the output as its type. `on_done` follows that or, with no recipient, the command's arrival.
        If either process is lost first, `on_lost` is called instead, and nothing more is delivered.
        The command may or may not have been carried out then, and can be sent again.
        `on_subscribed` follows the arrival of each `Subscribe`.
        """
        sent = _Sent(next(self._ids), address, command, on_lost, on_done, on_subscribed)
        if isinstance(command, Subscribe):  # A subscriber has one id, so that it hears things once.
            sent = next((each for each in self._of(command) if each.address == address), sent)
        try:
            self._request(sent, command)
        except Exception as error:
            cause = error if isinstance(error, LooplError) else RefusedError(describe(error))
            deliver(recipient_of(command), refusal(command, cause))
            on_done()
            return
        self._sent[sent.id] = sent
        if (recipient := recipient_of(command)) is not None:
            self._by_recipient.setdefault(id(recipient), {})[sent.id] = sent

    def leave(self, command: Leave | Unsubscribe) -> bool:
        """Pass this on to wherever its recipient listens. False if that is in no other process."""
        found = self._of(command)
        for sent in found:
            self._request(sent, command)
            if not (isinstance(command, Leave) and command.passes_on):
                self._forget(sent)
                sent.on_done()
        return bool(found)

    def take(self, notice: Notice) -> None:
        match notice:
            case Letter(sender, body, orphaned):
                try:
                    letter = encoding.decode(body)
                except (msgspec.MsgspecError, ValueError, RecursionError):
                    log.error("letter_unreadable", size=len(body))
                    return
                if isinstance(letter, Request):
                    self._server.take(sender, letter, orphaned)
                else:
                    self._on_reply(sender, letter)
            case Lost(address):
                self.daemons = tuple(each for each in self.daemons if address not in (each, None))
                self._server.drop(address)
                self.give_up(address)
            case Daemons(addresses):
                self.daemons = addresses

    def give_up(self, address: Address | None = None) -> None:
        """Call `on_lost` for what was sent to this address or to any, the oldest first."""
        lost = [sent for sent in self._sent.values() if address in (sent.address, None)]
        for sent in lost:
            self._forget(sent)
        for sent in lost:
            sent.on_lost()

    def _of(self, command: Leave | Subscribe | Unsubscribe) -> list[_Sent]:
        """The prompt that is left, or the subscriptions of a subscriber."""

        def matches(sent: Any) -> bool:
            if not isinstance(command, Leave):
                return isinstance(sent, Subscribe)
            run = command.conversation, command.run_id
            return isinstance(sent, StartOrAttach) and (sent.conversation, sent.spec.run_id) == run

        candidates = self._by_recipient.get(id(recipient_of(command)), {}).values()
        return [sent for sent in candidates if matches(innermost(sent.command))]

    def _request(self, sent: _Sent, command: Any) -> None:
        recipient, packed = recipient_of(command), encoding.pack(command)
        receipt, follows = receipt_of(innermost(command)), follows_events(recipient)
        request = Request(sent.id, packed, recipient is not None, follows, receipt)
        self._channel.send(sent.address, encoding.encode(request))
        if receipt:
            receipt.may_be_stored = True

    def _forget(self, sent: _Sent) -> None:
        del self._sent[sent.id]
        if others := self._by_recipient.get(key := id(recipient_of(sent.command))):
            del others[sent.id]
            if not others:
                del self._by_recipient[key]

    def _on_reply(self, sender: Address, reply: Reply) -> None:
        if (sent := self._sent.get(reply.id)) is None:
            if not reply.last:  # The sender has not learnt that its recipient has gone.
                request = Request(reply.id, encoding.Packed(Unsubscribe.__name__, {}))
                self._channel.send(sender, encoding.encode(request))
            return
        command, recipient = innermost(sent.command), recipient_of(sent.command)
        message = _message_in(reply, command)
        if reply.last:
            self._forget(sent)
            self._finish(sent, message)
        elif not (reply.message or reply.error):
            sent.on_subscribed()
        elif message and not deliver(recipient, message) and isinstance(command, Subscribe):
            self.leave(Unsubscribe(command.reply_to))

    def _finish(self, sent: _Sent, last: Any) -> None:
        """Deliver the last reply. An output is parsed first, which may run its type's code."""

        def finish(message: Any) -> None:
            deliver(recipient_of(command), message)
            sent.on_done()

        def parsed(checked: OutputChecked | JobFailed) -> None:
            result = results.DISCONNECTED  # Only a shutdown fails the job itself.
            if isinstance(checked, OutputChecked):
                result = with_output(last.result, checked)
            run = events.RunRef(last.conversation, last.run_id)
            finish(events.terminal(result, run, last.parent, checked.error))

        command = innermost(sent.command)
        has_output = isinstance(last, events.Terminal) and last.result.output is not None
        if has_output and isinstance(command, StartOrAttach) and command.output:
            parse = ParseOutput("", command.output, json_in(last.result.text))
            self._children.send(HookBus, self._children.new_job(parse, parsed, "", command.scope))
        else:
            finish(last)


def _message_in(reply: Reply, command: Any) -> Any:
    """A reply that cannot be read is a refusal if it is the last, and is otherwise left out."""
    error = encoding.unpack_error(reply.error) if reply.error else None
    message = None
    try:
        if reply.message:
            message = encoding.unpack(reply.message, {"command": command, "error": error})
    except RefusedError as unreadable:
        log.error("reply_unreadable", exc_info=(error := unreadable))
    if isinstance(message, events.ForceStop):
        message.error.__cause__ = error
    elif error and reply.last and (message is None or isinstance(message, answers.Refused)):
        return refusal(command, error)
    return message
