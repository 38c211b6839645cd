"""Completion on MariaDB and MySQL.

The completion lock is the lock on the job's entry in the `ticker_job_running` index. A shared
lock that the index covers leaves the row alone, and only a change of status modifies the entry.
"""

from collections import defaultdict
from collections.abc import Collection
from uuid import UUID

from django_ticker import compat
from django_ticker.db.base import JOBS
from django_ticker.db.completion.base import CompletionWriter
from django_ticker.db.queries import select_by_ids


class MySQLCompletionWriter(CompletionWriter):
    JOBS_BY_ID_SQL = f"{JOBS} job FORCE INDEX (PRIMARY)"

    def acquire_completion_locks(
        self, job_ids: Collection[str], worker_id: UUID, *, wait: bool
    ) -> set[str]:
        mode = "FOR UPDATE" if wait else "FOR UPDATE SKIP LOCKED"
        return self._lock_index_entries(job_ids, worker_id, mode)

    def share_completion_locks(self, job_ids: Collection[str]) -> set[str]:
        sql = f"""SELECT {self.dialect.JOB_ID_HEX_SQL}, worker_id FROM {self.JOBS_BY_ID_SQL}
            WHERE {{}} AND worker_id IS NOT NULL"""
        by_worker = defaultdict(list)
        for job_id, worker_id in select_by_ids(self.dialect, sql, job_ids):
            by_worker[UUID(str(worker_id))].append(job_id)
        mode = "LOCK IN SHARE MODE" if compat.is_mariadb(self.dialect.connection) else "FOR SHARE"
        return {
            job_id
            for worker_id, ids in by_worker.items()
            for job_id in self._lock_index_entries(ids, worker_id, f"{mode} SKIP LOCKED")
        }

    def _lock_index_entries(self, job_ids: Collection[str], worker_id: UUID, mode: str) -> set[str]:
        sql = f"""SELECT {self.dialect.JOB_ID_HEX_SQL}
            FROM {JOBS} job FORCE INDEX (ticker_job_running)
            WHERE {{}} AND status = 'running' AND worker_id = %s {mode}"""
        return {pk for (pk,) in select_by_ids(self.dialect, sql, job_ids, worker_id.hex)}

    def _lock_roots(self, job_ids: list[str]) -> list[str]:
        select = f"SELECT {self.dialect.JOB_ID_HEX_SQL}"
        sql = f"{select}, REPLACE(root_id, '-', '') FROM {self.JOBS_BY_ID_SQL} WHERE {{}}"
        root_of = dict(select_by_ids(self.dialect, sql, job_ids))
        sql = f"{select} FROM {self.JOBS_BY_ID_SQL} WHERE {{}} FOR UPDATE SKIP LOCKED"
        locked_ids = {
            pk for (pk,) in select_by_ids(self.dialect, sql, set(root_of.values()) - {None})
        }
        return [pk for pk, root_id in root_of.items() if root_id is None or root_id in locked_ids]


WRITER_CLASS = MySQLCompletionWriter
