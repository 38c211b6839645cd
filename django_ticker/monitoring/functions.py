"""Looks up registered functions by name, and describes their parameters."""

import inspect
from typing import Any

from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.models import Gate, Job
from django_ticker.options import read_option
from django_ticker.registry import FunctionSpec, registry
from django_ticker.serialization.signature import Parameter
from django_ticker.text import format_value

_EXAMPLES: dict[str, object] = {
    "uuid": "0198c0de-0000-7000-8000-000000000000",
    "date-time": "2030-01-31T09:00:00Z",
    "date": "2030-01-31",
    "time": "09:00:00",
    "duration": "PT1H",
    "string": "text",
    "integer": 1,
    "number": 1.5,
    "boolean": True,
}


def find_function(text: str) -> FunctionSpec | None:
    name = text.strip()
    matches = [spec for key, spec in registry.functions.items() if key.lower() == name.lower()]
    return matches[0] if len(matches) == 1 else registry.functions.get(name)


def resolve_function_name(text: str) -> str:
    """Also accept a name that only stored rows have, since another deployment may define it."""
    if spec := find_function(text):
        return spec.name
    name: str = read_option("function", text)
    if Gate.objects.filter(name=name).exists() or Job.objects.filter(function=name).exists():
        return name
    hint = format_suggestion(name, registry.functions)
    raise TickerValidationError(f"No function is named {format_value(name)}.{hint}")


def describe_function(spec: FunctionSpec) -> dict[str, Any]:
    from django_ticker.serialization.typed import build_object_schema  # pydantic is slow to import.

    schema = build_object_schema(spec.signature)
    return {
        "name": spec.name,
        "description": inspect.getdoc(spec.function) or "",
        "parameters": list(map(_describe_parameter, spec.signature.parameters.values())),
        "schema": schema,
        "example": _build_example(schema, schema.get("$defs", {}), depth=6),
        "is_async": spec.is_async,
        "queue_name": spec.queue_name,
        "priority": spec.priority,
        "retries": spec.retries,
        "timeout": spec.get_timeout(None),
    }


def _describe_parameter(parameter: Parameter) -> dict[str, Any]:
    annotation = parameter.annotation
    is_class = isinstance(annotation, type)
    name = annotation.__name__ if is_class else inspect.formatannotation(annotation)
    return {
        "name": parameter.name,
        "type": "" if annotation is inspect.Parameter.empty else name,
        "is_required": parameter.is_required,
    }


def _build_example(schema: dict[str, Any], definitions: dict[str, Any], depth: int) -> object:
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if choices := schema.get("examples") or schema.get("enum"):
        return choices[0]
    if "const" in schema or not depth:
        return schema.get("const")
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _build_example(options[0], definitions, depth - 1)
    if schema.get("type") == "array":
        items = schema.get("prefixItems") or [schema.get("items", {})]
        return [_build_example(item, definitions, depth - 1) for item in items]
    if schema.get("type") == "object":
        required = {name: schema["properties"][name] for name in schema.get("required", ())}
        return {key: _build_example(item, definitions, depth - 1) for key, item in required.items()}
    return _EXAMPLES.get(schema.get("format", ""), _EXAMPLES.get(str(schema.get("type"))))
