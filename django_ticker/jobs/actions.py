"""The actions on stored jobs: cancel, run now and retry."""

import time
from collections.abc import Collection
from datetime import datetime
from functools import cache
from uuid import UUID

from django.db.models import Q

from django_ticker.choices import UNFINISHED, Kind, Origin, SkipReason, Status
from django_ticker.db import get_dialect
from django_ticker.db.completion import get_completion_writer
from django_ticker.db.transactions import atomic, iter_batches, transactional
from django_ticker.jobs import overlap, uniqueness
from django_ticker.jobs.nodes import JobNode, lock_members, lock_nodes, read_nodes, update_nodes
from django_ticker.jobs.resolver import (
    cancel_descendants,
    end_jobs,
    release_jobs,
    resolve_dependents,
)
from django_ticker.jobs.results import IS_RETURNED_OR_SUPERSEDED, IS_SUPERSEDED
from django_ticker.jobs.transitions import (
    CANCEL,
    CANCELLED_REASON,
    CANCELLING_REASON,
    CHAIN_STOPPED_REASON,
    HOLD,
    REOPEN,
    apply_transition,
)
from django_ticker.models import CancelRequest, Job, JobProgress, Worker
from django_ticker.validators import to_uuid

# How long cancelling waits for a job's completion to commit, and the interval between its checks.
COMPLETION_TIMEOUT_SECONDS = 2.0
_COMPLETION_POLL_SECONDS = 0.005
_IS_UNFINISHED = Q(status__in=UNFINISHED)
_WAS_STOPPED = Q(status=Status.CANCELLED, reason=CHAIN_STOPPED_REASON)


@transactional
def cancel_jobs(
    job_ids: Collection[UUID], now: datetime, reason: str = CANCELLED_REASON
) -> set[UUID]:
    """Return the ids of the jobs that were unfinished, or had returned work that was."""
    deadline = time.monotonic() + COMPLETION_TIMEOUT_SECONDS
    while True:
        unfinished, is_locked = _lock_unfinished_jobs(job_ids)
        # After the deadline, `process_cancel_requests` applies a request that arrives too late.
        if is_locked or time.monotonic() >= deadline:
            break
        time.sleep(_COMPLETION_POLL_SECONDS)
    _cancel_nodes(unfinished, reason, now)
    returning_job_ids = {job.parent_id for job in unfinished if job.kind == Kind.RETURNED}
    return set(map(to_uuid, job_ids)) & ({job.id for job in unfinished} | returning_job_ids)


def _lock_unfinished_jobs(job_ids: Collection[UUID]) -> tuple[list[JobNode], bool]:
    """Return the unfinished jobs and returned work, and whether all of them are locked."""
    jobs = read_nodes(_IS_UNFINISHED, pk__in=job_ids)
    jobs += read_nodes(_IS_UNFINISHED, Q(kind=Kind.RETURNED), parent_id__in=job_ids)
    others = lock_nodes([job.id for job in jobs if job.status != Status.RUNNING])
    others = [job for job in others if not job.is_finished]
    if not (running_ids := {job.id for job in jobs if job.status == Status.RUNNING}):
        return others, True
    # An atomic job may hold its row's lock or its root's until it ends, so don't wait for those.
    locked_ids = {job.id for job in lock_nodes(running_ids, skip=True)}
    shared_ids = get_completion_writer().share_completion_locks(
        [pk.hex for pk in running_ids - locked_ids]
    )
    running = read_nodes(Q(status=Status.RUNNING), pk__in=running_ids)
    is_locked = all(job.id in locked_ids or job.id.hex in shared_ids for job in running)
    return running + others, is_locked and len(running) == len(running_ids)


@transactional
def cancel_by_key(function: str, key: str, now: datetime) -> int:
    may_be_active = Q(status__in=UNFINISHED) | Q(has_children=True)
    keyed = Job.objects.filter(may_be_active, function=function, key=key)
    return len(cancel_jobs(list(keyed.values_list("pk", flat=True)), now))


def _cancel_nodes(jobs: list[JobNode], reason: str, now: datetime) -> None:
    running, to_cancel = [], []
    while jobs:
        # A group that has started ends by itself, when the jobs in it have.
        groups = {job.id for job in jobs if job.kind and job.started_at}
        running += [job.id for job in jobs if job.status == Status.RUNNING]
        to_cancel += [job for job in jobs if job.id not in groups]
        update_nodes([job for job in jobs if job.id in groups], reason=CANCELLING_REASON)
        is_active = _IS_UNFINISHED & ~Q(status=Status.WAITING, started_at=None)
        jobs = lock_members(job.id for job in read_nodes(is_active, group_id__in=groups))
    end_jobs(list(dict.fromkeys(to_cancel)), CANCEL, reason, now)
    if running:
        requests = [{"job_id": job_id} for job_id in sorted(set(running))]
        get_dialect().insert(CancelRequest, {}, requests, skip_duplicates=True)
        get_dialect().session.wake_workers()


