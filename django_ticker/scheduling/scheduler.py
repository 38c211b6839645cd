"""Turns due slots into occurrences. The cron's lock and cursor prevent duplicates."""

import logging
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from datetime import datetime
from uuid import UUID

from django.db.models import BooleanField, Q
from django.db.models.expressions import RawSQL

from django_ticker import clock
from django_ticker.choices import Catchup, Origin, SkipReason, Status
from django_ticker.conf import conf
from django_ticker.db import get_dialect
from django_ticker.db.errors import is_transient
from django_ticker.db.transactions import atomic, iter_batches, read_by_ids, update_by_ids
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.nodes import lock_nodes
from django_ticker.jobs.resolver import end_jobs
from django_ticker.jobs.transitions import SKIP
from django_ticker.models import CronTicker, Job, Worker
from django_ticker.models.cron_ticker import CronQuerySet
from django_ticker.options import JOB_OPTIONS, read_option
from django_ticker.scheduling import queries
from django_ticker.scheduling.cursor import (
    DueSlots,
    MissedSlots,
    advance_cursor,
    split_missed_slots,
    store_cursors,
)
from django_ticker.scheduling.occurrences import OccurrenceBatch, add_jitter, get_gap_summary_slot
from django_ticker.text import MAX_REASON_BYTES, to_single_line, to_storable_text

logger = logging.getLogger("django_ticker")

# Small enough that the first of many crons runs while the rest are planned.
PLAN_BATCH_SIZE = 250


def get_plannable_crons() -> CronQuerySet:
    return _filter_crons(queries.build_plannable_condition())


def _filter_crons(condition: queries.Condition) -> CronQuerySet:
    return CronTicker.objects.filter(RawSQL(*condition, BooleanField()))


def plan_crons(until: datetime, now: datetime) -> int:
    """Plan one batch of the crons that are due by `until`. Return their count."""
    dialect, is_planned = get_dialect(), False
    try:
        # The lock and the cursor update stay outside any savepoint. On PostgreSQL, a row that two
        # subtransactions lock gets a multixact, which slows each later read of that row version.
        with nullcontext() if dialect.connection.in_atomic_block else atomic():
            if crons := queries.lock_due_crons(until, PLAN_BATCH_SIZE):
                with atomic(), dialect.allow_abort():
                    _plan_locked_crons(crons, until, now)
                store_cursors(crons)
            is_planned = True
    except Exception as error:
        # With `is_planned`, the error is from the commit or an `on_commit` callback.
        if is_planned or is_transient(error) or dialect.connection.needs_rollback:
            raise
        return _plan_batch(_filter_crons(queries.build_due_condition(until)), until, now)
    return len(crons)


def recheck_crons(until: datetime, now: datetime) -> Iterator[int]:
    """Plan the crons with no cursor, an error or a due clock gap. Yield each batch's size."""
    crons = get_plannable_crons()
    candidates = [
        crons.filter(next_run_at=None),
        crons.filter(next_run_at__lte=until).exclude(error=""),
        CronTicker.objects.filter(next_gap_at__lte=until),
    ]
    first, *others = (query.values_list("pk", flat=True) for query in candidates)
    for batch in iter_batches(set(first.union(*others, all=True))):
        yield _plan_batch(crons.filter(pk__in=batch), until, now, len(batch))


def _plan_batch(
    crons: CronQuerySet, until: datetime, now: datetime, limit: int = PLAN_BATCH_SIZE
) -> int:
    with atomic():
        if ids := crons.order_by("next_run_at").lock_ids(skip=True, limit=limit):
            _plan_or_bisect(ids, until, now)
    return len(ids)


