"""Rewrites a JSON Schema into the subset that every server takes.

OpenAI refuses an array without `items`. It and Anthropic refuse a choice at the top. Ollama drops
`$ref`, `allOf`, `oneOf` and `const`. The result may allow more than the original, which is what
the loop still checks arguments against.
"""

from typing import Any

from loopl_actors.models.remote.history import safe_name
from loopl_actors.protocol.content import ToolSpec
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.schema import MAX_INLINED, Schema, forms, map_subschemas, member, target

DEFINITIONS = ("$defs", "definitions")


def portable(schema: Schema) -> Schema:
    """The schema of an object, such as a tool's arguments."""
    rewriter = _Rewriter(schema)
    top = _one_object(forms(schema, schema))
    result = rewriter.rewrite({k: v for k, v in top.items() if k not in ("enum", "const", "not")})
    definitions: Schema = {}
    while waiting := [ref for ref, name in rewriter.kept.items() if name not in definitions]:
        for ref in waiting:
            definitions[rewriter.kept[ref]] = rewriter.rewrite(target(ref, schema), (ref,))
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


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root, self._inlined = root, 0
        # The references that could not be replaced, with their new names.
        self.kept: dict[str, str] = {}

    def rewrite(self, node: Any, within: tuple[str, ...] = ()) -> Schema:
        """`within` holds the references that led here: one of them would recur for ever."""
        if not isinstance(node, dict):
            return {}
        if (definition := target(reference := node.get("$ref", ""), self._root)) is not None:
            self._inlined += 1
            if reference in within or self._inlined > MAX_INLINED:
                return node | {"$ref": f"#/$defs/{self._name(reference)}"}
            own = {key: value for key, value in node.items() if key != "$ref"}
            return self.rewrite(definition, (*within, reference)) | self.rewrite(own, within)
        node = {key: value for key, value in node.items() if key not in DEFINITIONS}
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if "array" in (node.get("type"), *member(node, "type", list)):
            node["items"] = _items(node)
        node = map_subschemas(node, lambda each: self.rewrite(each, within))
        if len(parts := node.get("allOf", ())) == 1 and "properties" not in node:
            del node["allOf"]
            return dict(parts[0] | node)
        return dict(node)

    def _name(self, reference: str) -> str:
        name = reference.rpartition("/")[2]
        if not name.isidentifier() or name in self.kept.values():
            name = f"definition-{len(self.kept)}"
        return self.kept.setdefault(reference, name)


def _items(array: Schema) -> Any:
    """One schema for every item, also where a tuple has one for each place."""
    places = [*member(array, "prefixItems", list), *member(array, "items", list)]
    if isinstance(array.get("items"), dict) or not places:
        return member(array, "items", dict)
    distinct = [each for n, each in enumerate(places) if each not in places[:n]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
