"""The worker's statements in standard SQL. Each database overrides those that it can do better."""

import time
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from django_ticker.db.bulk import BulkWriter, FieldNames, build_placeholders
from django_ticker.db.columns import SelectList
from django_ticker.db.types import (
    Claim,
    ClaimRequest,
    ClaimScope,
    PollResult,
    QueuePartition,
)

JOBS = "django_ticker_job"
CRONS = "django_ticker_cronticker"
# The key of the `ticker_job_ready` index, in the order of `QueuePartition`'s fields.
READY_INDEX_KEY = ("function", "queue_name", "limit_key", "priority DESC", "run_after")
PARTITION_COLUMNS = "job.function, job.queue_name, job.limit_key, job.priority, job.run_after"
# Takes a function and a queue name. With OR in place of two tests, the gates would be scanned.
IS_UNPAUSED_TEMPLATE = " AND ".join(
    f"""NOT EXISTS (SELECT 1 FROM django_ticker_gate gate
        WHERE gate.is_paused AND gate.scope = '{scope}' AND gate.name = {{}})"""
    for scope in ("function", "queue")
)
IS_UNPAUSED = IS_UNPAUSED_TEMPLATE.format("job.function", "job.queue_name")
# A claim omits longer arguments, which bounds the memory that prefetched jobs take.
MAX_CLAIMED_ARGUMENT_BYTES = 16 * 1024
# The job is due, and none of its columns is left for a worker to fill in.
IS_PROMOTABLE = """job.status = 'scheduled' AND job.run_after <= %s
    AND job.queue_name IS NOT NULL AND job.priority IS NOT NULL
    AND (job.parent_id IS NULL OR job.root_id IS NOT NULL)"""
# For `--once`: the job was due by the cutoff, or was released by a job that was.
_IS_WITHIN_CUTOFF = """(job.run_after <= %s OR (
    (job.started_at IS NULL OR (job.interruptions > 0 AND job.retry_count = 0))
    AND (job.parent_id IS NOT NULL OR job.is_exclusive OR job.scheduled_for <= %s)))"""


