"""The channel, which carries letters between the processes that use one store.

Letters from one address to another arrive once and in order, for as long as neither side is told
`Lost`. If one side is told that, so is the other, unless it has died.
"""

import abc
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from loopl_actors.protocol.content import new_id

Address = str

# A process shows this often that it lives, and counts as dead once silent for `SILENCE_S`.
HEARTBEAT_S, SILENCE_S = 1.0, 5.0
# A recipient that leaves a letter waiting for this long is cut off, and what waits is dropped.
MAX_LAG_S = 15.0
MAX_LETTER_BYTES = 2**28
# How long closing waits for the last letters to go out.
FLUSH_S = 2.0


class Letter(NamedTuple):
    """It is `orphaned` if its sender had died or left by the time that it was taken."""

    sender: Address
    body: bytes
    orphaned: bool


class Lost(NamedTuple):
    """Letters to and from this address may be lost, and it has dropped what it owed us.

    With None, that holds for every address, since we ourselves count as dead. That is told when
    our connection breaks, and again once it is back.
    """

    address: Address | None


class Daemons(NamedTuple):
    """The live daemons, after a change or `find_daemons`. If there are none, `why` says so."""

    addresses: tuple[Address, ...]
    why: str = ""


Notice = Letter | Lost | Daemons


class Channel(abc.ABC):
    """One process's end, with a thread of its own. No method but `close` blocks."""

    def __init__(self) -> None:
        self.address: Address = new_id()
        self._outgoing: deque[tuple[Address, bytes]] = deque()
        self._closing = self._woken = False
        # Whether `find_daemons` was called, and whether the thread has seen that and not answered.
        self._asked = self._owed = False
        self._thread = threading.Thread(target=self._run, name="loopl-channel", daemon=True)
        self._resources = contextlib.ExitStack()

    def start(self, post: Callable[[Notice], None]) -> None:
        """From now on, `post` is called in the channel's thread. It must not block."""
        self._post = post
        with self._resources as resources:
            resources.callback(self._release)
            self._wake_reader, self._wake_writer = os.pipe()
            resources.callback(os.close, self._wake_reader)
            resources.callback(os.close, self._wake_writer)
            os.set_blocking(self._wake_reader, False)
            self._thread.start()
            self._resources = resources.pop_all()

    def send(self, recipient: Address, body: bytes) -> None:
        """If the recipient is dead, `Lost` follows."""
        self._outgoing.append((recipient, body))
        self._wake()

    def find_daemons(self) -> None:
        """Have `Daemons` posted. That waits a while for a database or a daemon to come back."""
        self._asked = True
        self._wake()

    def close(self) -> None:
        """Send what is left to send, and give up the address."""
        self._closing = True
        os.write(self._wake_writer, b"!")
        self._thread.join()
        self._resources.close()

    def _take_question(self) -> bool:
        if asked := self._asked:
            self._asked, self._owed = False, True
        return asked

    def _answer(self, daemons: Daemons) -> None:
        self._owed = False
        self._post(daemons)

    def _report_none(self, why: str) -> None:
        if self._owed:
            self._answer(Daemons((), why))

    def _wake(self) -> None:
        if not (self._woken or self._closing):
            self._woken = True
            os.write(self._wake_writer, b"!")

    def _clear_wake(self) -> None:
        """Call this once `_wake_reader` is readable, and only then look for work."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake_reader, 64)
        self._woken = False

    @abc.abstractmethod
    def _run(self) -> None:
        """Send and take letters until `_closing`."""

    @abc.abstractmethod
    def _release(self) -> None:
        """Close what the channel holds. Its thread is not running."""
