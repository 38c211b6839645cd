"""Stores outcomes. Each is fenced: it is stored only if its claim is still current."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from itertools import starmap
from operator import attrgetter
from textwrap import indent
from typing import Any
from uuid import UUID, uuid7

from django.db import transaction

from django_ticker import clock
from django_ticker.choices import FINISHED, Result, Status
from django_ticker.db import get_dialect
from django_ticker.db.completion import get_completion_writer
from django_ticker.db.completion.base import CompletionWriter, Success, get_log
from django_ticker.db.errors import ErrorKind, classify_error
from django_ticker.db.transactions import atomic, iter_batches, lock_jobs
from django_ticker.db.types import Row
from django_ticker.exceptions import JobInterrupted, JobTimeout
from django_ticker.jobs.enqueue import insert_rows
from django_ticker.jobs.events import Event, emit_events, is_signal_connected
from django_ticker.jobs.nodes import JobNode, read_nodes
from django_ticker.jobs.outcomes import INTERRUPTED_CLASS, TIMEOUT_CLASS, Failure, Outcome, Report
from django_ticker.jobs.resolver import cancel_descendants, resolve_dependents
from django_ticker.jobs.results import NOT_STORED_REASON
from django_ticker.jobs.transitions import TRANSITION_FIELDS, compute_transition, get_start_time
from django_ticker.models import Attempt, CancelRequest, Job, Worker
from django_ticker.models.base import get_database_alias
from django_ticker.text import MAX_REASON_BYTES, to_single_line, to_storable_text

logger = logging.getLogger("django_ticker")

_FIELDS = (*JobNode._fields, *TRANSITION_FIELDS, "claims", "worker_id")
# Every database accepts an ASCII return value and log up to this length.
_SAFE_TEXT_LENGTH = 16 * 1024


def complete_successes(successes: Sequence[Success], worker: Worker) -> list[Outcome]:
    """Store successes without waiting for locks. Return those that need `complete_jobs`."""
    writer = get_completion_writer()
    independent, chained, unstored = list[Success](), list[Success](), list[Success]()
    for success in successes:
        (chained if len(success) > 5 and success[6] else independent).append(success)
    for store, selected in ((_store_independent, independent), (_store_chained, chained)):
        for batch in iter_batches(selected):
            for chunk in writer.split_by_size(list(batch)):
                unstored += store(writer, chunk, worker)
    return list(starmap(Outcome, unstored))


def _store_independent(
    writer: CompletionWriter, successes: list[Success], worker: Worker
) -> Sequence[Success]:
    unstored = writer.store_successes(successes, worker)
    _emit_finished_events(successes, unstored)
    return unstored


def _store_chained(
    writer: CompletionWriter, successes: list[Success], worker: Worker
) -> Sequence[Success]:
    def store_and_resolve() -> Sequence[Success]:
        now = clock.now()
        unstored, parent_ids, group_ids = writer.store_chain_successes(successes, worker, now)
        _emit_finished_events(successes, unstored)
        if parent_ids or group_ids:
            resolve_dependents(read_nodes(pk__in=parent_ids), now, list(map(UUID, group_ids)))
        return unstored

    return writer.call_in_transaction(store_and_resolve)


def _emit_finished_events(successes: Sequence[Success], unstored: Sequence[Success]) -> None:
    if is_signal_connected("ticker_finished"):
        keys = {each[:2] for each in unstored}
        stored = [each for each in successes if each[:2] not in keys] if keys else successes
        emit_events([_build_finished_event(each[0], each[3] - each[2]) for each in stored])


def complete_jobs(
    outcomes: Sequence[Outcome], worker: Worker, now: datetime, *, wait: bool = False
) -> tuple[list[Outcome], list[Outcome]]:
    """Return the outcomes that were stored, and those to repeat because their row is locked."""
    by_key = {outcome.key: outcome for outcome in outcomes}
    with atomic():
        locked = lock_jobs({outcome.job_id for outcome in outcomes}, *_FIELDS, skip=not wait)
        running = [
            job for job in locked if job.status == Status.RUNNING and job.worker_id == worker.pk
        ]
        running_ids = {job.id.hex for job in running}
        held_ids = get_completion_writer().acquire_completion_locks(
            running_ids, worker.pk, wait=wait
        )
        locked_ids = {job.id.hex for job in locked} - (running_ids - held_ids)
        fenced = [
            (job, outcome)
            for job in running
            if job.id.hex in held_ids and (outcome := by_key.get((job.id.hex, job.claims)))
        ]
        if fenced:
            _store_outcomes(fenced, str(worker), now)
        blocked = []
        if unlocked := {outcome.job_id for outcome in outcomes} - locked_ids:
            owned = Job.objects.filter(pk__in=unlocked, status=Status.RUNNING, worker_id=worker.pk)
            keys = {(pk.hex, claim) for pk, claim in owned.values_list("pk", "claims")}
            blocked = [outcome for outcome in outcomes if outcome.key in keys]
    return [outcome for _, outcome in fenced], blocked


def _store_outcomes(fenced: list[tuple[Any, Outcome]], worker: str, now: datetime) -> None:
    dialect = get_dialect()
    requests = CancelRequest.objects.filter_ids([job.id for job, _ in fenced])
    cancelled = set(requests.values_list("pk", flat=True))
    if cancelled:
        requests.filter(pk__in=cancelled).delete()
    rows, attempts, ended, events, returned = [], [], [], [], []
    for job, outcome in fenced:
        row = compute_transition(job, outcome, now, is_cancelled=job.id in cancelled)
        rows.append(row | {"return_value": json.loads(outcome.value or "null")})
        if outcome.failure or outcome.log:
            attempts.append(_build_attempt_row(job, outcome))
        if row["status"] in FINISHED:
            node = JobNode._make(attrgetter(*JobNode._fields)(job))
            ended.append(node._replace(status=row["status"], started_at=row["started_at"]))
        if outcome.returned:
            returned += _attach_returned_work(outcome.returned, job)
        if (event := _build_event(outcome, row)) and is_signal_connected(event.signal):
            events.append(event)
        if outcome.failure and row["status"] != Status.CANCELLED:
            log = partial(_log_failure, job, outcome.failure, row)
            transaction.on_commit(log, using=get_database_alias())
    dialect.update(Job, rows)
    dialect.insert(Attempt, {"worker": worker}, attempts)
    emit_events(events)
    stopped_ids = [
        job.id for job in ended if job.status == Status.SUCCEEDED and job.id in cancelled
    ]
    # Before the insert too, since returned work that is empty ends at once and releases children.
    ended += cancel_descendants(stopped_ids, now)
    if returned:
        insert_rows(returned, now)
        ended += cancel_descendants(stopped_ids, now)
    resolve_dependents(ended, now)


def _attach_returned_work(rows: list[Row], job: Any) -> list[Row]:
    """Make the work that a job returned part of that job's chain."""
    returning_job = Job.objects.filter(pk=job.id)
    returning_job.update_unchecked(has_children=True)
    root_id, metadata, cron_id = returning_job.values_list(
        "root_id", "metadata", "cron_ticker"
    ).get()
    attached = [row | {"root_id": root_id or job.id, "metadata": metadata} for row in rows]
    attached[0].update(parent_id=job.id, group_id=job.group_id, active_cron_id=cron_id)
    return attached