def process_cancel_requests(worker: Worker, now: datetime) -> set[str]:
    """Return the jobs that `worker` must stop. Apply the requests for jobs no longer running."""
    requests = CancelRequest.objects.values_list("pk", flat=True)
    running = Job.objects.filter(pk__in=requests, status=Status.RUNNING)
    worker_of = dict(running.values_list("pk", "worker_id"))
    for batch in iter_batches(requests.exclude(pk__in=running.values("pk"))):
        with atomic():
            jobs = lock_nodes(batch, skip=True)
            # Read again under the lock: `retry()` withdraws a request.
            requested = set(requests.filter(pk__in=batch))
            stale_ids = requested & {job.id for job in jobs if job.status != Status.RUNNING}
            succeeded_ids = {job.id for job in jobs if job.status == Status.SUCCEEDED}
            resolve_dependents(cancel_descendants(stale_ids & succeeded_ids, now), now)
            cancel_jobs(stale_ids, now)
            deleted_ids = set(batch).difference(job.id for job in read_nodes(pk__in=batch))
            CancelRequest.objects.filter_ids([*stale_ids, *deleted_ids]).delete()
    return {pk.hex for pk, worker_id in worker_of.items() if worker_id == worker.pk}


@transactional
def run_jobs_now(job_ids: Collection[UUID], now: datetime) -> set[UUID]:
    """Return the ids of the jobs that were `scheduled`."""
    jobs = [job for job in lock_nodes(job_ids) if job.status == Status.SCHEDULED]
    release_jobs(apply_transition(HOLD, jobs, run_after=now), now)
    return {job.id for job in jobs}


@transactional
def retry_jobs(job_ids: Collection[UUID], now: datetime) -> set[UUID]:
    """Return the ids of the jobs that will run again. For a group, its failed members do."""
    # A member's overlap policy is that of its chain's root, whose cron must be locked first.
    roots = Job.objects.filter_ids(job_ids).filter(root_id__isnull=False).values_list("root_id")
    crons = overlap.lock_exclusive_crons({*job_ids, *(root_id for (root_id,) in roots)})
    requested = [job for job in lock_nodes(job_ids) if job.is_finished]
    jobs = _expand_groups(requested)
    enclosing = _find_enclosing_work(jobs)
    jobs = overlap.filter_allowed_retries(_omit_duplicate_runs(jobs, enclosing), crons, enclosing)
    # A retried job returns its work again, so the members of its earlier work are not retried.
    ids = {job.id for job in jobs}
    jobs = [job for job in jobs if ids.isdisjoint(work.parent_id for work in enclosing[job.id])]
    # These were cancelled before their run condition was evaluated.
    undecided = read_nodes(_WAS_STOPPED, pk__in=ids - {job.id for job in requested})
    jobs = _reset_jobs(uniqueness.reacquire_keys(jobs), now)
    reopened = _reopen_enclosing_groups(jobs)
    overlap.mark_work_active(reopened)
    returning_job_ids = [group.parent_id for group in reopened if group.kind == Kind.RETURNED]
    _restore_skipped_children([*(job.id for job in jobs + reopened), *returning_job_ids])
    queued = [job for job in jobs if job.id in crons]
    update_nodes(queued, is_exclusive=True)
    overlap.open_overlap_queues({crons[job.id].pk for job in queued}, now)
    # A job with an unfinished parent waits again. Any other ignores its `run_condition`.
    parents = read_nodes(Q(status__in=UNFINISHED), pk__in={job.parent_id for job in jobs})
    blocked_ids = {parent.id for parent in parents}
    held_ids = {job.id for job in undecided}.union(crons)
    unblocked = [job for job in jobs if job.parent_id not in blocked_ids]
    release_jobs([job for job in unblocked if job.id not in held_ids], now)
    parents += read_nodes(pk__in={job.parent_id for job in undecided} - blocked_ids)
    resolve_dependents(parents, now)
    get_dialect().session.wake_workers()
    return {job.id for job in jobs + reopened} & {job.id for job in requested}


