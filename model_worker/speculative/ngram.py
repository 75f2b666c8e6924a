"""Prompt lookup: drafts from the request's own text, and from the reply so far."""

import json
from collections.abc import Iterator

from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.generation import Generation
from model_worker.speculative.proposer import END, Corpus, Proposer, inputs, pack


class NgramProposer(Proposer):
    """Suits a reply that copies its input, as a call that rewrites a file does."""

    def corpora(self, request: ModelRequest, generation: Generation) -> Iterator[Corpus]:
        earlier, latest = inputs(request)
        prompt = pack(generation.tokens[: generation.prompt_length]) + END
        yield Corpus("".join(self._packed(latest, plain=True)))
        yield Corpus(prompt + "".join(self._packed(earlier, plain=False)), is_context=True)

    def _packed(self, texts: list[str], plain: bool) -> Iterator[str]:
        """Texts as a JSON string would quote them and, if `plain`, as they are."""
        for text in texts:
            quoted = json.dumps(text, ensure_ascii=False)[1:-1]
            for spelling in [text] * plain + [quoted] * (quoted != text):
                yield pack(self.vocabulary.tokenize(spelling, special=False)) + END
