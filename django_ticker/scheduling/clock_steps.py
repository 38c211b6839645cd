"""Repairs the times that were stored before the clock stepped backwards."""

import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from copy import copy
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.db.models import OuterRef, Q, Subquery
from django.db.models.functions import Coalesce

from django_ticker import clock, compat
from django_ticker.choices import UNCLAIMED, Origin, Status
from django_ticker.db import get_dialect
from django_ticker.db.transactions import (
    atomic,
    iter_batches,
    lock_crons,
    lock_jobs,
    read_by_ids,
    update_by_ids,
)
from django_ticker.db.types import Row
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.limits import MAX_START_DELAY
from django_ticker.jobs.retention import find_referenced_ids, get_project_foreign_keys
from django_ticker.models import Attempt, CronTicker, Job, RateToken
from django_ticker.registry import registry
from django_ticker.scheduling.cursor import MICROSECOND, reset_cursor, rewind_cursor, store_cursors

# A stored time may be this far after `now` because of latency or ordinary clock skew.
CLOCK_TOLERANCE = timedelta(seconds=5)


def repair_future_times(now: datetime) -> int:
    """Undo the delays that a clock later than `now` has caused. Return the number of changes.

    It waits for row locks, and commits in batches. After a transient error, call it again.
    """
    started = time.monotonic()

    def get_cutoff() -> datetime:
        # Other workers keep storing correct times while this call runs.
        return now + CLOCK_TOLERANCE + timedelta(seconds=time.monotonic() - started)

    change_count = _repair_rate_tokens(now, get_cutoff())
    for ids in iter_batches(list(_select_retries(get_cutoff()).values_list("pk", flat=True))):
        change_count += _repair_retries(ids, now, get_cutoff())
    occurrence_ids = _find_affected_crons(get_cutoff())
    for ids in iter_batches(sorted(occurrence_ids)):
        change_count += _repair_crons({pk: occurrence_ids[pk] for pk in ids}, now, get_cutoff())
    return change_count


def _repair_rate_tokens(now: datetime, cutoff: datetime) -> int:
    change_count = 0
    for spec in list(registry.functions.values()):
        if spec.rate:
            lifetime = MAX_START_DELAY + spec.rate.period
            tokens = RateToken.objects.filter(function=spec.name, expires_at__gt=cutoff + lifetime)
            for ids in iter_batches(sorted(tokens.values_list("pk", flat=True))):
                with atomic():
                    change_count += tokens.filter(pk__in=ids).update(expires_at=now + lifetime)
    return change_count


def _select_retries(cutoff: datetime) -> Any:
    """Select the retries and snoozes whose latest attempt ended after `cutoff`."""
    attempt = Attempt.objects.filter(job=OuterRef("pk"), claim=OuterRef("claims")).order_by()
    jobs = Job.objects.filter(status=Status.SCHEDULED, run_after__gt=cutoff)
    return jobs.annotate(
        attempt_id=Subquery(attempt.values("pk")[:1]),
        # A snooze that logged nothing has no attempt row.
        ended_at=Coalesce(Subquery(attempt.values("finished_at")[:1]), "started_at"),
    ).filter(started_at__isnull=False, ended_at__gt=cutoff)


def _repair_retries(ids: Collection[UUID], now: datetime, cutoff: datetime) -> int:
    """Count each delay from `now`. The attempt's times move too, so a second call finds nothing."""
    with atomic():
        lock_jobs(ids, "pk")
        jobs, attempts = list[Row](), list[Row]()
        columns = ("pk", "attempt_id", "started_at", "ended_at", "run_after")
        rows = _select_retries(cutoff).filter_ids(ids).values_list(*columns)
        for pk, attempt_id, *times in rows:
            started_at, ended_at, run_after = map(clock.to_utc, times)
            if run_after < ended_at:
                continue  # The attempt outlasted the wrong clock, so run_after is correct.
            started_at = min(started_at, now)
            jobs.append(
                {"id": pk, "started_at": started_at, "run_after": now + (run_after - ended_at)}
            )
            if attempt_id:
                attempts.append({"id": attempt_id, "started_at": started_at, "finished_at": now})
        get_dialect().update(Job, jobs)
        get_dialect().update(Attempt, attempts)
    return len(jobs)


def _select_premature_occurrences(cutoff: datetime) -> Any:
    """Select what the planner stored after `cutoff`, and no worker has claimed."""
    # `retry()` clears `started_at`, so only `claims` proves that a slot never ran.
    return Job.objects.filter(
        origin=Origin.SLOT,
        created_at__gt=cutoff,
        scheduled_for__isnull=False,
        claims=0,
        has_children=False,
    )


