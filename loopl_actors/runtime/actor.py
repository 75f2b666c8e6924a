"""A pykka actor whose inbox cannot swallow a message.

Pykka checks that an actor is alive and then queues the message, so one sent as the actor stops
is lost, and an `ask` waits for ever. This inbox is closed under a lock instead.
"""

import os
import queue
import threading
from typing import Any

import pykka
from pykka._envelope import Envelope


class Inbox:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Envelope[Any]] = queue.SimpleQueue()
        # Reentrant, because a signal handler may send while its thread is already sending.
        self._lock = threading.RLock()
        self._closed = False
        self.thread: threading.Thread | None = None
        self._process = os.getpid()

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process, which has none of the actor's threads."""
        return self._process != os.getpid()

    def put(self, envelope: Envelope[Any], /) -> None:
        if not self.forked:
            with self._lock:
                if not self._closed:
                    self._queue.put(envelope)
                    return
        error = pykka.ActorDeadError("the actor has stopped")
        if envelope.reply_to is None:
            raise error
        envelope.reply_to.set_exception((type(error), error, None))

    def post(self, message: Any) -> None:
        """For our own replies, which are still wanted while the actor stops. Never raises."""
        self._queue.put(Envelope(message))

    def get(self, timeout: float | None = None) -> Envelope[Any]:
        return self._queue.get(timeout=timeout)

    def empty(self) -> bool:
        return self._queue.empty()

    def close(self) -> None:
        with self._lock:
            self._closed = True


class Actor(pykka.ThreadingActor):
    actor_inbox: Inbox

    @staticmethod
    def _create_actor_inbox() -> Inbox:
        return Inbox()

    def _start_actor_loop(self) -> None:
        # A daemon thread, so that a supervisor that nobody stopped does not hold up exit.
        name = f"loopl-{type(self).__name__}"
        self.actor_inbox.thread = threading.Thread(target=self._actor_loop, name=name, daemon=True)
        try:
            self.actor_inbox.thread.start()
        except RuntimeError:
            pykka.ActorRegistry.unregister(self.actor_ref)
            raise

    def _actor_loop_teardown(self) -> None:
        self.actor_inbox.close()
        super()._actor_loop_teardown()


def join(ref: pykka.ActorRef[Any], timeout: float | None = None) -> None:
    """Wait until the thread of one of our actors has ended."""
    assert isinstance(ref.actor_inbox, Inbox) and ref.actor_inbox.thread
    ref.actor_inbox.thread.join(timeout)
