"""All that the engine knows of speculative decoding."""

from collections.abc import Sequence

from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.generation import Generation
from model_worker.kv.prefix_cache import Owner


class Drafter:
    """Supplies drafts: guesses at a reply's next tokens, which one batch then verifies.

    This class drafts nothing, so an engine that is given it has speculative decoding off.
    """

    def start(self, request: ModelRequest, generation: Generation) -> None:
        """A reply begins."""

    def propose(
        self, generations: Sequence[Generation], width: int, room: int
    ) -> list[tuple[Generation, int]]:
        """Up to `room` tokens, likeliest first, for a batch of `width` that samples these."""
        return []

    def observe(self, width: int, seconds: float) -> None:
        """A batch of this width took so long."""

    def finish(self, generation: Generation) -> None:
        """A reply has ended, or was cancelled."""

    def forget(self, owner: Owner) -> None:
        """Drop whatever is kept of a conversation's text."""
