"""The planner's reads, in SQL: the ORM would take longer to build them than to run them."""

from collections.abc import Collection
from datetime import datetime
from typing import Any
from uuid import UUID

from django_ticker.choices import Status
from django_ticker.db import get_dialect
from django_ticker.db.base import CRONS, JOBS
from django_ticker.db.bulk import build_placeholders
from django_ticker.db.queries import select_by_ids
from django_ticker.models import CronTicker, Job
from django_ticker.registry import registry

type Condition = tuple[str, list[str]]  # SQL and its parameters.

PENDING_STATUSES = (Status.SCHEDULED, Status.READY)
# A plain test of `origin` could select the partial index of all occurrences.
IS_UNSTARTED_SLOT = "started_at IS NULL AND COALESCE(origin, '') = 'slot'"

_CRON_FIELDS = tuple(field.attname for field in CronTicker._meta.concrete_fields)


def build_plannable_condition() -> Condition:
    """A declared cron is planned only by the workers whose code declares it."""
    dialect, names = get_dialect(), list(registry.crons)
    is_true, is_false = dialect.IS_TRUE_TEMPLATE.format, dialect.IS_FALSE_TEMPLATE.format
    has_name = f" OR name IN ({build_placeholders(names)})" if names else ""
    is_active = f"{is_true('is_enabled')} AND {is_false('is_dormant')}"
    return f"{is_active} AND ({is_false('is_declared')}{has_name})", names


def build_due_condition(until: datetime) -> Condition:
    sql, params = build_plannable_condition()
    return f"{sql} AND error = '' AND next_run_at <= %s", [
        *params,
        get_dialect().adapt_datetime(until),
    ]


def lock_due_crons(until: datetime, limit: int) -> list[CronTicker]:
    """Lock and load the crons that are due first, except those that are locked."""
    dialect = get_dialect()
    columns = dialect.get_select_list(CronTicker, _CRON_FIELDS)
    is_due, params = build_due_condition(until)
    sql = f"""SELECT {columns.sql} FROM {CRONS} WHERE {is_due}
        ORDER BY next_run_at LIMIT {int(limit)} {dialect.SKIP_LOCKED_SQL}"""
    # It is not prepared, since that would need a savepoint in the caller's transaction.
    rows = map(columns.convert_row, dialect.execute(sql, params))
    return [CronTicker.from_db(dialect.connection.alias, _CRON_FIELDS, row) for row in rows]


def read_stored_slots(cron_ids: Collection[UUID], first: datetime, last: datetime) -> list[Any]:
    """Return the cron id and `scheduled_for` of the occurrences from `first` to `last`."""
    dialect = get_dialect()
    columns = dialect.get_select_list(Job, ("cron_ticker_id", "scheduled_for"))
    template = f"SELECT {columns.sql} FROM {JOBS} WHERE {{}} AND scheduled_for BETWEEN %s AND %s"
    bounds = map(dialect.adapt_datetime, (first, last))
    hex_ids = [pk.hex for pk in cron_ids]
    rows = select_by_ids(dialect, template, hex_ids, *bounds, column="cron_ticker_id")
    return list(map(columns.convert_row, rows))


def read_unstarted_slots(cron_ids: Collection[UUID]) -> list[Any]:
    """Return the id, cron id, `scheduled_for` and `run_after` of the jobs of unstarted slots."""
    if not cron_ids:
        return []
    dialect = get_dialect()
    columns = dialect.get_select_list(Job, ("id", "cron_ticker_id", "scheduled_for", "run_after"))
    hex_ids = [pk.hex for pk in cron_ids]
    rows = dialect.select_occurrences(columns.sql, hex_ids, PENDING_STATUSES, IS_UNSTARTED_SLOT)
    return list(map(columns.convert_row, rows))
