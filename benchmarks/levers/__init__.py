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


LEVERS = {
    "drafts": ("model_worker.speculative.speculator.Speculator.propose", empty),
    "analogies": ("model_worker.speculative.cached_replies.CachedReplyProposer.corpora", empty),
    "n-grams": ("model_worker.speculative.ngram.NgramProposer.corpora", empty),
    "dense-attention": ("model_worker.engine.loading.Layout.compact", False),
    "forced-tokens": ("model_worker.engine.generation.Generation.force", nothing),
    "retokenizing": ("model_worker.engine.loading.Retokenizer", nothing),
    "idle-prefill": ("model_worker.engine.engine.Engine.prepare", nothing),
}


def environment(off: Sequence[str], root: Path) -> dict[str, str]:
    """What to add to a host's environment, so that its worker runs without these levers."""
    path = os.pathsep.join(map(str, (root, Path(__file__).parent)))
    return {VARIABLE: " ".join(off), "PYTHONPATH": path} if off else {}


def switch_off(lever: str):
    """A patch, not yet started. Starting it fails if the worker no longer has that name."""
    return mock.patch(*LEVERS[lever])
