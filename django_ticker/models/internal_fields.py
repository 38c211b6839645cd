"""Validates values that a user gives for the non-editable fields of a job or cron."""

from collections.abc import Callable
from functools import cache
from typing import Any

from django.db import models

from django_ticker import clock
from django_ticker.exceptions import TickerValidationError, attach_field_error
from django_ticker.serialization.json_values import MAX_DEPTH, to_json_value
from django_ticker.text import format_value
from django_ticker.validators import build_integer_parser, to_boolean, to_text, to_uuid


def validate_internal_fields(ticker: models.Model) -> None:
    given = vars(ticker)
    for field, default, parse in _list_fields(type(ticker)):
        value = given[field.attname]
        if value is not default:
            with attach_field_error(field.name):
                is_blank = value == "" and not isinstance(field, models.JSONField)
                is_empty = value is None or is_blank
                given[field.attname] = field.get_default() if is_empty else parse(value)


def reset_internal_fields(ticker: models.Model) -> None:
    for field, *_ in _list_fields(type(ticker)):
        setattr(ticker, field.attname, field.get_default())


@cache
def _list_fields(model: type[models.Model]) -> list[tuple[Any, object, Callable[[object], object]]]:
    return [
        (field, field.get_default(), _build_parser(field))
        for field in model._meta.concrete_fields
        if not field.editable and not field.primary_key
    ]


def _build_parser(field: Any) -> Callable[[object], object]:
    match field:
        case models.DateTimeField():
            return lambda value: clock.to_model_datetime(clock.to_datetime(value))
        case models.UUIDField() | models.ForeignKey():
            return to_uuid
        case models.JSONField():
            return lambda value: to_json_value(value, depth=MAX_DEPTH + 2)
        case models.BooleanField():
            return to_boolean
        case models.IntegerField():
            return build_integer_parser(0, 2**31 - 1)
    return lambda value: _validate_text(field, to_text(value))


def _validate_text(field: Any, text: str) -> str:
    if choices := dict(field.choices or ()):
        if (text := text.strip().lower()) not in choices:
            message = f"{field.name} must be one of {', '.join(choices)}, got {format_value(text)}."
            raise TickerValidationError(message)
    elif field.max_length and len(text) > field.max_length:
        message = f"{field.name} must be at most {field.max_length} characters, got {len(text)}."
        raise TickerValidationError(message)
    return text
