"""Input that breaks naive code gets a clear outcome, and its conversation goes on."""

import time

from loopl_actors import Agent, Limits, LocalModel, Prompt
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Figure, first_result, obey
from tests.soak.worker import TINY

DEPTH = 10_000
AWKWARD, CLEANED = "a\ud800b\x00c\udfff", "a\ufffdb\x00c\ufffd"


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


def fail():
    raise ValueError(AWKWARD)


RESULTS = {
    "awkward": (lambda: AWKWARD, "success", CLEANED),
    "awkward-json": (lambda: {"key": "a\ud800b"}, "success", '{"key":"a\ufffdb"}'),
    "awkward-error": (fail, "error", f"ValueError: {CLEANED}"),
    "50-MB": (lambda: "x" * 50_000_000, "success", "characters left out"),
    "50-MB-json": (lambda: ["x" * 1000] * 50_000, "success", "characters left out"),
    "deep": (lambda: nested(DEPTH), "error", "cannot be shown as JSON"),
    "circular": (circular, "error", "cannot be shown as JSON"),
    "not-json": (object, "error", "object has no JSON form"),
}
ARGUMENTS = {
    "deep": ('{"kind": ' + "[" * DEPTH + "]" * DEPTH + "}", "nest more than 64 levels"),
    "surrogate": (r'{"kind": "\ud800"}', "not a JSON object"),
    "NUL": ('{"kind": "\x00"}', "not a JSON object"),
    "not-json": ("kind=1", "not a JSON object"),
}


def give(kind: str) -> object:
    """Return something awkward."""
    return RESULTS[kind][0]()


def try_all(agent):
    """Yields the name of each input, which is also its conversation, after trying it."""
    for kind, (_, status, words) in RESULTS.items():
        name = f"result {kind}"
        result = first_result(agent(f'call give {{"kind": "{kind}"}}', conversation=name))
        assert result.status == status and words in result.content, (kind, result.content[:200])
        assert len(result.content) <= Limits().max_result_chars
        yield name
    for kind, (text, words) in ARGUMENTS.items():
        result = first_result(agent(f"call give {text}", conversation=f"arguments {kind}"))
        assert result.status == "error" and words in result.content, (kind, result)
        yield f"arguments {kind}"
    assert agent(AWKWARD, conversation="prompt", system_prompt=AWKWARD).text == CLEANED
    yield "prompt"
    refused = agent.supervisor.ask(Prompt("x" * 50_000_000, "50 MB prompt")).result
    assert refused.reason == "too_large" and "max_prompt_chars" in refused.summary
    yield "50 MB prompt"


def check(folder):
    parts = {"tools": [give], "store": folder / "agent.db"}
    with Agent(ScriptedModel(obey), **parts) as agent:
        times, began = {}, time.perf_counter()
        for name in try_all(agent):
            times[name], began = time.perf_counter() - began, time.perf_counter()
        assert all(agent("still here", conversation=name).text == "still here" for name in times)
        assert not any(agent.status().restarts.values())
        histories = {name: agent.history(name) for name in times}

    # The same histories, read back from the file and put to a real model.
    model = LocalModel(TINY, context_length=512, max_tokens=2)
    with Agent(model, **parts) as agent:
        pid = model.pid
        for name, history in histories.items():
            assert agent.history(name) == history
            result = agent.supervisor.ask(Prompt("Go on.", name, tools=[])).result
            assert result.reason in (None, "output_limit"), (name, result.summary)
        assert model.pid == pid
    return [
        Figure("inputs, each followed by a reply from the real model", len(times)),
        Figure(f"ms for the slowest ({max(times, key=times.get)})", max(times.values()) * 1000),
    ]
