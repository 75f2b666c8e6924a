"""On real quantised weights, speed moves logits no further than llama.cpp's own batch widths do."""

import numpy as np

from model_worker import llama
from model_worker.speculative.costs import BatchCostModel
from tests.worker.rig import Rig, request

SYSTEM = "You check facts about rivers, towns and bridges, and answer in one sentence. " * 4
STORY = "The Danube flows through Vienna, Bratislava, Budapest and Belgrade. " * 2


def record(rig):
    """Collects every row of logits, by the tokens that led to it."""
    rows, context = {}, rig.engine.context
    decode = context.decode

    def recording(runs):
        decode(runs)
        slots, row = {slot.seq_id: slot for slot in rig.engine.cache.slots}, 0
        for seq_id, start, tokens, outputs in runs:
            for offset in range(len(tokens) - outputs, len(tokens)):
                seen = tuple(slots[seq_id].tokens[: start + offset + 1])
                rows[seen] = context.logits(row + offset).copy()
            row += len(tokens)

    context.decode = recording
    return rows


def plain(weights, tokens, first, width):
    """The logits after each of `tokens[first:]`, from an empty cache in batches of `width`."""
    context = llama.Context(weights, cells=512, sequences=1, width=512, threads=1, dense=True)
    rows = []
    for start in range(0, len(tokens), width):
        batch = tokens[start : start + width]
        context.decode([(0, start, batch, len(batch))])
        rows += [context.logits(n).copy() for n in range(len(batch)) if start + n >= first]
    return np.array(rows)


def measure(path):
    """Root-mean-square differences from one wide batch: ours, and llama.cpp's at other widths."""
    rig = Rig(path, max_tokens=32)
    rig.engine.drafter.costs = BatchCostModel({1: 10, 64: 14})
    rig.ask(request(STORY, conversation="earlier", system_prompt=SYSTEM))
    rows = record(rig)
    asked = (f"Repeat this: {STORY}", "Name a river.", "Name a town.")
    turns = [request(text, conversation=text, system_prompt=SYSTEM) for text in asked]
    usage = rig.ask_all(turns)[0].usage
    assert usage.cached_tokens > 60 and rig.stats.accepted_tokens
    [tokens] = [slot.tokens for slot in rig.engine.cache.slots if slot.owner[0] == asked[0]]
    first = usage.input_tokens - 1
    ours = np.array([rows[tuple(tokens[: n + 1])] for n in range(first, len(tokens))])
    weights = llama.Weights(path, None, lambda fraction: None)
    wide = plain(weights, tokens, first, 512)
    others = [ours, *(plain(weights, tokens, first, width) for width in (1, 7))]
    return [float(np.sqrt(np.mean((other - wide) ** 2))) for other in others]


def test_cache_batching_and_drafts_add_no_error_of_their_own(tiny_gguf):
    ours, *own = measure(tiny_gguf)
    # Each is one draw of the same rounding noise, so they are alike but not ordered.
    assert ours <= 1.5 * max(own) + 1e-3
