"""Carries out a `Resume` a page of runs at a time, so that only so many are in memory at once."""

import contextvars
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from loopl_actors.actors.messages import StartOrAttach
from loopl_actors.cycle import results
from loopl_actors.protocol import events
from loopl_actors.protocol.answers import RunInfo
from loopl_actors.protocol.commands import Recipient, Resume
from loopl_actors.protocol.queries import FindUnfinished
from loopl_actors.protocol.records import RunSpec
from loopl_actors.protocol.result import AgentResult
from loopl_actors.runtime.subscribers import deliver

PAGE = 100
FORGOTTEN = results.refused("refused", "its conversation was forgotten before it was resumed")


def wake(
    run: RunInfo | events.RunRef, listener: Recipient | None, scope: contextvars.Context
) -> StartOrAttach:
    """The command that picks up a stored run, and never starts one."""
    spec = RunSpec(run.run_id)
    return StartOrAttach(
        run.conversation, spec, listener, scope, refusal=FORGOTTEN, purpose="resume"
    )


@dataclass(eq=False)
class Resuming:
    """`left` are the runs yet to be woken, and `opening` the conversations not yet under way.

    The store has more runs `after` this cursor, if there is one.
    """

    command: Resume
    scope: contextvars.Context
    left: deque[RunInfo] = field(default_factory=deque)
    opening: set[str] = field(default_factory=set)
    after: str | None = None

    @property
    def has_room(self) -> bool:
        return len(self.opening) <= PAGE // 2

    def query(self) -> FindUnfinished:
        """A sender that is answered is told of all the runs at once, so they are read at once."""
        limit = PAGE if self.command.reply_to is None else None
        return FindUnfinished(self.command.conversation, self.after, limit)

    def found(self, unfinished: tuple[RunInfo, ...], suspended: Iterable[RunInfo]) -> None:
        self.after = unfinished[-1].cursor if len(unfinished) == self.query().limit else None
        self.left += suspended

    def next_page(self) -> list[StartOrAttach]:
        wakes = []
        for run in [self.left.popleft() for _ in range(min(PAGE, len(self.left)))]:
            wakes.append(wake(run, self.command.reply_to, self.scope))
            self.opening.add(run.conversation)
        return wakes

    def close(self, ending: AgentResult) -> None:
        """The sender is owed a terminal event for each run that it was told of."""
        for run in self.left:
            ref = events.RunRef(run.conversation, run.run_id)
            deliver(self.command.reply_to, events.terminal(ending, ref))
