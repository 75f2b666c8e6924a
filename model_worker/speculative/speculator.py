"""Chooses which draft tokens are worth their place in a batch."""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.drafter import Drafter
from model_worker.engine.generation import Generation
from model_worker.kv.prefix_cache import Owner
from model_worker.llama import Vocabulary
from model_worker.speculative import ngram, recent_replies
from model_worker.speculative.acceptance import AcceptanceModel
from model_worker.speculative.costs import BatchCostModel, nominal
from model_worker.speculative.lookup import Guess, Lookup

PROPOSERS = (recent_replies.RecentReplyProposer, ngram.NgramProposer)

_LONGEST_DRAFT = 48
_GUESSES_A_STEP = 96  # Guessing is not free either, least of all beside a GPU.
_LARGEST_TILE = 16


class Speculator(Drafter):
    """Drafts from the `PROPOSERS`, as far as the expected gain outweighs a wider batch's cost.

    When `repeatable`, a lone request's drafts depend on it alone, not on timings or on earlier
    replies: the width of a batch moves the last bits of its logits.
    """

    def __init__(self, vocabulary: Vocabulary, *, repeatable: bool) -> None:
        self.costs = nominal() if repeatable else BatchCostModel()
        self._vocabulary, self._repeatable = vocabulary, repeatable
        self._proposers = [make(vocabulary) for make in PROPOSERS]
        self._weights = {name: w for each in PROPOSERS for name, w in each.weights.items()}
        self.acceptance = AcceptanceModel(self._weights)
        self._replies: dict[Generation, tuple[ModelRequest, Lookup]] = {}

    def start(self, request: ModelRequest, generation: Generation) -> None:
        model = AcceptanceModel(self._weights) if self._repeatable else self.acceptance
        corpora = (each for p in self._proposers for each in p.corpora(request, generation))
        self._replies[generation] = request, Lookup(model, generation, corpora)

    def propose(
        self, generations: Sequence[Generation], width: int, room: int
    ) -> list[tuple[Generation, int]]:
        most = min(room, _LONGEST_DRAFT, _GUESSES_A_STEP // max(1, len(generations)))
        offers = [(g, guess) for g in generations for guess in islice(self._draft(g), most)]
        # Chances never rise along a draft and the sort is stable, so each keeps its order.
        offers.sort(key=lambda offer: -offer[1].chance)
        # A full tile can cost less than a partial one, so padding is on offer too.
        for first in generations[:1]:
            padding = -(width + len(offers)) % _LARGEST_TILE
            offers += [(first, Guess(first.tokens[-1], 0, 0))] * padding
        gains = [guess.gain for _, guess in offers[:room]]
        count = self.costs.affordable(gains, len(generations), width)
        return [(generation, guess.token) for generation, guess in offers[:count]]

    def observe(self, width: int, seconds: float) -> None:
        self.costs.observe(width, seconds)

    def finish(self, generation: Generation) -> None:
        if (reply := self._replies.pop(generation, None)) and not self._repeatable:
            request, lookup = reply
            lookup.learn()
            for proposer in self._proposers:
                proposer.finish(request, generation)

    def forget(self, owner: Owner) -> None:
        for proposer in self._proposers:
            proposer.forget(owner)

    def _draft(self, generation: Generation) -> Iterator[Guess]:
        guesses = self._replies[generation][1].draft()
        return takewhile(lambda guess: guess.token not in self._vocabulary.eog, guesses)
