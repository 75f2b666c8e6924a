"""A conversation's effects, each held until the writes ahead of it are committed."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from loopl_actors.actors.hub import Hub
from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle.effects import Commit, Effect
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.records import AddRun, Batch, EndRun, Write
from loopl_actors.runtime.job import Broken

# The most writes that are put off: a few milliseconds of work for the store.
MOST_UNSAVED = 1000


class Doer(Protocol):
    def perform(self, effect: Effect) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class Outbox:
    """No crash leaves a store in memory behind, so nothing waits for one in the middle of a run.

    Those writes are put off until the run ends or someone reads. Their tools have run, so they
    are kept until a commit of them succeeds.
    """

    def __init__(self, name: str, hub: Hub, doer: Doer) -> None:
        self._name, self._hub = name, hub
        # Weak, or every conversation would stay in memory until the next full collection.
        self._doer: Doer = weakref.proxy(doer)
        self.revision = 0
        self.committing = False
        self._held: deque[Effect] = deque()
        self.unsaved: list[Write] = []
        self._failure: Broken | None = None
        self._in_run = False
        self._changed_at = 0.0

    def add(self, effects: list[Effect], now: float, in_run: bool) -> None:
        self._held += effects
        self._in_run = in_run
        if effects and isinstance(effects[0], Commit):
            self._changed_at = now

    def withdraw(self, job: str) -> None:
        self._held = deque(e for e in self._held if getattr(e, "job", None) != job)

    def clear(self) -> deque[Effect]:
        """Give up the effects that are held. Writes whose effects have gone out are still saved."""
        held, self._held, self._in_run = self._held, deque(), False
        if not self._hub.closing:
            self.save()
        return held

    def flush(self) -> None:
        while self._held and not self.committing:
            if not isinstance(effect := self._held[0], Commit):
                self._doer.perform(self._held.popleft())
            elif self._can_wait(effect):
                self._held.popleft()
                self.unsaved += effect.writes
                self._hub.unsaved[self._name] = self.save
            else:
                self.save()

    def _can_wait(self, commit: Commit) -> bool:
        if self._hub.setup.store or not self._in_run or len(self.unsaved) >= MOST_UNSAVED:
            return False
        return {AddRun, EndRun}.isdisjoint(map(type, commit.writes))

    def read(self, order: Any, then: Callable[[Any], None]) -> None:
        """Ask the store once it has the writes that were put off. It fails if they do."""
        self.save()
        before = self._failure

        def replied(reply: Any) -> None:
            if isinstance(reply, Broken):
                self._hub.store_error = describe(reply.error)
            then(reply if self._failure is before else self._failure)

        self._hub.job(StoreActor, order, replied, self._name)

    def save(self) -> None:
        """Commit every write so far as one batch, unless a commit is under way."""
        if self.committing:
            return
        unsaved, self.unsaved = self.unsaved, []
        self._hub.unsaved.pop(self._name, None)
        held = [write for e in self._held if isinstance(e, Commit) for write in e.writes]
        self._held = deque(e for e in self._held if not isinstance(e, Commit))
        if unsaved or held:
            self.committing = True
            batch = Batch(self._name, self.revision + 1, self._changed_at, (*unsaved, *held))
            then = partial(self._committed, unsaved, bool(held) or self._in_run)
            self._hub.job(StoreActor, batch, then, self._name)

    def _committed(self, unsaved: list[Write], awaited: bool, reply: Broken | None) -> None:
        self.committing = False
        self._hub.store_error = describe(reply.error) if reply else None
        if not reply:
            self.revision += 1
            self.flush()
            return
        if unsaved:
            self.unsaved, self._failure = unsaved, reply
        if awaited:
            self._doer.fail(reply.error)