class Dialect(BulkWriter):
    CURRENT_TIME_SQL = "NULL"  # NULL stands for the worker's own clock.
    JOB_ID_HEX_SQL = "job.id"
    TIMEOUT_SECONDS_SQL = "job.timeout / 1e6"
    SCHEDULED_FOR_TEXT_SQL = "CAST(COALESCE(job.scheduled_for, job.run_after) AS CHAR)"
    HAS_SMALL_ARGUMENTS_SQL = f"LENGTH(job.arguments) <= {MAX_CLAIMED_ARGUMENT_BYTES}"
    READY_JOBS_FROM_SQL = f"{JOBS} job"
    SKIP_LOCKED_SQL = ""
    TIMESTAMP_TEMPLATE = "{}"
    # These must match Django's SQL for a partial index's condition, or the index is not used.
    IS_TRUE_TEMPLATE, IS_FALSE_TEMPLATE = "{} = 1", "{} = 0"
    # Whether a statement locks secondary index entries and gaps as well as rows.
    LOCKS_INDEX_ENTRIES = False

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        super().__init__(connection)
        self._select_lists: dict[object, SelectList] = {}

    def get_select_list(self, model: type[Model], names: FieldNames) -> SelectList:
        if (key := (model, names, settings.USE_TZ)) not in self._select_lists:
            self._select_lists[key] = SelectList(self.connection, model, names)
        return self._select_lists[key]

    def get_current_time(self) -> float:
        return _to_timestamp(self.execute(f"SELECT {self.CURRENT_TIME_SQL}")[0][0]) or time.time()

    def poll_jobs(
        self, now: datetime, is_blocked_sql: str, *, scan: bool, is_inline: bool
    ) -> PollResult:
        columns, params = self._build_poll_columns(now, is_blocked_sql, is_inline)
        ((clock, *times, has_cron, has_requests),) = self.execute(f"SELECT {columns}", params)
        timestamps = [_to_timestamp(clock) or time.time(), *map(_to_timestamp, times)]
        rows = self._scan_partitions() if scan else []
        partitions = [
            QueuePartition(function, queue_name, limit_key, priority, _to_timestamp(run_after))
            for function, queue_name, limit_key, priority, run_after, is_unpaused in rows
            if is_unpaused
        ]
        return PollResult._make([*timestamps, has_cron, has_requests, len(rows), partitions])

    def _build_poll_columns(
        self, now: datetime, is_blocked_sql: str, is_inline: bool
    ) -> tuple[str, list[str]]:
        """Return a column for each field of `PollResult` before `scanned_count`, and parameters."""
        is_true, is_false = self.IS_TRUE_TEMPLATE.format, self.IS_FALSE_TEMPLATE.format
        is_planned = f"{is_true('is_enabled')} AND {is_false('is_dormant')} AND error = ''"
        sources = {
            "run_after": f"{JOBS} WHERE status = 'scheduled'",
            "next_run_at": f"{CRONS} WHERE {is_planned}",
        }
        queries = [
            f"SELECT {column} FROM {source} AND {column} {operator} %s ORDER BY {column} {order}"
            for column, source in sources.items()
            for operator, order in (("<=", "DESC"), (">", "ASC"))
        ]
        queries.append("SELECT lease_ends_at FROM django_ticker_worker ORDER BY lease_ends_at")
        times = [self.TIMESTAMP_TEMPLATE.format(f"({sql} LIMIT 1)") for sql in queries]
        has_requests = "EXISTS (SELECT 1 FROM django_ticker_cancelrequest)"
        if is_inline:
            # In a test's transaction, `last_due_cron_at` would scan the past cursors' entries.
            times[2], times[4], has_requests = "NULL", "NULL", "FALSE"
        sql = f"""{self.CURRENT_TIME_SQL}, {", ".join(times)},
            EXISTS (SELECT 1 FROM {CRONS} WHERE {is_true("has_line")} AND NOT {is_blocked_sql}),
            {has_requests}"""
        return sql, [self.adapt_datetime(now)] * sql.count("%s")

    def _scan_partitions(self) -> list[Any]:
        """Skip-scan the ready index. Return `PARTITION_COLUMNS` and `IS_UNPAUSED` of each."""
        raise NotImplementedError

    def _select_first_ready_job(self, columns: str, prefix: Sequence[str], condition: str) -> str:
        """Return SQL for the first job whose leading index columns equal the SQL in `prefix`."""
        pairs = zip(READY_INDEX_KEY, prefix, strict=False)
        has_prefix = "".join(f"AND job.{name} = {value} " for name, value in pairs)
        # With a prefix column in ORDER BY, MariaDB would sort all the matching rows.
        return f"""SELECT {columns} FROM {self.READY_JOBS_FROM_SQL}
            WHERE job.status = 'ready' {has_prefix} {condition}
            ORDER BY job.{", job.".join(READY_INDEX_KEY[len(prefix) :])} LIMIT 1"""

    def has_claimable_job(self, partition: QueuePartition, scope: ClaimScope) -> bool:
        condition, params = self._build_scope_condition(scope)
        sql = self._select_first_ready_job("1", ["%s"] * len(partition.key), condition)
        return bool(self.execute(sql, [*partition.key, *params]))

    def promote_jobs(self, now: datetime, limit: int) -> int:
        """Mark up to `limit` due jobs as ready, and return their count."""
        sql = f"""SELECT {self.JOB_ID_HEX_SQL} FROM {JOBS} job WHERE {IS_PROMOTABLE}
            ORDER BY job.run_after LIMIT {int(limit)} {self.SKIP_LOCKED_SQL}"""
        with self.atomic():
            if ids := [job_id for (job_id,) in self.execute(sql, [self.adapt_datetime(now)])]:
                has_id, params = self.build_id_condition(ids)
                self.execute(f"UPDATE {JOBS} SET status = 'ready' WHERE {has_id}", params)
        return len(ids)

    def claim_jobs(
        self, requests: Sequence[ClaimRequest], scope: ClaimScope, now: datetime
    ) -> list[Claim]:
        """Mark the requested jobs as running, except those that are locked or paused."""
        scope_sql, params = self._build_scope_condition(scope)
        sql = f"""SELECT {self._build_claim_columns("job.claims + 1")}
            FROM {self.READY_JOBS_FROM_SQL} WHERE job.status = 'ready' {scope_sql}
            AND {IS_UNPAUSED_TEMPLATE.format("%s", "%s")}
            AND job.function = %s AND job.queue_name = %s AND job.limit_key = %s
            AND job.priority >= %s
            ORDER BY job.priority DESC, job.run_after, job.id LIMIT %s {self.SKIP_LOCKED_SQL}"""
        with self.atomic():
            rows = [
                row
                for request in requests
                for row in self.execute(
                    sql, [*params, request.function, request.queue_name, *request]
                )
            ]
            if claims := list(map(Claim._make, rows)):
                self._mark_running([claim.job_id for claim in claims], scope.worker_id, now)
        return claims

    def claim_job(self, job_id: UUID, worker_id: UUID, now: datetime) -> Claim:
        self._mark_running([job_id.hex], worker_id, now)
        sql = f"SELECT {self._build_claim_columns('job.claims')} FROM {JOBS} job WHERE job.id = %s"
        return Claim._make(self.execute(sql, [job_id.hex])[0])

    def select_occurrences(
        self, columns: str, cron_ids: Collection[str], statuses: Collection[str], condition: str
    ) -> list[Any]:
        """Read `columns` of the crons' jobs that have one of `statuses` and match `condition`."""
        has_cron, params = self.build_id_condition(cron_ids, "cron_ticker_id")
        sql = f"""SELECT {columns} FROM {JOBS}
            WHERE {has_cron} AND status IN ({build_placeholders(statuses)}) AND {condition}"""
        return self.execute(sql, [*params, *map(str, statuses)])

    def read_arguments(self, job_id: str) -> str:
        """Return a job's arguments as JSON. Raises `IndexError` if it does not exist."""
        return str(self.execute(f"SELECT arguments FROM {JOBS} WHERE id = %s", [job_id])[0][0])

    def _mark_running(self, job_ids: list[str], worker_id: UUID, now: datetime) -> None:
        has_id, params = self.build_id_condition(job_ids)
        sql = f"""UPDATE {JOBS} SET status = 'running', reason = '', claims = claims + 1,
            worker_id = %s, started_at = %s WHERE {has_id}"""
        self.execute(sql, [worker_id.hex, self.adapt_datetime(now), *params])

    def _build_scope_condition(self, scope: ClaimScope) -> tuple[str, list[str]]:
        sql = "AND job.origin <> ''" if scope.only_occurrences else ""
        if scope.cutoff is None:
            return sql, []
        return f"{sql} AND {_IS_WITHIN_CUTOFF}", [self.adapt_datetime(scope.cutoff)] * 2

    def build_id_condition(
        self, hex_ids: Collection[str], column: str = "id"
    ) -> tuple[str, list[str]]:
        """Return the condition that `column` is in `hex_ids`, and its parameters."""
        return f"{column} IN ({build_placeholders(hex_ids)})", list(hex_ids)

    def _build_claim_columns(self, number_sql: str) -> str:
        """Return a column for each field of `Claim`."""
        return f"""{self.JOB_ID_HEX_SQL}, {number_sql}, job.function,
            CASE WHEN {self.HAS_SMALL_ARGUMENTS_SQL} THEN job.arguments END,
            job.retry_count, job.retries, {self.SCHEDULED_FOR_TEXT_SQL},
            job.parent_id IS NOT NULL OR job.cron_ticker_id IS NOT NULL,
            job.has_children OR job.group_id IS NOT NULL, job.positional_count,
            {self.TIMEOUT_SECONDS_SQL}, job.interruptions, job.is_exclusive,
            CASE WHEN job.has_children THEN (
                SELECT TRUE FROM {JOBS} child WHERE child.parent_id = job.id
                AND child.run_condition = 'in_progress' LIMIT 1) END,
            job.queue_name, job.limit_key, job.priority"""


def _to_timestamp(value: datetime | str | float | None) -> Any:
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:  # SQLite stores any text, and one invalid row must not block the rest.
            return 0.0
    return value.replace(tzinfo=UTC).timestamp() if isinstance(value, datetime) else value


def format_timestamp(value: float) -> str:
    return str(datetime.fromtimestamp(value, UTC)).removesuffix("+00:00")
