"""The facts of a JSON Schema, as the OpenAPI document and the chart use it."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

LIMITS = ["minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "pattern"]
COMBINATIONS = ["oneOf", "anyOf", "allOf"]


def schema_facts(subject: str, schema: Schema, *, is_input: bool, is_output: bool) -> Iterator[str]:
    """Callers write an input and read an output. A schema may be both."""
    yield f"{subject}: exists"
    yield from value_facts(subject, schema)
    if is_input:
        yield from input_demands(subject, schema)
    if is_output:
        for name in schema.get("required", []):
            yield f"{subject}: always has the field {name}"
    for part_subject, part in parts(subject, schema):
        yield from schema_facts(part_subject, part, is_input=is_input, is_output=is_output)


def value_facts(subject: str, schema: Schema) -> Iterator[str]:
    if "$ref" in schema:
        yield f"{subject}: has the schema {schema['$ref'].rpartition('/')[2]}"
    if "type" in schema:
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        yield f"{subject}: has the type {' or '.join(sorted(types))}"
    if "format" in schema:
        yield f"{subject}: has the format {schema['format']}"
    if "default" in schema:
        yield f"{subject}: defaults to {json.dumps(schema['default'], sort_keys=True)}"
    for value in schema.get("enum", []):
        yield f"{subject}: may be {json.dumps(value)}"


def input_demands(subject: str, schema: Schema) -> Iterator[str]:
    for name in schema.get("required", []):
        yield f"{subject}: requires the field {name}"
    for limit in LIMITS:
        if limit in schema:
            yield f"{subject}: requires the {limit} {schema[limit]}"
    if "enum" in schema:
        yield f"{subject}: requires a listed value"
    if schema.get("additionalProperties") is False:
        yield f"{subject}: requires no unknown fields"


def parts(subject: str, schema: Schema) -> Iterator[tuple[str, Schema]]:
    """The schemas inside a schema, each with its subject."""
    for name, field in schema.get("properties", {}).items():
        yield f"{subject}.{name}", field
    if isinstance(schema.get("items"), dict):
        yield f"{subject}[]", schema["items"]
    if isinstance(schema.get("additionalProperties"), dict):
        yield f"{subject}.*", schema["additionalProperties"]
    for keyword in COMBINATIONS:
        for alternative in schema.get(keyword, []):
            yield subject, alternative
