"""The llama.cpp context as the engine and the prefix cache use it."""

from model_worker.kv.prefix_cache import Kind, Owner, PrefixCache
from model_worker.llama import Context


class KVContext(Context):
    """Keeps every cell in one pool of full size, so it ignores what `OffloadingContext` acts on."""

    def reserve(self, cells: int) -> None:
        """This many cells are about to be filled in all."""

    def before_step(self, cache: PrefixCache) -> None:
        """A batch is about to be scheduled."""

    def run_alone(self, cache: PrefixCache, owner: Owner, kind: Kind, tokens: list[int]) -> None:
        """A sequence is about to start, with no other running."""
