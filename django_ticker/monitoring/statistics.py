"""Counts and summaries. Each query scans one index range, regardless of the history's size."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count, Min, OuterRef, Subquery

from django_ticker import clock
from django_ticker.choices import FINISHED, Status
from django_ticker.db.queries import count_finished, count_rows_by_status, get_latest_occurrence_ids
from django_ticker.jobs.claim import poll_jobs
from django_ticker.jobs.results import select_outcome
from django_ticker.models import CronOccurrence, Gate, Job, Worker
from django_ticker.monitoring.access import FULL_ACCESS, Access
from django_ticker.registry import registry

FAILURE_SAMPLE_SIZE = 5000  # Only this many of the latest failures are read.
_MAX_FAILURE_GROUPS = 10


class Backlog(NamedTuple):
    """The ready jobs of one function on one queue."""

    queue_name: str
    function: str
    jobs: int
    oldest: datetime
    is_paused: bool


class Bucket(NamedTuple):
    start: datetime
    succeeded: int
    failed: int


class FailureGroup(NamedTuple):
    function: str
    error: str
    jobs: int
    latest_id: UUID
    latest_at: datetime
    is_occurrence: bool


def count_jobs_by_status(access: Access = FULL_ACCESS) -> dict[str, int]:
    if not access.time_tickers:
        visible = count_occurrences_by_status() if access.occurrences else Counter()
        return {status: visible[status] for status in Status.values}
    hidden = Counter() if access.occurrences else count_occurrences_by_status()
    totals = zip(Status.values, count_rows_by_status(), strict=True)
    return {status: max(0, total - hidden[status]) for status, total in totals}


def count_occurrences_by_status() -> Counter[str]:
    occurrences = CronOccurrence.objects.values_list("status").order_by()
    return Counter(dict(occurrences.annotate(Count("status"))))


def get_function_names(access: Access = FULL_ACCESS) -> list[str]:
    return sorted(registry.functions) if access.functions else []


def get_queue_names(access: Access = FULL_ACCESS) -> list[str]:
    """Return the queues that a function declares, that have ready jobs, or that are paused."""
    names = {registry.functions[name].queue_name for name in get_function_names(access)}
    has_all_jobs = access.time_tickers and access.occurrences
    ready = poll_jobs(clock.now()).partitions if has_all_jobs else get_backlog(access)
    names.update(partition.queue_name for partition in ready if partition.queue_name)
    if access.gates:
        names.update(name for scope, name in get_paused_gates() if scope == Gate.Scope.QUEUE)
    return sorted(names)


def get_paused_gates() -> set[tuple[str, str]]:
    """Return the scope and name of each paused queue and function."""
    return set(Gate.objects.filter(is_paused=True).values_list("scope", "name"))


def get_backlog(access: Access = FULL_ACCESS) -> list[Backlog]:
    paused, backlog = get_paused_gates(), []
    ready = access.get_jobs().filter_status(Status.READY).values_list("function", "queue_name")
    partitions = ready.order_by().annotate(Count("run_after"), Min("run_after"))
    for function, queue, job_count, oldest in partitions:
        is_paused = (Gate.Scope.QUEUE, queue) in paused or (Gate.Scope.FUNCTION, function) in paused
        backlog.append(Backlog(queue or "", function, job_count, clock.to_utc(oldest), is_paused))
    return backlog


def get_live_workers(now: datetime) -> list[Worker]:
    """Exclude `ticker run --here`, which holds a lease but serves no queue."""
    return list(Worker.objects.filter_alive(now).filter(processes__gt=0).order_by("started_at"))


def get_activity(now: datetime, width: timedelta, count: int, access: Access) -> list[Bucket]:
    """Count successes and failures in the latest `count` intervals. The last is incomplete."""
    last = clock.from_timestamp(now.timestamp() // width.total_seconds() * width.total_seconds())
    starts = [last - width * index for index in reversed(range(count))]
    totals = iter(count_visible_finished([Status.SUCCEEDED, Status.FAILED], starts, width, access))
    return [Bucket(start, next(totals), next(totals)) for start in starts]


def count_visible_finished(
    statuses: Sequence[Status], starts: Sequence[datetime], width: timedelta, access: Access
) -> list[int]:
    return count_finished(
        statuses, starts, width, time_tickers=access.time_tickers, occurrences=access.occurrences
    )


def get_failure_groups(since: datetime, access: Access) -> list[FailureGroup]:
    failed = access.get_jobs().filter(status=Status.FAILED, finished_at__gte=since, kind="")
    rows: Any = failed.values_list("function", "reason", "pk", "finished_at", "origin")
    groups: dict[tuple[str, str], FailureGroup] = {}
    for function, reason, pk, ended, origin in rows.order_by("-finished_at")[:FAILURE_SAMPLE_SIZE]:
        # Messages differ by ids and numbers, so group by the exception class.
        key = function, reason.partition(":")[0]
        group = groups.get(key) or FailureGroup(function, reason, 0, pk, ended, bool(origin))
        groups[key] = group._replace(jobs=group.jobs + 1)
    return sorted(groups.values(), key=lambda group: -group.jobs)[:_MAX_FAILURE_GROUPS]


def select_last_outcome() -> Subquery:
    """Select the outcome, with returned work, of the outer cron's latest finished occurrence."""
    occurrences = Job.objects.filter(cron_ticker=OuterRef("pk"), scheduled_for__isnull=False)
    ended = occurrences.annotate(outcome=select_outcome()).filter(outcome__in=FINISHED)
    return Subquery(ended.order_by("-scheduled_for").values("outcome")[:1])


def get_latest_occurrences(cron_ids: Collection[UUID], count: int) -> dict[UUID, list[Any]]:
    """Return the latest `count` occurrences of each cron, oldest first, in two queries."""
    jobs = Job.objects.filter(pk__in=get_latest_occurrence_ids(cron_ids, count))
    jobs = jobs.annotate(outcome=select_outcome())
    columns = ("id", "cron_ticker_id", "outcome", "scheduled_for")
    latest: dict[UUID, list[Any]] = {pk: [] for pk in cron_ids}
    for row in jobs.order_by("scheduled_for").values_list(*columns, named=True):
        latest[row.cron_ticker_id].append(row)
    return latest


def iter_finished_jobs(since: datetime, limit: int, access: Access) -> Iterable[Any]:
    """Yield up to `limit` of the latest jobs of each final status."""
    columns = ("function", "status", "run_after", "started_at", "finished_at")
    for status in FINISHED:
        jobs = access.get_jobs().filter(status=status, finished_at__gte=since, kind="")
        yield from jobs.order_by("-finished_at").values_list(*columns, named=True)[:limit]
