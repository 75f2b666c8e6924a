"""Which guesses are worth adding to a batch."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, takewhile

from loopl_actors.protocol.content import Message
from loopl_actors.protocol.model import ModelRequest
from model_worker.dialects.dialect import Dialect
from model_worker.engine.generation import Generation
from model_worker.engine.scheduler import Sequence as Job
from model_worker.kv.prefix_cache import Owner
from model_worker.llama import Vocabulary
from model_worker.speculative.cached_replies import Analogy, CachedReply, Cue, analogies, described
from model_worker.speculative.costs import BatchCostModel, nominal
from model_worker.speculative.lookup import AcceptanceModel, Guess, NgramProposer

_LONGEST_DRAFT = 48
_GUESSES_A_STEP = 96  # Guessing is not free either, least of all beside a GPU.
_RECENT_MESSAGES = 16
_LARGEST_TILE = 16
_REMEMBERED_REPLIES = 128
_REMEMBERED_TOKENS = 256


class Speculator:
    """Drafts for the jobs that it has been told to `follow`.

    When `repeatable`, a lone job's drafts depend on its request alone, not on timings or on
    earlier replies: the width of a batch moves the last bits of its logits.
    """

    def __init__(self, vocabulary: Vocabulary, dialect: Dialect, *, repeatable: bool) -> None:
        self.costs = nominal() if repeatable else BatchCostModel()
        self._vocabulary, self._dialect, self._repeatable = vocabulary, dialect, repeatable
        self._odds = AcceptanceModel()
        self._precedents: deque[tuple[Owner, CachedReply]] = deque(maxlen=_REMEMBERED_REPLIES)
        self._drafters: dict[Job, tuple[NgramProposer, Cue]] = {}

    def follow(self, job: Job, request: ModelRequest, generation: Generation) -> None:
        recent = request.messages[-_RECENT_MESSAGES:]
        prompts = [n for n, message in enumerate(recent) if message.role == "user" and message.text]
        turn = max(prompts, default=0)
        after_result = any(message.tool_results for message in recent[-1:])
        cue = Cue.of(" ".join(_texts(recent[turn:])), after_result)
        drafter = NgramProposer(
            AcceptanceModel() if self._repeatable else self._odds,
            generation,
            asked=self._spellings(recent[turn:], plain=True),
            quoted=self._spellings(recent[:turn], plain=False),
            analogies=self._analogies(cue, request),
        )
        self._drafters[job] = drafter, cue

    def finish(self, job: Job) -> None:
        if job in self._drafters:
            drafter, cue = self._drafters.pop(job)
            drafter.follow()
            generation = drafter.generation
            tokens = job.tokens[generation.prompt_length :][:_REMEMBERED_TOKENS]
            if tokens and not self._repeatable:
                reply = b"".join(map(self._vocabulary.piece, tokens)).decode(errors="replace")
                precedent = CachedReply(cue, reply, frozenset(generation.forced))
                self._precedents.append((job.owner, precedent))

    def forget(self, owner: Owner) -> None:
        kept = [pair for pair in self._precedents if pair[0] != owner]
        self._precedents = deque(kept, maxlen=_REMEMBERED_REPLIES)

    def propose(self, jobs: Sequence[Job], width: int, room: int) -> list[tuple[Job, int]]:
        """Up to `room` tokens, likeliest first, for a batch of `width` that will sample `jobs`."""
        most = min(room, _LONGEST_DRAFT, _GUESSES_A_STEP // max(1, len(jobs)))
        offers = [(job, guess) for job in jobs for guess in islice(self._draft(job), most)]
        # Chances never rise along a draft and the sort is stable, so each keeps its order.
        offers.sort(key=lambda offer: -offer[1].chance)
        # A full tile can cost less than a ragged one, so guesses with no chance are on offer too.
        if jobs and jobs[0] in self._drafters:
            padding = -(width + len(offers)) % _LARGEST_TILE
            offers += [(jobs[0], Guess(jobs[0].tokens[-1], 0, 0))] * padding
        count = self.costs.affordable([guess.gain for _, guess in offers[:room]], len(jobs), width)
        return [(job, guess.token) for job, guess in offers[:count]]

    def _draft(self, job: Job) -> Iterator[Guess]:
        guesses = self._drafters[job][0].propose() if job in self._drafters else iter(())
        return takewhile(lambda guess: guess.token not in self._vocabulary.eog, guesses)

    def _analogies(self, cue: Cue, request: ModelRequest) -> Iterator[Analogy]:
        tools = () if cue.after_result else request.tools  # A description stands for a prompt.
        precedents = [described(tool, self._dialect) for tool in tools]
        precedents += (precedent for _, precedent in self._precedents)
        yield from analogies(cue, precedents, partial(self._vocabulary.tokenize, special=True))

    def _spellings(self, messages: Sequence[Message], plain: bool) -> Iterator[list[int]]:
        """Prompts and results as a call would quote them and, if `plain`, as they are."""
        for text in _texts(messages):
            quoted = json.dumps(text, ensure_ascii=False)[1:-1]
            for spelling in [text] * plain + [quoted] * (quoted != text):
                yield self._vocabulary.tokenize(spelling, special=False)


def _texts(messages: Sequence[Message]) -> Iterator[str]:
    """The prompts and the results."""
    for message in messages:
        if message.role == "user":
            yield from filter(None, (message.text, *(r.content for r in message.tool_results)))
