"""Prefills prompts that the host expects to send, while no request is waiting."""

from collections.abc import Callable
from datetime import date

from msgspec.structs import replace

from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.scheduler import Scheduler, Sequence
from model_worker.engine.sequence_builder import SequenceBuilder
from model_worker.kv.prefix_cache import Owner, PrefixCache, common_prefix_length

_PENDING = 16
_FORGOTTEN = 1024


class IdlePrefill:
    """Keeps each conversation's latest hint, a `wire.Prepare`, and runs one at a time as `seq`.

    A hint with no messages is an agent's system prompt and tools. It passes to the owner that
    `prefix_owner` names, and is the only text that is ever saved under that name.
    """

    def __init__(
        self,
        builder: SequenceBuilder,
        cache: PrefixCache,
        scheduler: Scheduler,
        prefix_owner: Callable[[ModelRequest], Owner],
    ) -> None:
        self.pending: dict[Owner, ModelRequest] = {}
        self.seq: Sequence | None = None
        self._builder, self._cache, self._scheduler = builder, cache, scheduler
        self._forgotten: dict[Owner, None] = {}
        self._prefix_owner = prefix_owner
        self._prefixes: dict[Owner, ModelRequest] = {}
        self._day = date.today()

    def add(self, request: ModelRequest) -> None:
        if not request.messages:
            request = self._add_prefix(request)
        owner = request.conversation, request.store
        # How far a hint gets is a matter of timing, and only whole blocks hide that.
        if owner in self._forgotten or (self._scheduler.aligned and request.messages):
            return
        if self.seq and self.seq.owner == owner:
            self.stop()
        self.pending[owner] = request
        if len(self.pending) > _PENDING:
            self._drop(next(iter(self.pending)))

    def renew_prefixes(self) -> None:
        """Many templates show the date, so on a new day the system prompts are read again."""
        if self._day != date.today():
            self._day = date.today()
            self.pending |= self._prefixes

    def hold_prefixes(self) -> None:
        """Give each pending system prompt what requests have evaluated of it, ready for saving."""
        for owner in self.pending.keys() & self._prefixes.keys():
            self._hold(self._sequence(owner), spare=0)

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
        owner = next(reversed(self.pending))
        seq = self._sequence(owner)
        if seq.kind == "system":
            self._hold(seq, spare=self._cache.capacity)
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

    def _add_prefix(self, request: ModelRequest) -> ModelRequest:
        owner = self._prefix_owner(request)
        if owner not in self._cache.prefixes:
            self._cache.prefixes.append(owner)
        request = self._prefixes[owner] = replace(request, conversation=owner[0], store=owner[1])
        self._prefixes = {each: self._prefixes[each] for each in self._cache.prefixes}
        return request

    def _sequence(self, owner: Owner) -> Sequence:
        try:
            return self._builder.for_hint(self.pending[owner])
        except Exception:  # The request that follows the hint will report it.
            return Sequence(owner, [])

    def _hold(self, seq: Sequence, spare: int) -> None:
        """Give it a slot with what is in memory, or is on disk and fits in `spare` cells."""
        self._cache.release(self._cache.acquire(seq.owner, seq.kind, seq.tokens, spare))

    def _drop(self, owner: Owner) -> None:
        if self.seq and self.seq.owner == owner:
            self.stop()
        self.pending.pop(owner, None)
