"""Requests in, batches through llama.cpp, events out."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import msgspec

from loopl_actors.protocol import wire
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    LooplError,
    ModelCrashedError,
)
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.stream import Metadata, Usage
from model_worker.engine.generation import Generation
from model_worker.engine.idle_prefill import IdlePrefill
from model_worker.engine.retokenizer import Retokenizer
from model_worker.engine.sampling import Sampler, Sampling
from model_worker.engine.scheduler import Scheduler, Sequence
from model_worker.engine.sequence_builder import SequenceBuilder
from model_worker.kv.offloading import OffloadingContext
from model_worker.kv.prefix_cache import Owner, PrefixCache
from model_worker.llama import Context
from model_worker.speculative.speculator import Speculator

_decode_request = msgspec.json.Decoder(ModelRequest).decode


@dataclass(eq=False)
class _Call:
    id: int
    seq: Sequence
    generation: Generation
    started: float | None = None


@dataclass(kw_only=True)
class Engine:
    """Serves many requests at once, a step at a time, on one thread.

    A fault in one request fails that request. `ModelCrashedError` is raised when the context
    can no longer be trusted.
    """

    context: Context
    cache: PrefixCache
    scheduler: Scheduler
    jobs: SequenceBuilder
    hints: IdlePrefill
    speculator: Speculator
    settings: wire.Settings
    sampling: Sampling
    retokenizer: Retokenizer | None
    drafting: bool
    clock: Callable[[], float]
    send: Callable[[wire.Report], None]
    _calls: dict[Sequence, _Call] = field(default_factory=dict)
    _totals: Counter[str] = field(default_factory=Counter)
    _evaluation_s: float = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._calls or self.hints.seq)

    def generate(self, id: int, encoded: msgspec.Raw) -> None:
        with self._contained(id):
            request = _decode_request(encoded)
            prompt, decoder = self.jobs.chat.start(request)
            seq = self.jobs.for_reply(request, prompt)
            room = self.jobs.context_length - len(seq.tokens)
            limit = len(seq.tokens) + min(room, self.settings.max_tokens or room)
            sampler = Sampler(self.sampling, self.settings.seed)
            generation = Generation(seq.tokens, limit, decoder, sampler, self.retokenizer)
            self.hints.overtake(seq.owner)
            self._submit(seq)
            call = self._calls[seq] = _Call(id, seq, generation)
            if self.drafting:
                self.speculator.follow(seq, request, generation)
            generation.force()
            self._totals["generated_tokens"] += len(seq.tokens) - generation.prompt_length
            self._report(call)

    def cancel(self, id: int) -> None:
        for call in [call for call in self._calls.values() if call.id == id]:
            self._end(call)

    def prepare(self, encoded: msgspec.Raw) -> None:
        with suppress(msgspec.DecodeError, RecursionError):
            request = _decode_request(encoded)
            # A hint can arrive after the request that it foretold.
            if all(seq.owner != (request.conversation, request.store) for seq in self._calls):
                self.hints.add(request)

    def take_hint(self) -> None:
        """Call only when a hint is pending and the engine is not `busy`."""
        if seq := self.hints.take():
            self._submit(seq)

    def forget(self, owner: Owner) -> None:
        for call in [call for call in self._calls.values() if call.seq.owner == owner]:
            self._end(call)
            self.send(wire.Failed(call.id, "unavailable", "the conversation was forgotten"))
        self.hints.forget(owner)
        self.cache.forget(owner)
        self.speculator.forget(owner)
        self.jobs.chat.forget()

    def shut_down(self) -> None:
        self.hints.stop()
        for call in list(self._calls.values()):
            self._end(call)
        self.cache.save()

    def step(self) -> None:
        if isinstance(self.context, OffloadingContext):
            self.context.tidy(self.cache)
        batch = self.scheduler.next_batch()
        drafts = self._draft(batch)
        self._evaluate(batch, drafts)
        row = 0
        for seq, size in batch.items():
            row += size
            if seq in drafts:
                self._advance(self._calls[seq], drafts[seq], row - 1)
                row += len(drafts[seq])
        self.hints.settle()
        self._send_stats()

    def _submit(self, seq: Sequence) -> None:
        if isinstance(self.context, OffloadingContext) and not self._calls:
            self.context.clear_for(seq, self.cache)
        self.scheduler.submit(seq)

    def _draft(self, batch: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """A draft, often empty, for each job that will be sampled after this batch."""
        ready = [seq for seq, size in batch.items() if size == seq.pending and seq in self._calls]
        width = sum(batch.values())
        guesses = self.speculator.propose(ready, width, self.scheduler.width - width)
        self.cache.make_room(width + len(guesses))
        drafts: dict[Sequence, list[int]] = {seq: [] for seq in ready}
        for seq, token in guesses[: self.cache.free - width]:
            drafts[seq].append(token)
        return drafts

    def _evaluate(self, batch: dict[Sequence, int], drafts: dict[Sequence, list[int]]) -> None:
        runs, started = [], time.perf_counter()
        for seq, size in batch.items():
            assert seq.slot
            tokens = seq.tokens[seq.done : seq.done + size] + drafts.get(seq, [])
            outputs = len(drafts[seq]) + 1 if seq in drafts else 0
            runs.append((seq.slot.seq_id, seq.done, tokens, outputs))
            call = self._calls.get(seq)
            prompt = call.generation.prompt_length if call else len(seq.tokens)
            self._totals["prefilled_tokens"] += min(size, max(0, prompt - seq.done))
            self.cache.extend(seq.slot, tokens)
            if call and call.started is None:
                call.started = started
        before = self.clock()
        self.context.decode(runs)
        self.speculator.costs.observe(sum(len(run[2]) for run in runs), self.clock() - before)
        self._totals["steps"] += 1
        self._evaluation_s += time.perf_counter() - started

    def _advance(self, call: _Call, draft: list[int], row: int) -> None:
        assert call.seq.slot
        before = len(call.seq.tokens)
        with self._contained(call.id):
            right = call.generation.advance(draft, lambda n: self.context.logits(row + n))
            self.cache.cut(call.seq.slot, before + right)
            self._totals["generated_tokens"] += len(call.seq.tokens) - before
            self._totals["drafted_tokens"] += len(draft)
            self._totals["accepted_tokens"] += max(0, right)
            self._report(call)

    def _report(self, call: _Call) -> None:
        generation = call.generation
        events = generation.take_events()
        if generation.ended:
            prompt = generation.prompt_length
            cached = min(call.seq.cached or 0, prompt)
            usage = Usage(prompt, len(generation.tokens) - prompt, cached)
            events.append(Metadata(usage, call.started and time.perf_counter() - call.started))
            self._send_stats()
            self._end(call)
        if events:
            self.send(wire.Events(call.id, events))

    def _send_stats(self) -> None:
        self.send(wire.Stats(evaluation_s=self._evaluation_s, **self._totals))

    def _end(self, call: _Call) -> None:
        del self._calls[call.seq]
        self.scheduler.remove(call.seq)
        self.speculator.finish(call.seq)

    @contextmanager
    def _contained(self, id: int) -> Iterator[None]:
        try:
            yield
        except ModelCrashedError:
            raise
        except ContextWindowOverflowError as error:
            self.send(wire.Failed(id, "overflow", str(error)))
        except Exception as error:
            self.cancel(id)
            ours = isinstance(error, LooplError)
            cause = str(error) if ours else f"the model failed on this request: {error!r}"
            self.send(wire.Failed(id, "unavailable", " ".join(cause.split())))
