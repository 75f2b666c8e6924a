"""Which guesses are worth adding to a batch."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence

from loopl_actors.protocol.model import ModelRequest
from model_worker.cache import Owner
from model_worker.costs import Costs, nominal
from model_worker.drafts import Drafter, Experience
from model_worker.scheduler import Job

_LONGEST_DRAFT = 32
_QUOTED_MESSAGES = 5


class Speculator:
    """Drafts for the jobs that it has been told to `follow`.

    When `repeatable`, a lone job's drafts depend on its request alone, not on timings or on
    earlier replies: the width of a batch moves the last bits of its logits.
    """

    def __init__(self, tokenize: Callable[[str], list[int]], *, repeatable: bool) -> None:
        self._tokenize, self._repeatable = tokenize, repeatable
        self.costs = nominal() if repeatable else Costs()
        self._experience = Experience()
        self._drafters: dict[Job, Drafter] = {}

    def follow(self, job: Job, request: ModelRequest, limit: int) -> None:
        """Start on a job whose tokens are its prompt, and which may grow to `limit`."""
        experience = Experience() if self._repeatable else self._experience
        self._drafters[job] = Drafter(experience, job.tokens, self._quotations(request), limit)

    def finish(self, job: Job) -> None:
        if drafter := self._drafters.pop(job, None):
            drafter.finish(job.owner)

    def forget(self, owner: Owner) -> None:
        self._experience.forget(owner)

    def propose(self, jobs: Sequence[Job], width: int, room: int) -> list[tuple[Job, int]]:
        """Up to `room` tokens, likeliest first, for a batch of `width` that will sample `jobs`."""
        offers: list[tuple[float, Job, int]] = []
        for job in jobs:
            if drafter := self._drafters.get(job):
                draft = drafter.propose(min(room, _LONGEST_DRAFT))
                offers += [(chance, job, token) for token, chance in draft]
        # Chances never rise along a draft and the sort is stable, so each keeps its order.
        offers = sorted(offers, key=lambda offer: -offer[0])[:room]
        count = self.costs.affordable([chance for chance, _, _ in offers], len(jobs), width)
        return [(job, token) for _, job, token in offers[:count]]

    def _quotations(self, request: ModelRequest) -> Iterator[list[int]]:
        """The latest texts as a call's arguments would quote them, where that differs."""
        for message in request.messages[-_QUOTED_MESSAGES:] if request.tools else ():
            for text in (message.text, *(result.content for result in message.tool_results)):
                if (quoted := json.dumps(text, ensure_ascii=False)) != f'"{text}"':
                    yield self._tokenize(f" {quoted}")
