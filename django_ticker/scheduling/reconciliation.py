"""Stores the crons that the code declares, and updates them when the declarations change."""

import logging
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any
from weakref import WeakKeyDictionary

from django_ticker import clock
from django_ticker.conf import conf
from django_ticker.db.transactions import atomic, iter_batches, transactional
from django_ticker.db.types import Row
from django_ticker.exceptions import TickerValidationError
from django_ticker.models import CronTicker, Worker
from django_ticker.registry import CronSpec, registry
from django_ticker.scheduling import declarations
from django_ticker.scheduling.crons import edit_cron, insert_crons, prepare_cron, write_cron_edits
from django_ticker.scheduling.cursor import reset_cursor

logger = logging.getLogger("django_ticker")

RETIRE_AFTER = timedelta(days=1)

_definitions: WeakKeyDictionary[CronSpec, Row | None] = WeakKeyDictionary()


def add_declared_crons() -> None:
    """Store the declared crons that have no row yet."""
    if conf.SEED_DECLARED_CRONS and (declared := _get_valid_definitions()):
        stored = CronTicker.objects.filter(name__in=declared).values_list("name", flat=True)
        _insert_declared_crons(declared.keys() - set(stored))


def reconcile_crons(now: datetime, worker: Worker | None = None) -> None:
    """Update the stored crons from this code, except those that a newer live worker declares.

    Without `worker`, as after `migrate`, every live worker counts as newer.
    """
    if not conf.SEED_DECLARED_CRONS:
        return
    declared = _get_valid_definitions()
    columns = ("name", "declaration", "undeclared_since", "is_retired")
    rows = CronTicker.objects.filter(is_declared=True).values_list(*columns, named=True)
    stored = {row.name: row for row in rows}
    _insert_declared_crons(declared.keys() - stored.keys())
    stale = {name for name in declared if _is_stale(stored.get(name), declared[name])}
    undeclared = [row for row in rows if row.name not in registry.crons and not row.is_retired]
    if not stale and not (undeclared and worker):
        return
    workers = list(Worker.objects.filter_alive(now).values_list("started_at", "pk", "crons"))
    own_rank = (clock.to_utc(worker.started_at), worker.pk) if worker else None
    for started_at, pk, names in workers:
        if own_rank is None or (clock.to_utc(started_at), pk) > own_rank:
            stale.difference_update(names)
    for batch in iter_batches(stale):
        with atomic():
            crons = CronTicker.objects.filter(name__in=batch).order_by("pk")
            for cron in crons.lock_rows(skip=True):
                if _is_stale(cron, declared[cron.name]):
                    _merge_definition(cron, declared[cron.name], now)
    if worker:
        declared_by_workers = {name for _, _, names in workers for name in names}
        _retire_crons([row for row in undeclared if row.name not in declared_by_workers], now)


def _get_valid_definitions() -> dict[str, Row]:
    """Return the definitions by name. `manage.py check` reports the invalid declarations."""
    for spec in registry.crons.values():
        if spec not in _definitions:
            try:
                _definitions[spec] = declarations.build_declared_cron(spec).declaration
            except TickerValidationError:
                _definitions[spec] = None
    return {name: value for name, spec in registry.crons.items() if (value := _definitions[spec])}


def _insert_declared_crons(names: Collection[str]) -> None:
    crons = [declarations.build_declared_cron(registry.crons[name]) for name in sorted(names)]
    for cron in crons:
        prepare_cron(cron)
    if crons:
        insert_missing_crons(crons)


@transactional
def insert_missing_crons(prepared: list[CronTicker]) -> None:
    """Insert the crons whose names are not stored yet. Concurrent calls are safe."""
    insert_crons(prepared, skip_duplicates=True)


def _is_stale(cron: Any, definition: Row) -> bool:
    return bool(not cron or cron.declaration != definition or cron.undeclared_since)


def _merge_definition(cron: CronTicker, definition: Row, now: datetime) -> None:
    was_declared, was_retired = cron.is_declared, cron.is_retired
    if not was_declared:  # A field that was set when the cron was created counts as an edit.
        cron.declaration = declarations.get_definition(CronTicker())
    edited = {
        name
        for name, (_, value) in declarations.find_differences(cron).items()
        if was_declared or value != definition[name]
    }
    edited.update(cron.edited_fields or ())
    cron.edited_fields, cron.declaration = sorted(edited), definition
    cron.is_declared, cron.is_retired, cron.undeclared_since = True, False, None
    fields = {"is_declared", "is_retired", "undeclared_since", "declaration", "edited_fields"}
    changes = {name: value for name, value in definition.items() if name not in edited}
    try:
        fields |= edit_cron(cron, changes, now, by_code=True)
        if was_retired:
            reset_cursor(cron, now)
    except TickerValidationError as error:
        # Keep both the edit and the declaration, so that the admin can show the conflict.
        logger.error("An edit to cron %s conflicts with its declaration: %s", cron.name, error)
        cron.error = str(error)
        fields |= {"error", *changes}
    write_cron_edits([cron], fields)


def _retire_crons(rows: list[Any], now: datetime) -> None:
    newly_undeclared = [row.name for row in rows if row.undeclared_since is None]
    cutoff = now - RETIRE_AFTER
    expired = [row.name for row in rows if clock.to_utc(row.undeclared_since or now) < cutoff]
    retired = {"is_retired": True, "is_dormant": True, "next_run_at": None, "next_gap_at": None}
    for names, values in ((newly_undeclared, {"undeclared_since": now}), (expired, retired)):
        if names:
            with atomic():
                ids = CronTicker.objects.filter(name__in=names).lock_ids(skip=True)
                CronTicker.objects.filter_ids(ids).update_unchecked(**values)
