"""Completion in standard SQL, for a database with one writer. Ids are in hex.

A running job has a *completion lock*, which orders its completion and its cancellation. Storing
an outcome that a cancel request would change takes it exclusively, and only then reads the
requests. Cancelling shares it. Unlike the row lock, an `atomic` job's own writes don't take it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID, uuid7

from django_ticker.choices import UNFINISHED
from django_ticker.db.base import JOBS, Dialect, format_timestamp
from django_ticker.db.bulk import Chunk
from django_ticker.db.queries import select_by_ids
from django_ticker.models import Attempt, CancelRequest, Job, Worker

# Job id, claim number, start, finish and JSON return value. A plain tuple pickles fastest.
type PlainSuccess = tuple[str, int, float, float, str | None]
# Also the log, and whether children or a group waited for the job when it was claimed.
type Success = PlainSuccess | tuple[str, int, float, float, str | None, str, bool]

ATTEMPTS, CANCEL_REQUESTS = Attempt._meta.db_table, CancelRequest._meta.db_table
ATTEMPT_COLUMNS = (
    *("id", "job_id", "claim", "retry_count", "log", "started_at", "finished_at"),
    *("worker", "result", "error", "exception_class", "traceback"),
)
UNFINISHED_SQL = ", ".join(f"'{status.value}'" for status in UNFINISHED)
# These two describe a child of a job that has succeeded.
IS_UNDECIDED = "job.status = 'waiting' AND job.started_at IS NULL"
RUNS_ON_SUCCESS = "job.kind = '' AND COALESCE(job.run_condition, 'on_success') = 'on_success'"

_IS_DUE = """status = 'waiting' AND run_after <= {now}
    AND queue_name IS NOT NULL AND priority IS NOT NULL"""
# An occurrence keeps its slot, and a job that has started keeps its first due time.
# The conditions are in the values, since in a filter they lead MySQL to scan and lock an index.
# The status is last, since on MySQL each assignment sees those before it.
RELEASE_TEMPLATE = f"""
    scheduled_for = CASE WHEN {_IS_DUE} AND cron_ticker_id IS NULL AND started_at IS NULL
        THEN {{now}} ELSE scheduled_for END,
    run_after = CASE WHEN {_IS_DUE} THEN {{now}} ELSE run_after END,
    status = CASE WHEN {_IS_DUE} THEN 'ready'
        WHEN status = 'waiting' THEN 'scheduled' ELSE status END"""


class Completion(NamedTuple):
    """What remains to do after storing successes."""

    unstored: Sequence[Success]
    # Stored jobs with a waiting child that is a group or has another run condition.
    parent_ids: Sequence[str] = ()
    # Groups of stored jobs that have no unfinished member left.
    group_ids: Sequence[str] = ()


class RunningJob(NamedTuple):
    claim: int
    retry_count: int
    has_children: bool
    group_id: Any


def get_log(success: Success) -> str:
    return success[5] if len(success) > 5 else ""


def has_logs(successes: Sequence[Success]) -> bool:
    return any(each[5] for each in successes if len(each) > 5)


class CompletionWriter:
    # The job table, for a lookup by id.
    JOBS_BY_ID_SQL = f"{JOBS} job"

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    def split_by_size(self, successes: list[Success]) -> Iterator[list[Success]]:
        """Yield `successes` in batches that each fit one statement."""
        texts = [[each[4] for each in successes]]
        if has_logs(successes):
            texts.append(list(map(get_log, successes)))
        return self.dialect.split_by_size(successes, texts)

    def call_in_transaction[T](self, function: Callable[[], T]) -> T:
        """Call `function` in a new transaction, or without a savepoint in the open one."""
        is_outermost = not self.dialect.connection.in_atomic_block
        with self.dialect.atomic():
            if is_outermost:
                self.dialect.session.configure_transaction()
            return function()

    def store_successes(self, successes: Sequence[Success], worker: Worker) -> Sequence[Success]:
        """Store those whose job is unlocked, is still claimed and has no children.

        Return the others.
        """
        with self.dialect.atomic():
            jobs = self._lock_running_jobs([each[0] for each in successes], worker.id)
            childless = {pk: job for pk, job in jobs.items() if not job.has_children}
            return self._write_successes(successes, childless, worker)

    def store_chain_successes(
        self, successes: Sequence[Success], worker: Worker, now: datetime
    ) -> Completion:
        """Store successes and release their `ON_SUCCESS` children, in `call_in_transaction`.

        A job is not stored if it or its root is locked, its claim is lost, or it has a cancel
        request. The roots of stored jobs stay locked.
        """
        jobs = self._lock_running_jobs(self._lock_roots([each[0] for each in successes]), worker.id)
        locked_ids = self.acquire_completion_locks(jobs, worker.id, wait=False)
        locked_ids -= self._read_cancel_requests(locked_ids)
        jobs = {
            pk: jobs[pk]
            for pk, claim, *_ in successes
            if pk in locked_ids and jobs[pk].claim == claim
        }
        unstored = self._write_successes(successes, jobs, worker)
        parent_ids = self._release_children([pk for pk in jobs if jobs[pk].has_children], now)
        group_ids = {UUID(str(pk)).hex for pk in {job.group_id for job in jobs.values()} if pk}
        return Completion(unstored, parent_ids, self._filter_drained_groups(group_ids))

    def release_jobs(self, job_ids: Collection[str], now: datetime) -> None:
        """End the wait of locked jobs. Those that are not due become `scheduled`."""
        has_id, params = self.dialect.build_id_condition(job_ids)
        sql = f"UPDATE {JOBS} SET {RELEASE_TEMPLATE.format(now='%s')} WHERE {has_id}"
        times = [self.dialect.adapt_datetime(now)] * RELEASE_TEMPLATE.count("{now}")
        self.dialect.execute(sql, [*times, *params])

    def acquire_completion_locks(
        self, job_ids: Collection[str], worker_id: UUID, *, wait: bool
    ) -> set[str]:
        """Return the ids that were locked. The caller holds these running jobs' row locks."""
        return set(job_ids)

    def share_completion_locks(self, job_ids: Collection[str]) -> set[str]:
        """Return the ids that were locked, without waiting. A job may no longer be running."""
        return set(job_ids)

    def _lock_roots(self, job_ids: list[str]) -> list[str]:
        """Return the jobs whose root was locked, or that have none."""
        return job_ids

    def _lock_running_jobs(self, job_ids: list[str], worker_id: UUID) -> dict[str, RunningJob]:
        # The fence is in the columns, so that no index but the primary key can serve the query.
        is_claimed = f"status = 'running' AND worker_id = '{worker_id.hex}'"
        sql = f"""SELECT {self.dialect.JOB_ID_HEX_SQL}, {is_claimed},
            claims, retry_count, has_children, group_id
            FROM {self.JOBS_BY_ID_SQL} WHERE {{}} {self.dialect.SKIP_LOCKED_SQL}"""
        rows = select_by_ids(self.dialect, sql, job_ids)
        return {row[0]: RunningJob._make(row[2:]) for row in rows if row[1]}

    def _read_cancel_requests(self, job_ids: Collection[str]) -> set[str]:
        sql = f"SELECT job_id FROM {CANCEL_REQUESTS} WHERE {{}}"
        return {
            UUID(str(pk)).hex
            for (pk,) in select_by_ids(self.dialect, sql, job_ids, column="job_id")
        }

    def _write_successes(
        self, successes: Sequence[Success], jobs: dict[str, RunningJob], worker: Worker
    ) -> list[Success]:
        """Write those whose claim is in the locked `jobs`, and return the others."""
        rows, attempts, unstored = [], [], []
        for success in successes:
            job_id, claim, started, finished, value = success[:5]
            if (job := jobs.get(job_id)) is None or job.claim != claim:
                unstored.append(success)
                continue
            times = format_timestamp(started), format_timestamp(finished)
            rows.append((job_id, *times, value, "succeeded"))
            if log := get_log(success):
                attempts.append((uuid7().hex, job_id, claim, job.retry_count, log, *times))
        if rows:
            names = ("id", "started_at", "finished_at", "return_value", "status")
            self.dialect.update_chunk(Chunk(Job, names, rows))
        if attempts:
            count = len(attempts[0])
            values = (str(worker), "succeeded", "", "", "")
            shared = dict(zip(ATTEMPT_COLUMNS[count:], values, strict=True))
            chunk = Chunk(Attempt, ATTEMPT_COLUMNS[:count], attempts)
            self.dialect.insert_chunk(chunk, shared, skip_duplicates=False)
        return unstored

    def _release_children(self, parent_ids: list[str], now: datetime) -> list[str]:
        """Release the `ON_SUCCESS` children. Return the parents that have other waiting ones."""
        # In a filter, the status can select the index of all waiting jobs.
        sql = f"""SELECT {self.dialect.JOB_ID_HEX_SQL}, parent_id, {IS_UNDECIDED}, {RUNS_ON_SUCCESS}
            FROM {JOBS} job WHERE {{}}"""
        child_ids, unresolved_ids = [], set()
        rows = select_by_ids(self.dialect, sql, parent_ids, column="parent_id")
        for child_id, parent_id, is_undecided, runs_on_success in rows:
            if is_undecided and runs_on_success:
                child_ids.append(child_id)
            elif is_undecided:
                unresolved_ids.add(UUID(str(parent_id)).hex)
        if child_ids:
            self.release_jobs(child_ids, now)
            self.dialect.session.wake_workers()
        return list(unresolved_ids)

    def _filter_drained_groups(self, group_ids: Collection[str]) -> list[str]:
        # A scalar subquery, since MariaDB may materialize all the members for NOT EXISTS.
        sql = f"""SELECT {self.dialect.JOB_ID_HEX_SQL} FROM {self.JOBS_BY_ID_SQL} WHERE {{}} AND (
            SELECT 1 FROM {JOBS} part WHERE part.group_id = job.id
            AND part.status IN ({UNFINISHED_SQL}) LIMIT 1) IS NULL"""
        return [pk for (pk,) in select_by_ids(self.dialect, sql, group_ids)]