def _build_attempt_row(job: Any, outcome: Outcome) -> Row:
    failure = outcome.failure or Failure("")
    return {
        "id": uuid7(),
        "job_id": job.id,
        "claim": outcome.claim,
        "retry_count": job.retry_count,
        "result": outcome.result.value,
        "error": failure.error,
        "exception_class": failure.exception_class,
        "traceback": failure.traceback,
        "log": outcome.log,
        "started_at": get_start_time(job, outcome),
        "finished_at": clock.from_timestamp(outcome.finished),
    }


def _build_event(outcome: Outcome, row: Row) -> Event | None:
    match row["status"]:
        case Status.SUCCEEDED:
            return _build_finished_event(outcome.job_id, outcome.seconds)
        case Status.SKIPPED:
            return Event("ticker_skipped", row["id"], {"reason": row["reason"]})
        case Status.CANCELLED:
            return Event("ticker_cancelled", row["id"], {})
    will_retry = row["status"] != Status.FAILED
    if outcome.failure is None or (outcome.result == Result.STOPPED and will_retry):
        return None
    # The executor that has the real exception substitutes it for this one.
    classes = {TIMEOUT_CLASS: JobTimeout, INTERRUPTED_CLASS: JobInterrupted}
    cls = classes.get(outcome.failure.exception_class, Exception)
    exception = cls(outcome.failure.error.removeprefix(f"{cls.__name__}: "))
    return Event("ticker_failed", row["id"], {"exception": exception, "will_retry": will_retry})


