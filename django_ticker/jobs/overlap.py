"""The overlap queue: occurrences that run one at a time, by `overlap`, `catchup` or a backfill.

Only a transaction that holds the cron's lock releases the next occurrence. Completion does not
release it; the next poll does.
"""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple, Self
from uuid import UUID

from django.db.models import BooleanField, Exists, OuterRef, Subquery
from django.db.models.expressions import RawSQL

from django_ticker.choices import Overlap, SkipReason, Status
from django_ticker.db import get_dialect
from django_ticker.db.base import CRONS, JOBS
from django_ticker.db.transactions import BATCH_SIZE, atomic, read_by_ids
from django_ticker.db.types import Row
from django_ticker.jobs.nodes import JobNode, lock_nodes, read_nodes
from django_ticker.jobs.resolver import release_jobs
from django_ticker.jobs.results import IS_RETURNED_OR_SUPERSEDED
from django_ticker.jobs.transitions import HOLD, SKIP, apply_transition
from django_ticker.models import CronTicker, Job
from django_ticker.models.cron_ticker import CronQuerySet


class OverlapState(NamedTuple):
    """The unfinished occurrences of a cron whose policy forbids overlap."""

    has_active: bool = False
    has_waiting: bool = False

    @property
    def has_unfinished(self) -> bool:
        return self.has_active or self.has_waiting

    def apply_policy(self, row: Row, policy: str, now: datetime) -> Self:
        """Let a new occurrence's `row` run, queue it or skip it. Return the cron's new state."""
        if policy == Overlap.ALLOW:
            return self
        if not self.has_unfinished:
            row["is_exclusive"] = True
            return self._replace(has_active=True)
        if policy == Overlap.WAIT and not self.has_waiting:
            return self.queue_row(row)
        SKIP.apply_to_row(row, reason=SkipReason.OVERLAP.value, finished_at=now)
        return self

    def queue_row(self, row: Row) -> Self:
        HOLD.apply_to_row(row, is_exclusive=True)
        return self._replace(has_waiting=True)


def get_active_occurrence_sql() -> str:
    """Return SQL for whether the outer cron has an active occurrence or active returned work."""
    forbids_overlap = f"{CRONS}.overlap <> 'allow'"
    statuses, hint = ["'running', 'ready', 'scheduled'"], ""
    # On a table without statistics, this selects the index that includes the status.
    order = "ORDER BY job.status"
    if get_dialect().connection.vendor == "mysql":
        # Without the hint, or with several statuses, MariaDB reads the cron's whole history.
        # Elsewhere a single status could select that status's partial index.
        statuses, hint, order = statuses[0].split(", "), "FORCE INDEX (ticker_job_cron)", ""
    occurrences = [
        f"""SELECT 1 FROM {JOBS} job {hint} WHERE job.cron_ticker_id = {CRONS}.id
        AND job.status IN ({status_list}) AND ({forbids_overlap} OR job.is_exclusive) {order}"""
        for status_list in statuses
    ]
    # A test of `status` in place of `finished_at` could select the index of all waiting jobs.
    returned_work = f"""SELECT 1 FROM {JOBS} returned
        WHERE returned.active_cron_id = {CRONS}.id AND returned.finished_at IS NULL
        AND ({forbids_overlap} OR (
            SELECT job.is_exclusive FROM {JOBS} job WHERE job.id = returned.parent_id))"""
    found = ", ".join(f"({query} LIMIT 1)" for query in (*occurrences, returned_work))
    return f"(COALESCE({found}) IS NOT NULL)"


def read_overlap_states(locked_cron_ids: Collection[UUID]) -> dict[UUID, OverlapState]:
    if not locked_cron_ids:
        return {}
    dialect = get_dialect()
    has_id, params = dialect.build_id_condition([pk.hex for pk in locked_cron_ids])
    # `waiting` sorts last, so this reads one index entry. A filter on it makes PostgreSQL scan
    # the table when many other jobs are waiting.
    sql = f"""SELECT id, {get_active_occurrence_sql()}, (
            SELECT job.status FROM {JOBS} job WHERE job.cron_ticker_id = {CRONS}.id
            ORDER BY job.status DESC LIMIT 1
        ) FROM {CRONS} WHERE {has_id}"""
    return {
        UUID(str(pk)): OverlapState(bool(has_active), last_status == Status.WAITING)
        for pk, has_active, last_status in dialect.execute_prepared(sql, params)
    }