def _plan_or_bisect(ids: list[UUID], until: datetime, now: datetime) -> None:
    """Bisect a failing batch, so that an invalid row stores its error and blocks no other."""
    try:
        with atomic():
            crons = list(CronTicker.objects.filter_ids(ids))
            _plan_locked_crons(crons, until, now)
            store_cursors(crons)
    except Exception as error:
        if is_transient(error):
            raise
        if len(ids) > 1:
            _plan_or_bisect(ids[: len(ids) // 2], until, now)
            _plan_or_bisect(ids[len(ids) // 2 :], until, now)
            return
        message = to_storable_text(str(error) or type(error).__name__, MAX_REASON_BYTES)
        invalid = CronTicker.objects.filter_ids(ids)
        if invalid.exclude(error=message).update_unchecked(error=message):
            name = invalid.values_list("name", flat=True).get()
            logger.error("Cron %s can't be planned: %s", *map(to_single_line, (name, message)))


def _plan_locked_crons(crons: list[CronTicker], until: datetime, now: datetime) -> None:
    """Store the occurrences, and advance the cursors in memory. The caller stores those."""
    for cron in crons:
        _validate_cron(cron)
    due_slots = {cron: advance_cursor(cron, until, now) for cron in crons}
    runnable = [cron for cron in crons if due_slots[cron].to_run]
    _skip_late_occurrences(runnable, {Catchup.ONCE, Catchup.SKIP}, now)
    occurrences = OccurrenceBatch(crons, Origin.SLOT, now)
    stored = _find_stored_slots(due_slots, until)
    for cron, slots in due_slots.items():
        for gap in slots.gaps:
            if get_gap_summary_slot(gap) not in stored[cron.pk]:
                occurrences.add_gap_summary(cron, gap)
        if slots.missed:
            for missed in _exclude_stored_slots(cron, slots.missed, stored[cron.pk]):
                occurrences.add_missed_summary(cron, missed)
        for slot in slots.to_run:
            if slot not in stored[cron.pk]:
                (occurrences.add_queued if slots.is_backlog else occurrences.add_slot)(cron, slot)
    occurrences.insert_rows()


def _validate_cron(cron: CronTicker) -> None:
    for name in JOB_OPTIONS:
        if (value := getattr(cron, name)) is not None:
            read_option(name, value)
    if not isinstance(cron.arguments, dict):
        message = f"arguments must be a JSON object, got {type(cron.arguments).__name__}."
        raise TickerValidationError({"arguments": message})


def _find_stored_slots(
    due_slots: dict[CronTicker, DueSlots], until: datetime
) -> dict[UUID, set[datetime]]:
    """Return the slots that are already stored, by a backfill or before a cursor was rewound."""
    slots: list[datetime] = []
    for due in due_slots.values():
        slots += [*due.to_run[:1], *map(get_gap_summary_slot, due.gaps[:1])]
        slots += [clock.to_utc(due.missed.first)] if due.missed else []
    stored: dict[UUID, set[datetime]] = {cron.pk: set() for cron in due_slots}
    if slots:
        for cron_id, slot in queries.read_stored_slots(stored, min(slots), until):
            stored[cron_id].add(clock.to_utc(slot))
    return stored


def _exclude_stored_slots(
    cron: CronTicker, missed: MissedSlots, stored: set[datetime]
) -> list[MissedSlots]:
    """Return the parts of `missed` that no stored occurrence or summary accounts for."""
    first, last = clock.to_utc(missed.first), clock.to_utc(missed.last)
    # Only manual occurrences and gap summaries have fractional seconds, and they cover no slot.
    ranges = [(slot, slot) for slot in stored if first <= slot <= last and not slot.microsecond]
    if not ranges:
        return [missed]
    skipped = cron.occurrences.filter(status=Status.SKIPPED, scheduled_for__range=(first, last))
    summaries = skipped.filter(metadata__has_keys=["missed", "last"], claims=0)
    for slot, metadata in summaries.values_list("scheduled_for", "metadata"):
        ranges.append((clock.to_utc(slot), clock.to_datetime(metadata["last"])))
    return list(split_missed_slots(cron, missed, ranges))


def _skip_late_occurrences(
    crons: Collection[CronTicker], policies: set[Catchup], now: datetime, *filters: Q
) -> None:
    """Skip occurrences that no worker claimed in time, so that they don't accumulate."""
    by_id = {cron.pk: cron for cron in crons if cron.catchup_policy in policies}
    rows = queries.read_unstarted_slots(by_id)
    late = [
        pk
        for pk, cron_id, slot, run_after in rows
        if _is_late(by_id[cron_id], clock.to_utc(slot or run_after), clock.to_utc(run_after), now)
    ]
    if filters:
        late = read_by_ids(Job.objects.filter(*filters).values_list("pk", flat=True), late)
    for batch in iter_batches(late):
        jobs = [job for job in lock_nodes(batch, skip=True) if job.started_at is None]
        jobs = [job for job in jobs if job.status in queries.PENDING_STATUSES]
        end_jobs(jobs, SKIP, SkipReason.CATCHUP_SKIP, now)


def _is_late(cron: CronTicker, slot: datetime, run_after: datetime, now: datetime) -> bool:
    """Return whether an unclaimed occurrence has been due for `missed_after`.

    The delay counts from the slot, since `run_after` includes the planner's latency. An occurrence
    that was already late when it was stored or released counts from `run_after`.
    """
    due = add_jitter(cron, slot)
    counts_from = due if due <= run_after <= due + cron.effective_missed_after else run_after
    return now - counts_from >= cron.effective_missed_after


def recover_from_downtime(worker: Worker, now: datetime) -> None:
    """Skip the occurrences that became late, and reset stale cursors, before the first claim."""
    others = list(
        Worker.objects.filter_alive(now).exclude(pk=worker.pk).defer("functions", "crons")
    )
    # A queue that another worker serves had no downtime.
    if all(other.queues or other.excluded_queues for other in others):
        unserved = Q()
        for other in others:
            is_listed = Q(queue_name__in=other.queues or other.excluded_queues)
            unserved &= ~is_listed if other.queues else is_listed
        unstarted = Job.objects.filter(RawSQL(queries.IS_UNSTARTED_SLOT, [], BooleanField()))
        for status in queries.PENDING_STATUSES:
            late = unstarted.filter(status=status, run_after__lt=now)
            for batch in iter_batches(set(late.values_list("cron_ticker_id", flat=True))):
                with atomic():
                    crons = list(CronTicker.objects.filter(pk__in=batch, error=""))
                    _skip_late_occurrences(crons, {Catchup.SKIP}, now, unserved)
    # If the scheduler time zone has changed, a cursor may lie beyond the next slot.
    default_zone_crons = get_plannable_crons().filter(time_zone="", next_run_at__gt=now)
    with atomic():
        stale_ids = default_zone_crons.exclude(cursor_zone=conf.TIME_ZONE.key).lock_ids(skip=True)
        update_by_ids(CronTicker, stale_ids, next_run_at=now)
