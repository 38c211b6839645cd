"""Polls for work and promotes due jobs to `ready`, so that claims never scan future jobs."""

from collections import defaultdict
from datetime import datetime
from uuid import UUID

from django.db.models import Q, Value
from django.db.models.functions import Coalesce

from django_ticker.choices import Status
from django_ticker.db import get_dialect
from django_ticker.db.transactions import BATCH_SIZE, atomic
from django_ticker.db.types import PartitionKey, PollResult, QueuePartition
from django_ticker.jobs.nodes import JobNode, read_nodes, to_nodes, update_nodes
from django_ticker.jobs.overlap import get_active_occurrence_sql
from django_ticker.jobs.resolver import attach_jobs, end_jobs
from django_ticker.jobs.transitions import DEMOTE, PROMOTE, SKIP, apply_transition
from django_ticker.models import CronTicker, Job
from django_ticker.registry import registry

UNKNOWN_FUNCTION = "Waiting for a worker whose code has this function."

_IS_INCOMPLETE = Q(queue_name=None) | Q(priority=None)


def poll_jobs(now: datetime, *, scan: bool = True, is_inline: bool = False) -> PollResult:
    """Read all that a worker could do next. Without `scan`, the result lists no partitions.

    With `is_inline`, it omits `last_due_cron_at`, `next_lease_end` and `has_cancel_requests`.
    """
    return get_dialect().poll_jobs(now, get_active_occurrence_sql(), scan=scan, is_inline=is_inline)


def find_ready_occurrences() -> set[PartitionKey]:
    """Return partitions that hold a cron's occurrence, which need not be their first job."""
    jobs = Job.objects.filter(status=Status.READY, cron_ticker__in=CronTicker.objects.values("pk"))
    return set(jobs.values_list("function", "queue_name", "limit_key")[:BATCH_SIZE])


def promote_jobs(now: datetime) -> int:
    """Promote one batch of the jobs that are due by `now`. Return the number processed."""
    count = promote_jobs_with_defaults(now)
    return count if count == BATCH_SIZE else count + _promote_jobs_missing_defaults(now)


def promote_jobs_with_defaults(now: datetime) -> int:
    return get_dialect().promote_jobs(now, BATCH_SIZE)


def _promote_jobs_missing_defaults(now: datetime) -> int:
    """Fill in the rows that a fixture or raw SQL stored without a queue, priority or root."""
    due = Job.objects.filter(status=Status.SCHEDULED, run_after__lte=now)
    # Only a worker that has the function can fill in its queue and priority.
    is_fillable = ~Q(reason=UNKNOWN_FUNCTION) | Q(function__in=registry.functions)
    is_rootless = Q(parent__isnull=False, root_id=None)
    pending = due.filter((_IS_INCOMPLETE & is_fillable) | is_rootless).order_by("run_after")
    with atomic():
        locked = pending.lock_rows(skip=True).values_list("pk", "function", "parent_id", "root_id")
        rows = list(locked[:BATCH_SIZE])
        orphan_ids: list[UUID] = []
        by_function: dict[str, list[UUID]] = defaultdict(list)
        for pk, function, parent_id, root_id in rows:
            (orphan_ids if parent_id and not root_id else by_function[function]).append(pk)
        for function, ids in by_function.items():
            jobs = read_nodes(pk__in=ids)
            if spec := registry.find_function(function):
                queue_name = Coalesce("queue_name", Value(spec.queue_name))
                priority = Coalesce("priority", Value(spec.priority))
                apply_transition(PROMOTE, jobs, queue_name=queue_name, priority=priority)
            else:
                update_nodes(jobs, reason=UNKNOWN_FUNCTION)
        if orphan_ids and (rootless_ids := attach_jobs(orphan_ids, now)):
            reason = "The job's ancestors form a loop, or one of them is missing."
            end_jobs(read_nodes(pk__in=rootless_ids), SKIP, reason, now)
    return len(rows)


def is_incomplete(partition: QueuePartition) -> bool:
    return partition.queue_name is None or partition.priority is None


def process_unclaimable_jobs(partition: QueuePartition) -> int:
    """Demote a batch of incomplete rows, so that promotion fills them in, or else mark a batch
    as having an unknown function. Return the number changed."""
    with atomic():
        if is_incomplete(partition):
            jobs = _lock_ready_jobs(Q(_IS_INCOMPLETE, function=partition.function))
            return len(apply_transition(DEMOTE, jobs))
        unmarked = Q(function=partition.function, queue_name=partition.queue_name, reason="")
        update_nodes(jobs := _lock_ready_jobs(unmarked), reason=UNKNOWN_FUNCTION)
    return len(jobs)


def _lock_ready_jobs(condition: Q) -> list[JobNode]:
    jobs = Job.objects.filter(condition, status=Status.READY).lock_rows(skip=True)
    return to_nodes(jobs[:BATCH_SIZE])
