"""Reads the results and outcomes of jobs, which include those of the work that they returned."""

from collections.abc import Collection
from datetime import datetime, tzinfo
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Case, Expression, F, OuterRef, Q, Subquery, UUIDField, Value, When
from django.db.models.functions import Coalesce
from django.db.models.lookups import Exact

from django_ticker import clock
from django_ticker.choices import Kind, RunCondition, Status
from django_ticker.conf import conf
from django_ticker.db.transactions import iter_batches
from django_ticker.exceptions import ResultNotStored
from django_ticker.models import Job
from django_ticker.models.job import JobQuerySet
from django_ticker.validators import to_time_zone

# The position of the job whose result is its group's whole result.
SOLE_RESULT = -1
# Starts the `reason` of a succeeded job whose return value was dropped. Stored rows depend on it.
NOT_STORED_REASON = "Its return value was not stored."
# Work that an earlier run of its parent returned. Every other child has a run condition.
IS_SUPERSEDED = Q(kind=Kind.GROUP, parent__isnull=False, run_condition=None)
IS_RETURNED_OR_SUPERSEDED = Q(kind=Kind.RETURNED) | IS_SUPERSEDED
_MAY_HAVE_RETURNED = Q(status=Status.SUCCEEDED, has_children=True, kind="")


def get_result_error(job_id: UUID, status: str, reason: str) -> ResultNotStored | None:
    """Return the error for reading this job's result, if its return value was dropped."""
    if status != Status.SUCCEEDED or not reason.startswith(NOT_STORED_REASON):
        return None
    cause = reason.removeprefix(NOT_STORED_REASON)
    return ResultNotStored(f"The return value of job {job_id} was not stored.{cause}")


def get_parent_result(job_id: UUID) -> Any:
    """A group's members get the result of the group's own parent."""
    columns = ("parent_id", "parent__kind", "run_condition")
    while True:
        parent_id, kind, condition = Job.objects.filter(pk=job_id).values_list(*columns).get()
        if not kind or condition != RunCondition.IN_PROGRESS:
            return parent_id and get_result(parent_id)
        job_id = parent_id


def get_result(job_id: UUID) -> Any:
    """Return a job's return value, or its group's results. Raise if any part was not stored."""
    columns = ("pk", "kind", "has_children", "return_value", "status", "reason")
    jobs = Job.objects.values_list(*columns, "parent_id", "group_id", "position", named=True)
    root: list[Any] = [None]
    # Each job, with the list and the index for its result. Not recursive, since groups nest deeply.
    pending = [(job, root, 0) for job in jobs.filter(pk=job_id)]
    while pending:
        targets = {job.pk: (results, index) for job, results, index in pending}
        for job, results, index in pending:
            if error := get_result_error(job.pk, job.status, job.reason):
                raise error
            results[index] = [] if job.kind else job.return_value
        level, pending = [job for job, _, _ in pending], []
        for batch in iter_batches(job.pk for job in level if job.has_children and not job.kind):
            returned = jobs.filter(parent_id__in=batch, kind=Kind.RETURNED)
            pending += [(work, *targets[work.parent_id]) for work in returned]
        for batch in iter_batches(job.pk for job in level if job.kind):
            for job in jobs.filter(group_id__in=batch, position__isnull=False).order_by("position"):
                results, index = targets[job.group_id]
                if job.position != SOLE_RESULT:
                    results[index].append(None)
                    results, index = results[index], len(results[index]) - 1
                pending.append((job, results, index))
    return root[0]


def _select_from_returned_work(value: Expression | F, own_field: str) -> Case:
    """`value` from the outer job's returned work, or `own_field` if it returned none."""
    work = Job.objects.filter(parent_id=OuterRef("pk"), kind=Kind.RETURNED).values_list(value)
    fallback = Coalesce(Subquery(work[:1]), own_field)
    return Case(When(_MAY_HAVE_RETURNED, then=fallback), default=own_field)


def select_outcome() -> Expression:
    """A job's status, or its returned work's, which is `running` until that work ends."""
    status = Case(When(status=Status.WAITING, then=Value(Status.RUNNING)), default="status")
    return _select_from_returned_work(status, "status")


def select_outcome_time() -> Expression:
    """When a job with a final outcome reached it."""
    return _select_from_returned_work(F("finished_at"), "finished_at")


def select_cron_id() -> Expression:
    """The cron whose outcome a row decides, as an occurrence or as an occurrence's work."""
    parent = Job.objects.filter(pk=OuterRef("parent_id")).values("cron_ticker_id")
    of_parent = When(kind=Kind.RETURNED, then=Subquery(parent))
    return Case(of_parent, default="cron_ticker_id", output_field=UUIDField())


def filter_successes(cron: OuterRef) -> JobQuerySet:
    """Return the occurrences of `cron` whose outcome is `succeeded`, the latest slot first."""
    # Finding the first one reads past each later occurrence whose returned work failed.
    # The condition on `status` is implied by the outcome, and selects the index range.
    jobs: JobQuerySet = Job.objects.filter(cron_ticker=cron, status=Status.SUCCEEDED)
    jobs = jobs.filter(Exact(select_outcome(), Status.SUCCEEDED), scheduled_for__isnull=False)
    return jobs.order_by("-scheduled_for")


def read_outcomes(jobs: Collection[Job]) -> dict[UUID, str]:
    """Each job's outcome by id. Makes no query unless a succeeded job has children."""
    parents = [job.pk for job in jobs if job.has_children and job.status == Status.SUCCEEDED]
    stored = Job.objects.filter_ids(parents).values_list("pk", select_outcome())
    return {job.pk: job.status for job in jobs} | dict(stored)


class CronInfo(NamedTuple):
    """The time zone of an occurrence's cron, and its latest earlier slot that succeeded."""

    zone: tzinfo
    previous_success: datetime | None

    @classmethod
    def get_default(cls) -> CronInfo:
        return cls(conf.TIME_ZONE, None)


def get_cron_info(job_id: UUID) -> CronInfo:
    successes = filter_successes(OuterRef("cron_ticker"))
    earlier = successes.filter(scheduled_for__lt=OuterRef("scheduled_for"))
    latest = Subquery(earlier.values("scheduled_for")[:1])
    job = Job.objects.filter(pk=job_id)
    name, success = job.values_list("cron_ticker__time_zone", latest).get()
    zone = to_time_zone(name) if name else conf.TIME_ZONE
    return CronInfo(zone, success and clock.to_utc(success).astimezone(zone))
