"""`CronWriter` and the functions that create, edit and delete crons for every interface."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any
from uuid import UUID, uuid7

from django.db import models
from django.db.models import Q

from django_ticker import clock
from django_ticker.choices import UNCLAIMED
from django_ticker.db import get_dialect
from django_ticker.db.transactions import atomic, iter_batches, lock_crons, transactional
from django_ticker.db.types import to_row
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs import edits
from django_ticker.jobs.nodes import lock_nodes
from django_ticker.jobs.resolver import end_jobs
from django_ticker.jobs.transitions import CANCEL
from django_ticker.jobs.writer import Writer
from django_ticker.models import CronTicker, Job
from django_ticker.models.base import BulkOptions
from django_ticker.models.internal_fields import reset_internal_fields, validate_internal_fields
from django_ticker.scheduling.cursor import reset_cursor
from django_ticker.scheduling.declarations import find_differences, record_edits
from django_ticker.validators import to_uuid

_EDITABLE = ("name", *CronTicker.DEFINITION)
_WRITABLE = (*_EDITABLE, "next_run_at")
_DERIVED = (*CronTicker.CURSOR, "edited_fields", "overdue_since")
# For each field, the other fields whose change can make it invalid.
_CAUSES = {
    "arguments": {"function"},
    "retries": {"function"},
    "expression": {"time_zone", "on_clock_gap"},
    "end_at": {"start_at"},
}


def lock_cron(cron_id: UUID) -> CronTicker:
    (cron,) = CronWriter().lock_instances(CronTicker, [to_uuid(cron_id)]).values()
    return cron


def prepare_cron(cron: CronTicker, *, require_function: bool = False) -> None:
    """Validate a new cron and set its cursor."""
    if edits.is_copy(cron):
        reset_internal_fields(cron)  # A copy inherits neither the cursor nor the declaration.
    cron.id = to_uuid(cron.id or uuid7())
    validate_internal_fields(cron)
    cron.normalize(require_function=require_function)
    given_cursor = cron.next_run_at
    reset_cursor(cron, clock.now())
    cron.next_run_at = given_cursor or cron.next_run_at


def insert_crons(prepared: Sequence[CronTicker], *, skip_duplicates: bool = False) -> None:
    rows = list(map(to_row, prepared))
    get_dialect().insert(CronTicker, {}, rows, skip_duplicates=skip_duplicates)
    get_dialect().session.wake_workers()


def edit_cron(
    cron: CronTicker, changes: Mapping[str, Any], now: datetime, *, by_code: bool = False
) -> set[str]:
    """Apply changes to a locked cron, in memory. Return the fields to write."""
    changes = edits.select_editable(cron, changes, _WRITABLE, {})
    before = {name: getattr(cron, name) for name in _EDITABLE}
    vars(cron).update(changes)
    if "next_run_at" in changes:
        validate_internal_fields(cron)
    try:
        cron.normalize()
    except TickerValidationError as error:
        # An error that predates `changes` must not block them, such as when pausing the cron.
        caused = {
            name: errors
            for name, errors in error.error_dict.items()
            if changes.keys() & {name, *_CAUSES.get(name, ())}
        }
        if caused:
            raise TickerValidationError(caused) from None
    changed = {name for name in _EDITABLE if edits.is_different(getattr(cron, name), before[name])}
    if cron.is_declared and not by_code:
        record_edits(cron, changed)
    if changed.intersection(CronTicker.SCHEDULE):
        with suppress(TickerValidationError):  # The cursor stays null, and a worker reports why.
            reset_cursor(cron, now)
    if changed:
        cron.error = ""
    if not cron.is_enabled or not cron.expect_success_within:
        cron.overdue_since = None
    cron.was_just_paused = before["is_enabled"] and not cron.is_enabled
    return {*changed, *_DERIVED}


class CronWriter(Writer[CronTicker]):
    model = CronTicker
    prepare_instance = staticmethod(prepare_cron)
    lock_ids = staticmethod(lock_crons)

    def insert_instances(self, prepared: Sequence[CronTicker]) -> list[CronTicker]:
        insert_crons(prepared)
        return list(prepared)

    def find_name_conflict(
        self, crons: Sequence[CronTicker]
    ) -> tuple[int, TickerValidationError] | None:
        owner_ids: dict[str, UUID] = {}
        for names in iter_batches(cron.name for cron in crons):
            owner_ids.update(CronTicker.objects.filter(name__in=names).values_list("name", "pk"))
        for index, cron in enumerate(crons):
            if owner_ids.setdefault(cron.name, cron.pk) != cron.pk:
                message = f"Another cron is named {cron.name!r}. Choose a unique name."
                return index, TickerValidationError({"name": message})
        return None

    @contextmanager
    def wrap_insert(
        self, crons: Sequence[CronTicker], options: BulkOptions
    ) -> Iterator[dict[str, Any]]:
        """An upsert uses the database's own, and then edits the crons that existed."""
        for cron in crons:
            prepare_cron(cron)
        updated = options.update_fields
        cursor = CronTicker.CURSOR if set(updated).intersection(CronTicker.SCHEDULE) else ()
        with atomic():
            existing = list(_lock_existing_crons(crons if updated else ()))
            yield options._asdict() | {
                "objs": crons,
                "update_conflicts": bool(updated),
                "update_fields": list(dict.fromkeys([*updated, *cursor])),
            }
            fields = set(updated)
            for given, row in existing:
                fields |= self.apply_changes(row, {name: getattr(given, name) for name in updated})
            self.write_edits([row for _, row in existing], fields)
        for cron in crons:
            cron.snapshot_fields()

    def merge_instance(
        self, cron: CronTicker, stored: CronTicker, only: Collection[str] | None = None
    ) -> set[str]:
        changes = edits.find_changes(cron, stored, _WRITABLE)
        if not cron.loaded:
            changes = {name: new for name, new in changes.items() if new or name in cron.DEFINITION}
        # `update_fields` overrides other callers' edits, but never moves the cursor back.
        changes |= {name: getattr(cron, name) for name in only or () if name != "next_run_at"}
        return edits.merge_changes(cron, stored, changes, only, self.apply_changes)

    def apply_changes(self, cron: CronTicker, changes: dict[str, Any]) -> set[str]:
        return edit_cron(cron, changes, clock.now())

    def finish_edits(self, crons: Collection[CronTicker], fields: Collection[str]) -> None:
        paused_ids = [cron.pk for cron in crons if cron.was_just_paused]
        _cancel_unclaimed_jobs(paused_ids, "Its cron was paused.")
        get_dialect().session.wake_workers()

    def delete_batches(self, id_batches: list[list[UUID]]) -> Iterator[dict[str, int]]:
        """Delete crons. Their occurrences stay as history until they are pruned."""
        for ids in id_batches:
            crons = CronTicker.objects.filter_ids(ids)
            list(crons.order_by("pk").select_for_update().values_list("pk"))
            _cancel_unclaimed_jobs(ids, "Its cron was deleted.")
            _detach_occurrences(ids)
            yield models.QuerySet.delete(crons)[1]


