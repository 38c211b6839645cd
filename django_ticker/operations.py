"""Actions and batch writes on jobs and crons, for the interfaces and the models' methods."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import IntegrityError
from django.db.models import ProtectedError, RestrictedError
from django.utils.translation import gettext as _

from django_ticker import clock
from django_ticker.choices import FINISHED, Status
from django_ticker.db.queries import DescendantIds
from django_ticker.db.transactions import iter_batches, transactional
from django_ticker.exceptions import InvalidStateError, TickerValidationError
from django_ticker.jobs.actions import cancel_jobs, retry_jobs, run_jobs_now
from django_ticker.jobs.edits import mark_stored
from django_ticker.jobs.orm import JobWriter
from django_ticker.jobs.progress import get_progress_by_job
from django_ticker.jobs.writer import Writer
from django_ticker.models import CronTicker, Job
from django_ticker.models.base import Ticker
from django_ticker.models.job import JobQuerySet
from django_ticker.scheduling import crons
from django_ticker.scheduling.backfill import backfill_cron, run_cron_now
from django_ticker.scheduling.reconciliation import insert_missing_crons
from django_ticker.validators import to_uuid

# Defined in lower layers, and called by the models through this module.
__all__ = ["backfill_cron", "get_progress_by_job", "run_cron_now"]

# Each takes a batch of ids and the time, and returns the ids that it changed.
ACTIONS: dict[str, Callable[[Collection[UUID], datetime], set[UUID]]] = {
    "cancel": cancel_jobs,
    "retry": retry_jobs,
    "run_now": run_jobs_now,
    "pause": lambda ids, now: crons.set_crons_enabled(ids, False),
    "resume": lambda ids, now: crons.set_crons_enabled(ids, True),
    "reset_to_code": crons.reset_crons_to_code,
}


def get_writer(model: type[Ticker]) -> Writer[Any]:
    return crons.CronWriter() if issubclass(model, CronTicker) else JobWriter()


def get_descendants(job: Job) -> JobQuerySet:
    lookup = {"pk__in": DescendantIds(job.pk)} if job.parent_id else {"root_id": job.pk}
    return Job.objects.filter(**lookup).order_by("pk")  # type: ignore[no-any-return]


def perform_action(action: str, ticker: Job | CronTicker) -> bool:
    """Run one of `ACTIONS` and reload `ticker`. Return whether the action changed it."""
    changed = ACTIONS[action]([ticker.pk], clock.now())
    ticker.refresh_from_db()
    return bool(changed)


def perform_action_or_raise(action: str, ticker: Job | CronTicker) -> None:
    if not perform_action(action, ticker):
        raise InvalidStateError(describe_rejection(action, getattr(ticker, "status", "")))


def describe_rejection(action: str, status: str) -> str:
    """Explain why `action` did not change a cron, a gate, or a job that has `status`."""
    if action == "retry" and status in FINISHED:
        return _(
            "The job's returned work is unfinished or would run twice, its cron forbids an "
            "overlap, another job holds its key, or it is a group in which nothing failed."
        )
    return {
        "cancel": _("The job has finished already."),
        "retry": _("The job has not finished yet. Only a finished job can be retried."),
        "run_now": _("The job's status is not 'scheduled', so it is not waiting for run_after."),
        "pause": _("Already paused."),
        "resume": _("Not paused, so there is nothing to resume."),
        "reset_to_code": _("The cron is not declared in code, or has no edits."),
    }[action]


def run_cron_or_raise(cron: CronTicker, arguments: object = None) -> Job:
    job = run_cron_now(cron.pk, clock.now(), arguments)
    if job.status == Status.SKIPPED:
        raise InvalidStateError(_("An earlier occurrence is unfinished, and two can't overlap."))
    return job


class BatchItemError(TickerValidationError):
    """The validation error `cause` of the batch item at `index`."""

    def __init__(self, index: int, cause: TickerValidationError) -> None:
        super().__init__(cause.update_error_dict({}))
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"Item {self.index}: {super().__str__()}"


@contextmanager
def attach_item_index(index: int) -> Iterator[None]:
    try:
        yield
    except TickerValidationError as error:
        raise BatchItemError(index, error) from None


@contextmanager
def omit_item_index() -> Iterator[None]:
    """Unwrap `BatchItemError` for a caller that passed a single item."""
    try:
        yield
    except BatchItemError as error:
        raise error.cause from None


@contextmanager
def _convert_integrity_error() -> Iterator[None]:
    try:
        yield
    except IntegrityError as error:
        raise TickerValidationError(f"The values conflict with a stored row: {error}") from None


def add_tickers(model: type[Ticker], tickers: Sequence[Any]) -> list[Any]:
    """Return the stored tickers. For a job whose key is held, that is the holder."""
    writer = get_writer(model)
    for index, ticker in enumerate(tickers):
        with attach_item_index(index):
            if not ticker._state.adding:
                raise TickerValidationError(f"Ticker {ticker.pk} is stored already. Use update().")
            writer.prepare_instance(ticker, require_function=True)
    stored = _insert_tickers(writer, tickers) if tickers else []
    for ticker in stored:
        mark_stored(ticker)
        ticker.snapshot_fields()
    return stored


@_convert_integrity_error()
@transactional
def _insert_tickers(writer: Writer[Any], tickers: Sequence[Any]) -> list[Any]:
    if conflict := writer.find_name_conflict(tickers):
        raise BatchItemError(*conflict)
    return writer.insert_instances(tickers)


def ensure_cron(cron: CronTicker) -> CronTicker:
    if not cron.name:
        raise TickerValidationError({"name": "name is required: ensure() finds a cron by name."})
    crons.prepare_cron(cron, require_function=True)
    insert_missing_crons([cron])
    stored: CronTicker | None = CronTicker.objects.filter(name=cron.name).first()
    if stored is None:
        message = f"Cron {cron.pk} already exists with another name. Omit id, or use update()."
        raise TickerValidationError({"id": message})
    return stored


def update_tickers(model: type[Ticker], tickers: Sequence[Any]) -> list[Any]:
    copies = _write_changes(model, tickers) if tickers else []
    for ticker, updated in zip(tickers, copies, strict=True):
        vars(ticker).update(vars(updated))
        mark_stored(ticker)
    return list(tickers)


@_convert_integrity_error()
@transactional
def _write_changes(model: type[Ticker], tickers: Sequence[Any]) -> list[Any]:
    """Merge and return copies, so that a rejected batch leaves `tickers` unchanged."""
    writer, ids = get_writer(model), [to_uuid(ticker.pk) for ticker in tickers]
    if duplicates := [pk for pk, count in Counter(ids).items() if count > 1]:
        raise TickerValidationError(f"The id {duplicates[0]} is in the batch twice. Remove one.")
    stored = writer.lock_instances(model, ids)
    copies, fields = [copy(ticker) for ticker in tickers], set[str]()
    for index, (pk, ticker) in enumerate(zip(ids, copies, strict=True)):
        with attach_item_index(index):
            row, function = stored[pk], stored[pk].function
            writer.validate_editable(row)
            fields |= writer.merge_instance(ticker, row)
            if row.function != function:
                row.normalize(require_function=True)
    if "name" in fields and (conflict := writer.find_name_conflict(copies)):
        raise BatchItemError(*conflict)
    writer.write_edits(stored.values(), fields)
    return copies


@transactional
def delete_tickers(model: type[Ticker], given_ids: Sequence[object]) -> int:
    """Return the number of distinct ids. A job's descendants are deleted but not counted."""
    ids = set(map(to_uuid, given_ids))
    get_writer(model).lock_instances(model, ids)
    try:
        for batch in iter_batches(ids):
            model._default_manager.filter(pk__in=batch).delete()
    except (ProtectedError, RestrictedError) as error:
        raise InvalidStateError(error.args[0]) from None
    return len(ids)
