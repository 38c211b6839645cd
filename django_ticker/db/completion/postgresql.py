"""Completion on PostgreSQL: one statement, after another that locks the jobs of chains.

The completion lock is the row's key lock: FOR UPDATE conflicts with FOR KEY SHARE, and the lock
that an UPDATE takes does not.
"""

import json
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID, uuid7

from django.db import DatabaseError

from django_ticker.db.base import JOBS
from django_ticker.db.completion import base
from django_ticker.db.completion.base import Completion, CompletionWriter, Success, get_log
from django_ticker.db.postgresql import PostgreSQL
from django_ticker.db.postgresql_session import NOTIFY_SQL
from django_ticker.db.postgresql_statements import is_deallocated
from django_ticker.db.queries import select_by_ids
from django_ticker.models import Worker
from django_ticker.serialization.json_values import dump_json

# In each lateral subquery, LIMIT or OFFSET keeps the outer conditions out, so that the subquery
# uses the index of its own condition. `index` counts the input from 1.
_LOCK_CHAINS_SQL = f"""SELECT COALESCE(json_agg(index), '[]')::text
    FROM json_array_elements_text(%s::json) WITH ORDINALITY input(id, index),
    LATERAL (SELECT id, root_id FROM {JOBS} WHERE id = input.id::uuid LIMIT 1) job,
    LATERAL (
        SELECT job.id FROM {JOBS} WHERE id = COALESCE(job.root_id, job.id)
        LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
    ) rooted,
    LATERAL (SELECT FROM {JOBS} WHERE id = rooted.id LIMIT 1 FOR UPDATE SKIP LOCKED) locked"""

_STORE_TEMPLATE = f"""input AS MATERIALIZED (
        SELECT (success->>0)::uuid AS id, success, index
        FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY input(success, index)
    ), stored AS (
        UPDATE {JOBS} target SET status = 'succeeded',
            started_at = to_timestamp((success->2)::float8),
            finished_at = to_timestamp((success->3)::float8),
            return_value = (success->>4)::jsonb
        FROM input, LATERAL (
            SELECT ctid, status, worker_id, claims, has_children FROM {JOBS}
            WHERE id = input.id LIMIT 1 {{lock}}
        ) job
        WHERE target.ctid = job.ctid AND job.status = 'running' AND job.worker_id = %s
        AND job.claims = (success->1)::int AND {{condition}}
        RETURNING index {{columns}}
    )"""
_LOG_COLUMNS = ", success, target.claims, retry_count, started_at, finished_at"
_INSERT_ATTEMPTS_SQL = f""", attempts AS (
        INSERT INTO {base.ATTEMPTS} ({", ".join(base.ATTEMPT_COLUMNS)})
        SELECT (success->>6)::uuid, (success->>0)::uuid, claims, retry_count, success->>5,
            started_at, finished_at, %s, 'succeeded', '', '', ''
        FROM stored WHERE success->>5 <> ''
    )"""
_UNSTORED_SQL = "ARRAY(SELECT index FROM input EXCEPT ALL SELECT index FROM stored)"
# The statement's snapshot shows the stored jobs as running, and their children as waiting.
# ORDER BY selects the group index even if the statistics say that most jobs are in one group.
_RESOLVE_SQL = f""", child AS MATERIALIZED (
        SELECT job.ctid AS row_id, stored.id AS stored_id, {base.RUNS_ON_SUCCESS} AS is_released
        FROM stored, LATERAL (
            SELECT ctid, status, started_at, kind, run_condition FROM {JOBS}
            WHERE stored.has_children AND parent_id = stored.id OFFSET 0
        ) job WHERE {base.IS_UNDECIDED}
    ), released AS (
        UPDATE {JOBS} SET {base.RELEASE_TEMPLATE.format(now="clock.now")}
        FROM (SELECT %s::timestamptz AS now) clock
        WHERE ctid = ANY(ARRAY(SELECT row_id FROM child WHERE is_released))
    )
    SELECT {_UNSTORED_SQL},
        ARRAY(SELECT stored_id::text FROM child WHERE NOT is_released),
        ARRAY(
            SELECT group_id::text FROM stored WHERE group_id IS NOT NULL GROUP BY group_id
            HAVING (
                SELECT 1 FROM {JOBS} part WHERE part.group_id = stored.group_id
                AND part.status IN ({base.UNFINISHED_SQL})
                AND part.id NOT IN (SELECT id FROM stored) ORDER BY part.status LIMIT 1
            ) IS NULL
        ),
        (SELECT {NOTIFY_SQL} FROM child WHERE is_released LIMIT 1)"""


