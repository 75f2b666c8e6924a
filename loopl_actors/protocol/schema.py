"""Reading and rewriting a JSON Schema: its references, and the forms that it allows."""

from collections.abc import Callable, Collection, Iterator
from itertools import count
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
TYPE_NAMES = dict(zip((str, int, float, bool, type(None), list, dict), TYPES, strict=True))

# Choices within choices multiply, so listing a schema's forms may take only this many steps.
MAX_STEPS = 5000
# Definitions that use each other can multiply, so only this many references are replaced.
MAX_INLINED = 200
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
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


def _map_subschemas(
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
        return tidy(_map_subschemas(node, lambda each: rewrite(each, within), skip))

    return rewrite(schema, frozenset())


def forms(schema: Any, root: Schema) -> list[Schema]:
    """A schema as its alternatives, with no `$ref`, `allOf`, `anyOf` or `oneOf` at their top.

    This describes values and does not check them: a form may allow more than the schema does.
    """
    if isinstance(schema, dict) and schema.keys().isdisjoint(_COMBINATORS):
        return [well_formed(schema)]
    steps = count()

    def expand(given: Any, seen: frozenset[str]) -> Iterator[Schema]:
        if next(steps) > MAX_STEPS:
            raise RecursionError
        rest = well_formed(given)
        if (reference := rest.pop("$ref", None)) is not None:
            definition = {} if reference in seen else target(reference, root)
            for option in expand(definition, seen | {reference}):
                yield from expand(merged(option, rest), seen)
        elif parts := rest.pop("allOf", None):
            for option in expand(parts[0], seen):
                yield from expand(merged(option, rest) | {"allOf": parts[1:]}, seen)
        elif choices := rest.pop("anyOf", None) or rest.pop("oneOf", None):
            # A choice narrows the keywords beside it, but does not replace their default.
            default = {"default": rest["default"]} if "default" in rest else {}
            for choice in choices:
                for option in expand(choice, seen):
                    yield from expand(merged(rest, option) | default, seen)
        elif given is not False:
            yield rest

    try:
        return list(expand(schema, frozenset()))
    except RecursionError:
        own = {k: v for k, v in well_formed(schema).items() if k not in _COMBINATORS}
        return [{"additionalProperties": True} | own]


def member(node: Schema, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is missing or malformed."""
    return value if isinstance(value := node.get(keyword), kind) else kind()
