"""The actor behind `Agent.connect`, which takes a supervisor's commands and passes them on."""

import contextlib
import contextvars
import os
import random
from functools import partial
from typing import Any

import pykka
from msgspec.structs import astuple, replace

from loopl_actors.actors.hook_bus import HookBus, HookRegistry
from loopl_actors.actors.messages import CommandInbox, Envelope, Leave, StartOrAttach, UseLoop
from loopl_actors.actors.remoting.call import Call
from loopl_actors.actors.remoting.remoting import Remoting
from loopl_actors.actors.remoting.replies import innermost
from loopl_actors.actors.remoting.subscriptions import Subscriptions
from loopl_actors.protocol import answers, commands
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.errors import RefusedError
from loopl_actors.runtime.actor import Actor
from loopl_actors.runtime.children import ChildDied, ChildSupervisor
from loopl_actors.runtime.clock import SystemClock
from loopl_actors.runtime.job import Job
from loopl_actors.runtime.subscribers import answer
from loopl_actors.runtime.threads import LoopThread
from loopl_actors.storage import open_channel
from loopl_actors.storage.channel import SILENCE_S, Address, Daemons, Letter, Lost


class Acknowledge(Command, frozen=True):
    """Send a `command` that has no answer. Answer: `Done`, once the daemon has acknowledged it."""

    command: commands.Stop | commands.Subscribe | commands.Resume
    reply_to: commands.Recipient


class ClientInbox(CommandInbox):
    """Refuses in the sender's thread what no other process could carry out."""

    def accept(self, message: object, future: pykka.Future[Any] | None) -> None:
        if isinstance(message, commands.AddHook | commands.AddTool | commands.RemoveTool):
            raise RefusedError(
                "hooks and tools are code in the daemon's process, which a connected agent cannot "
                "change; do that on the daemon's own agent"
            )
        if isinstance(command := innermost(message), commands.Subscribe) and command.deltas:
            raise RefusedError(
                "deltas stay in the daemon's process; subscribe without them, and show each "
                "reply when its MessageAdded comes"
            )
        super().accept(message, future)


