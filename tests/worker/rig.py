"""Ways to drive the real engine: in this process a step at a time, or through `LocalModel`."""

import asyncio
import random
import string
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import msgspec

from loopl_actors.protocol import wire
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.stream import ContentBlockDelta, Metadata
from model_worker.engine.drafter import Drafter
from model_worker.engine.loading import load
from tests.worker.toys import token_of

# Rounding moves a toy's logits by up to 0.02, in ways that depend on the batches and the processor.
NEAR_TIE = 0.05


def words(length, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=length))


def request(*texts, conversation="c", **fields):
    """The texts alternate between the user and the model."""
    turns = (Message("assistant" if n % 2 else "user", text) for n, text in enumerate(texts))
    return ModelRequest(conversation, tuple(turns), **fields)


def raw(value):
    return msgspec.Raw(msgspec.json.encode(value))


@dataclass
class Answer:
    events: list

    @property
    def text(self):
        return "".join(e.delta for e in self.events if isinstance(e, ContentBlockDelta))

    @property
    def done(self):
        return any(isinstance(event, Metadata) for event in self.events)

    @property
    def usage(self):
        return self.events[-1].usage

    @property
    def stop_reason(self):
        return self.events[-2].stop_reason


class Rig:
    def __init__(self, path, **settings):
        self.answers = defaultdict(lambda: Answer([]))
        self.failures = {}
        self.stats = wire.Stats()
        self.ids = count()
        defaults = {"context_length": 1024, "max_tokens": 24, "threads": 1}
        self.engine = load(path, wire.Settings(**defaults | settings), self.receive)
        # Measured times would decide the drafts. When every step costs 1, there are plenty.
        self.engine.clock = count().__next__

    def receive(self, report):
        match wire.decode_report(wire.encode(report)):
            case wire.Events(id, events):
                self.answers[id].events += events
            case wire.Failed() as failure:
                self.failures[failure.id] = failure
            case wire.Stats() as stats:
                self.stats = stats

    def start(self, request):
        id = next(self.ids)
        self.engine.generate(id, raw(request))
        return id

    def finish(self):
        while self.engine.busy:
            self.engine.step()

    def ask_all(self, requests):
        ids = [self.start(request) for request in requests]
        self.finish()
        assert not self.failures
        return [self.answers[id] for id in ids]

    def ask(self, request):
        return self.ask_all([request])[0]

    def prepare(self, request):
        self.engine.prepare(raw(request))
        while self.engine.idle_prefill.pending:
            self.engine.start_idle_prefill()
            self.finish()


def cold(path, request, **settings):
    """The reply of a fresh engine that drafts nothing."""
    rig = Rig(path, **settings)
    rig.engine.drafter = Drafter()
    return rig.ask(request).text


def assert_as_cold(text, path, request, **settings):
    """A toy's `text` is the `cold` reply, except that one near tie may have gone the other way."""
    rig, letters, ties = Rig(path, **settings), iter(text), []
    rig.engine.drafter, real = Drafter(), rig.engine.context.logits

    def logits(row):
        found, token = real(row).copy(), token_of(next(letters, " "))
        if not ties and found.argmax() != token:
            ties.append(token)
            found[token] += NEAR_TIE
        return found

    rig.engine.context.logits = logits
    expected = rig.ask(request).text
    assert text == expected, f"{text!r} is not {expected!r}"


async def collect(model, request):
    return Answer([event async for event in model.stream(request)])


def ask(model, request):
    return asyncio.run(collect(model, request))
