"""Guessing, choosing widths and verifying, on scripted logits and a real vocabulary and grammar."""

import json
import random

import numpy as np
import pytest

from loopl_actors.protocol.content import Message, ToolResult, ToolSpec, ToolUse
from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.generation import Generation
from model_worker.engine.sampling import Sampler, Sampling
from model_worker.llama import Vocabulary
from model_worker.prompt.chat_format import ChatFormat
from model_worker.speculative import speculator
from model_worker.speculative.costs import BatchCostModel
from model_worker.speculative.speculator import Speculator

CPU = {1: 31, 2: 47, 3: 62, 4: 73, 8: 122, 12: 161, 16: 158, 32: 292, 64: 492}
GPU = {1: 10, 64: 14}
SAVE = ToolSpec(
    "save",
    "Save a text.",
    {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
)


@pytest.fixture(scope="module")
def vocabulary(tiny_gguf):
    return Vocabulary.from_file(tiny_gguf)


class Writer:
    """Makes the engine's choices for a model that is set on writing a given text."""

    def __init__(self, vocabulary):
        self.vocabulary, self.chat = vocabulary, ChatFormat(vocabulary)
        self.speculator = Speculator(vocabulary, repeatable=False)
        self.speculator.costs = BatchCostModel(CPU)
        self.masks = 0

    def write(self, messages, text, conversation="c"):
        """Returns how many tokens the reply took, and each step's draft and its right part."""
        request = ModelRequest(conversation, tuple(messages), tools=(SAVE,))
        prompt, reply = self.chat.start(request)
        start, mask = len(prompt), reply.mask
        wanted = [*self.vocabulary.tokenize(text, special=False), self.vocabulary.eos]

        def counted_mask(logits):
            self.masks += 1
            mask(logits)

        def logits(_):
            row = np.zeros(self.vocabulary.size, np.float32)
            row[wanted[len(generation.tokens) - start]] = 1
            return row

        reply.mask = counted_mask
        generation = Generation(prompt, 8192, reply, Sampler(Sampling(), None))
        self.speculator.start(request, generation)
        steps = []
        while not generation.ended:
            draft = [token for _, token in self.speculator.propose([generation], 1, 63)]
            steps.append((len(draft), generation.advance(draft, logits)))
        self.speculator.finish(generation)
        assert generation.tokens[start:] == wanted[: len(generation.tokens) - start]
        return len(generation.tokens) - start, steps


def call(text):
    return f"<tool_call>{json.dumps([{'name': 'save', 'arguments': {'text': text}}])}</tool_call>"


def test_first_picks_that_fit_cost_no_pass_over_the_vocabulary(vocabulary):
    writer = Writer(vocabulary)
    tokens, steps = writer.write([Message("user", "Go")], call(" ".join(map(str, range(30)))))
    assert tokens > 50 and writer.masks == 0
    assert len(steps) + sum(right for _, right in steps) < tokens  # The rest were forced.


def test_a_first_pick_that_breaks_the_schema_is_replaced(vocabulary):
    chat, request = (
        ChatFormat(vocabulary),
        ModelRequest("c", (Message("user", "Go"),), tools=(SAVE,)),
    )
    reply, opening = chat.start(request).decoder, call("").partition(' ""')[0]
    for token in vocabulary.tokenize(opening, special=False):
        reply.push(token)
    number, quote = (vocabulary.tokenize(text, special=False)[0] for text in ("7", ' "'))
    row = np.zeros(vocabulary.size, np.float32)
    row[[number, quote]] = 2, 1
    generation = Generation([], 1, reply, Sampler(Sampling(), None))
    assert generation.advance([number], lambda _: row) == 0
    assert generation.tokens == [quote]


@pytest.mark.parametrize("since", [[], [Message("assistant", "Read."), Message("user", "Go.")]])
def test_a_file_that_a_call_quotes_is_drafted_across_its_line_ends(vocabulary, since):
    chance = random.Random(0)
    file = "".join(f'name{chance.randrange(999)} = "{chance.random():.4f}"\n' for _ in range(30))
    use = ToolUse("read")
    history = [
        Message("user", "Copy it."),
        Message("assistant", [use]),
        Message("user", [ToolResult(use.id, file)]),
    ]
    tokens, steps = Writer(vocabulary).write(history + since, call(file))
    assert len(steps) < tokens / 8


def test_an_earlier_reply_is_drafted_from_until_it_is_forgotten(vocabulary):
    writer, asked = Writer(vocabulary), [Message("user", "Go")]
    text = "Quick zephyrs blow, vexing daft Jim while five boxing wizards jump over lazy dogs."
    writer.write(asked, text, "first")
    tokens, steps = writer.write(asked, text, "second")
    assert len(steps) < tokens / 2
    for name in ("first", "second"):
        writer.speculator.forget((name, None))
    assert sum(right for _, right in writer.write(asked, text)[1]) == 0


def test_a_call_like_an_earlier_one_is_drafted_up_to_its_value(vocabulary):
    writer = Writer(vocabulary)
    for host in ("db-1", "mail-22", "web-7"):
        _, steps = writer.write([Message("user", f"Note that {host} is down.")], call(host))
    assert steps[0][1] >= 10


@pytest.mark.parametrize("kept", range(len(speculator.PROPOSERS)))
def test_each_proposer_drafts_without_the_others(vocabulary, monkeypatch, kept):
    monkeypatch.setattr(speculator, "PROPOSERS", [speculator.PROPOSERS[kept]])
    text = "Quick zephyrs blow, vexing daft Jim while five boxing wizards jump over lazy dogs."
    writer, asked = Writer(vocabulary), [Message("user", f"Say: {text}")]
    writer.write(asked, text)
    tokens, steps = writer.write(asked, text)
    assert len(steps) < tokens / 2


def test_drafts_that_keep_missing_are_given_up(vocabulary):
    """Coin flips match something at every length, and still cannot be foretold."""
    writer, chance = Writer(vocabulary), random.Random(0)
    flips = [" heads", " tails", " edge", " lost"]
    asked = [Message("user", "".join(chance.choices(flips, k=2000)))]
    _, steps = writer.write(asked, "".join(chance.choices(flips, k=400)))
    assert sum(drafted for drafted, _ in steps[200:]) < 10


@pytest.mark.parametrize(
    ("curve", "chance", "width", "expected"),
    [
        (CPU, 0.2, 1, 0),
        (CPU, 0.8, 1, 3),
        (CPU, 0.95, 1, 15),
        (CPU, 0.0, 15, 1),
        (GPU, 0.6, 1, 7),
    ],
)
def test_the_width_follows_the_curve(curve, chance, width, expected):
    gains = [chance**n for n in range(1, 32)]
    assert BatchCostModel(curve).affordable(gains, 1, width) == expected


def test_widths_that_only_look_cheap_after_a_slowdown_are_soon_found_out():
    costs, drafting = BatchCostModel(), 0
    for width in [*CPU] * 3:
        costs.observe(width, CPU[width])
    for _ in range(150):
        width = 1 + costs.affordable([0.2**n for n in range(1, 16)], 1, 1)
        costs.observe(width, CPU[width] * 2)
        drafting += width > 1
    assert width == 1 and drafting <= 15


@pytest.mark.parametrize("seed", range(10))
def test_noisy_steps_do_not_put_an_end_to_drafting(seed):
    """Bursts of load triple a step's time, first in prose and then while a file is copied."""
    costs, chance, load = BatchCostModel(), random.Random(seed), 1
    spent = written = 0

    def step(width):
        nonlocal load
        load = chance.choice([1, 1, 2, 3]) if chance.random() < 0.3 else load
        cost = float(np.interp(width, list(CPU), list(CPU.values())))
        costs.observe(width, cost * load * chance.uniform(1, 1.2))
        return cost

    for width in [64] * 6:
        step(width)
    for _ in range(300):
        likely = chance.choice([0, 0, 0.3, 0.8])
        step(1 + costs.affordable([likely**n for n in range(1, 32)], 1, 1))
    gains = [0.99**n for n in range(1, 32)]
    while written < 400:
        count = costs.affordable(gains, 1, 1)
        spent, written = spent + step(1 + count), written + 1 + sum(gains[:count])
    assert spent / written < CPU[1] / 2


def test_a_width_is_not_tried_when_a_narrower_one_already_costs_too_much():
    costs = BatchCostModel()
    for width in (64, 1, 2, 3, 4) * 2:
        costs.observe(width, CPU[width])
    assert costs.affordable([0.3] * 7, 1, 1) == 0


@pytest.mark.parametrize(("curve", "drafts"), [(CPU, False), (GPU, True)])
def test_a_new_worker_tries_a_doubtful_draft_only_if_its_prompt_was_cheap_to_read(curve, drafts):
    costs = BatchCostModel()
    for width in (64, 1):
        costs.observe(width, curve[width])
    assert bool(costs.affordable([0.45, 0.4, 0.35], 1, 1)) == drafts


def test_misses_lower_the_chances_in_their_own_reply_before_the_model_has_learnt(
    vocabulary, monkeypatch
):
    def drafted():
        writer, chance = Writer(vocabulary), random.Random(0)
        flips = [" heads", " tails", " edge", " lost"]
        asked = [Message("user", "".join(chance.choices(flips, k=2000)))]
        _, steps = writer.write(asked, "".join(chance.choices(flips, k=100)))
        return sum(count for count, _ in steps)

    with_offset = drafted()
    monkeypatch.setattr("model_worker.speculative.lookup._OFFSET_RATE", 0)
    assert with_offset < drafted() / 2
