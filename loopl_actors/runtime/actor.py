"""A pykka actor whose inbox cannot swallow a message. Only this file uses pykka's private parts.

Pykka checks that an actor is alive and then queues the message, so one sent as the actor stops
is lost, and an `ask` waits for ever. This inbox is closed under a lock instead.
"""

import os
import queue
import threading
from typing import Any

import pykka
from pykka._envelope import Envelope
from pykka.messages import ProxyGetAttr


class Inbox:
    """An actor's queue. A subclass may look at or change what comes in, by overriding `accept`."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Envelope[Any]] = queue.SimpleQueue()
        # Reentrant, because a signal handler may send while its thread is already sending.
        self._lock = threading.RLock()
        self._closed = False
        self._process = os.getpid()
        self.thread: threading.Thread | None = None

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process, which has none of the actor's threads."""
        return self._process != os.getpid()

    def put(self, envelope: Envelope[Any], /) -> None:
        self.accept(envelope.message, envelope.reply_to)

    def accept(self, message: object, future: pykka.Future[Any] | None) -> None:
        """Queue a `tell`, or an `ask` with its future. Runs in the sender's thread."""
        if not self.forked:
            with self._lock:
                if not self._closed:
                    self._queue.put(Envelope(message, future))
                    return
        error = pykka.ActorDeadError("the actor has stopped")
        if future is None:
            raise error
        future.set_exception((type(error), error, None))

    def post(self, message: object) -> None:
        """Queue a message of our own, which is wanted even while the actor stops. Never raises."""
        self._queue.put(Envelope(message))

    def get(self, timeout: float | None = None) -> Any:
        """The next `message` and the future in its `reply_to`. Raises `queue.Empty` if late."""
        return self._queue.get(timeout=timeout)

    def empty(self) -> bool:
        return self._queue.empty()

    def close(self) -> None:
        with self._lock:
            self._closed = True


class Actor(pykka.ThreadingActor):
    """Runs in a daemon thread, so that a supervisor that nobody stopped does not hold up exit."""

    actor_inbox: Inbox

    def new_inbox(self) -> Inbox:
        return Inbox()

    def on_exit(self) -> None:
        """Called last of all, however the actor ends, and also if its thread cannot start."""

    def _create_actor_inbox(self) -> Inbox:  # type: ignore[override]
        return self.new_inbox()

    def _start_actor_loop(self) -> None:
        name = f"loopl-{type(self).__name__}"
        self.actor_inbox.thread = threading.Thread(target=self._actor_loop, name=name, daemon=True)
        try:
            self.actor_inbox.thread.start()
        except RuntimeError:
            pykka.ActorRegistry.unregister(self.actor_ref)
            self.on_exit()
            raise

    def _actor_loop_teardown(self) -> None:
        self.actor_inbox.close()
        super()._actor_loop_teardown()
        self.on_exit()


def join(ref: pykka.ActorRef[Any], timeout: float | None = None) -> None:
    """Wait until the thread of one of our actors has ended."""
    assert isinstance(ref.actor_inbox, Inbox) and ref.actor_inbox.thread
    ref.actor_inbox.thread.join(timeout)


def ping(ref: pykka.ActorRef[Any], future: pykka.Future[Any]) -> None:
    """Have any pykka actor set `future` once it has handled all that it was sent before."""
    ref.actor_inbox.put(Envelope(ProxyGetAttr(("actor_urn",)), future))