def requeue_occurrences(job_ids: Collection[UUID], now: datetime) -> None:
    """Return occurrences that never ran to the overlap queue of their locked cron."""
    jobs = [job for batch in iter_batches(job_ids) for job in lock_nodes(batch)]
    _reset_jobs(jobs, now)
    _restore_skipped_children([job.id for job in jobs if job.has_children])
    update_nodes(jobs, is_exclusive=True)


def _expand_groups(jobs: list[JobNode]) -> list[JobNode]:
    """Replace each group that had started with the jobs in it that failed or were cancelled."""
    found: dict[UUID, JobNode] = {}
    while jobs:
        groups = {job.id for job in jobs if job.kind and job.started_at}
        found |= {job.id: job for job in jobs if job.id not in groups}
        is_unsuccessful = Q(status__in=[Status.FAILED, Status.CANCELLED])
        jobs = read_nodes(is_unsuccessful, ~IS_SUPERSEDED, group_id__in=groups)
    return list(found.values())


def _find_enclosing_work(jobs: list[JobNode]) -> dict[UUID, list[JobNode]]:
    """For each job, the rows of returned work that contain it, superseded ones included."""
    groups: dict[UUID | None, JobNode] = {}
    level = jobs
    while level := read_nodes(pk__in={job.group_id for job in level} - {None, *groups}):
        groups |= {group.id: group for group in level}
    work_ids = {work.id for work in read_nodes(IS_RETURNED_OR_SUPERSEDED, pk__in=groups)}

    @cache
    def list_work(group_id: UUID | None) -> list[JobNode]:
        found = []
        while group := groups.get(group_id):
            if group.id in work_ids:
                found.append(group)
            group_id = group.group_id
        return found

    return {job.id: list_work(job.group_id) for job in jobs}


def _omit_duplicate_runs(
    jobs: list[JobNode], enclosing: dict[UUID, list[JobNode]]
) -> list[JobNode]:
    """Omit the jobs that would make two runs of one job's returned work overlap."""
    ended = {work for job in jobs for work in enclosing[job.id] if work.is_finished}
    returning_job_ids = {work.parent_id for work in ended}
    # The status is compared here, since in a filter it can select the index of all waiting jobs.
    parent_ids = returning_job_ids | {job.id for job in jobs if job.has_children}
    returned = read_nodes(IS_RETURNED_OR_SUPERSEDED, parent_id__in=parent_ids)
    active = {work.parent_id for work in returned if work.status in UNFINISHED}
    active |= {job.id for job in read_nodes(pk__in=returning_job_ids) if job.status in UNFINISHED}
    # Of the ended runs of one job's work, only the latest that is retried reopens.
    latest = {work.parent_id: work for work in sorted(ended, key=lambda work: work.id)}
    blocked = ended - {work for work in latest.values() if work.parent_id not in active}
    return [job for job in jobs if job.id not in active and blocked.isdisjoint(enclosing[job.id])]


def _reset_jobs(jobs: list[JobNode], now: datetime) -> list[JobNode]:
    for batch in iter_batches(job.id for job in jobs):
        rows = Job.objects.filter_ids(batch)
        started = rows.filter(started_at__isnull=False, key_hash__isnull=False, key_held_until=None)
        started.update_unchecked(key_hash=None)  # Otherwise the reset job would hold its key again.
        rows.filter(origin=Origin.SLOT).update_unchecked(origin=Origin.MANUAL)
        returned = Job.objects.filter(parent_id__in=batch, kind=Kind.RETURNED)
        returned.update_unchecked(kind=Kind.GROUP)  # Makes it match `IS_SUPERSEDED`.
        for model in (CancelRequest, JobProgress):
            model.objects.filter_ids(batch).delete()
    cleared = {"started_at": None, "return_value": None, "retry_count": 0, "interruptions": 0}
    return apply_transition(REOPEN, jobs, run_after=now, **cleared)


def _reopen_enclosing_groups(jobs: list[JobNode]) -> list[JobNode]:
    reopened: list[JobNode] = []
    while jobs:
        jobs = read_nodes(Q(started_at__isnull=False), pk__in={job.group_id for job in jobs})
        reopened += apply_transition(REOPEN, jobs)
        update_nodes([job for job in jobs if not job.is_finished], reason="")  # `CANCELLING_REASON`
    return reopened


def _restore_skipped_children(parent_ids: list[UUID | None]) -> None:
    was_skipped = Q(status=Status.SKIPPED, reason=SkipReason.CONDITION, started_at=None)
    while children := read_nodes(was_skipped | _WAS_STOPPED, parent_id__in=parent_ids):
        apply_transition(REOPEN, children)
        parent_ids = [child.id for child in children if child.has_children]