def queue_stored_occurrences(jobs: Collection[Job], now: datetime) -> list[Job]:
    """Queue those of `jobs` whose cron forbids an overlap, or that were stored as `waiting`."""
    jobs = [job for job in jobs if job.cron_ticker_id and not job.is_finished]
    crons = CronTicker.objects.filter_ids({job.cron_ticker_id for job in jobs})
    exclusive_ids = set(crons.exclude(overlap=Overlap.ALLOW).values_list("pk", flat=True))
    jobs = [
        job for job in jobs if job.cron_ticker_id in exclusive_ids or job.status == Status.WAITING
    ]
    apply_transition(HOLD, read_nodes(pk__in=[job.pk for job in jobs]), is_exclusive=True)
    open_overlap_queues({job.cron_ticker_id for job in jobs if job.cron_ticker_id}, now)
    return jobs


def advance_overlap_queues(now: datetime) -> int:
    """Return the number of overlap queues that advanced or closed."""
    with atomic():
        crons = _filter_unblocked(CronTicker.objects.filter(has_line=True))
        return release_next_occurrences(crons.lock_ids(skip=True, limit=BATCH_SIZE), now)


def release_next_occurrences(locked_cron_ids: Collection[UUID], now: datetime) -> int:
    waiting = Job.objects.filter(cron_ticker=OuterRef("pk"), status=Status.WAITING)
    first = Subquery(waiting.order_by("scheduled_for").values("pk")[:1])
    crons = _filter_unblocked(CronTicker.objects.filter(pk__in=locked_cron_ids))
    next_job_ids = dict(crons.values_list("pk", first))
    jobs = lock_nodes([pk for pk in next_job_ids.values() if pk], skip=True)
    release_jobs(jobs, now)
    empty = CronTicker.objects.filter(~Exists(waiting), pk__in=next_job_ids)
    return len(jobs) + int(empty.update_unchecked(has_line=False))


def _filter_unblocked(crons: CronQuerySet) -> CronQuerySet:
    return crons.filter(RawSQL(f"NOT {get_active_occurrence_sql()}", [], BooleanField()))


def lock_exclusive_crons(job_ids: Collection[UUID]) -> dict[UUID, Any]:
    """Lock the crons that forbid overlap. Return, by job id, each cron's `pk` and `overlap`."""
    pairs = read_by_ids(Job.objects.values_list("pk", "cron_ticker_id"), job_ids)
    cron_of = {pk: cron_id for pk, cron_id in pairs if cron_id}
    crons = CronTicker.objects.filter(pk__in=set(cron_of.values())).exclude(overlap=Overlap.ALLOW)
    rows = crons.order_by("pk").lock_rows().values_list("pk", "overlap", named=True)
    by_id = {cron.pk: cron for cron in rows}
    return {pk: by_id[cron_id] for pk, cron_id in cron_of.items() if cron_id in by_id}


def filter_allowed_retries(
    jobs: list[JobNode], crons: dict[UUID, Any], enclosing: dict[UUID, list[JobNode]]
) -> list[JobNode]:
    """Omit the jobs that `overlap` forbids to run now. `enclosing` has their returned work."""
    states = read_overlap_states({cron.pk for cron in crons.values()})
    reopening: dict[UUID, UUID] = {}  # By cron: the one returned row that this call may reopen.

    def is_allowed(job: JobNode) -> bool:
        if cron := crons.get(job.id):
            return cron.overlap != Overlap.SKIP or not states[cron.pk].has_unfinished
        # Returned work can't be queued, so even under `WAIT` it reopens only if nothing is active.
        for work in enclosing[job.id]:
            if work.parent_id in crons and work.status != Status.WAITING:
                cron_id = crons[work.parent_id].pk
                is_first = reopening.setdefault(cron_id, work.id) == work.id
                return is_first and not states[cron_id].has_active
        return True

    return list(filter(is_allowed, jobs))


def mark_work_active(reopened: list[JobNode]) -> None:
    """Set `active_cron_id` on the reopened groups that an occurrence returned."""
    by_cron = defaultdict(list)
    work = Job.objects.filter(IS_RETURNED_OR_SUPERSEDED).values_list("pk", "parent__cron_ticker_id")
    for pk, cron_id in read_by_ids(work, (group.id for group in reopened if not group.group_id)):
        if cron_id:
            by_cron[cron_id].append(pk)
    for cron_id, ids in by_cron.items():
        Job.objects.filter_ids(ids).update_unchecked(active_cron_id=cron_id)


def open_overlap_queues(locked_cron_ids: Collection[UUID], now: datetime) -> None:
    if locked_cron_ids:
        CronTicker.objects.filter(pk__in=locked_cron_ids).update_unchecked(has_line=True)
        release_next_occurrences(locked_cron_ids, now)
