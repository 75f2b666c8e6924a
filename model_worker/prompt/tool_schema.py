"""Simplifies a schema for the prompt. The grammar works from the original."""

from itertools import count

from loopl_actors.protocol.schema import MAX_INLINED, TYPES, Schema, inline, target, well_formed
from model_worker.output.schema import variants

# These cost tokens in every prompt and tell the model nothing.
_UNSHOWN = ("$defs", "definitions", "$schema", "title")
_VERBATIM = ("patternProperties", "propertyNames", "not")
_MAX_CHAIN = 16


def shown_schema(schema: Schema, plain: bool = False) -> Schema:
    """The schema with its references written out, except within themselves.

    With `plain`, for templates that rewrite schemas, each value has a `type`, and a union with
    null is `nullable`.
    """
    inlined = count(1)

    def resolve(reference: str, within: frozenset[str]) -> Schema:
        definition, chain = well_formed(target(reference, schema)), within | {"#"}
        if next(inlined) > MAX_INLINED or reference in chain or len(chain) > _MAX_CHAIN:
            return {"type": definition.get("type", "object")}
        return definition

    def tidy(node: Schema) -> Schema:
        shown = {
            key: value
            for key, value in node.items()
            if key not in _UNSHOWN and (key, value) != ("additionalProperties", False)
        }
        if plain:
            return _plain(shown)
        if "enum" in shown and "type" not in shown and len(options := variants(shown, {})) == 1:
            return {"type": options[0]["type"], **shown}
        return shown

    return inline(schema, resolve, tidy, skip=_VERBATIM)


def _plain(schema: Schema) -> Schema:
    options = variants(schema, {})
    solid = [option for option in options if option["type"] != "null"] or options
    types = list(dict.fromkeys(option["type"] for option in solid))
    plain: Schema = {key: schema[key] for key in ("description", "default") if key in schema}
    if len(types) >= len(TYPES) - 1:
        return plain | {"type": "any"}
    if len(solid) == 1:
        plain = solid[0] | plain
    plain["type"] = types[0] if len(types) == 1 else types
    if len(solid) < len(options):
        plain["nullable"] = True
    if types == ["object"]:
        members = (option.get("properties", {}).items() for option in solid)
        plain["properties"] = {name: member for group in members for name, member in group}
    if "enum" in plain and "default" in plain:
        plain["default"] = str(plain["default"])  # gpt-oss's template joins it to a string
    return plain