def _build_store_sql(*, is_chain: bool, has_logs: bool) -> str:
    columns, attempts = (_LOG_COLUMNS, _INSERT_ATTEMPTS_SQL) if has_logs else ("", "")
    if not is_chain:
        lock, condition = "FOR NO KEY UPDATE SKIP LOCKED", "NOT job.has_children"
        store = _STORE_TEMPLATE.format(lock=lock, condition=condition, columns=columns)
        return f"WITH {store} {attempts} SELECT {_UNSTORED_SQL}"
    condition = f"(SELECT 1 FROM {base.CANCEL_REQUESTS} WHERE job_id = input.id) IS NULL"
    columns += ", target.id, target.has_children, group_id"
    store = _STORE_TEMPLATE.format(lock="", condition=condition, columns=columns)
    return f"WITH {store} {attempts} {_RESOLVE_SQL}"


_STORE_SQL = {
    (is_chain, has_logs): _build_store_sql(is_chain=is_chain, has_logs=has_logs)
    for is_chain in (False, True)
    for has_logs in (False, True)
}


class PostgreSQLCompletionWriter(CompletionWriter):
    def __init__(self, dialect: PostgreSQL) -> None:
        super().__init__(dialect)
        self._statements = dialect.statements

    def call_in_transaction[T](self, function: Callable[[], T]) -> T:
        connection = self.dialect.connection
        if connection.in_atomic_block or not connection.get_autocommit():
            return super().call_in_transaction(function)

        def call_as_owner() -> T:
            with self._statements.allow_abort():
                return function()

        try:
            return super().call_in_transaction(call_as_owner)
        except DatabaseError as error:
            if not is_deallocated(error):
                raise
            return super().call_in_transaction(call_as_owner)

    def store_successes(self, successes: Sequence[Success], worker: Worker) -> Sequence[Success]:
        (indexes,) = self._store(successes, worker, is_chain=False)
        return [successes[index - 1] for index in indexes]

    def store_chain_successes(
        self, successes: Sequence[Success], worker: Worker, now: datetime
    ) -> Completion:
        # The locks have a statement of their own, so that the next one's snapshot has every child
        # and cancel request that was committed before they were granted.
        ((text,),) = self._execute(_LOCK_CHAINS_SQL, [dump_json([each[0] for each in successes])])
        locked_indexes = set(json.loads(text))
        locked, skipped = list[Success](), list[Success]()
        for index, success in enumerate(successes, 1):
            (locked if index in locked_indexes else skipped).append(success)
        if not locked:
            return Completion(skipped)
        now_text = self.dialect.adapt_datetime(now)
        indexes, parent_ids, group_ids, _ = self._store(locked, worker, now_text, is_chain=True)
        return Completion(skipped + [locked[index - 1] for index in indexes], parent_ids, group_ids)

    def acquire_completion_locks(
        self, job_ids: Collection[str], worker_id: UUID, *, wait: bool
    ) -> set[str]:
        return self._lock_rows(job_ids, "FOR UPDATE" if wait else "FOR UPDATE SKIP LOCKED")

    def share_completion_locks(self, job_ids: Collection[str]) -> set[str]:
        return self._lock_rows(job_ids, "FOR KEY SHARE SKIP LOCKED")

    def _lock_rows(self, job_ids: Collection[str], mode: str) -> set[str]:
        sql = f"SELECT {self.dialect.JOB_ID_HEX_SQL} FROM {JOBS} job WHERE {{}} {mode}"
        return {pk for (pk,) in select_by_ids(self.dialect, sql, job_ids)}

    def _store(
        self, successes: Sequence[Success], worker: Worker, *params: str, is_chain: bool
    ) -> Any:
        rows: Sequence[object] = successes
        if is_logged := base.has_logs(successes):
            rows = [(*each[:6], uuid7().hex) if get_log(each) else each for each in successes]
            params = (str(worker), *params)
        sql = _STORE_SQL[is_chain, is_logged]
        return self._execute(sql, [dump_json(rows), worker.id.hex, *params])[0]

    def _execute(self, sql: str, params: Sequence[object]) -> list[Any]:
        return self._statements.execute(sql, params, in_transactions=True)


WRITER_CLASS = PostgreSQLCompletionWriter
