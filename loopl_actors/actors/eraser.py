"""Carries out `Forget` commands, many at a time, while the other conversations go on.

One waits for its conversations' earlier commands, and holds back their later ones. The store says
which of them have no unfinished run. The model forgets those, the store deletes them, the
conversations are let go, and the answer is sent once the disk has been scrubbed.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from loopl_actors.actors.messages import ForgetInModel
from loopl_actors.actors.store import StoreActor
from loopl_actors.protocol.answers import Done
from loopl_actors.protocol.commands import Forget, ForgetNotes
from loopl_actors.protocol.errors import BusyError, RefusedError
from loopl_actors.protocol.queries import Erase, FindErasable, Scrub
from loopl_actors.protocol.search import EraseNotes
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import JobFailed
from loopl_actors.runtime.subscribers import answer, refuse

MOST_NAMES_SHOWN = 20
CUT_SHORT = "a shutdown cut it short, so only part may have been erased; call it again to finish"


@dataclass(eq=False)
class Erasure:
    """A `Forget` under way. It stands in the line of each conversation that it still `holds`.

    `awaited` are those whose earlier commands are not done, and `blocked` those that it holds up.
    It `has_begun` once the store has been told to delete.
    """

    command: Forget | ForgetNotes
    holds: set[str]
    on_ready: Callable[["Erasure"], None]
    awaited: set[str] = field(default_factory=set)
    blocked: set[str] = field(default_factory=set)
    busy: set[str] = field(default_factory=set)
    has_begun: bool = False

    def reach(self, name: str, busy: bool) -> None:
        """It is first in a conversation's line."""
        if busy:
            self.holds.discard(name)
            self.busy.add(name)
        else:
            self.blocked.add(name)
        if name in self.awaited:
            self.awaited.remove(name)
            if not self.awaited:
                self.on_ready(self)


class Eraser:
    """Commands that come during one deletion share the next, and then all share one scrub.

    After each reply, the supervisor lets the conversations in `released` go on.
    """

    def __init__(
        self,
        children: ChildSupervisor,
        state_path: str | None,
        forget_in_models: Callable[[ForgetInModel, Callable[[JobFailed | None], None]], None],
    ) -> None:
        self._forget_in_models = forget_in_models
        self._children, self._state_path = children, state_path
        self._by_name: dict[str, tuple[Erasure, ...]] = {}
        self._ready: list[Erasure] = []
        self._deleted: list[Erasure] = []
        self._deleting = self._scrubbing = False
        self.unanswered: set[Erasure] = set()
        self.released: deque[str] = deque()

    def holding(self, name: str) -> list[Erasure]:
        """What a conversation that comes into memory has to wait for."""
        return [each for each in self._by_name.get(name, ()) if name in each.holds]

    def begin(self, command: Forget, in_memory: Callable[[str], bool]) -> Erasure:
        """The caller puts the erasure in the line of each conversation that it awaits."""
        names = {command.conversation, *command.more}
        erasure = Erasure(command, names, self._on_ready, set(filter(in_memory, names)))
        self.unanswered.add(erasure)
        earlier = {name: (*self._by_name[name], erasure) for name in names & self._by_name.keys()}
        self._by_name |= dict.fromkeys(names, (erasure,)) | earlier
        if not erasure.awaited:
            self._on_ready(erasure)
        return erasure

    def forget_notes(self, command: ForgetNotes) -> None:
        """Notes belong to no conversation, so they wait for none, and share only the scrub."""
        self.unanswered.add(erasure := Erasure(command, set(), self._on_ready, has_begun=True))

        def deleted(failure: JobFailed | None) -> None:
            if failure:
                self._answer([erasure], failure.error)
            else:
                self._deleted.append(erasure)
                self._advance()

        self._children.request(StoreActor, EraseNotes(str(command.scope)), deleted)

    def _on_ready(self, erasure: Erasure) -> None:
        self._ready.append(erasure)
        self._advance()

    def _advance(self) -> None:
        if self._ready and not self._deleting:
            batch, self._ready, self._deleting = self._ready, [], True
            names = set[str]().union(*(each.holds for each in batch))
            find = FindErasable(tuple(names))
            self._children.query(StoreActor, find, partial(self._erase_in_model, batch))
        elif self._deleted and not (self._deleting or self._scrubbing):
            batch, self._deleted, self._scrubbing = self._deleted, [], True
            self._children.request(StoreActor, Scrub(), partial(self._scrubbed, batch))

    def _erase_in_model(self, batch: list[Erasure], names: tuple[str, ...] | JobFailed) -> None:
        """The model goes first: if it fails, the store still knows which sub-agents there were."""
        if isinstance(names, JobFailed):
            self._end_deletion(batch, names)
            return
        erasable = set(names)
        for erasure in batch:
            busy = erasure.holds - erasable
            erasure.busy |= busy
            self._release(erasure, busy)
        then = partial(self._erase_in_store, batch, Erase(names))
        self._forget_in_models(ForgetInModel(names, self._state_path), then)

    def _erase_in_store(
        self, batch: list[Erasure], erase: Erase, failure: JobFailed | None
    ) -> None:
        if failure:
            self._end_deletion(batch, failure)
            return
        for erasure in batch:
            erasure.has_begun = True
        self._children.request(StoreActor, erase, partial(self._end_deletion, batch))

    def _end_deletion(self, batch: list[Erasure], failure: JobFailed | None) -> None:
        self._deleting = False
        for erasure in batch:
            erased = bool(erasure.holds)
            self._release(erasure, set(erasure.holds))
            assert isinstance(erasure.command, Forget)
            for name in (erasure.command.conversation, *erasure.command.more):
                if others := tuple(e for e in self._by_name.pop(name, ()) if e is not erasure):
                    self._by_name[name] = others
            if erased and not failure:
                self._deleted.append(erasure)
            else:
                self._answer([erasure], failure.error if failure else None)
        self._advance()

    def _release(self, erasure: Erasure, names: set[str]) -> None:
        erasure.holds -= names
        self.released += names & erasure.blocked

    def _scrubbed(self, batch: list[Erasure], failure: JobFailed | None) -> None:
        self._scrubbing = False
        self._answer(batch, failure.error if failure else None)
        self._advance()

    def _answer(self, batch: Iterable[Erasure], error: BaseException | None) -> None:
        for erasure in batch:
            self.unanswered.remove(erasure)
            if isinstance(error, RefusedError) and self._children.closing and erasure.has_begun:
                # A shutdown's usual refusal would have a connected agent send it elsewhere.
                refuse(erasure.command, RefusedError(CUT_SHORT))
            elif error is not None:
                refuse(erasure.command, error)
            elif erasure.busy:
                refuse(erasure.command, _busy(sorted(erasure.busy)))
            else:
                answer(erasure.command, Done(erasure.command))

    def close(self, error: BaseException) -> None:
        self._answer(list(self.unanswered), error)


def _busy(names: list[str]) -> BusyError:
    shown = ", ".join(map(repr, names[:MOST_NAMES_SHOWN]))
    more = f" and {len(names) - MOST_NAMES_SHOWN} more" if len(names) > MOST_NAMES_SHOWN else ""
    error = BusyError(
        f"{shown}{more} could not be forgotten, though any others were: a run of that family is "
        "running or suspended; send Stop, wait for its end, then forget it"
    )
    error.conversations = tuple(names)
    return error
