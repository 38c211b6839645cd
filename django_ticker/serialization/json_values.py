"""Validates that a value round-trips through JSON on every database, within size limits."""

import json
from collections.abc import Iterator
from math import isfinite
from typing import Any

from django.db.models import Model

from django_ticker.exceptions import TickerValidationError
from django_ticker.text import format_value, is_storable

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 100

# Encoding is slow, so it is skipped for a value whose estimated size is below this threshold.
_EXACT_SIZE_THRESHOLD = MAX_BYTES // 6

dump_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


class NotJSONError(TickerValidationError):
    """The value has a type that JSON lacks."""


def to_json_value(value: object, *, depth: int = MAX_DEPTH, convert: bool = False) -> Any:
    """Copy `value` as JSON types. Other types raise, or with `convert` take their JSON form."""
    if type(value) is dict and _is_small_and_flat(value):
        return value.copy()
    copier = _JSONCopier(convert)
    copy = copier.copy(value, depth)
    if copier.estimated_size > _EXACT_SIZE_THRESHOLD and len(dump_json(copy).encode()) > MAX_BYTES:
        raise _build_size_error()
    return copy


def _is_small_and_flat(value: dict[Any, Any]) -> bool:
    """The fast path: most arguments are a few ids and names, which need no recursion."""
    for key, item in value.items():
        if type(key) is not str:
            return False
        for part in (key, item):
            if type(part) is str:
                if len(part) > 1000 or not part.isprintable():
                    return False
            elif type(part) is not int or part.bit_length() > 64:
                return False
    return len(value) < 50


def build_depth_error() -> TickerValidationError:
    return TickerValidationError(f"The value is nested over the limit of {MAX_DEPTH} deep.")


def _build_size_error() -> TickerValidationError:
    return TickerValidationError("The value exceeds 1 MiB of JSON. Store it and pass its id.")


class _JSONCopier:
    __slots__ = ("convert", "estimated_size", "min_size")

    def __init__(self, convert: bool) -> None:
        self.convert = convert
        self.min_size = 0  # A lower bound of the size so far, to fail early.
        self.estimated_size = 0  # Six times this is an upper bound.

    def copy(self, value: object, depth: int) -> Any:
        size = len(value) + 1 if isinstance(value, str) else 1
        self.min_size += size
        self.estimated_size += size + 4
        if self.min_size > MAX_BYTES:
            raise _build_size_error()
        if isinstance(value, str):
            if is_storable(value):
                return str.__str__(value)
            raise TickerValidationError(
                "A string contains a NUL character or a lone surrogate. Remove it, or use base64."
            )
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            if value.bit_length() > 14_000:
                raise TickerValidationError("An integer has over 4,000 digits. Use a string.")
            self.estimated_size += value.bit_length() // 16
            return int(value)
        if isinstance(value, float):
            if isfinite(value):
                return float(value)
            raise TickerValidationError(f"JSON can't represent {value}. Use None or a string.")
        if depth == 0:
            raise build_depth_error()
        if isinstance(value, dict):
            return {self._copy_key(key): self.copy(item, depth - 1) for key, item in value.items()}
        if isinstance(value, list) or (self.convert and isinstance(value, tuple)):
            return [self.copy(item, depth - 1) for item in value]
        return self.copy(self._convert_value(value), depth)

    def _copy_key(self, key: object) -> Any:
        if not isinstance(key, str) and not self.convert:
            raise NotJSONError(f"Expected string keys, got {format_value(key)}.")
        name = self.copy(key, 1)
        return name if isinstance(name, str) else dump_json(name)

    def _convert_value(self, value: object) -> object:
        type_name = type(value).__name__
        if isinstance(value, Model):
            raise TickerValidationError(f"Expected a primary key, got a {type_name} instance.")
        if not self.convert or isinstance(value, Iterator):
            raise NotJSONError(
                f"A {type_name} does not round-trip through JSON. Annotate the parameter with "
                "its type (imported at run time), or pass plain JSON values."
            )
        from pydantic_core import to_jsonable_python  # Slow to import, and seldom needed.

        try:
            return to_jsonable_python(value)
        except ValueError:
            raise NotJSONError(f"A {type_name} has no JSON form. Use plain JSON values.") from None
