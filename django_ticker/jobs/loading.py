"""Loads `Job` instances that equal the ORM's, without its query compiler or `Model.__init__`."""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from django.conf import settings

from django_ticker import clock, compat
from django_ticker.db import get_dialect
from django_ticker.db.base import JOBS
from django_ticker.db.queries import select_by_ids
from django_ticker.db.transactions import iter_batches
from django_ticker.models import Job

# Takes the values of one column, of which at least one is not null.
type Converter = Callable[[Sequence[Any]], Sequence[Any]]

_decode_json = json.JSONDecoder().decode
_queries: dict[tuple[str, bool], _Query] = {}


class _Query(NamedTuple):
    template: str
    attnames: list[str]
    converters: list[tuple[int, Converter]]  # With the index of each one's column.


def load_jobs(job_ids: Sequence[str | UUID], *, defer_arguments: bool = False) -> list[Job]:
    """Return the jobs that exist, in no particular order.

    With `defer_arguments`, each job's `arguments` are read on first access, as with `defer()`.
    """
    dialect = get_dialect()
    connection = dialect.connection
    if (query := _queries.get(key := (connection.vendor, defer_arguments))) is None:
        query = _queries[key] = _build_query(connection, defer_arguments)
    hex_ids = {pk.hex if isinstance(pk, UUID) else pk.replace("-", "") for pk in job_ids}
    rows = [
        row for ids in iter_batches(hex_ids) for row in select_by_ids(dialect, query.template, ids)
    ]
    if not rows:
        return []
    columns: list[Sequence[Any]] = list(zip(*rows, strict=True))
    for index, convert in query.converters:
        if columns[index][0] is not None or columns[index].count(None) < len(rows):
            columns[index] = convert(columns[index])
    jobs = []
    for row in zip(*columns, strict=True):
        values = dict(zip(query.attnames, row, strict=True))
        values["loaded"] = Job.take_snapshot(values)
        jobs.append(compat.build_stored_instance(Job, values, connection.alias))
    return jobs


def _build_query(connection: Any, defer_arguments: bool) -> _Query:
    converters: dict[str, Converter] = {
        "DateTimeField": _to_datetimes,
        "JSONField": _to_json_values,
    }
    if connection.vendor != "postgresql":
        converters |= {"UUIDField": _to_uuids, "DurationField": _to_durations}
        converters["BooleanField"] = lambda column: list(map(bool, column))
    query, columns = _Query("", [], []), list[str]()
    field: Any
    for field in Job._meta.concrete_fields:
        if defer_arguments and field.name == "arguments":
            continue
        field_type = (field.target_field if field.is_relation else field).get_internal_type()
        if field_type in converters:
            query.converters.append((len(columns), converters[field_type]))
        is_zoned = field_type == "DateTimeField" and connection.features.supports_timezones
        columns.append(connection.ops.quote_name(field.column) + " AT TIME ZONE 'UTC'" * is_zoned)
        query.attnames.append(field.attname)
    return query._replace(template=f"SELECT {', '.join(columns)} FROM {JOBS} WHERE {{}}")


def _to_datetimes(column: Sequence[datetime | None]) -> list[datetime | None]:
    # `combine()` is several times as fast as `replace()`.
    instants = [value and datetime.combine(value, value.time(), UTC) for value in column]
    if settings.USE_TZ:
        return instants
    return [instant and clock.to_model_datetime(instant) for instant in instants]


def _to_json_values(column: Sequence[str | None]) -> list[Any]:
    return [{} if text == "{}" else text and _to_json_value(text) for text in column]


def _to_json_value(text: str) -> Any:
    try:
        return _decode_json(text)
    except json.JSONDecodeError:  # MySQL stores any text, which `JSONField` returns unchanged.
        return text


def _to_uuids(column: Sequence[str | None]) -> list[UUID | None]:
    uuids = {text: UUID(text) if text else None for text in set(column)}
    return [uuids[text] for text in column]


def _to_durations(column: Sequence[int | None]) -> list[timedelta | None]:
    return [None if value is None else timedelta(microseconds=value) for value in column]