def _find_affected_crons(cutoff: datetime) -> dict[UUID, list[UUID]]:
    """Return the ids of the premature occurrences, by the id of each cron that needs repair."""
    reset_ids = CronTicker.objects.filter(counts_from__gt=cutoff).values_list("pk", flat=True)
    occurrence_ids = defaultdict[UUID, list[UUID]](list, {pk: [] for pk in reset_ids})
    # One query for each status, so that each uses a partial index and none reads the history.
    conditions = [Q(status=status) for status in UNCLAIMED]
    for condition in (*conditions, Q(status=Status.SKIPPED, finished_at__gt=cutoff)):
        occurrences = _select_premature_occurrences(cutoff).filter(condition)
        for pk, cron_id in occurrences.values_list("pk", "cron_ticker_id"):
            if cron_id:
                occurrence_ids[cron_id].append(pk)
    return occurrence_ids


def _repair_crons(occurrence_ids: dict[UUID, list[UUID]], now: datetime, cutoff: datetime) -> int:
    with atomic():
        crons = {
            cron.pk: cron for cron in CronTicker.objects.filter_ids(lock_crons(occurrence_ids))
        }
        ids = [pk for cron_id in crons for pk in occurrence_ids[cron_id]]
        for batch in iter_batches(sorted(ids)):
            lock_jobs(batch, "pk")
        columns = ("pk", "cron_ticker_id", "scheduled_for", "status")
        rows = _select_premature_occurrences(cutoff).values_list(*columns, named=True)
        removed = _remove_occurrences(
            [job for job in read_by_ids(rows, ids) if _is_replannable(job, crons)]
        )
        slots = defaultdict(list)
        for job in removed:
            slots[job.cron_ticker_id].append(clock.to_utc(job.scheduled_for))
        changed = [
            cron
            for cron in crons.values()
            if _repair_cursor(cron, min(slots[cron.pk], default=None), now, cutoff)
        ]
        store_cursors(changed)
        if changed:
            get_dialect().session.wake_workers()
    return len(removed) + len(changed)


def _is_replannable(job: Any, crons: dict[UUID, CronTicker]) -> bool:
    # A rewind across pruned history could repeat a slot that ran.
    pruned_until = clock.to_utc(crons[job.cron_ticker_id].pruned_until)
    is_after_pruned = pruned_until is None or clock.to_utc(job.scheduled_for) > pruned_until
    return is_after_pruned and job.status in (*UNCLAIMED, Status.SKIPPED)


def _remove_occurrences(jobs: list[Any]) -> list[Any]:
    """Free the slots of `jobs`, and return the jobs whose slots are now free."""
    referenced = find_referenced_ids([job.pk for job in jobs], get_project_foreign_keys(Job))
    # A job that a project's row refers to stays. If it was skipped, it only gives up its slot.
    jobs = [job for job in jobs if job.pk not in referenced or job.status == Status.SKIPPED]
    update_by_ids(Job, (job.pk for job in jobs if job.pk in referenced), scheduled_for=None)
    for ids in iter_batches(job.pk for job in jobs if job.pk not in referenced):
        compat.delete_without_cascade(Job.objects.filter_ids(ids))
    return jobs


def _repair_cursor(
    cron: CronTicker, first_free_slot: datetime | None, now: datetime, cutoff: datetime
) -> bool:
    """Return whether `cron` was changed."""
    counts_from = clock.to_utc(cron.counts_from)
    if counts_from and counts_from > cutoff:
        with suppress(TickerValidationError):  # The planner reports an invalid schedule.
            if first_free_slot or not _has_explicit_cursor(cron, counts_from):
                reset_cursor(cron, max(now, clock.to_utc(cron.pruned_until or now)))
        cron.counts_from = clock.to_model_datetime(now)
        return True
    if first_free_slot and cron.is_enabled and not cron.is_retired:
        # Slots before `counts_from` belong to an earlier schedule, or to a pause.
        earliest = counts_from + MICROSECOND if counts_from else first_free_slot
        rewind_cursor(cron, max(first_free_slot, earliest))
        return True
    return False


def _has_explicit_cursor(cron: CronTicker, counts_from: datetime) -> bool:
    """Return whether `next_run_at` was given by the caller that created the cron."""
    reset_cursor(expected := copy(cron), counts_from)
    if clock.to_utc(cron.next_run_at) == clock.to_utc(expected.next_run_at):
        return False
    planned = cron.occurrences.filter(origin=Origin.SLOT, scheduled_for__gt=counts_from)
    return cron.next_run_at is not None and not planned.exists()
