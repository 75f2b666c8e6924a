"""Replay recorded replies through the drafts, with no weights, and fit the acceptance model anew.

    python -m benchmarks.drafts MODEL.gguf .cache/bench/leaderboard-ours.json

The second file is what the `leaderboard` benchmark leaves. The weights that are printed last belong
in `model_worker/speculative/`.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import numpy as np

from benchmarks import levers, multi_turn
from loopl_actors.protocol.content import Message, ToolResult, ToolSpec, ToolUse
from loopl_actors.protocol.model import ModelRequest
from model_worker.engine.generation import Generation
from model_worker.engine.sampling import Sampler, Sampling
from model_worker.llama import Vocabulary
from model_worker.prompt.chat_format import ChatFormat
from model_worker.speculative.costs import BatchCostModel
from model_worker.speculative.speculator import Speculator

# Milliseconds by width, for SmolLM3 Q4_K_M on two threads with 2,304 tokens cached.
STEP_MS = {1: 64, 2: 117, 3: 160, 4: 194, 8: 308, 12: 400, 16: 397, 32: 517, 64: 800, 128: 1450}
PROMPT_TAIL = 64  # The unread tokens in a reply's first batch.
EPOCHS = 3


def replies(path: Path, chat: ChatFormat) -> Iterator[tuple[ModelRequest, str]]:
    """Each request of the recording, and the text that answered it."""
    for name, turns in groupby(json.loads(path.read_text()), key=lambda turn: turn["row"]):
        row, history = multi_turn.rows()[name], []
        back_end = multi_turn.BackEnd(row)
        tools = tuple(
            ToolSpec(t.name, t.description, t.schema) for t in multi_turn.kit(row.back_end)
        )
        for turn in turns:
            history.append(Message("user", turn["prompt"]))
            for call in turn["reply"]["calls"]:
                use = ToolUse(*call)
                request = ModelRequest(name, tuple(history), tools=tools)
                yield request, chat.dialect.write([(*call, use.id)])
                result = ToolResult(use.id, back_end.call(*call))
                history += Message("assistant", [use]), Message("user", [result])
            if answer := turn["reply"]["answer"]:
                yield ModelRequest(name, tuple(history), tools=tools), answer
                history.append(Message("assistant", answer))


def replay(recorded, vocabulary: Vocabulary, chat: ChatFormat, drafter: Speculator) -> Counter:
    """Write each reply as the engine would, for a model that is set on the recorded text."""
    totals = Counter()
    drafter.costs = BatchCostModel(STEP_MS)

    def cost(width):
        return float(np.interp(width, list(STEP_MS), list(STEP_MS.values())))

    def logits(_):
        rest = text.encode()[len(b"".join(map(vocabulary.piece, generation.reply))) :]
        row = np.zeros(vocabulary.size, np.float32)
        row[[*vocabulary.tokenize(rest.decode(errors="ignore"), True), vocabulary.eos][0]] = 99
        return row

    for request, text in recorded:
        prompt, decoder = chat.start(request)
        limit = len(prompt) + len(vocabulary.tokenize(text, True)) + 4
        generation = Generation(prompt, limit, decoder, Sampler(Sampling(), None))
        drafter.start(request, generation)
        evaluated = len(prompt) - PROMPT_TAIL
        totals["ms"] -= cost(PROMPT_TAIL)
        while not generation.ended:
            before = len(generation.tokens)
            width = before - evaluated
            draft = [token for _, token in drafter.propose([generation], width, 128 - width)]
            accepted = generation.advance(draft, logits)
            evaluated = before + accepted
            totals.update(steps=1, drafted=len(draft), accepted=accepted)
            totals["ms"] += cost(width + len(draft))
        totals["tokens"] += len(generation.reply)
        drafter.finish(generation)
    return totals


def main(gguf: str, recording: str) -> None:
    vocabulary = Vocabulary.from_file(gguf)
    chat = ChatFormat(vocabulary)
    recorded = list(replies(Path(recording), chat))
    print("| Without | Tokens | Steps | Drafted | Accepted | Seconds |\n" + "| --- " * 6 + "|")
    for off in ("", "recent-replies", "n-grams", "drafts", "drafts forced-tokens"):
        with ExitStack() as patches:
            for lever in off.split():
                patches.enter_context(levers.switch_off(lever))
            drafter = Speculator(vocabulary, repeatable=False)
            totals = replay(recorded, vocabulary, chat, drafter)
        counts = (totals[name] for name in ("tokens", "steps", "drafted", "accepted"))
        print(f"| {off or 'nothing'}", *counts, f"{totals['ms'] / 1000:.0f} |", sep=" | ")
    acceptance = drafter.acceptance
    for _ in range(EPOCHS):  # Each forgets the replies, and keeps what was learnt from them.
        drafter = Speculator(vocabulary, repeatable=False)
        drafter.acceptance = acceptance
        replay(recorded, vocabulary, chat, drafter)
    print({name: round(weight, 1) for name, weight in acceptance.weights.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
