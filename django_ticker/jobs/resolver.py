"""Propagates a job's start or end to its children and its enclosing groups.

Callers hold the lock on the chain's root. A group is a row that runs no function. It starts when
it is released, its members are children that run `IN_PROGRESS`, and it stays `waiting` until
every job that carries its id has ended.
"""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from uuid import UUID

from django.db.models import Exists, OuterRef, Q

from django_ticker.choices import UNFINISHED, Kind, SkipReason, Status
from django_ticker.db.transactions import atomic, iter_batches, lock_roots, read_by_ids
from django_ticker.jobs import transitions
from django_ticker.jobs.nodes import JobNode, lock_members, lock_nodes, read_nodes
from django_ticker.jobs.results import IS_SUPERSEDED
from django_ticker.jobs.transitions import (
    CANCEL,
    RELEASE,
    SKIP,
    Transition,
    mark_ended,
    mark_released,
)
from django_ticker.models import Job


def release_concurrent_children(job_ids: Collection[str], now: datetime) -> set[str]:
    """Release the `IN_PROGRESS` children of these jobs. Return the ids to try again."""
    with atomic():
        jobs = lock_nodes(job_ids, skip=True)
        resolve_dependents(jobs, now)
    skipped_ids = set(map(UUID, job_ids)) - {job.id for job in jobs}
    return {job.id.hex for job in read_nodes(pk__in=skipped_ids)}


def end_jobs(jobs: Collection[JobNode], transition: Transition, reason: str, now: datetime) -> None:
    """Cancel or skip locked jobs that aren't running, and resolve their dependents."""
    resolve_dependents(mark_ended(jobs, transition, reason, now), now)


def release_jobs(jobs: Collection[JobNode], now: datetime) -> None:
    """Release waiting jobs, and resolve their dependents."""
    resolve_dependents(mark_released(jobs, now), now)


def cancel_descendants(job_ids: Collection[UUID | None], now: datetime) -> list[JobNode]:
    """Cancel the unstarted descendants of these jobs, and return them for `resolve_dependents`.

    They end together, so that no cancelled job releases an `ON_CANCELLED` child.
    """
    unstarted_ids = []
    while children := read_nodes(parent_id__in=job_ids):
        unstarted_ids += [job.id for job in children if not (job.started_at or job.is_finished)]
        job_ids = [job.id for job in children if job.has_children]
    unstarted = [job for job in lock_members(unstarted_ids) if not job.started_at]
    return mark_ended(unstarted, CANCEL, transitions.CHAIN_STOPPED_REASON, now)


def resolve_dependents(
    jobs: list[JobNode], now: datetime, group_ids: Collection[UUID] = ()
) -> None:
    """Release or skip the children of `jobs` and end their groups and `group_ids`, transitively."""
    groups = set(group_ids)
    while jobs or groups:
        if not jobs:
            jobs, groups = _end_groups(groups, now), set()
        ended = [job for job in jobs if job.is_finished]
        groups.update(job.group_id for job in ended if job.group_id)
        groups.update(job.id for job in jobs if job.kind and job.status == Status.WAITING)
        returning_jobs = read_nodes(
            pk__in=[job.parent_id for job in ended if job.kind == Kind.RETURNED]
        )
        jobs = _resolve_children([job for job in jobs + returning_jobs if job.has_children], now)


def _resolve_children(parents: list[JobNode], now: datetime) -> list[JobNode]:
    """Release or skip waiting children. Return those whose own dependents must be resolved."""
    started = {parent.id for parent in parents if parent.started_at}
    outcomes: dict[UUID | None, str] = {parent.id: parent.status for parent in parents}
    is_undecided = Q(status=Status.WAITING, started_at=None)
    children = read_nodes(is_undecided | Q(kind=Kind.RETURNED), parent_id__in=list(outcomes))
    # A job that returned more work passes on that work's outcome instead of its own.
    outcomes |= {child.parent_id: child.status for child in children if child.kind == Kind.RETURNED}
    by_transition = defaultdict(list)
    for child in children:
        if child.kind != Kind.RETURNED:
            outcome, has_started = outcomes[child.parent_id], child.parent_id in started
            transition = transitions.choose_child_transition(child, outcome, has_started)
            by_transition[transition].append(child)
    started_groups = mark_released(by_transition[RELEASE], now)
    return started_groups + mark_ended(by_transition[SKIP], SKIP, SkipReason.CONDITION, now)


