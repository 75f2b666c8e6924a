"""Reading a JSON Schema: its references, and the forms that it allows."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# Choices within choices multiply. One that would give more forms than this is left out.
MAX_FORMS = 256


def target(reference: Any, root: Schema) -> Any:
    """What a `$ref` points to within its own schema, or `None`."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    node: Any = root
    for step in reference.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        members = {str(n): each for n, each in enumerate(node)} if isinstance(node, list) else node
        node = members.get(name) if isinstance(members, dict) else None
    return node


def forms(node: Any, root: Schema, followed: tuple[Any, ...] = ()) -> list[Schema]:
    """A schema as its alternatives, with no `$ref`, `allOf`, `anyOf` or `oneOf` at their top.

    This describes values and does not check them: a form may allow more than the schema does.
    """
    if not isinstance(node, dict):
        return [] if node is False else [{}]
    found = [{k: v for k, v in node.items() if k not in ("$ref", "allOf", "anyOf", "oneOf")}]
    choices = [node[key] for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)]
    choices += [[part] for part in member(node, "allOf", list)]
    if "$ref" in node and node["$ref"] not in followed:
        followed += (node["$ref"],)
        choices.append([target(node["$ref"], root)])
    for choice in choices:
        options = [form for option in choice for form in forms(option, root, followed)]
        if len(found) * len(options) <= MAX_FORMS:
            found = [_both(form, option) for form in found for option in options]
    return found


def member(node: Schema, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is missing or malformed."""
    return value if isinstance(value := node.get(keyword), kind) else kind()


def _both(outer: Schema, inner: Schema) -> Schema:
    merged = inner | outer
    ours, theirs = member(outer, "properties", dict), member(inner, "properties", dict)
    if ours and theirs:
        shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
        merged["properties"] = ours | theirs | shared
    if required := [*member(outer, "required", list), *member(inner, "required", list)]:
        merged["required"] = [name for n, name in enumerate(required) if name not in required[:n]]
    return merged
