"""Makes a generated JSON Schema easy for a small model to read."""

from typing import Any

PREFIX = "#/$defs/"
ENUM_TYPES = {str: "string", int: "integer", bool: "boolean"}
MAPS = ("properties", "patternProperties")
UNIONS = ("anyOf", "oneOf", "allOf")
CHILDREN = ("items", "prefixItems", "additionalProperties", "propertyNames", *UNIONS)


def tidy(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop titles, give enums a type, and inline each definition unless it is used again."""
    definitions = schema.get("$defs", {})
    uses: dict[str, int] = {}

    def count(node: Any) -> None:
        for child in node.values() if isinstance(node, dict) else node:
            if isinstance(child, dict | list):
                count(child)
        if name := _target(node):
            uses[name] = uses.get(name, 0) + 1

    count(schema)
    shared = [name for name, n in uses.items() if n > 1 and "properties" in definitions[name]]

    def rewrite(node: Any, top: bool = False) -> Any:
        if isinstance(node, list):
            return [rewrite(child) for child in node]
        if not isinstance(node, dict):
            return node
        if (name := _target(node)) and (top or name not in shared):
            return rewrite(definitions[name] | {k: v for k, v in node.items() if k != "$ref"})
        node = {k: v for k, v in node.items() if k not in ("title", "$defs", "discriminator")}
        kinds = {type(value) for value in node.get("enum", ())}
        if len(kinds) == 1 and (kind := ENUM_TYPES.get(kinds.pop())):
            node = {"type": kind} | node
        for key in node.keys() & MAPS:
            node[key] = {field: rewrite(child) for field, child in node[key].items()}
        for key in node.keys() & CHILDREN:
            node[key] = rewrite(node[key])
        return node

    tidied: dict[str, Any] = rewrite(schema, top=True)
    if shared:
        tidied["$defs"] = {name: rewrite(definitions[name]) for name in shared}
    return tidied


def _target(node: Any) -> str | None:
    reference = node.get("$ref") if isinstance(node, dict) else None
    return reference.removeprefix(PREFIX) if isinstance(reference, str) else None
