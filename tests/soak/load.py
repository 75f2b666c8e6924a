"""Keeps conversations busy while something is killed, and accounts for every prompt."""

import itertools
import threading
from collections import Counter

from loopl_actors import Decide, Prompt, events
from tests.soak.kit import PATIENCE_S, until


class Load:
    """Each conversation has a prompt running and one queued, until `finish`.

    A prompt that is suspended for want of a model is sent again.
    """

    def __init__(self, agent, conversations):
        self._agent, self._numbers = agent, itertools.count()
        self._sent, self._ended, self._late = [], {}, []
        self._open, self.outages = True, 0
        self._beats = threading.Semaphore(0)
        for number in [*range(conversations)] * 2:
            self._send(f"busy-{number}")

    def _send(self, conversation):
        self._sent.append(job := f"job{next(self._numbers)}")
        self._agent.supervisor.tell(Prompt(job, conversation, self, job))

    def tell(self, event):
        if event.run_id in self._ended:
            self._late.append(event)
        elif isinstance(event, events.ApprovalNeeded):
            self._agent.supervisor.tell(Decide(event.approval_id, allow=True))
        elif isinstance(event, events.Text):
            self._beats.release()
        elif isinstance(event, events.Terminal) and event.result.suspended:
            self.outages += 1
            self._agent.supervisor.tell(
                Prompt(event.run_id, event.conversation, self, event.run_id)
            )
        elif isinstance(event, events.Terminal):
            if self._open:
                self._send(event.conversation)
            self._ended[event.run_id] = event.result

    def wait_for_text(self, pieces):
        """Return after this many more pieces of text."""
        while self._beats.acquire(blocking=False):
            pass
        for _ in range(pieces):
            assert self._beats.acquire(timeout=PATIENCE_S), "the load has stalled"

    def finish(self):
        self._open = False
        until(lambda: len(self._ended) == len(self._sent))

    def account(self):
        """After shutdown: asserts one terminal event for each prompt, and counts their reasons."""
        assert sorted(self._ended) == sorted(self._sent)
        assert not self._late, "events came after a terminal event"
        return Counter(result.reason for result in self._ended.values())
