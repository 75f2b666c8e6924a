"""Keeps a reply in the tokens that it will have once it is part of a prompt.

A model sometimes writes `n`, `trace` where the tokenizer gives `nt`, `race`. Left alone, that would
have the rest of the reply evaluated again in the next cycle.
"""

from collections.abc import Sequence

from model_worker.kv.prefix_cache import common_prefix_length
from model_worker.llama import Vocabulary

WINDOW = 8


class Retokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._markers = frozenset(vocabulary.markers.values()) | vocabulary.eog

    def retokenize(self, tokens: Sequence[int]) -> tuple[int, list[int]] | None:
        """Where a few tokens first differ from the tokenizer's own, and its tokens from there.

        The first and the last must stay as they are: the text around them could move a boundary.
        """
        data = self._bytes(tokens)
        usual = self._vocabulary.tokenize(data.decode(errors="replace"), special=False)
        same = common_prefix_length(tokens, usual)
        if same in (0, len(tokens)) or usual[-1] != tokens[-1] or self._bytes(usual) != data:
            return None
        return (same, usual[same:]) if self._markers.isdisjoint([*tokens, *usual]) else None

    def _bytes(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._vocabulary.piece, tokens))
