"""Parsers for user input. Each returns a typed value or raises `TickerValidationError`."""

import re
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from uuid import UUID

from django.utils.dateparse import parse_duration
from django.utils.functional import Promise

from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.text import MAX_TEXT_BYTES, format_value, is_storable

MAX_NAME_LENGTH = 200
MAX_DURATION = timedelta(days=36_500)

UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_COUNT_AND_UNIT = re.compile(r"([0-9]{1,10})\s*([smhd])\s*")
_TWO_NUMBERS = re.compile(r"[0-9]+\s+[0-9.,]+")

type Duration = float | timedelta
type Parser[T] = Callable[[object], T]


def build_value_error(expected: str, value: object, hint: str = "") -> TickerValidationError:
    """The caller adds the parameter's name, with `attach_field_error`."""
    return TickerValidationError(f"Expected {expected}, got {format_value(value)}.{hint}")


def parse_seconds(text: str) -> int | None:
    """Return the seconds in `text` such as "90m" or "1h 30m", or None for any other format."""
    text = text.strip().lower()
    if not text or _COUNT_AND_UNIT.sub("", text):
        return None
    return sum(int(count) * UNIT_SECONDS[unit] for count, unit in _COUNT_AND_UNIT.findall(text))


def to_duration(value: object) -> timedelta:
    duration = value
    with suppress(OverflowError, ValueError):
        # Django would parse "30 60" as 30 days and 60 seconds.
        if isinstance(value, str) and value.strip() and not _TWO_NUMBERS.fullmatch(value.strip()):
            seconds = parse_seconds(value)
            duration = parse_duration(value.strip()) if seconds is None else timedelta(0, seconds)
        elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            duration = timedelta(seconds=float(value))
    if not isinstance(duration, timedelta) or not timedelta(0) <= duration <= MAX_DURATION:
        raise build_value_error("a duration (seconds or a timedelta) from 0 to 100 years", value)
    return duration


def to_positive_duration(value: object) -> timedelta:
    if duration := to_duration(value):
        return duration
    raise build_value_error("a duration greater than zero", value)


def build_integer_parser(minimum: int, maximum: int) -> Parser[int]:
    def parse_integer(value: object) -> int:
        number = value
        if isinstance(value, str) or (isinstance(value, float) and value.is_integer()):
            with suppress(ValueError):
                number = int(value)
        if isinstance(number, int) and type(number) is not bool and minimum <= number <= maximum:
            return int(number)
        raise build_value_error(f"an integer from {minimum:,} to {maximum:,}", value)

    return parse_integer


def build_choice_parser[E: Enum](choices: type[E], default: E | None = None) -> Parser[E]:
    def parse_choice(value: object) -> E:
        if default and not value:
            return default
        with suppress(ValueError):
            return choices(value.strip().lower() if isinstance(value, str) else value)
        raise build_value_error(f"one of {', '.join(repr(each.value) for each in choices)}", value)

    return parse_choice


def allow_empty[T](parse: Parser[T]) -> Parser[T | None]:
    return lambda value: None if value is None or value == "" else parse(value)


def to_boolean(value: object) -> bool:
    if value not in (True, False):
        raise build_value_error("True or False", value)
    return bool(value)


def to_text(value: object) -> str:
    if not isinstance(value, str | Promise | None):
        raise build_value_error("a string", value)
    text = "" if value is None else str(value)
    if not is_storable(text):
        raise build_value_error("a string without NUL characters or lone surrogates", text)
    if (size := len(text.encode())) > MAX_TEXT_BYTES:
        raise TickerValidationError(f"Expected a string of at most 64 KiB, got {size:,} bytes.")
    return text


def to_name(value: object) -> str:
    name = to_text(value).strip()
    if not name or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise build_value_error(f"a name of 1 to {MAX_NAME_LENGTH} printable characters", value)
    return name


def to_uuid(value: object) -> UUID:
    try:
        return value if isinstance(value, UUID) else UUID(str(value).strip())
    except ValueError:
        raise build_value_error("a ticker's id (a UUID)", value) from None


def to_time_zone(value: object) -> zoneinfo.ZoneInfo:
    name = str(value).strip()
    # Listing every zone is slow, so a name in canonical form is tried first.
    if name == "UTC" or re.fullmatch(r"[A-Z][a-z]+(/[A-Z][a-z]+(_[A-Z][a-z]+)*)+", name):
        with suppress(zoneinfo.ZoneInfoNotFoundError, OSError):
            return zoneinfo.ZoneInfo(name)
    zones = _get_zones_by_lowercase_name()
    if canonical_name := zones.get(name.lower().replace(" ", "_")):
        return zoneinfo.ZoneInfo(canonical_name)
    hint = format_suggestion(name, zones.values())
    raise build_value_error("an IANA time zone such as 'Europe/Berlin'", value, hint)


@cache
def _get_zones_by_lowercase_name() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime"}}