def _end_groups(group_ids: Collection[UUID], now: datetime) -> list[JobNode]:
    members = Job.objects.filter(group_id=OuterRef("pk"))
    current = members.filter(~IS_SUPERSEDED)
    outcomes = [Exists(current.filter(status=each)) for each in (Status.FAILED, Status.CANCELLED)]
    started = Job.objects.filter(status=Status.WAITING, started_at__isnull=False)
    ended = started.filter(~Exists(members.filter(status__in=UNFINISHED)))
    by_outcome = defaultdict(list)
    cancelled_ids: list[UUID | None] = []
    rows = read_by_ids(ended.values_list(*JobNode._fields, "reason", *outcomes), group_ids)
    for *columns, reason, has_failed, has_cancelled in rows:
        outcome = transitions.choose_group_transition(has_failed, has_cancelled)
        by_outcome[outcome].append(group := JobNode._make(columns))
        if reason == transitions.CANCELLING_REASON and outcome[0] is transitions.SUCCEED_GROUP:
            # Returned work decides for the children of the job that returned it.
            cancelled_ids.append(group.parent_id if group.kind == Kind.RETURNED else group.id)
    return cancel_descendants(cancelled_ids, now) + [
        group
        for (transition, reason), groups in by_outcome.items()
        for group in mark_ended(groups, transition, reason, now)
    ]


def attach_jobs(job_ids: Collection[UUID], now: datetime) -> set[UUID]:
    """Set `root_id` on new children and make them wait. Return the ids that reach no root."""
    parent_of, root_of = _read_ancestry(job_ids)
    children_of = defaultdict(list)
    for child, parent in parent_of.items():
        children_of[parent].append(child)
    orphans_of: dict[UUID, list[UUID]] = defaultdict(list)
    for ancestor, root in root_of.items():
        descendants = list(children_of[ancestor])
        for child in descendants:
            descendants += children_of[child]
        orphans_of[root] += descendants
    lock_roots(orphans_of)
    for root, orphans in orphans_of.items():
        for batch in iter_batches(orphans):
            Job.objects.filter_ids(batch).update_unchecked(root_id=root)
            never_claimed = [job.id for job in read_nodes(Q(claims=0), pk__in=batch)]
            transitions.apply_transition(transitions.HOLD, lock_nodes(never_claimed))
    attached = {child for orphans in orphans_of.values() for child in orphans}
    parents = {parent_of[child] for child in attached}
    for batch in iter_batches(parents):
        Job.objects.filter_ids(batch).update_unchecked(has_children=True)
    resolve_dependents(read_nodes(pk__in=parents), now)
    return parent_of.keys() - attached


def _read_ancestry(job_ids: Collection[UUID]) -> tuple[dict[UUID, UUID], dict[UUID, UUID]]:
    """Return the parent of each job that lacks a root, and the root of each other ancestor."""
    parent_of: dict[UUID, UUID] = {}
    root_of: dict[UUID, UUID] = {}
    unread, seen = set(job_ids), set(job_ids)
    rows = Job.objects.values_list("pk", "parent_id", "root_id")
    while unread:
        for pk, parent_id, root_id in read_by_ids(rows, unread):
            if parent_id and not root_id:
                parent_of[pk] = parent_id
            else:
                root_of[pk] = root_id or pk
        unread = set(parent_of.values()) - seen
        seen |= unread
    return parent_of, root_of
