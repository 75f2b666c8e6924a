"""Reading and rewriting a JSON Schema: its references, and the forms that it allows."""

from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# Choices within choices multiply. One that would give more forms than this is left out.
MAX_FORMS = 256
# Definitions that use each other can multiply, so only this many references are replaced.
MAX_INLINED = 200
_SHAPES: dict[str, type | tuple[type, ...]] = {
    "$ref": str,
    "type": (str, list),
    "properties": dict,
    **dict.fromkeys(("required", "enum", "anyOf", "oneOf", "allOf", "prefixItems"), list),
    **dict.fromkeys(("minItems", "maxItems"), int),
}


def target(reference: Any, root: Schema) -> Any:
    """What a `$ref` points to within its own schema, or `None`."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        members = {str(n): each for n, each in enumerate(node)} if isinstance(node, list) else node
        node = members.get(name) if isinstance(members, dict) else None
    return node


def well_formed(schema: object) -> Schema:
    """A copy without the keywords whose values have the wrong shape."""
    if not isinstance(schema, dict):
        return {}
    return {k: v for k, v in schema.items() if isinstance(v, _SHAPES.get(k, object))}


def merged(first: Schema, second: Schema) -> Schema:
    """Allows at least what both allow. Where they disagree, the second wins."""
    both = first | second
    if "properties" in first and "properties" in second:
        ours, theirs = first["properties"], second["properties"]
        shared = {k: well_formed(ours[k]) | well_formed(theirs[k]) for k in ours if k in theirs}
        both["properties"] = ours | theirs | shared
    if "required" in first and "required" in second:
        added = [key for key in second["required"] if key not in first["required"]]
        both["required"] = first["required"] + added
    return both


def map_subschemas(
    node: Schema, rewrite: Callable[[Any], Schema], skip: Collection[str] = ()
) -> Schema:
    """A copy with `rewrite` applied to each schema directly inside, except under `skip`."""

    def mapped(key: str, value: Any) -> Any:
        if key in ("properties", "patternProperties"):
            return {name: rewrite(each) for name, each in member(node, key, dict).items()}
        if key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            return [rewrite(each) for each in member(node, key, list)]
        if key == "items" and isinstance(value, list):
            return [rewrite(each) for each in value]
        single = key in ("items", "additionalProperties", "propertyNames", "not")
        return rewrite(value) if single and isinstance(value, dict) else value

    return {key: value if key in skip else mapped(key, value) for key, value in node.items()}


def inline(
    schema: Schema,
    resolve: Callable[[str, frozenset[str]], Any],
    tidy: Callable[[Schema], Schema],
    skip: Collection[str] = (),
) -> Schema:
    """A copy with each `$ref` replaced by its definition, and `tidy` applied at every depth.

    `resolve` takes a reference and those that led to it. It returns the definition, or `None` to
    keep the reference, and must put an end to recursion.
    """

    def rewrite(given: Any, within: frozenset[str]) -> Schema:
        node = well_formed(given)
        if "$ref" in node and (definition := resolve(node["$ref"], within)) is not None:
            within |= {node.pop("$ref")}
            return rewrite(merged(definition, node), within)
        return tidy(map_subschemas(node, lambda each: rewrite(each, within), skip))

    return rewrite(schema, frozenset())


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
    both = inner | outer
    ours, theirs = member(outer, "properties", dict), member(inner, "properties", dict)
    if ours and theirs:
        shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
        both["properties"] = ours | theirs | shared
    if required := [*member(outer, "required", list), *member(inner, "required", list)]:
        both["required"] = [name for n, name in enumerate(required) if name not in required[:n]]
    return both
