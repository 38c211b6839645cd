"""Builds a cron's occurrences, and applies its overlap policy. Callers hold the cron's lock."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime

from django_ticker import clock
from django_ticker.choices import Origin, Overlap, SkipReason, Status
from django_ticker.cron.expression import ClockGapSlots
from django_ticker.db import get_dialect
from django_ticker.db.types import Row
from django_ticker.jobs import overlap
from django_ticker.jobs.enqueue import build_call_fields, build_shared_fields, fill_defaults
from django_ticker.jobs.events import Event, emit_events, is_signal_connected
from django_ticker.jobs.transitions import SKIP
from django_ticker.models import CronTicker, Job
from django_ticker.options import JOB_OPTIONS
from django_ticker.registry import compute_hash, registry
from django_ticker.scheduling.cursor import MICROSECOND, MissedSlots

_INHERITED_OPTIONS = ("description", *JOB_OPTIONS)


def add_jitter(cron: CronTicker, slot: datetime) -> datetime:
    """Return when the occurrence of `slot` is due. The offset is constant for a cron's name."""
    return slot + cron.jitter * (int(compute_hash(cron.name), 16) / 16**32) if cron.jitter else slot


def get_gap_summary_slot(gap: ClockGapSlots) -> datetime:
    # A wall time in the gap has no instant, and `gap_end` may itself be a slot.
    return clock.to_utc(gap.gap_end) - MICROSECOND


class OccurrenceBatch:
    """New occurrences of some locked crons, to be stored together."""

    def __init__(self, crons: Collection[CronTicker], origin: Origin, now: datetime) -> None:
        self.origin = origin
        self.now = now
        self.rows: list[Row] = []
        exclusive_ids = [cron.pk for cron in crons if cron.overlap != Overlap.ALLOW]
        self._states = defaultdict(overlap.OverlapState, overlap.read_overlap_states(exclusive_ids))

    def add_slot(self, cron: CronTicker, slot: datetime) -> None:
        row, state = self._add_runnable(cron, slot), self._states[cron.pk]
        self._states[cron.pk] = state.apply_policy(row, Overlap(cron.overlap), self.now)
        if row["status"] == Status.SKIPPED:
            row["run_after"] = slot

    def add_queued(self, cron: CronTicker, slot: datetime) -> None:
        self._states[cron.pk] = self._states[cron.pk].queue_row(self._add_runnable(cron, slot))

    def add_missed_summary(self, cron: CronTicker, missed: MissedSlots) -> None:
        first, last = missed.first.isoformat(" "), missed.last.isoformat(" ")
        row = self._add_skipped(cron, clock.to_utc(missed.first), SkipReason.CATCHUP_SKIP)
        row["description"] = (
            f"Missed 1 slot, at {first}."
            if missed.slot_count == 1
            else f"Missed {missed.slot_count} slots, from {first} to {last}."
        )
        row["metadata"] = {"missed": missed.slot_count, "first": first, "last": last}

    def add_gap_summary(self, cron: CronTicker, gap: ClockGapSlots) -> None:
        row = self._add_skipped(cron, get_gap_summary_slot(gap), SkipReason.CLOCK_CHANGE)
        slots = "1 slot" if gap.slot_count == 1 else f"{gap.slot_count} slots"
        row["description"] = f"The clock jumped over {slots}, to {gap.gap_end.isoformat(' ')}."

    def insert_rows(self) -> None:
        shared = {"origin": self.origin.value}
        get_dialect().insert(Job, shared, fill_defaults(self.rows), wake=True)
        if is_signal_connected("ticker_skipped"):
            skipped = [row for row in self.rows if row["status"] == Status.SKIPPED]
            emit_events(
                [Event("ticker_skipped", row["id"], {"reason": row["reason"]}) for row in skipped]
            )
        waiting = {row["cron_ticker_id"] for row in self.rows if row["status"] == Status.WAITING}
        overlap.open_overlap_queues(waiting, self.now)

    def _add_runnable(self, cron: CronTicker, slot: datetime) -> Row:
        due = add_jitter(cron, slot) if self.origin == Origin.SLOT else slot
        return self._add_row(cron, slot, run_after=due if due > self.now else None)

    def _add_skipped(self, cron: CronTicker, slot: datetime, reason: SkipReason) -> Row:
        row = self._add_row(cron, slot, run_after=slot)
        SKIP.apply_to_row(row, reason=reason.value, finished_at=self.now)
        return row

    def _add_row(self, cron: CronTicker, slot: datetime, run_after: datetime | None) -> Row:
        spec = registry.find_function(cron.function)
        options = {name: getattr(cron, name) for name in _INHERITED_OPTIONS}
        row = build_shared_fields(cron.function, spec, options | {"run_after": run_after}, self.now)
        row |= build_call_fields(spec, cron.arguments)
        row.update(cron_ticker_id=cron.pk, scheduled_for=slot)
        self.rows.append(row)
        return row
