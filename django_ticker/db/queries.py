"""Read-only queries that the ORM can't express, or would take longer to build than to run."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from itertools import batched
from typing import Any
from uuid import UUID

from django.db.models import Expression, UUIDField

from django_ticker.choices import FINISHED, Status
from django_ticker.db import get_dialect
from django_ticker.db.base import JOBS, Dialect
from django_ticker.db.bulk import build_placeholders

# By default MariaDB truncates a recursive query after 1,000 iterations, and MySQL raises.
_MAX_LEVELS = 500


def select_by_ids(
    dialect: Dialect, template: str, hex_ids: Collection[str], *params: object, column: str = "id"
) -> list[Any]:
    """Run `template`, whose `{}` is the condition on `column` and precedes `params`."""
    if not hex_ids:
        return []
    has_id, id_params = dialect.build_id_condition(hex_ids, column)
    return dialect.execute(template.format(has_id), [*id_params, *params])


def _count_matching_jobs(conditions: Sequence[str], params: Sequence[object] = ()) -> list[int]:
    counts = ", ".join(f"(SELECT COUNT(*) FROM {JOBS} WHERE {each})" for each in conditions)
    return list(get_dialect().execute(f"SELECT {counts}", params)[0])


def count_rows_by_status() -> list[int]:
    """Return the job counts in the order of `Status`."""
    ended = " AND finished_at IS NOT NULL"
    return _count_matching_jobs(
        [f"status = '{each.value}'{ended * (each in FINISHED)}" for each in Status]
    )


def count_finished(
    statuses: Sequence[Status],
    starts: Sequence[datetime],
    width: timedelta,
    *,
    time_tickers: bool = True,
    occurrences: bool = True,
) -> list[int]:
    """Return the count of finished jobs for each period and, within a period, for each status."""
    scope = "" if time_tickers else " AND origin <> ''"
    scope += "" if occurrences else " AND origin = ''"
    conditions = [
        f"status = '{each.value}' AND finished_at >= %s AND finished_at < %s{scope}"
        for each in statuses
    ]
    bounds = [bound for start in starts for _ in statuses for bound in (start, start + width)]
    return _count_matching_jobs(
        conditions * len(starts), list(map(get_dialect().adapt_datetime, bounds))
    )


def get_latest_occurrence_ids(cron_ids: Collection[UUID], count: int) -> list[UUID | str]:
    latest = f"""SELECT id FROM (SELECT id FROM {JOBS} WHERE cron_ticker_id = %s
        AND scheduled_for IS NOT NULL ORDER BY scheduled_for DESC LIMIT {int(count)}) latest"""
    ids: list[UUID | str] = []
    for batch in batched(cron_ids, 200, strict=False):
        sql = " UNION ALL ".join([latest] * len(batch))
        ids += [job_id for (job_id,) in get_dialect().execute(sql, [pk.hex for pk in batch])]
    return ids


class DescendantIds(Expression):
    def __init__(self, job_id: UUID) -> None:
        super().__init__(UUIDField())
        self.job_id = job_id

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, tuple[str, ...]]:
        return _select_descendants([self.job_id.hex])

    def as_mysql(self, compiler: Any, connection: Any) -> tuple[str, tuple[str, ...]]:
        """Also start from every `_MAX_LEVELS`th level, which bounds the iteration count.

        Those levels are read at compile time, so that the query set stays lazy.
        """
        start_ids, level = [self.job_id.hex], [self.job_id.hex]
        while level := sorted(_read_deepest_level(connection, level).difference(start_ids)):
            start_ids += level
        return _select_descendants(start_ids)


def _select_descendants(parent_ids: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    sql = f"""(WITH RECURSIVE descendant(id) AS (
        SELECT id FROM {JOBS} WHERE parent_id IN ({build_placeholders(parent_ids)})
        UNION SELECT job.id FROM {JOBS} job JOIN descendant ON job.parent_id = descendant.id
    ) SELECT id FROM descendant)"""
    return sql, tuple(parent_ids)


def _read_deepest_level(connection: Any, parent_ids: Sequence[str]) -> set[str]:
    """Return the ids of the jobs with children that are `_MAX_LEVELS` below `parent_ids`."""
    sql = f"""WITH RECURSIVE descendant(id, depth) AS (
        SELECT id, 0 FROM {JOBS} WHERE id IN ({build_placeholders(parent_ids)})
        UNION ALL SELECT job.id, descendant.depth + 1 FROM descendant
        JOIN {JOBS} job ON job.parent_id = descendant.id
        WHERE descendant.depth < {_MAX_LEVELS} AND job.has_children
    ) SELECT id FROM descendant WHERE depth = {_MAX_LEVELS}"""
    with connection.cursor() as cursor:
        cursor.execute(sql, parent_ids)
        return {UUID(str(pk)).hex for (pk,) in cursor.fetchall()}
