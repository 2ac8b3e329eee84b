"""The facts of the chart's values: their defaults, and what the chart's schema accepts."""

import json
from collections.abc import Iterator

from json_schema import Schema, schema_facts


def chart_facts(values: object, schema: Schema) -> Iterator[str]:
    yield from default_facts("values", values)
    yield from schema_facts("values", schema, is_input=True, is_output=False)


def default_facts(subject: str, value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from default_facts(f"{subject}.{name}", inner)
    else:
        yield f"{subject}: defaults to {json.dumps(value, sort_keys=True)}"
