"""Reads, locks and updates jobs as nodes of a chain, without model instances."""

from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Q, QuerySet

from django_ticker.choices import FINISHED
from django_ticker.db.transactions import iter_batches, lock_jobs, update_by_ids
from django_ticker.models import Job


class JobNode(NamedTuple):
    """The columns of a job that determine how its chain proceeds."""

    id: UUID
    status: str
    started_at: datetime | None
    parent_id: UUID | None
    run_condition: str | None
    has_children: bool
    kind: str
    group_id: UUID | None

    @property
    def is_finished(self) -> bool:
        return self.status in FINISHED


def read_nodes(*conditions: Q, **lookup: Iterable[UUID | str | None]) -> list[JobNode]:
    """Read the jobs that match `conditions` and one `__in` lookup of any length."""
    ((name, ids),) = lookup.items()
    if not (ids := [pk for pk in ids if pk]):
        return []
    jobs, field = Job.objects.filter(*conditions), name.removesuffix("__in")
    return [node for batch in iter_batches(ids) for node in to_nodes(jobs.filter_ids(batch, field))]


def to_nodes(jobs: QuerySet[Job]) -> list[JobNode]:
    return list(map(JobNode._make, jobs.values_list(*JobNode._fields)))


def lock_nodes(ids: Collection[UUID | str], *, skip: bool = False) -> list[JobNode]:
    return list(map(JobNode._make, lock_jobs(ids, *JobNode._fields, skip=skip)))


def lock_members(ids: Iterable[UUID]) -> list[JobNode]:
    """Lock jobs whose roots the caller has locked. A root's lock does not prevent claims."""
    batches = map(Job.objects.filter_ids, iter_batches(ids))
    return [job for rows in batches for job in to_nodes(rows.lock_rows())]


def update_nodes(jobs: Iterable[JobNode], **values: Any) -> None:
    update_by_ids(Job, (job.id for job in jobs), **values)
