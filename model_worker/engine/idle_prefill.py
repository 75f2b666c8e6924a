"""Prefills prompts that the host expects to send, while no request is waiting."""

from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.scheduler import Scheduler, Sequence
from model_worker.engine.sequence_builder import SequenceBuilder
from model_worker.kv.prefix_cache import Owner, PrefixCache, common_prefix_length

_PENDING = 16
_FORGOTTEN = 1024


class IdlePrefill:
    """Keeps each conversation's latest hint, a `wire.Prepare`, and runs one at a time as `seq`."""

    def __init__(self, builder: SequenceBuilder, cache: PrefixCache, scheduler: Scheduler) -> None:
        self.pending: dict[Owner, ModelRequest] = {}
        self.seq: Sequence | None = None
        self._builder, self._cache, self._scheduler = builder, cache, scheduler
        self._forgotten: dict[Owner, None] = {}

    def add(self, request: ModelRequest) -> None:
        owner = request.conversation, request.store
        # How far a hint gets is a matter of timing, and only whole blocks hide that.
        if owner in self._forgotten or (self._scheduler.aligned and request.messages):
            return
        if self.seq and self.seq.owner == owner:
            self.stop()
        self.pending[owner] = request
        if len(self.pending) > _PENDING:
            self._drop(next(iter(self.pending)))

    def preempt(self, owner: Owner) -> None:
        """A request has come. It makes its conversation's hint stale, and the others wait."""
        self.stop()
        self._drop(owner)
        self._forgotten.pop(owner, None)

    def forget(self, owner: Owner) -> None:
        """Also refuse its hints that are still on their way, which would bring its text back."""
        self._drop(owner)
        self._forgotten[owner] = None
        if len(self._forgotten) > _FORGOTTEN:
            del self._forgotten[next(iter(self._forgotten))]

    def take(self) -> Sequence | None:
        """The newest hint as a sequence for the caller to submit, unless it is all cached."""
        owner, request = next(reversed(self.pending.items()))
        try:
            seq = self._builder.for_hint(request)
        except Exception:  # The request that follows the hint will report it.
            seq = Sequence(owner, [])
        known = (common_prefix_length(slot.tokens, seq.tokens) for slot in self._cache.slots)
        if max(known, default=0) < len(seq.tokens):
            self.seq = seq
        else:
            self._drop(owner)
        return self.seq

    def after_step(self) -> None:
        if self.seq and not self.seq.pending:
            self._drop(self.seq.owner)

    def stop(self) -> None:
        """Pause the prefill. What it has evaluated stays cached, and its hint stays pending."""
        if self.seq:
            self._scheduler.remove(self.seq)
            self.seq = None

    def _drop(self, owner: Owner) -> None:
        if self.seq and self.seq.owner == owner:
            self.stop()
        self.pending.pop(owner, None)