def _build_finished_event(job_id: str, seconds: float) -> Event:
    return Event("ticker_finished", job_id, {"duration_ms": seconds * 1000.0})


def _log_failure(job: Any, failure: Failure, row: Row) -> None:
    function, reason = to_single_line(job.function), to_single_line(row["reason"])
    if row["status"] == Status.FAILED:
        traceback = "\n".join(map(to_single_line, failure.traceback.rstrip().split("\n")))
        details = indent(f"\n{traceback}", "  ") if traceback else ""
        logger.error("Job %s (%s) failed: %s%s", job.id, function, reason, details)
    else:
        logger.warning("Job %s (%s) will run again after: %s", job.id, function, reason)


def store_report(report: Report, worker: Worker, now: datetime, *, may_fail: bool = True) -> bool:
    """Store one report, waiting for its row locks. Return False if its claim was lost."""
    if not isinstance(report, Outcome):
        text = (report[4] or "") + get_log(report)
        is_safe = text.isascii() and len(text) <= _SAFE_TEXT_LENGTH
        try:
            # Without a savepoint, an error breaks the caller's transaction.
            with nullcontext() if is_safe else atomic():
                if not complete_successes([report], worker):
                    return True
        except Exception as error:
            if is_safe or classify_error(error) != ErrorKind.DATA:
                raise
    outcome = Outcome(*report)
    stored, _ = complete_with_fallbacks(outcome, worker, now, wait=True, may_fail=may_fail)
    return bool(stored)


def complete_with_fallbacks(
    outcome: Outcome, worker: Worker, now: datetime, *, wait: bool = False, may_fail: bool = True
) -> tuple[list[Outcome], list[Outcome]]:
    """Store one outcome, or reduced forms of it while the database rejects its data."""
    try:
        return complete_jobs([outcome], worker, now, wait=wait)
    except Exception as error:
        if classify_error(error) != ErrorKind.DATA:
            raise
        for fallback in _build_fallbacks(outcome, _to_ascii(f"{type(error).__name__}: {error}")):
            # Unstorable returned work fails the job, or raises without `may_fail`.
            if fallback.result != outcome.result and not may_fail:
                break
            try:
                return complete_jobs([fallback], worker, now, wait=wait)
            except Exception as fallback_error:
                if classify_error(fallback_error) != ErrorKind.DATA:
                    raise
        raise


def _build_fallbacks(outcome: Outcome, cause: str) -> Iterator[Outcome]:
    cause = to_storable_text(cause, MAX_REASON_BYTES // 2)
    if failure := outcome.failure:
        texts = (failure.error, failure.exception_class, failure.traceback)
        failure = Failure._make([*map(_to_ascii, texts), failure.is_final])
    reason, log = _to_ascii(outcome.reason), _to_ascii(outcome.log)
    outcome = outcome._replace(reason=reason, log=log, failure=failure)
    yield outcome
    if outcome.value is not None:
        outcome = outcome._replace(value=None, reason=f"{NOT_STORED_REASON} {cause}")
        yield outcome
    if outcome.returned:
        failure = Failure(f"The work that it returned could not be stored. {cause}", is_final=True)
        yield outcome._replace(result=Result.FAILED, returned=None, failure=failure)


def _to_ascii(text: str) -> str:
    return to_storable_text(text.encode("ascii", "backslashreplace").decode())
