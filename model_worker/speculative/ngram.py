"""Prompt lookup: drafts from the request's own text, and from the reply so far."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain

from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.generation import Generation
from model_worker.speculative.proposer import END, Corpus, Proposer, pack, recent_inputs


class NgramProposer(Proposer):
    """Suits a reply that copies its input, as a call that rewrites a file does."""

    def corpora(self, request: ModelRequest, generation: Generation) -> list[Corpus]:
        earlier, latest = recent_inputs(request)
        prompt = generation.tokens[: generation.prompt_length]
        return [
            _Inputs(self._tokenize(latest, plain=True)),
            _Context(chain([prompt], self._tokenize(earlier, plain=False))),
        ]

    def _tokenize(self, texts: list[str], plain: bool) -> Iterator[list[int]]:
        """Texts as a JSON string would quote them and, if `plain`, as they are."""
        for text in texts:
            quoted = json.dumps(text, ensure_ascii=False)[1:-1]
            for spelling in [text] * plain + [quoted] * (quoted != text):
                yield self.vocabulary.tokenize(spelling, special=False)


class _Inputs(Corpus):
    def __init__(self, texts: Iterable[list[int]]) -> None:
        self._texts = texts

    @cached_property
    def _packed(self) -> str:
        return "".join(pack(text) + END for text in self._texts)

    def text(self, reply: str) -> str:
        return self._packed


class _Context(_Inputs):
    fallback = True  # It repeats much of the other corpora.

    def text(self, reply: str) -> str:
        return self._packed + reply
