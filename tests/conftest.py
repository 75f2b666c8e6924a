import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pull(name):
    from model_worker.weights import resolve

    return resolve(name, lambda progress: None)


@pytest.fixture(scope="session")
def tiny_gguf():
    return pull("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smol_gguf():
    return pull("HuggingFaceTB/SmolLM2-1.7B-Instruct")
