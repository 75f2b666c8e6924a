"""Requests in, batches through llama.cpp, events out."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from loopl_actors.protocol import wire
from loopl_actors.protocol.errors import (
    ContextWindowOverflowError,
    LooplError,
    ModelCrashedError,
)
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.stream import Metadata, Usage
from model_worker.cache import Cache, Kind, Owner, common
from model_worker.costs import Costs
from model_worker.drafts import Drafter, Experience
from model_worker.generation import Generation
from model_worker.sampling import Sampler, Sampling
from model_worker.scheduler import Job, Scheduler

if TYPE_CHECKING:
    from model_worker.chat import Chat
    from model_worker.llama import Context, Vocabulary

_LONGEST_DRAFT = 32
_HINTS = 16

_decode_request = msgspec.json.Decoder(ModelRequest).decode


@dataclass(eq=False)
class _Call:
    id: int
    job: Job
    generation: Generation
    drafter: Drafter
    started: float | None = None
    forgotten: bool = False


@dataclass(kw_only=True)
class Engine:
    """Serves many requests at once, a step at a time, on one thread.

    A fault in one request fails that request. `ModelCrashedError` is raised when the context
    can no longer be trusted.
    """

    context: Context
    cache: Cache
    scheduler: Scheduler
    vocabulary: Vocabulary
    chat: Chat
    settings: wire.Settings
    sampling: Sampling
    context_length: int
    drafting: bool
    send: Callable[[wire.Report], None]
    hints: dict[Owner, ModelRequest] = field(default_factory=dict)
    _ahead: tuple[Job, ModelRequest] | None = None
    _calls: dict[Job, _Call] = field(default_factory=dict)
    _stats: wire.Stats = field(default_factory=wire.Stats)
    _costs: Costs = field(default_factory=Costs)
    _experience: Experience = field(default_factory=Experience)

    @property
    def busy(self) -> bool:
        return bool(self._calls or self._ahead)

    def generate(self, id: int, encoded: msgspec.Raw) -> None:
        with self._contained(id):
            request = _decode_request(encoded)
            job = self._job(request, self.chat.prompt(request))
            limit = len(job.tokens) + (self.settings.max_tokens or self.context_length)
            generation = Generation(
                job.tokens,
                min(limit, self.context_length),
                self.chat.reply(request),
                Sampler(self.sampling, self.settings.seed),
            )
            drafter = Drafter(self._experience, job.tokens, self._quotations(request))
            self._set_hint_aside()
            self.hints.pop(job.owner, None)
            call = self._calls[job] = _Call(id, job, generation, drafter)
            self.scheduler.submit(job)
            generation.force()
            self._stats.generated_tokens += len(job.tokens) - generation.prompt_length
            self._report(call)

    def cancel(self, id: int) -> None:
        for call in [call for call in self._calls.values() if call.id == id]:
            self._end(call)

    def prepare(self, encoded: msgspec.Raw) -> None:
        """Note a hint. Each conversation keeps its latest."""
        with suppress(msgspec.DecodeError, RecursionError):
            request = _decode_request(encoded)
            self.hints[request.conversation, request.store] = request
        if len(self.hints) > _HINTS:
            del self.hints[next(iter(self.hints))]

    def take_hint(self) -> None:
        """Start on the newest hint. Call it only when not `busy`."""
        _, request = self.hints.popitem()
        try:
            job = self._job(request, self.chat.prefix(request))
        except Exception:
            return  # The request that follows the hint will report it.
        if self.scheduler.aligned:
            del job.tokens[len(job.tokens) - len(job.tokens) % self.scheduler.width :]
        known = (common(slot.tokens, job.tokens) for slot in self.cache.slots)
        if max(known, default=0) < len(job.tokens):
            self._ahead = job, request
            self.scheduler.submit(job)

    def forget(self, owner: Owner) -> None:
        self._set_hint_aside()
        self.hints.pop(owner, None)
        for call in self._calls.values():
            if call.job.owner == owner:
                call.forgotten = True
        self.cache.forget(owner)
        self._experience.forget(owner)

    def save(self) -> None:
        self.cache.save()

    def shut_down(self) -> None:
        self._set_hint_aside()
        for call in list(self._calls.values()):
            self._end(call)
        self.save()

    def step(self) -> None:
        batch = self.scheduler.next_batch()
        drafts = self._draft(batch)
        self._evaluate(batch, drafts)
        row = 0
        for job, size in batch.items():
            row += size
            if job in drafts:
                self._advance(self._calls[job], drafts[job], row - 1)
                row += len(drafts[job])
        if self._ahead and not self._ahead[0].pending:
            self.scheduler.remove(self._ahead[0])
            self._ahead = None
        self.send(self._stats)

    def _job(self, request: ModelRequest, tokens: list[int]) -> Job:
        if len(tokens) >= self.context_length:
            raise ContextWindowOverflowError(
                f"the prompt needs {len(tokens)} tokens but the context holds "
                f"{self.context_length}; shorten it or raise context_length"
            )
        kind: Kind = "latest" if request.messages else "system"
        job = Job((request.conversation, request.store), tokens, kind)
        if self.cache.checkpointed and request.messages:
            opening = msgspec.structs.replace(request, messages=())
            stable: dict[Kind, ModelRequest] = {"checkpoint": request, "system": opening}
            for kind, part in stable.items():
                length = min(common(self.chat.prefix(part), tokens), len(tokens) - 1)
                length -= length % self.scheduler.width if self.scheduler.aligned else 0
                if length > 0:
                    job.checkpoints[length] = kind
        return job

    def _quotations(self, request: ModelRequest) -> Iterator[list[int]]:
        """The latest texts as a call's arguments would quote them, where that differs."""
        for message in request.messages[-5:] if request.tools and self.drafting else ():
            for text in (message.text, *(result.content for result in message.tool_results)):
                if (quoted := json.dumps(text, ensure_ascii=False)) != f'"{text}"':
                    yield self.vocabulary.tokenize(f" {quoted}", special=False)

    def _draft(self, batch: dict[Job, int]) -> dict[Job, list[int]]:
        """A draft, often empty, for each job that will be sampled after this batch."""
        ready = [job for job, size in batch.items() if size == job.pending and job in self._calls]
        width = sum(batch.values())
        room = self.scheduler.width - width if self.drafting else 0
        offers: list[tuple[float, Job, int]] = []
        for job in ready if room else ():
            call = self._calls[job]
            limit = min(room, _LONGEST_DRAFT, call.generation.limit - len(job.tokens) - 1)
            tokens, chances = call.drafter.propose(limit)
            offers += [(chance, job, token) for token, chance in zip(tokens, chances, strict=True)]
        # Chances never rise along a draft and the sort is stable, so each keeps its order.
        offers = sorted(offers, key=lambda offer: -offer[0])[:room]
        count = self._costs.affordable([offer[0] for offer in offers], len(ready), width)
        self.cache.make_room(width + count)
        drafts: dict[Job, list[int]] = {job: [] for job in ready}
        for _, job, token in offers[: min(count, self.cache.free - width)]:
            drafts[job].append(token)
        return drafts

    def _evaluate(self, batch: dict[Job, int], drafts: dict[Job, list[int]]) -> None:
        runs, started = [], time.perf_counter()
        for job, size in batch.items():
            assert job.slot
            tokens = job.tokens[job.done : job.done + size] + drafts.get(job, [])
            outputs = len(drafts[job]) + 1 if job in drafts else 0
            runs.append((job.slot.sequence, job.done, tokens, outputs))
            call = self._calls.get(job)
            prompt = call.generation.prompt_length if call else len(job.tokens)
            self._stats.prefilled_tokens += min(size, max(0, prompt - job.done))
            self.cache.extend(job.slot, tokens)
            if call and call.started is None:
                call.started = started
        self.context.decode(runs)
        seconds = time.perf_counter() - started
        self._costs.observe(sum(len(run[2]) for run in runs), seconds)
        self._stats.steps += 1
        self._stats.evaluation_s += seconds

    def _advance(self, call: _Call, draft: list[int], row: int) -> None:
        assert call.job.slot
        with self._contained(call.id):
            before = len(call.job.tokens)
            right = call.generation.advance(draft, lambda n: self.context.logits(row + n))
            self.cache.cut(call.job.slot, before + right)
            self._stats.generated_tokens += len(call.job.tokens) - before
            self._stats.drafted_tokens += len(draft)
            self._stats.accepted_tokens += right
            self._report(call)

    def _report(self, call: _Call) -> None:
        generation = call.generation
        events = generation.take_events()
        if generation.ended:
            prompt = generation.prompt_length
            usage = Usage(
                prompt, len(generation.tokens) - prompt, min(call.job.cached or 0, prompt)
            )
            events.append(Metadata(usage, call.started and time.perf_counter() - call.started))
            self.send(self._stats)
        if events:
            self.send(wire.Events(call.id, events))
        if generation.ended:
            self._end(call)

    def _end(self, call: _Call) -> None:
        job, prompt = call.job, call.generation.prompt_length
        if self.scheduler.aligned and job.slot:
            # Only whole blocks of a prompt are evaluated the same way every time.
            kept = min(prompt, job.done)
            self.cache.cut(job.slot, kept - kept % self.scheduler.width)
        del self._calls[job]
        self.scheduler.remove(job)
        if call.forgotten:
            self.cache.forget(job.owner)
        elif self.drafting and len(job.tokens) > prompt:
            call.drafter.follow()
            self._experience.remember(job.owner, job.tokens, prompt)

    def _set_hint_aside(self) -> None:
        if self._ahead:
            job, request = self._ahead
            self._ahead = None
            self.scheduler.remove(job)
            self.hints.setdefault(job.owner, request)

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
            cause = (
                f"{error}" if isinstance(error, LooplError) else f"the request failed: {error!r}"
            )
            self.send(wire.Failed(id, "unavailable", " ".join(cause.split())))
