"""Splits a JSON Schema into typed alternatives, for the grammar and the parser of arguments.

What is not understood allows anything.
"""

from loopl_actors.protocol.schema import TYPE_NAMES, TYPES, Schema, forms

_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}


def type_of(value: object) -> str:
    return TYPE_NAMES[type(value)]


def variants(schema: object, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type` and no combinator on top."""
    return [typed for option in forms(schema, root) or [{}] for typed in _by_type(option)]


def parameter_types(schema: Schema, key: str) -> set[str]:
    """The types that an object's member may have."""
    objects = [option for option in variants(schema, schema) if option["type"] == "object"]
    members = [o["properties"][key] for o in objects if key in o.get("properties", {})]
    members = members or [option.get("additionalProperties") for option in objects]
    return {option["type"] for option in variants({"anyOf": members}, schema)}


def _by_type(schema: Schema) -> list[Schema]:
    given = schema.get("type") or [kind for key, kind in _IMPLIED.items() if key in schema]
    types = [kind for kind in TYPES if kind in ([given] if isinstance(given, str) else given)]
    nullable = [{"type": "null"}] if schema.get("nullable") is True else []
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        allowed = {*types, "integer"} if "number" in types else {*(types or TYPES)}
        groups = {kind: [v for v in values if type_of(v) == kind] for kind in TYPES}
        listed = [{"type": k, "enum": v} for k, v in groups.items() if v and k in allowed]
        if listed:
            return listed + nullable
    loose = {key: value for key, value in schema.items() if key != "enum"}
    return [loose | {"type": kind} for kind in types or TYPES] + nullable
