"""Schemas as the model is shown them. The grammar works from the originals."""

from typing import Any

from model_worker.output.schema import TYPES, Schema, lookup, merged, variants, well_formed

# These cost tokens in every prompt and tell the model nothing.
_UNSHOWN = ("$defs", "definitions", "$schema", "title")
_MAX_EXPANSIONS = 200
_MAX_CHAIN = 16


def shown_schema(schema: Schema, plain: bool = False) -> Schema:
    """The schema with its references written out, except within themselves.

    With `plain`, for templates that rewrite schemas, each value has a `type`, and a union with
    null is `nullable`.
    """
    return _Outline(schema, plain).of(schema, frozenset("#"))


class _Outline:
    def __init__(self, root: Schema, plain: bool) -> None:
        self._root = root
        self._plain = plain
        self._expansions = 0  # shared definitions could otherwise multiply without bound

    def of(self, given: object, within: frozenset[str]) -> Schema:
        schema = well_formed(given)
        if (reference := schema.pop("$ref", None)) is not None:
            target = lookup(reference, self._root)
            self._expansions += 1
            if (
                reference in within
                or len(within) > _MAX_CHAIN
                or self._expansions > _MAX_EXPANSIONS
            ):
                target = {"type": target.get("type", "object")}
            return self.of(merged(target, schema), within | {reference})
        shown = {
            key: self._keyword(key, value, within)
            for key, value in schema.items()
            if key not in _UNSHOWN and (key, value) != ("additionalProperties", False)
        }
        if self._plain:
            return _plain(shown)
        if "enum" in shown and "type" not in shown and len(options := variants(shown, {})) == 1:
            return {"type": options[0]["type"], **shown}
        return shown

    def _keyword(self, key: str, value: Any, within: frozenset[str]) -> Any:
        if key == "properties":
            return {name: self.of(member, within) for name, member in value.items()}
        if key in ("anyOf", "oneOf", "allOf", "prefixItems", "items") and isinstance(value, list):
            return [self.of(item, within) for item in value]
        if key in ("items", "additionalProperties") and isinstance(value, dict):
            return self.of(value, within)
        return value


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