def write_cron_edits(locked: Sequence[CronTicker], fields: Collection[str]) -> None:
    CronWriter().write_edits(locked, fields)


def _lock_existing_crons(crons: Sequence[CronTicker]) -> Iterator[tuple[CronTicker, CronTicker]]:
    for batch in iter_batches(crons):
        by_id, by_name = {cron.pk: cron for cron in batch}, {cron.name: cron for cron in batch}
        rows = CronTicker.objects.filter(Q(pk__in=by_id) | Q(name__in=by_name))
        for stored in rows.order_by("pk").lock_rows():
            yield by_id.get(stored.pk) or by_name[stored.name], stored


@transactional
def set_crons_enabled(cron_ids: Collection[UUID], is_enabled: bool) -> set[UUID]:
    """Return the ids of the crons that changed."""
    crons = CronTicker.objects.filter(pk__in=cron_ids, is_enabled=not is_enabled)
    changed = set(crons.order_by("pk").lock_ids())
    CronWriter().update_queryset(crons, {"is_enabled": is_enabled})
    return changed


@transactional
def reset_crons_to_code(cron_ids: Collection[UUID], now: datetime) -> set[UUID]:
    """Return the ids of the crons that had been edited."""
    declared = CronTicker.objects.filter(pk__in=cron_ids, is_declared=True).order_by("pk")
    edited = [cron for cron in declared.lock_rows() if find_differences(cron) or cron.edited_fields]
    for cron in edited:
        cron.edited_fields = []
        write_cron_edits([cron], edit_cron(cron, cron.declaration or {}, now, by_code=True))
    return {cron.pk for cron in edited}


def _detach_occurrences(cron_ids: Collection[UUID]) -> None:
    occurrences = Job.objects.filter(cron_ticker_id__in=cron_ids)
    if get_dialect().LOCKS_INDEX_ENTRIES:
        # By id: through the cron's index, InnoDB would lock each entry before its row, and
        # deadlock with a transaction that has the row and changes its status.
        for batch in iter_batches(sorted(occurrences.values_list("pk", flat=True))):
            Job.objects.filter_ids(batch).update_unchecked(cron_ticker=None)
    else:
        occurrences.update_unchecked(cron_ticker=None)


def _cancel_unclaimed_jobs(cron_ids: Collection[UUID], reason: str) -> None:
    unclaimed = Job.objects.filter(cron_ticker_id__in=cron_ids, status__in=UNCLAIMED)
    for batch in iter_batches(list(unclaimed.values_list("pk", flat=True))):
        end_jobs(lock_nodes(batch), CANCEL, reason, clock.now())
