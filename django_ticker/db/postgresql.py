"""PostgreSQL. Each step of the worker's loop is one statement."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from django.db.backends.postgresql.psycopg_any import is_psycopg3
from django.db.models import Model

from django_ticker import clock
from django_ticker.db import base
from django_ticker.db.base import JOBS
from django_ticker.db.bulk import Chunk
from django_ticker.db.postgresql_session import NOTIFY_SQL, PostgreSQLSession
from django_ticker.db.postgresql_statements import PreparedStatements
from django_ticker.db.types import (
    Claim,
    ClaimRequest,
    ClaimScope,
    PollResult,
    QueuePartition,
    Row,
)
from django_ticker.serialization.json_values import dump_json

_POLL_COLUMN_COUNT = PollResult._fields.index("partitions")


class PostgreSQL(base.Dialect):
    session_class = PostgreSQLSession
    session: PostgreSQLSession

    CURRENT_TIME_SQL = "date_part('epoch', clock_timestamp())"
    JOB_ID_HEX_SQL = "replace(job.id::text, '-', '')"
    TIMEOUT_SECONDS_SQL = "date_part('epoch', job.timeout)"
    SCHEDULED_FOR_TEXT_SQL = "(COALESCE(job.scheduled_for, job.run_after) AT TIME ZONE 'UTC')::text"
    # The stored size, which may be compressed, decides most rows without converting them.
    HAS_SMALL_ARGUMENTS_SQL = f"""pg_column_size(job.arguments) <= 128 OR (
        pg_column_size(job.arguments) <= {base.MAX_CLAIMED_ARGUMENT_BYTES}
        AND octet_length(job.arguments::text) <= {base.MAX_CLAIMED_ARGUMENT_BYTES})"""
    SKIP_LOCKED_SQL = "FOR NO KEY UPDATE SKIP LOCKED"
    TIMESTAMP_TEMPLATE = "date_part('epoch', {})"
    IS_TRUE_TEMPLATE, IS_FALSE_TEMPLATE = "{}", "NOT {}"
    ADAPTERS = base.Dialect.ADAPTERS | {
        "DateTimeField": lambda value: clock.to_utc(value).isoformat(),
        "DurationField": lambda value: f"{value.total_seconds():f} seconds",
    }

    @cached_property
    def statements(self) -> PreparedStatements:
        return PreparedStatements(self.connection, self.execute)

    def execute_prepared(self, sql: str, params: Sequence[Any]) -> list[Any]:
        return self.statements.execute(sql, params)

    def allow_abort(self) -> AbstractContextManager[None]:
        return self.statements.allow_abort()

    def prepare_in_transactions(self) -> AbstractContextManager[None]:
        return self.statements.prepare_in_transactions()

    def build_id_condition(
        self, hex_ids: Collection[str], column: str = "id"
    ) -> tuple[str, list[str]]:
        return f"{column} = ANY(%s::uuid[])", [_format_array(hex_ids)]

    def _has_result_set(self, cursor: Any) -> bool:
        return cursor.rownumber is not None if is_psycopg3 else bool(cursor.description)

    def _insert_row(self, sql: str, params: list[Any], wake: bool) -> None:
        if wake and self.session.acquire_notify_permit():
            sql += f" RETURNING {NOTIFY_SQL}"
        self.execute_prepared(sql, params)

    def try_insert_row(self, model: type[Model], row: Row) -> bool:
        sql = f"{self._build_insert_sql(model, tuple(row), skip_duplicates=True)} RETURNING "
        sql += NOTIFY_SQL if self.session.acquire_notify_permit() else "1"
        return bool(self.execute_prepared(sql, self._adapt_row(model, row)))

    def insert_chunk(self, chunk: Chunk, shared: Row, skip_duplicates: bool) -> None:
        table, values, params = self._build_input_table(chunk)
        shared_columns = self._get_columns(chunk.model, tuple(shared))
        shared_values = [f"%s::{column.db_type}" for column in shared_columns]
        source = f"SELECT {', '.join(shared_values + values)} FROM {table}"
        sql = self._build_insert_sql(chunk.model, (*shared, *chunk.names), skip_duplicates, source)
        self.execute(sql, self._adapt_row(chunk.model, shared) + params)

    def update_chunk(self, chunk: Chunk) -> None:
        if len(chunk.rows) == 1:  # The join below is planned for 100 rows, and may scan the table.
            ((row_id, *row),) = chunk.rows
            self.execute(self._build_update_sql(chunk), [*row, row_id])
            return
        table, (pk, *values), params = self._build_input_table(chunk)
        pairs = zip(self._get_columns(chunk.model, chunk.names[1:]), values, strict=True)
        assignments = ", ".join(f"{column.quoted_name} = {value}" for column, value in pairs)
        sql = f"UPDATE {chunk.model._meta.db_table} SET {assignments} FROM {table} WHERE id = {pk}"
        self.execute(sql, params)

    def _build_input_table(self, chunk: Chunk) -> tuple[str, list[str], list[str]]:
        """Return a FROM item that yields the chunk's rows, its typed columns and its parameters."""
        model, names, rows = chunk
        columns = {f"c{index}": each for index, each in enumerate(self._get_columns(model, names))}
        arrays = ", ".join(["json_array_elements_text(%s::json)"] * len(names))
        values = [f"input.{alias}::{column.db_type}" for alias, column in columns.items()]
        # One JSON array for each column: psycopg is far slower at encoding its own arrays.
        params = [dump_json(column) for column in zip(*rows, strict=True)]
        return f"ROWS FROM ({arrays}) input({', '.join(columns)})", values, params

    def poll_jobs(
        self, now: datetime, is_blocked_sql: str, *, scan: bool, is_inline: bool
    ) -> PollResult:
        columns, params = self._build_poll_columns(now, is_blocked_sql, is_inline)
        select_first = partial(self._select_first_ready_job, base.PARTITION_COLUMNS, ())
        is_later = """AND (job.function, job.queue_name, job.limit_key)
            > (heads.function, heads.queue_name, heads.limit_key)"""
        sql = f"""WITH RECURSIVE heads AS (
                ({select_first("" if scan else "AND FALSE")})
                UNION ALL SELECT head.* FROM heads, LATERAL ({select_first(is_later)}) head
            ), poll AS MATERIALIZED (SELECT {columns}, (SELECT count(*) FROM heads))
            SELECT poll.*, job.function, job.queue_name, job.limit_key, job.priority,
                date_part('epoch', job.run_after)
            FROM poll LEFT JOIN (SELECT * FROM heads job WHERE {base.IS_UNPAUSED}) job ON TRUE"""
        rows = self.execute_prepared(sql, params)
        joined = (QueuePartition._make(row[_POLL_COLUMN_COUNT:]) for row in rows)
        partitions = [partition for partition in joined if partition.function is not None]
        return PollResult._make([*rows[0][:_POLL_COLUMN_COUNT], partitions])

    def select_occurrences(
        self, columns: str, cron_ids: Collection[str], statuses: Collection[str], condition: str
    ) -> list[Any]:
        # Without statistics, the index that lacks the status costs the same, and reads a cron's
        # history. ORDER BY breaks the tie, but would be dropped if the status were an equality.
        sql = f"""SELECT job.* FROM unnest(%s::uuid[]) cron(pk), unnest(%s::text[]) state(name),
            LATERAL (
                SELECT {columns} FROM {JOBS}
                WHERE cron_ticker_id = cron.pk AND status BETWEEN state.name AND state.name
                AND {condition} ORDER BY status OFFSET 0
            ) job"""
        return self.execute(sql, [_format_array(cron_ids), _format_array(statuses)])

    def promote_jobs(self, now: datetime, limit: int) -> int:
        sql = f"""WITH promoted AS (
            UPDATE {JOBS} SET status = 'ready' WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM {JOBS} job WHERE {base.IS_PROMOTABLE}
                ORDER BY run_after LIMIT {int(limit)} FOR NO KEY UPDATE SKIP LOCKED
            )) RETURNING 1
        ) SELECT count(*) FROM promoted"""
        return int(self.execute_prepared(sql, [self.adapt_datetime(now)])[0][0])

    def claim_jobs(
        self, requests: Sequence[ClaimRequest], scope: ClaimScope, now: datetime
    ) -> list[Claim]:
        scope_sql, scope_params = self._build_scope_condition(scope)
        sql = f"""WITH claimed AS (
                UPDATE {JOBS} SET status = 'running', reason = '', claims = claims + 1,
                    worker_id = %s, started_at = %s
                WHERE ctid = ANY(ARRAY(
                    SELECT candidate.ctid
                    FROM jsonb_array_elements(%s::jsonb) request, LATERAL (
                        SELECT ctid FROM {JOBS} job WHERE job.status = 'ready' {scope_sql}
                        AND job.function = request->>0 AND job.queue_name = request->>1
                        AND job.limit_key = request->>2 AND job.priority >= (request->>3)::int
                        ORDER BY job.priority DESC, job.run_after, job.id
                        LIMIT (request->>4)::int FOR NO KEY UPDATE SKIP LOCKED
                    ) candidate
                    WHERE {base.IS_UNPAUSED_TEMPLATE.format("request->>0", "request->>1")}
                )) RETURNING *
            )
            SELECT {self._build_claim_columns("job.claims")} FROM claimed job
            ORDER BY job.priority DESC, job.run_after, job.id"""
        params = [scope.worker_id.hex, self.adapt_datetime(now), dump_json(requests), *scope_params]
        return list(map(Claim._make, self.execute_prepared(sql, params)))


def _format_array(values: Collection[str]) -> str:
    """Return an array literal. `values` must need no quoting."""
    return f"{{{','.join(values)}}}"


DIALECT = PostgreSQL
