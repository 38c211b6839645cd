"""Converts an annotated parameter's value to and from JSON, with pydantic."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from django_ticker.exceptions import TickerValidationError
from django_ticker.serialization.json_values import NotJSONError, dump_json, to_json_value
from django_ticker.serialization.signature import Signature
from django_ticker.text import format_value, to_storable_text

_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


class TypedCodec:
    """Strict both ways: lax mode would parse 5 as a datetime in 1970, and "no" as False."""

    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        self.adapter = adapter

    def encode(self, value: object) -> Any:
        try:
            typed = self.adapter.validate_python(value, strict=True)
        except ValidationError as error:
            try:
                typed = self.decode(to_json_value(value))
            except NotJSONError:
                raise _build_error(error, value) from None
        try:
            stored = self.adapter.dump_python(
                typed, mode="json", by_alias=True, round_trip=True, warnings=False
            )
            decoded = self.adapter.validate_json(dump_json(stored), strict=True)
        except ValueError, RecursionError:
            to_json_value(typed, convert=True)  # Raises a more specific error for common causes.
        else:
            # Datetimes in different zones compare unequal in a repeated hour (PEP 495).
            is_equal = typed == decoded or _to_comparable(typed) == _to_comparable(decoded)
            if is_equal and not _has_timestamp_coercion(value, stored):
                return stored
        raise TickerValidationError(
            f"{format_value(value)} does not round-trip through JSON. Pass no NaN, infinity, "
            "secret or subclass of the annotated type, and write a datetime in ISO 8601."
        )

    def decode(self, stored: object) -> Any:
        try:
            return self.adapter.validate_json(dump_json(stored), strict=True)
        except ValidationError as error:
            raise _build_error(error, stored) from None


def build_codec(annotation: Any) -> TypedCodec | None:
    """Return None if pydantic does not support the type, whose values must then be plain JSON."""
    with suppress(PydanticUserError, NameError, TypeError):
        if (adapter := TypeAdapter(annotation)).pydantic_complete:
            return TypedCodec(adapter)
    return None


def build_object_schema(signature: Signature) -> dict[str, Any]:
    """The JSON Schema of a function's arguments. A parameter without a codec takes any JSON."""
    codecs = {name: parameter.codec for name, parameter in signature.parameters.items()}
    required = [name for name, parameter in signature.parameters.items() if parameter.is_required]
    inputs: Any = [(name, "validation", each.adapter) for name, each in codecs.items() if each]
    try:
        schemas, definitions = TypeAdapter.json_schemas(inputs)
    except PydanticUserError:
        schemas, definitions = {}, {}
    properties = {name: schemas.get((name, "validation"), {}) for name in codecs}
    schema = {"type": "object", "properties": properties, "required": required}
    return {**schema, "additionalProperties": signature.extra is not None, **definitions}


def _build_error(error: ValidationError, value: object) -> TickerValidationError:
    problem = error.errors(include_url=False)[0]
    location = f" at {'.'.join(map(str, problem['loc']))}" if problem["loc"] else ""
    message = f"{problem['msg']}{location}, got {format_value(value)}."
    return TickerValidationError(to_storable_text(message, 1000), code=problem["type"])


def _has_timestamp_coercion(original: object, stored: object) -> bool:
    """Even in strict mode, pydantic parses "20300102" as that many seconds after 1970."""
    if isinstance(original, dict) and isinstance(stored, dict):
        return any(_has_timestamp_coercion(original[key], stored.get(key)) for key in original)
    if isinstance(original, list) and isinstance(stored, list):
        pairs = zip(original, stored, strict=False)
        return original != stored and any(_has_timestamp_coercion(*pair) for pair in pairs)
    if isinstance(original, str) and isinstance(stored, str):
        return bool(_DATE.match(stored) and not _DATE.match(original))
    return False


def _to_comparable(value: object) -> object:
    if isinstance(value, datetime):
        return value.astimezone(UTC) if value.tzinfo else value
    if isinstance(value, list | tuple):
        return [_to_comparable(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _to_comparable(item) for key, item in value.items()}
    if isinstance(value, BaseModel):
        return type(value), _to_comparable(dict(value)), value.__pydantic_private__
    if is_dataclass(value):
        return type(value), [_to_comparable(getattr(value, field.name)) for field in fields(value)]
    return value
