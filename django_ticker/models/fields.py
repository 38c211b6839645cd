"""Fields that mean the same on every database, under any project's settings."""

import json
import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.fields.related_descriptors import ReverseManyToOneDescriptor

from django_ticker import clock, compat
from django_ticker.models.lookups import NAME_LOOKUPS, DataExact, DataIn
from django_ticker.validators import to_duration

_STRING_OR_LARGE_FLOAT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|(?P<float>[0-9.]+e\+[0-9]+)')


class NameField(models.CharField):
    """Compares exactly. MySQL's default collation treats "Sync" and "sync" as equal."""

    def db_parameters(self, connection: BaseDatabaseWrapper) -> dict[str, str | None]:
        # On PostgreSQL, byte order changes no equality and is faster.
        collation = {"mysql": "utf8mb4_bin", "postgresql": "C"}.get(connection.vendor)
        return {**super().db_parameters(connection), "collation": collation}


for _lookup in NAME_LOOKUPS:
    NameField.register_lookup(_lookup)


class InstantField(models.DateTimeField):
    """Stores UTC even with `USE_TZ=False`, where the two 02:30s of a clock change would collide."""

    def get_prep_value(self, value: Any) -> datetime | None:
        instant: datetime | None = self.to_python(value)
        return clock.to_utc(instant)

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> datetime | str | None:
        instant = self.get_prep_value(value)
        if instant is None or connection.features.supports_timezones:
            return instant
        return str(instant.replace(tzinfo=None))

    def select_format(self, compiler: Any, sql: str, params: Any) -> tuple[str, Any]:
        connection = compiler.connection
        if connection.features.supports_timezones and connection.timezone is not UTC:
            # Django would return the connection's wall time, which is ambiguous in a fold.
            return (sql if compat.is_subquery(compiler) else f"({sql} AT TIME ZONE 'UTC')"), params
        return sql, params

    def from_db_value(
        self, value: datetime | None, expression: object, connection: BaseDatabaseWrapper
    ) -> datetime | None:
        if value is None or (value.tzinfo is UTC and settings.USE_TZ):
            return value
        return clock.to_model_datetime(value.replace(tzinfo=UTC))


class SecondsField(models.DurationField):
    """A duration that may also be given as a number of seconds."""

    def to_python(self, value: Any) -> Any:
        return None if value is None else to_duration(value)

    def get_prep_value(self, value: Any) -> Any:
        return self.to_python(value)


class ExactEncoder(json.JSONEncoder):
    """Writes 1e+30 out with a decimal point: PostgreSQL would return it as a different integer."""

    def __init__(self, **options: Any) -> None:
        options.update(ensure_ascii=False, check_circular=False, separators=(",", ":"))
        super().__init__(**options)

    def encode(self, o: Any) -> str:
        text = "{}" if o == {} else super().encode(o)
        return _STRING_OR_LARGE_FLOAT.sub(_expand_exponent, text) if "e+" in text else text


def _expand_exponent(match: re.Match[str]) -> str:
    return f"{Decimal(match['float']):.1f}" if match["float"] else match[0]


class DataField(models.JSONField):
    """JSON nested as deep as the limits allow. MariaDB's own check stops at 32 levels."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["encoder"] = ExactEncoder
        super().__init__(*args, **kwargs)

    def deconstruct(self) -> tuple[str, str, Any, dict[str, Any]]:
        name, path, args, kwargs = super().deconstruct()
        del kwargs["encoder"]
        return name, path, args, kwargs

    def db_type(self, connection: BaseDatabaseWrapper) -> str | None:
        return "longtext" if connection.vendor == "mysql" else super().db_type(connection)

    def db_check(self, connection: BaseDatabaseWrapper) -> str | None:
        return None if connection.vendor == "mysql" else super().db_check(connection)


DataField.register_lookup(DataExact)
DataField.register_lookup(DataIn)


class _OccurrencesDescriptor(ReverseManyToOneDescriptor):  # type: ignore[type-arg]
    def __get__(self, cron: Any, cls: Any = None) -> Any:
        manager: Any = super().__get__(cron, cls)
        if cron is not None:
            manager.model = cron._meta.apps.get_model("django_ticker.CronOccurrence")
        return manager


class CronField(models.ForeignKey):
    """A job's foreign key to its cron. The reverse manager returns `CronOccurrence` instances."""

    related_accessor_class = _OccurrencesDescriptor