class Client(Actor):
    """Sends all commands to one daemon of a store, and to another once that one has gone.

    A command that has no daemon is held, with all after it, until the channel has looked for one.
    `Shutdown` stops only this actor.
    """

    def __init__(self, store: str | os.PathLike[str]) -> None:
        super().__init__()
        config = AgentConfig()
        with contextlib.ExitStack() as resources:
            # The hook bus is for parsing outputs, which runs the code of their types.
            clock, loop = SystemClock(), LoopThread("loopl-tool-loop", 1)
            resources.callback(clock.close)
            hooks = HookRegistry((), config, clock, loop)
            resources.callback(hooks.executor.threads.close)
            self._children = ChildSupervisor(self.actor_inbox, clock, config.limits.max_restarts)
            resources.callback(self._children.close)
            self._children.start(HookBus, hooks)
            self._channel = open_channel(store, daemon=False)
            self._channel.start(self.actor_inbox.post)
            resources.callback(self._channel.close)
            self._resources = resources.pop_all()
        self._remoting = Remoting(self._channel, self._children, lambda command: None)
        self._subscriptions = Subscriptions(self._remoting, self._channel.find_daemons)
        self._daemon: Address | None = None
        # The commands that have not ended, oldest first, and those of them that no daemon has.
        self._calls: dict[Call, None] = {}
        self._held: set[Call] = set()
        self._prompts: dict[str, set[Call]] = {}
        self._shutdowns: list[commands.Shutdown] = []
        self._last_call: Call | None = None

    def new_inbox(self) -> CommandInbox:
        return ClientInbox()

    def on_receive(self, message: object) -> None:
        match message:
            case Letter() | Lost():
                self._remoting.take(message)
            case Daemons():
                self._remoting.take(message)
                self._subscriptions.renew(message.why)
                self._release_held(message.why)
            case Job():
                for reply in self._children.collect(message):
                    message.on_reply(reply)
            case ChildDied():
                self._children.restart(message)
            case Command() | StartOrAttach() | Envelope():
                self._on_command(message)
        all_taken = self._last_call and self._last_call not in self._calls
        if self._shutdowns and (all_taken or not self._calls):
            self._stop_soon()

    def _on_command(
        self, command: Command | StartOrAttach | Envelope, waiter: commands.Recipient | None = None
    ) -> None:
        match command:
            case Acknowledge(commands.Resume() as resume):
                self._on_command(Envelope(resume, contextvars.Context()), command.reply_to)
            case Acknowledge():
                self._on_command(command.command, command.reply_to)
            case UseLoop():
                pass
            case commands.Subscribe() | commands.Unsubscribe():
                self._subscriptions.take(command, waiter)
            case commands.Shutdown(drain):
                self._shutdowns.append(command)
                self._children.call_later(drain, self._stop_once_taken)
            case Leave():
                self._leave(command)
            case _:
                for prompt in self._meant_by(command) if isinstance(command, commands.Stop) else ():
                    prompt.stopped = True
                self._begin(Call(command, waiter))

    def _meant_by(self, stop: commands.Stop) -> list[Call]:
        prompts = self._prompts.get(stop.conversation, ())
        return [each for each in prompts if each.run and stop.run_id in (None, each.run.run_id)]

    def _begin(self, call: Call) -> None:
        self._calls[call] = None
        if call.run:
            self._prompts.setdefault(call.run.conversation, set()).add(call)
        if self._held or not self._send(call):
            self._hold(call)

    def _send(self, call: Call) -> bool:
        """False if no daemon is known that has not turned it away."""
        daemons = [each for each in self._remoting.daemons if each not in call.turned_away_by]
        if self._children.closing or not daemons:
            return False
        if self._daemon is None or self._daemon not in daemons:
            self._daemon = random.choice(daemons)
        lost, done = partial(self._on_lost, call), partial(self._on_done, call, self._daemon)
        self._remoting.send(self._daemon, call.command, lost, done)
        call.on_sent()
        if call.run and call.stopped:  # Its last daemon may have died with that not yet stored.
            self._remoting.send(self._daemon, commands.Stop(*astuple(call.run)), lambda: None)
        return True

    def _hold(self, call: Call) -> None:
        self._held.add(call)
        self._channel.find_daemons()

    def _release_held(self, why: str) -> None:
        held, self._held = self._held, set()
        for call in [each for each in self._calls if each in held] if held else ():
            if not self._send(call):
                self._end(call).fail(why)

    def _on_lost(self, call: Call) -> None:
        if call in (rest := call.after_loss()):
            self._hold(call)
        else:
            self._end(call)
            for wake in rest:
                self._begin(wake)

    def _on_done(self, call: Call, daemon: Address) -> None:
        if call.is_turned_away and not call.left:
            call.turned_away_by.add(daemon)
            self._hold(call)
        else:
            self._end(call).finish()

    def _leave(self, command: Leave) -> None:
        for call in [c for c in self._meant_by(command) if c.recipient is command.listener]:
            call.left = True
            if call in self._held:
                self._end(call).disconnect()
            else:
                self._remoting.leave(replace(command, listener=call))

    def _end(self, call: Call) -> Call:
        del self._calls[call]
        self._held.discard(call)
        if call.run:
            self._prompts[name := call.run.conversation].remove(call)
            if not self._prompts[name]:
                del self._prompts[name]
        return call

    # Stopping

    def _stop_once_taken(self) -> None:
        """A daemon drops the commands of a client that has gone, so wait until it has ours."""
        self._last_call = Call(commands.GetStatus())
        self._begin(self._last_call)
        self._children.call_later(SILENCE_S, self._stop_soon)

    def _stop_soon(self) -> None:
        if not self._children.closing:
            self._children.closing = True
            self.stop()

    def on_failure(self, exception_type: Any, exception_value: Any, traceback: Any) -> None:
        self.on_stop()

    def on_stop(self) -> None:
        self._children.closing = True
        self.actor_inbox.close()
        self._resources.close()
        while not self.actor_inbox.empty():
            letter = self.actor_inbox.get()
            if isinstance(letter.message, Command | StartOrAttach | Envelope):
                self._on_command(letter.message)
            if letter.reply_to:
                letter.reply_to.set(None)
        for call in list(self._calls):
            self._end(call).disconnect()
        self._subscriptions.close()
        for command in self._shutdowns:
            answer(command, answers.Done(command))

    def on_exit(self) -> None:
        self._resources.close()
