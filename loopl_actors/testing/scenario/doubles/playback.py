"""What the doubles of one replay share."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from loopl_actors.protocol.config import AgentConfig
from loopl_actors.runtime.job import within
from loopl_actors.testing.clock import DeterministicScheduler
from loopl_actors.testing.scenario.file import Scenario
from loopl_actors.testing.scenario.real_checks import Fault
from loopl_actors.testing.scenario.trace import Trace


@dataclass
class Playback:
    """`faults` are where the script and the run disagree, and they end the replay.

    `real_faults` are where the user's real tools and hooks are not what the file needs.
    """

    scenario: Scenario
    config: AgentConfig
    scheduler: DeterministicScheduler
    trace: Trace
    faults: list[Fault] = field(default_factory=list)
    real_faults: list[Fault] = field(default_factory=list)

    def note(self, kind: str, **fields: Any) -> None:
        """Add an entry to the trace, for the run that the calling code works for."""
        job = within.get()[-1]
        spec = job.message.spec
        fields["parent"] = spec.parent and self.trace.name(spec.parent.conversation)
        self.trace.add(
            kind, self.scheduler.elapsed(), job.owner.conversation, spec.run_id, **fields
        )

    @contextlib.contextmanager
    def timed(self, name: str, timeout: float | None) -> Iterator[None]:
        """Check real code against its timeout in real seconds, as it takes no virtual time."""
        began = monotonic()
        try:
            yield
        finally:
            if timeout and (took := monotonic() - began) > timeout:
                why = f"the real {name!r} took {took:.3g} s, which is past its timeout of"
                remedy = "make it quicker, or raise the timeout"
                self.real_faults.append((self.scenario.spec.line, f"{why} {timeout:g} s; {remedy}"))
