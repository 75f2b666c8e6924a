"""Switch off our worker's levers one by one, to learn what each is worth.

The product has no settings for them. A lever is switched off by replacing one name in the worker,
which `sitecustomize.py` does as that process starts.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

VARIABLE = "BENCHMARK_LEVERS_OFF"


def nothing(*arguments, **keywords):
    return None


def empty(*arguments, **keywords):
    return []


def unsaved(*arguments):
    return "", None


LEVERS = {
    "drafts": ("model_worker.speculative.speculator.Speculator.propose", empty),
    "recent-replies": (
        "model_worker.speculative.recent_replies.RecentReplyProposer.corpora",
        empty,
    ),
    "n-grams": ("model_worker.speculative.ngram.NgramProposer.corpora", empty),
    "dense-attention": ("model_worker.engine.loading.Layout.compact", False),
    "forced-tokens": ("model_worker.engine.generation.Generation.force", nothing),
    "plain-weights": ("model_worker.engine.loading.suits_plain", nothing),
    "bf16": ("model_worker.engine.loading.suits_bf16", nothing),
    "saved-prefix": ("model_worker.kv.disk.DiskSnapshots.prefix_owner", unsaved),
    "priority": ("model_worker.engine.scheduler.Sequence.yields", False),
    "long-prompts-in-turn": ("model_worker.engine.scheduler.Scheduler._too_dense", nothing),
    "idle-prefill": ("model_worker.engine.engine.Engine.prepare", nothing),
}


def environment(off: Sequence[str], root: Path) -> dict[str, str]:
    """What to add to a host's environment, so that its worker runs without these levers."""
    path = os.pathsep.join(map(str, (root, Path(__file__).parent)))
    return {VARIABLE: " ".join(off), "PYTHONPATH": path} if off else {}


def switch_off(lever: str):
    """A patch, not yet started. Starting it fails if the worker no longer has that name."""
    return mock.patch(*LEVERS[lever])
