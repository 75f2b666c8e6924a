"""Rewrites a JSON Schema into the subset that every server takes.

OpenAI refuses an array without `items`. It and Anthropic refuse a choice at the top. Ollama drops
`$ref`, `allOf`, `oneOf` and `const`. The result may allow more than the original, which is what
the loop still checks arguments against.
"""

from itertools import count
from typing import Any

from loopl_actors.models.remote.history import safe_name
from loopl_actors.protocol.content import ToolSpec
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.schema import (
    MAX_INLINED,
    Schema,
    forms,
    inline,
    member,
    target,
    well_formed,
)


def portable(schema: Schema) -> Schema:
    """The schema of an object, such as a tool's arguments."""
    # The references that cannot be replaced, with their new names.
    kept: dict[str, str] = {}
    inlined = count()

    def rewrite(node: Any, own_reference: str = "") -> Schema:
        def resolve(reference: str, within: frozenset[str]) -> Schema | None:
            if (definition := target(reference, schema)) is None:
                return None
            if next(inlined) < MAX_INLINED and reference not in (*within, own_reference):
                return well_formed(definition)
            name = reference.rpartition("/")[2]
            usable = name.isidentifier() and name not in kept.values()
            kept.setdefault(reference, name if usable else f"definition-{len(kept)}")
            return None

        return inline(node, resolve, lambda each: _simplified(each, kept))

    top = _one_object(forms(schema, schema))
    result = rewrite({k: v for k, v in top.items() if k not in ("enum", "const", "not")})
    definitions: Schema = {}
    while waiting := [ref for ref, name in kept.items() if name not in definitions]:
        definitions |= {kept[ref]: rewrite(target(ref, schema), ref) for ref in waiting}
    return result | {"type": "object"} | ({"$defs": definitions} if definitions else {})


def function_of(tool: ToolSpec) -> dict[str, Any]:
    """A tool as OpenAI and Ollama describe one."""
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    return {"name": safe_name(tool.name), "description": tool.description, "parameters": parameters}


def enforced_schema(request: ModelRequest) -> Schema | None:
    """On some servers a format rules out tool calls, and OpenAI takes one only for an object."""
    schema = request.output_schema or {}
    return portable(schema) if schema.get("type") == "object" and not request.tools else None


def _one_object(alternatives: list[Schema]) -> Schema:
    """An object with the properties of every alternative, and their differences in words."""
    if len(alternatives) < 2:
        return alternatives[0] if alternatives else {}
    options: dict[str, list[Any]] = {}
    for form in alternatives:
        for name, option in member(form, "properties", dict).items():
            if option not in options.setdefault(name, []):
                options[name].append(option)
    needs = [member(form, "required", list) for form in alternatives]
    merged: Schema = {
        "properties": {
            k: each[0] if len(each) == 1 else {"anyOf": each} for k, each in options.items()
        },
        "required": [name for name in needs[0] if all(name in each for each in needs)],
    }
    if len(sets := dict.fromkeys(f"({', '.join(map(str, each))})" for each in needs)) > 1:
        merged["description"] = f"Give {' or '.join(sets)}."
    return merged


def _simplified(node: Schema, kept: dict[str, str]) -> Schema:
    node = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
    if node.get("$ref") in kept:
        node["$ref"] = f"#/$defs/{kept[node['$ref']]}"
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "array" in (node.get("type"), *member(node, "type", list)):
        node["items"] = _items(node)
    if len(node.get("allOf", ())) == 1 and "properties" not in node:
        return dict(node.pop("allOf")[0] | node)
    return node


def _items(array: Schema) -> Any:
    """One schema for every item, also where a tuple has one for each place."""
    places = [*member(array, "prefixItems", list), *member(array, "items", list)]
    if isinstance(array.get("items"), dict) or not places:
        return member(array, "items", dict)
    distinct = [each for n, each in enumerate(places) if each not in places[:n]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
