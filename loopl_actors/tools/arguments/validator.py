"""A JSON Schema validator whose patterns know Unicode classes, such as `\\p{L}`.

JSON Schema's patterns are JavaScript's, which has them. Python's `re`, which jsonschema uses,
does not.
"""

from collections.abc import Iterator
from typing import Any

import jsonschema.validators
import referencing
import regex
from jsonschema.exceptions import ValidationError, best_match

from loopl_actors.protocol.schema import Schema


class Validator:
    def __init__(self, schema: Schema) -> None:
        base: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        self._additional = base.VALIDATORS["additionalProperties"]
        keywords = {
            "pattern": _pattern,
            "patternProperties": _pattern_properties,
            "additionalProperties": self._additional_properties,
        }
        kind = jsonschema.validators.extend(base, keywords)  # type: ignore[no-untyped-call]
        # A reference to a schema that names its draft would go back to that draft's validator.
        schema = {key: value for key, value in schema.items() if key != "$schema"}
        # An empty registry keeps a `$ref` from being fetched over the network.
        self._validator = kind(schema, registry=referencing.Registry())

    def check(self, data: Any) -> None:
        """Raises `ValueError` for data that does not fit."""
        if fault := best_match(self._validator.iter_errors(data)):
            raise ValueError(f"{fault.message:.500} - at `{fault.json_path}`")

    def _additional_properties(self, validator: Any, rule: Any, data: Any, schema: Schema) -> Any:
        if isinstance(data, dict) and (patterns := schema.get("patternProperties")):
            matched = [name for name in data if any(regex.search(p, name) for p in patterns)]
            schema = {"properties": dict.fromkeys([*schema.get("properties", ()), *matched])}
        return self._additional(validator, rule, data, schema)


def _pattern(validator: Any, pattern: str, data: Any, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(data, str) and not regex.search(pattern, data):
        yield ValidationError(f"{data!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, rules: Schema, data: Any, schema: Schema
) -> Iterator[ValidationError]:
    for pattern, rule in rules.items():
        for name in data if isinstance(data, dict) else ():
            if regex.search(pattern, name):
                yield from validator.descend(data[name], rule, path=name, schema_path=pattern)
