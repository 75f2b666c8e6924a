"""Describes a model request by how it differs from the one before, so that a trace stays short."""

from collections.abc import Container
from typing import Any

from loopl_actors.protocol.model import ModelRequest
from loopl_actors.testing.scenario.script import script_of, specs_of


def changes(
    before: ModelRequest | None, request: ModelRequest, results: Container[str]
) -> dict[str, Any]:
    """What is new since `before`. Tool `results` that the trace has shown are only counted."""
    before = before or ModelRequest("", (), "", ())
    found = {
        key: getattr(request, key)
        for key in ("system_prompt", "output_schema")
        if getattr(request, key) != getattr(before, key)
    }
    old, new = specs_of(before.tools), specs_of(request.tools)
    kept = 0
    for earlier, message in zip(before.messages, request.messages, strict=False):
        if earlier is not message and script_of(earlier) != script_of(message):
            break
        kept += 1
    added = [script_of(message) for message in request.messages[kept:]]
    for said in added:
        if "results" in said and all(result in results for result in said["results"]):
            said["results"] = len(said["results"])
    rest = {
        "tools": {name: new.get(name) for name in old | new if old.get(name) != new.get(name)},
        "dropped": len(before.messages) - kept,
        "messages": added,
    }
    return found | {key: value for key, value in rest.items() if value}
