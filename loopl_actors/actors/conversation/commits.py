"""Sends one conversation's commits in turn, and holds each effect until its commit is durable."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from loopl_actors.actors.store import StoreActor
from loopl_actors.cycle.effects import Commit, Effect
from loopl_actors.protocol.records import Batch, Write
from loopl_actors.runtime.children import ChildSupervisor
from loopl_actors.runtime.job import JobFailed


class Commits:
    """The store has the conversation at `revision`. `changed_at` is the time of its last change."""

    def __init__(self, conversation: str, children: ChildSupervisor) -> None:
        self._conversation, self._children = conversation, children
        # The effects that wait for a commit, and the commits that wait for the one under way.
        self.held: deque[Effect] = deque()
        self.under_way = False
        self.revision, self.changed_at = 0, 0.0
        # The address of the replica that commits, if the store is shared.
        self.owner: str | None = None

    def withdraw(self, job_id: str) -> None:
        """A job that has been cancelled before it could start never does."""
        self.held = deque(each for each in self.held if getattr(each, "job", None) != job_id)

    def take_writes(self) -> list[Write]:
        """The writes of all the held commits, so that they can share a batch."""
        commits = [each for each in self.held if isinstance(each, Commit)]
        if commits:
            self.held = deque(each for each in self.held if not isinstance(each, Commit))
        return [write for each in commits for write in each.writes]

    @property
    def next_revision(self) -> int:
        """The revision at which all that has been held so far is durable."""
        return self.revision + self.under_way + any(isinstance(each, Commit) for each in self.held)

    def until_durable(self) -> Iterator[None]:
        """Yield until all that has been held so far is in the store, or has failed."""
        earlier = self.next_revision
        while self.under_way and self.revision < earlier:
            yield

    def send(
        self,
        writes: Iterable[Write],
        then: Callable[[JobFailed | None], None],
        release: bool = False,
    ) -> None:
        def committed(failure: JobFailed | None) -> None:
            self.under_way = False
            self.revision += not failure
            then(failure)

        self.under_way = True
        time = self.changed_at or self._children.clock.now()
        batch = Batch(
            self._conversation,
            self.revision + 1,
            time,
            tuple(writes),
            owner=self.owner,
            release=release,
        )
        self._children.request(StoreActor, batch, committed, self._conversation)
