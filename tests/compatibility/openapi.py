"""The facts of the OpenAPI document: routes, parameters, bodies, replies and schemas."""

from collections.abc import Iterator
from typing import Any

from json_schema import Schema, schema_facts

Operation = dict[str, Any]


def openapi_facts(document: dict[str, Any]) -> Iterator[str]:
    schemas = document["components"]["schemas"]
    inputs: set[str] = set()
    outputs: set[str] = set()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield from route_facts(route, operation)
            if any(operation.get("security", document.get("security", []))):
                yield f"{route}: requires a token"
            request = [operation.get("parameters"), operation.get("requestBody")]
            collect_schema_names(request, schemas, inputs)
            collect_schema_names(operation["responses"], schemas, outputs)
    for name, schema in schemas.items():
        yield from schema_facts(name, schema, is_input=name in inputs, is_output=name in outputs)


def route_facts(route: str, operation: Operation) -> Iterator[str]:
    # Generated clients name their methods by this id.
    yield f"{route}: has the id {operation['operationId']}"

    for parameter in operation.get("parameters", []):
        name = f"{parameter['in']} parameter {parameter['name']}"
        if parameter.get("required"):
            yield f"{route}: requires the {name}"
        schema = parameter["schema"]
        yield from schema_facts(f"{route} {name}", schema, is_input=True, is_output=False)

    body = operation.get("requestBody", {})
    if body.get("required"):
        yield f"{route}: requires a body"
    for media_type, content in body.get("content", {}).items():
        subject = f"{route} body {media_type}"
        yield from schema_facts(subject, content.get("schema", {}), is_input=True, is_output=False)

    for status, reply in operation["responses"].items():
        yield f"{route}: may reply {status}"
        for media_type, content in reply.get("content", {}).items():
            subject = f"{route} reply {status} {media_type}"
            schema = content.get("schema", {})
            yield from schema_facts(subject, schema, is_input=False, is_output=True)


def collect_schema_names(value: object, schemas: dict[str, Schema], names: set[str]) -> None:
    """Adds to `names` each schema that `value` refers to, directly or through other schemas."""
    if isinstance(value, list):
        for item in value:
            collect_schema_names(item, schemas, names)
    elif isinstance(value, dict):
        name = value.get("$ref", "").rpartition("/")[2]
        if name and name not in names:
            names.add(name)
            collect_schema_names(schemas[name], schemas, names)
        collect_schema_names(list(value.values()), schemas, names)
