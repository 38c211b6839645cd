"""Runs a cron on request: now, or for the slots of a past period."""

from datetime import datetime
from uuid import UUID

from django_ticker import clock
from django_ticker.choices import FINISHED, Origin
from django_ticker.db.transactions import read_by_ids, transactional
from django_ticker.exceptions import TickerValidationError, attach_field_error
from django_ticker.jobs.actions import requeue_occurrences
from django_ticker.jobs.overlap import open_overlap_queues
from django_ticker.models import CronTicker, Job
from django_ticker.registry import registry
from django_ticker.scheduling.crons import lock_cron
from django_ticker.scheduling.cursor import MICROSECOND
from django_ticker.scheduling.occurrences import OccurrenceBatch

MAX_BACKFILL_SLOTS = 10_000


@transactional
def run_cron_now(cron_id: UUID, now: datetime, arguments: object = None) -> Job:
    cron = lock_cron(cron_id)
    if arguments is not None:  # For this occurrence only.
        cron.arguments = registry.get_function_or_raise(cron.function).signature.encode(arguments)
    taken = cron.occurrences.filter(scheduled_for__gte=now).values_list("scheduled_for", flat=True)
    taken_slots = set(map(clock.to_utc, taken))
    # Scheduled slots are whole seconds, and a manual occurrence must not occupy one.
    slot = now
    while not slot.microsecond or slot in taken_slots:
        slot += MICROSECOND
    occurrences = OccurrenceBatch([cron], Origin.MANUAL, slot)
    occurrences.add_slot(cron, slot)
    occurrences.insert_rows()
    return cron.occurrences.get(pk=occurrences.rows[0]["id"])  # type: ignore[no-any-return]


@transactional
def backfill_cron(
    cron_id: UUID, start: object, end: object, now: datetime, *, force: bool
) -> list[Job]:
    """Return the occurrences that will run. Both `start` and `end` are inclusive."""
    cron = lock_cron(cron_id)
    first, stop = _parse_period(cron, start, end, now, force=force)
    in_period = cron.occurrences.filter(scheduled_for__gte=first, scheduled_for__lt=stop)
    # A summary of missed slots occupies the first of them, so free that slot.
    summaries = in_period.filter(metadata__has_key="missed", started_at=None, status__in=FINISHED)
    summaries.update_unchecked(scheduled_for=None)
    rows = in_period.values_list("scheduled_for", "pk", "status", "started_at", named=True)
    stored = {clock.to_utc(row.scheduled_for): row for row in rows}
    occurrences = OccurrenceBatch([cron], Origin.MANUAL, now)
    requeued_ids = []
    for slot in map(clock.to_utc, cron.cron.iter_slots(first, stop)):
        if slot not in stored:
            occurrences.add_queued(cron, slot)
        elif stored[slot].status in FINISHED and stored[slot].started_at is None:
            requeued_ids.append(stored[slot].pk)
    requeue_occurrences(requeued_ids, now)
    occurrences.insert_rows()
    open_overlap_queues([cron.pk] if requeued_ids else [], now)
    ids = requeued_ids + [row["id"] for row in occurrences.rows]
    jobs = read_by_ids(cron.occurrences, ids)
    return sorted(jobs, key=lambda job: clock.to_utc(job.scheduled_for or now))


def _parse_period(
    cron: CronTicker, start: object, end: object, now: datetime, *, force: bool
) -> tuple[datetime, datetime]:
    zone = cron.cron.zone
    with attach_field_error("start"):
        first = clock.to_datetime(start, zone)
    with attach_field_error("end"):
        last = clock.to_period_end(end, zone)
    start_text, end_text = (f"{each.astimezone(zone):%Y-%m-%d %H:%M:%S}" for each in (first, last))
    if last < first:
        message = f"end ({end_text}) must not be before start ({start_text}). Swap the two."
        raise TickerValidationError({"end": message})
    if first > now:
        raise TickerValidationError({"start": f"start ({start_text}) must not be in the future."})
    if cron.pruned_until and first <= clock.to_utc(cron.pruned_until) and not force:
        pruned_until = clock.to_utc(cron.pruned_until).astimezone(zone).isoformat(" ")
        message = (
            f"The history up to {pruned_until} was pruned, so slots from start ({start_text}) "
            "may have run. Use a later start, or force the backfill."
        )
        raise TickerValidationError({"start": message})
    first = max(first, clock.to_utc(cron.start_at or first))
    stop = min(last, now, clock.to_utc(cron.end_at or last)) + MICROSECOND
    if (count := cron.cron.count_slots(first, stop)) > MAX_BACKFILL_SLOTS:
        raise TickerValidationError(
            f"start and end must span at most {MAX_BACKFILL_SLOTS:,} slots, got {count:,}."
        )
    return first, stop
