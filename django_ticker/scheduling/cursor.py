"""Moves a cron's cursor, and applies the catch-up policy to the slots that it passes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from django_ticker import clock
from django_ticker.choices import Catchup
from django_ticker.cron.expression import ClockGapSlots
from django_ticker.db import get_dialect
from django_ticker.models import CronTicker

MAX_CATCHUP_SLOTS = 1000
MAX_SLOTS_PER_PASS = 1000

MICROSECOND = timedelta(microseconds=1)


class MissedSlots(NamedTuple):
    slot_count: int
    first: datetime
    last: datetime


@dataclass
class DueSlots:
    """The slots that a cursor has just passed."""

    to_run: list[datetime] = field(default_factory=list)
    is_backlog: bool = False  # They must run one at a time.
    missed: MissedSlots | None = None
    gaps: list[ClockGapSlots] = field(default_factory=list)


def reset_cursor(cron: CronTicker, now: datetime) -> None:
    """Restart the schedule at `now`, so that no past slot runs."""
    cron.counts_from = clock.to_model_datetime(now)
    cron.next_run_at = cron.next_gap_at = None
    cron.is_dormant, cron.error = cron.is_retired, ""
    if cron.is_enabled and not cron.is_retired:
        _set_cursor(cron, now + MICROSECOND)


def rewind_cursor(cron: CronTicker, start: datetime) -> None:
    """Make the planner go over the slots from `start` again. It omits those that are stored."""
    cron.next_run_at = clock.to_model_datetime(min(start, clock.to_utc(cron.next_run_at or start)))
    cron.is_dormant = False


def store_cursors(crons: Iterable[CronTicker]) -> None:
    names = ("id", *CronTicker.CURSOR)
    rows = [{name: getattr(cron, name) for name in names} for cron in crons]
    get_dialect().update(CronTicker, rows)


def advance_cursor(cron: CronTicker, until: datetime, now: datetime) -> DueSlots:
    """Move the cursor past `until`. A slot's lateness is measured at `now`."""
    if cron.next_run_at is None:
        reset_cursor(cron, now)
        return DueSlots()
    schedule = cron.cron
    start = max(clock.to_utc(cron.next_run_at), clock.to_utc(cron.start_at or cron.next_run_at))
    stop = min(until, clock.to_utc(cron.end_at or until)) + MICROSECOND
    gaps_from = min(start, clock.to_utc(cron.next_gap_at or start))
    on_time_from = min(max(start, now - cron.effective_missed_after), stop)
    slots = islice(schedule.iter_slots(on_time_from, stop), MAX_SLOTS_PER_PASS)
    on_time = list(map(clock.to_utc, slots))
    if len(on_time) == MAX_SLOTS_PER_PASS:
        stop = on_time[-1] + MICROSECOND
    due = DueSlots(on_time, gaps=schedule.find_gaps(gaps_from, stop))
    if start < on_time_from:
        _apply_catchup_policy(cron, due, start, on_time_from)
    _set_cursor(cron, stop)
    return due


def _apply_catchup_policy(cron: CronTicker, due: DueSlots, start: datetime, stop: datetime) -> None:
    schedule, policy = cron.cron, Catchup(cron.catchup_policy)
    count = schedule.count_slots(start, stop)
    run_counts = {Catchup.ALL: MAX_CATCHUP_SLOTS, Catchup.ONCE: 0 if due.to_run else 1}
    if (missed_count := count - run_counts.get(policy, 0)) > 0:
        last = schedule.get_nth_slot(missed_count - 1, start, stop)
        due.missed = MissedSlots(missed_count, next(schedule.iter_slots(start)), last)
        start = clock.to_utc(last) + MICROSECOND
    backlog = list(map(clock.to_utc, schedule.iter_slots(start, stop)))
    due.to_run = backlog + due.to_run
    due.is_backlog = policy == Catchup.ALL and bool(backlog)


def split_missed_slots(
    cron: CronTicker, missed: MissedSlots, excluded: Iterable[tuple[datetime, datetime]]
) -> Iterator[MissedSlots]:
    """Yield the parts of `missed` outside the `excluded` ranges, whose ends are inclusive."""
    schedule = cron.cron
    start, end = clock.to_utc(missed.first), clock.to_utc(missed.last) + MICROSECOND
    for first, last in sorted([*excluded, (end, end)]):
        stop = min(first, end)
        if start < stop and (slot_count := schedule.count_slots(start, stop)):
            last_slot = schedule.get_nth_slot(slot_count - 1, start, stop)
            yield MissedSlots(slot_count, next(schedule.iter_slots(start)), last_slot)
        start = max(start, last + MICROSECOND)


def _set_cursor(cron: CronTicker, start: datetime) -> None:
    """Set the cursor to the first slot at or after `start`."""
    schedule = cron.cron
    start = max(start, clock.to_utc(cron.start_at or start))
    slot = clock.to_utc(next(schedule.iter_slots(start)))
    cron.cursor_zone, cron.error = schedule.zone.key, ""
    cron.is_dormant = cron.end_at is not None and slot > clock.to_utc(cron.end_at)
    gaps = [] if cron.is_dormant else schedule.find_gaps(start, slot)
    cron.next_run_at = None if cron.is_dormant else clock.to_model_datetime(slot)
    cron.next_gap_at = clock.to_model_datetime(clock.to_utc(gaps[0].gap_end)) if gaps else None
