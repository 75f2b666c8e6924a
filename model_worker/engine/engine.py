"""The serving loop's core: takes requests, runs batches through llama.cpp, and sends events."""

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
    NoVisionError,
)
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.stream import Loading, Metadata, Usage
from model_worker.engine.drafter import Drafter
from model_worker.engine.generation import Generation
from model_worker.engine.idle_prefill import IdlePrefill
from model_worker.engine.sampling import Sampler, Sampling
from model_worker.engine.scheduler import Batch, Scheduler, Sequence
from model_worker.engine.sequence_builder import SequenceBuilder
from model_worker.kv.context import KVContext
from model_worker.kv.prefix_cache import Owner, PrefixCache
from model_worker.repacking import Repacker

Drafts = dict[Sequence, list[int]]

_SLOW_READ_S = 2.0

_decode_request = msgspec.json.Decoder(ModelRequest).decode


@dataclass(eq=False)
class _Request:
    id: int
    seq: Sequence
    generation: Generation
    started: float | None = None
    reading: bool = True


@dataclass(kw_only=True)
class Engine:
    """Serves many requests at once, a step at a time, on one thread.

    A fault in one request fails that request. `ModelCrashedError` is raised when the context
    can no longer be trusted.
    """

    name: str
    context: KVContext
    repacker: Repacker
    cache: PrefixCache
    scheduler: Scheduler
    builder: SequenceBuilder
    idle_prefill: IdlePrefill
    drafter: Drafter
    settings: wire.Settings
    sampling: Sampling
    clock: Callable[[], float]
    send: Callable[[wire.Report], None]
    _requests: dict[Sequence, _Request] = field(default_factory=dict)
    _totals: Counter[str] = field(default_factory=Counter)
    _evaluation_s: float = 0.0
    _just_answered: bool = False

    @property
    def busy(self) -> bool:
        return bool(self._requests or self.idle_prefill.seq)

    @property
    def expecting(self) -> bool:
        """Whether only background work is left, and an interactive run may be about to go on."""
        return self._just_answered and not self.scheduler.interactive

    def generate(self, id: int, encoded: msgspec.Raw) -> None:
        """Queue a request. Its events are sent by the steps that follow."""
        with self._isolated(id):
            request = self.builder.suited(_decode_request(encoded))
            prompt, decoder = self.builder.chat.start(request)
            seq = self.builder.build(request, prompt)
            if seq.tiles:  # The sampler and the drafter know only the vocabulary's tokens.
                prompt = [max(token, 0) for token in seq.tokens]
            room = self.builder.context_length - len(prompt)
            limit = len(prompt) + min(room, self.settings.max_tokens or room)
            sampler = Sampler(self.sampling, self.settings.seed)
            generation = Generation(prompt, limit, decoder, sampler)
            self.idle_prefill.preempt(seq.owner)
            self._submit(seq)
            active = self._requests[seq] = _Request(id, seq, generation)
            self.drafter.start(request, generation)
            generation.force()
            self._extend(active)

    def cancel(self, id: int) -> None:
        for active in [active for active in self._requests.values() if active.id == id]:
            self._end(active)

    def prepare(self, encoded: msgspec.Raw) -> None:
        """Take a hint: the start of a prompt that is expected soon."""
        with suppress(msgspec.DecodeError, RecursionError):
            request = _decode_request(encoded)
            # A hint can arrive after the request that it prepares for.
            if all(seq.owner != (request.conversation, request.store) for seq in self._requests):
                self.idle_prefill.add(request)

    def start_idle_prefill(self) -> None:
        """Call only when a hint is pending and the engine is not `busy`."""
        if seq := self.idle_prefill.take():
            self._submit(seq)

    def forget(self, owner: Owner) -> None:
        for active in [active for active in self._requests.values() if active.seq.owner == owner]:
            self._end(active)
            self.send(wire.Failed(active.id, "unavailable", "the conversation was forgotten"))
        self.idle_prefill.forget(owner)
        self.cache.forget(owner)
        self.drafter.forget(owner)
        self.builder.chat.forget()
        if self.builder.vision:
            self.builder.vision.forget()

    def shut_down(self) -> None:
        self.idle_prefill.stop()
        for active in list(self._requests.values()):
            self._end(active)
        self.idle_prefill.hold_prefixes()
        self.cache.save()

    def rest(self) -> None:
        """Call when the engine has been idle for a while."""
        self.cache.save()
        self.idle_prefill.renew_prefixes()

    def step(self) -> None:
        """Schedule a batch, add drafts to it, evaluate it, and sample each reply that is due."""
        self._just_answered = False
        self.context.before_step(self.cache)
        batch = self.scheduler.next_batch()
        drafts: Drafts = {}
        if any(seq.at_image for seq in batch):
            self._evaluate_image(*next(iter(batch.items())))
        else:
            drafts = self._draft(batch)
            rows = self._evaluate(batch, drafts)
        for seq in batch.keys() & self._requests.keys():
            self._report_reading(self._requests[seq])
        for seq, draft in drafts.items():
            self._sample(self._requests[seq], draft, rows[seq])
        self.idle_prefill.after_step()
        self._send_stats()

    def _submit(self, seq: Sequence) -> None:
        if not self._requests:
            self.context.run_alone(self.cache, seq.owner, seq.kind, seq.tokens)
        self.scheduler.submit(seq)

    def _draft(self, batch: Batch) -> Drafts:
        """A draft, often empty, for each sequence that will be sampled after this batch."""
        due = {
            self._requests[seq].generation: seq
            for seq, size in batch.items()
            if size == seq.pending and seq in self._requests
        }
        width = sum(batch.values())
        room = self.scheduler.width - width
        if rollback := self.context.rollback:  # Runs of unequal length would each take a pass.
            room = max(0, rollback + 1 - width) if len(batch) == 1 else 0
        guesses = self.drafter.propose(list(due), width, room)
        self.cache.make_room(width + len(guesses))
        drafts: Drafts = {seq: [] for seq in due.values()}
        for generation, token in guesses[: self.cache.free - width]:
            drafts[due[generation]].append(token)
        return drafts

    def _evaluate(self, batch: Batch, drafts: Drafts) -> dict[Sequence, int]:
        """Run the model. Returns the row of each sequence's last token before its draft."""
        runs, rows, width, started = [], {}, 0, time.perf_counter()
        for seq, size in batch.items():
            assert seq.slot
            tokens = seq.tokens[seq.evaluated : seq.evaluated + size] + drafts.get(seq, [])
            outputs = len(drafts[seq]) + 1 if seq in drafts else 0
            runs.append((seq.slot.seq_id, seq.slot.position(seq.evaluated), tokens, outputs))
            rows[seq], width = width + size - 1, width + len(tokens)
            active = self._requests.get(seq)
            prompt = active.generation.prompt_length if active else len(seq.tokens)
            self._totals["prefilled_tokens"] += min(size, max(0, prompt - seq.evaluated))
            self.cache.extend(seq.slot, tokens)
            if active and active.started is None:
                active.started = started
        self.repacker.before_batch(width)
        before = self.clock()
        self.context.decode(runs)
        self.drafter.observe(width, self.clock() - before)
        self._totals["steps"] += 1
        self._evaluation_s += time.perf_counter() - started
        return rows

    def _evaluate_image(self, seq: Sequence, size: int) -> None:
        """Run the model on the next rows of a tile, which is encoded first unless it has been."""
        vision, slot, span = self.builder.vision, seq.slot, seq.next_tile
        assert vision and slot and span
        active, started = self._requests.get(seq), time.perf_counter()
        try:
            embeddings = vision.embeddings(span)
        except Exception as error:
            self._fail(active.id, error) if active else self.idle_prefill.preempt(seq.owner)
            return
        if active and active.started is None:
            active.started = started
        first, at = seq.evaluated - span.start, slot.position(span.start)
        positions = (span.tile.position(at, row) for row in range(first, first + size))
        self.cache.extend(slot, seq.tokens[seq.evaluated : seq.evaluated + size])
        self.repacker.before_batch(size)
        rows = embeddings[first : first + size]
        self.context.decode_image(slot.seq_id, rows, positions, causal=not span.whole)
        self._totals.update(steps=1, prefilled_tokens=size)
        self._totals["encoded_image_tokens"] = vision.encoded_tokens
        self._evaluation_s += time.perf_counter() - started

    def _report_reading(self, active: _Request) -> None:
        """Once a prompt has taken a while, say how far it has come after each of its batches."""
        seq, prompt = active.seq, active.generation.prompt_length
        slow = active.started and time.perf_counter() - active.started > _SLOW_READ_S
        if active.reading and slow:
            cached = seq.cached or 0
            fraction = min(1.0, max(0, seq.evaluated - cached) / max(1, prompt - cached))
            self.send(wire.Events(active.id, [Loading("read", self.name, fraction)]))
        active.reading &= seq.evaluated < prompt

    def _sample(self, active: _Request, draft: list[int], row: int) -> None:
        """Advance a reply, and drop the rejected part of its draft from the cache."""
        assert active.seq.slot
        before = len(active.seq.tokens)
        with self._isolated(active.id):
            accepted = active.generation.advance(draft, lambda n: self.context.logits(row + n))
            self.cache.cut(active.seq.slot, before + accepted, draft=True)
            self._totals["drafted_tokens"] += len(draft)
            self._totals["accepted_tokens"] += accepted
            self._extend(active)

    def _extend(self, active: _Request) -> None:
        """Hand a reply's new tokens to the scheduler, and its new events to the host."""
        seq, generation = active.seq, active.generation
        new = generation.tokens[len(seq.tokens) :]
        self._totals["generated_tokens"] += len(new)
        seq.tokens += new
        events = generation.take_events()
        if generation.ended:
            prompt = generation.prompt_length
            cached = min(active.seq.cached or 0, prompt)
            usage = Usage(prompt, len(generation.tokens) - prompt, cached)
            events.append(Metadata(usage, active.started and time.perf_counter() - active.started))
            self._send_stats()
            self._end(active)
            self._just_answered |= not seq.background
        if events:
            self.send(wire.Events(active.id, [*events]))

    def _send_stats(self) -> None:
        self.send(wire.Stats(evaluation_s=self._evaluation_s, **self._totals))

    def _end(self, active: _Request) -> None:
        del self._requests[active.seq]
        self.scheduler.remove(active.seq)
        self.drafter.finish(active.generation)

    @contextmanager
    def _isolated(self, id: int) -> Iterator[None]:
        """Turn an error into the failure of this request alone."""
        try:
            yield
        except ModelCrashedError:
            raise
        except ContextWindowOverflowError as error:
            self.send(wire.Failed(id, "overflow", str(error)))
        except NoVisionError as error:
            self.send(wire.Failed(id, "no_vision", str(error)))
        except Exception as error:
            self._fail(id, error)

    def _fail(self, id: int, error: Exception) -> None:
        self.cancel(id)
        ours = isinstance(error, LooplError)
        cause = str(error) if ours else f"the model failed on this request: {error!r}"
        self.send(wire.Failed(id, "unavailable", " ".join(cause.split())))
