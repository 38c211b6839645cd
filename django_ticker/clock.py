"""The scheduler's clock. In a worker it follows the database's; elsewhere it is the host's."""

import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import overload

from django.conf import settings
from django.utils.dateparse import parse_date, parse_datetime

from django_ticker.conf import conf
from django_ticker.validators import build_value_error

# Seconds by which the database's clock is ahead of this host's.
offset = 0.0


def get_timestamp() -> float:
    return time.time() + offset


def now() -> datetime:
    return from_timestamp(time.time() + offset)


def from_timestamp(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def synchronize_offset(database_time: float, sent_at: float, received_at: float) -> None:
    """Update `offset` from a query's `database_time` and the host's time before and after it."""
    global offset
    # Of the possible offsets, the lowest is the safe one: with it no job starts early.
    if not database_time - received_at <= offset <= database_time - sent_at:
        offset = database_time - received_at


@overload
def to_utc(value: datetime, zone: tzinfo | None = None) -> datetime: ...
@overload
def to_utc(value: datetime | None, zone: tzinfo | None = None) -> datetime | None: ...
def to_utc(value: datetime | None, zone: tzinfo | None = None) -> datetime | None:
    """Convert to UTC. A naive `value` is in `zone`, by default the scheduler time zone."""
    if value is None or value.tzinfo is UTC:
        return value
    if value.utcoffset() is None:
        value = value.replace(tzinfo=zone or conf.TIME_ZONE)
    return value.astimezone(UTC)


def to_model_datetime(value: datetime) -> datetime:
    """Convert an aware `value` for a model field, which is naive with `USE_TZ=False`."""
    return value if settings.USE_TZ else value.astimezone(conf.TIME_ZONE).replace(tzinfo=None)


def model_now() -> datetime:
    return to_model_datetime(now())


def to_datetime(value: object, zone: tzinfo | None = None) -> datetime:
    """Parse user input to UTC: a datetime, a date (its midnight) or an ISO 8601 string."""
    with suppress(ValueError, OverflowError):
        parsed = parse_datetime(value.strip().upper()) if isinstance(value, str) else value
        if isinstance(parsed, date) and not isinstance(parsed, datetime):
            parsed = datetime.combine(parsed, datetime.min.time())
        if isinstance(parsed, datetime) and 1900 <= parsed.year < 9000:
            return to_utc(parsed, zone)
    expected = "a datetime in the years 1900 to 8999, such as '2030-01-31 09:00'"
    raise build_value_error(expected, str(value) if isinstance(value, date) else value)


def to_period_end(value: object, zone: tzinfo) -> datetime:
    """Like `to_datetime`, but a date means the last microsecond of that day."""
    parsed = to_datetime(value, zone)
    day = parse_date(value.strip().upper()) if isinstance(value, str) else value
    if isinstance(day, date) and not isinstance(day, datetime):
        return to_datetime(day + timedelta(days=1), zone) - timedelta.resolution
    return parsed
