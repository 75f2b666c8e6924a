"""Makes a generated JSON Schema easy for a small model to read."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from loopl_actors.protocol.schema import Schema, inline

PREFIX = "#/$defs/"
ENUM_TYPES = {str: "string", int: "integer", bool: "boolean"}


def tidy(schema: Schema) -> Schema:
    """Drop titles, give enums a type, and inline each definition unless it is used again."""
    definitions = {PREFIX + name: each for name, each in schema.get("$defs", {}).items()}
    uses = Counter(_references(schema))
    shared = [ref for ref, count in uses.items() if count > 1 and "properties" in definitions[ref]]

    def rewrite(node: Schema) -> Schema:
        return inline(node, lambda ref, _: None if ref in shared else definitions[ref], _plain)

    top = dict(schema)  # Its own reference is replaced even when that is shared.
    tidied = rewrite(definitions.get(top.pop("$ref", ""), {}) | top)
    if shared:
        tidied["$defs"] = {ref.removeprefix(PREFIX): rewrite(definitions[ref]) for ref in shared}
    return tidied


def _plain(node: Schema) -> Schema:
    node = {k: v for k, v in node.items() if k not in ("title", "$defs", "discriminator")}
    kinds = {type(value) for value in node.get("enum", ())}
    kind = ENUM_TYPES.get(kinds.pop()) if len(kinds) == 1 else None
    return {"type": kind} | node if kind else node


def _references(node: Any) -> Iterator[str]:
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict | list):
            yield from _references(child)
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
