from datetime import date
from types import SimpleNamespace

import pytest

from model_worker import llama
from model_worker.engine import idle_prefill
from model_worker.prompt import template
from tests.worker.toys import LAYERS, write_toy


@pytest.fixture(autouse=True)
def calendar(monkeypatch):
    """Many templates show the date, so it changes only when a test sets `day`."""
    calendar = SimpleNamespace(day=date(2030, 5, 6), today=lambda: calendar.day)
    for module in (template, idle_prefill):
        monkeypatch.setattr(module, "date", calendar)
    return calendar


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    return {name: write_toy(folder / f"{name}.gguf", name) for name in LAYERS}


@pytest.fixture
def toy(toys):
    return toys["llama"]


@pytest.fixture(params=LAYERS)
def any_toy(toys, request):
    """Full attention, a sliding window, and a hybrid of attention and recurrence."""
    return toys[request.param]


@pytest.fixture(params=["cpu", "gpu"])
def layout(request, monkeypatch):
    """The cache is laid out one way for a CPU and another for a GPU. A CPU can run both."""
    gpus = (llama.gpus() or ["GPU0 (Stand-in)"]) if request.param == "gpu" else []
    monkeypatch.setattr(llama, "gpus", lambda: gpus)
