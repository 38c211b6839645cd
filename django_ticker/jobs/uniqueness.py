"""Keys: of the jobs with one function and key, at most one has never started.

A unique hash enforces it. A job that no longer holds its key keeps the hash until the next job
takes it, so that claiming and finishing cost nothing extra.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, cast
from uuid import UUID

from django.db import IntegrityError

from django_ticker import clock
from django_ticker.choices import UNCLAIMED, OnConflict
from django_ticker.db import get_dialect
from django_ticker.db.transactions import atomic, iter_batches, read_by_ids
from django_ticker.db.types import Row
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.nodes import JobNode
from django_ticker.jobs.transitions import REOPEN, apply_transition, choose_replaced_status
from django_ticker.models import CronOccurrence, Job, TimeTicker
from django_ticker.models.job import JobQuerySet
from django_ticker.registry import compute_hash

REPLACE_CHAIN_MESSAGE = (
    "on_conflict='replace' would replace only a chain's first job. Have that job return the rest."
)
_REPLACED_FIELDS = (
    *("arguments", "positional_count", "limit_key", "metadata"),
    *("run_after", "scheduled_for", "status"),
)


class KeyConflict(TickerValidationError, IntegrityError):
    """Another job holds the key. `get_or_create()` repeats its lookup on an `IntegrityError`."""


def build_key_fields(
    function: str, key: str | None, unique_for: timedelta | None, now: datetime
) -> Row:
    if not key:
        return {}
    return {
        "key": key,
        "key_hash": compute_hash(function, key),
        "key_held_until": clock.to_model_datetime(now + unique_for) if unique_for else None,
    }


def acquire_fixture_key(job: Job, *, check_holder: bool) -> None:
    # A dumped job that ran and was then retried has released its key.
    if job.key and not job.claims and _has_never_started(job):
        job.key_hash = compute_hash(job.function, job.key)
        if check_holder:
            with atomic():
                _reject_held_key(job.key_hash, own_id=job.pk)


def validate_key_options(options: Mapping[str, Any]) -> None:
    needs_key = options.get("unique_for") or options.get("on_conflict") == OnConflict.REPLACE
    if needs_key and not options.get("key"):
        message = "unique_for and on_conflict='replace' need a key, got none. Set key."
        raise TickerValidationError({"key": message})


def validate_new_key(job: Job) -> None:
    if job.parent_id:
        reject_child_key(job.key)
    elif job.key:
        with atomic():
            _reject_held_key(compute_hash(job.function, job.key), job.on_conflict)


def reject_child_key(key: str | None) -> None:
    if key:
        message = (
            f"Only a chain's first job can have a key, got {key!r} on a child, a group member or "
            "returned work. Omit key, or enqueue that job separately."
        )
        raise TickerValidationError({"key": message})


def lock_new_keys(jobs: Collection[Job], *, ignore_held: bool) -> None:
    """Free the keys of `jobs` for the ORM's insert, which can't return a holder instead."""
    hashes = {job.pk: job.key_hash for job in jobs if job.key_hash}
    for job_id in sorted(hashes, key=lambda pk: _get_lock_order(hashes[pk])):
        with suppress(*([KeyConflict] if ignore_held else [])):
            _reject_held_key(hashes[job_id], own_id=job_id)


def insert_or_find_holders(
    rows: Sequence[Row], policies: Sequence[OnConflict]
) -> list[TimeTicker | None]:
    """Insert each row, or find the job that holds its key, locked until the caller commits."""
    locked_ids = _lock_holder_rows([row["key_hash"] for row in rows])
    order = sorted(range(len(rows)), key=lambda index: _get_lock_order(rows[index]["key_hash"]))
    in_order = [(rows[index], policies[index]) for index in order]
    new_rows = [row for row, _ in in_order if row["key_hash"] not in locked_ids]
    get_dialect().insert(Job, {}, new_rows, skip_duplicates=True)
    stored = Job.objects.values_list("pk", "key_hash")
    inserted = set(read_by_ids(stored, (row["id"] for row in new_rows)))
    holders = {
        row["id"]: _resolve_conflict(row, policy, is_key_locked=row["key_hash"] in locked_ids)
        for row, policy in in_order
        if (row["id"], row["key_hash"]) not in inserted
    }
    return [holders.get(row["id"]) for row in rows]


def _get_lock_order(key_hash: str) -> int:
    """Return the sort key that keeps transactions with several keys from deadlocking."""
    # InnoDB's duplicate check also locks the next index entry, and that index is descending.
    return int(key_hash, 16) * (-1 if get_dialect().LOCKS_INDEX_ENTRIES else 1)


def _resolve_conflict(
    row: Row, on_conflict: OnConflict, *, is_key_locked: bool
) -> TimeTicker | None:
    holder = _find_key_holder(row["key_hash"], own_id=row["id"])
    if holder is None and is_key_locked:
        # No duplicate can appear. Skipping duplicates would make InnoDB's lock on the next key's
        # entry exclusive, which deadlocks with a transaction that is inserting that key.
        get_dialect().insert(Job, {}, [row])
        return None
    while holder is None:
        get_dialect().insert(Job, {}, [row], skip_duplicates=True)
        if (holder := _find_key_holder(row["key_hash"], own_id=row["id"])) is None:
            reject_existing_ids([row["id"]])  # Otherwise the insert would be skipped forever.
    if holder.pk == row["id"]:
        return None
    changes = {}
    if _is_replaceable(holder, on_conflict):
        changes = {name: row[name] for name in _REPLACED_FIELDS if name in row}
        changes["status"] = choose_replaced_status(holder.status, row["status"])
    if row.get("key_held_until") and not _is_within_unique_for(holder):
        changes["key_held_until"] = row["key_held_until"]
    if changes:
        Job.objects.filter(pk=holder.pk).update_unchecked(**changes)
        vars(holder).update(changes)
        holder.snapshot_fields()
    return holder


def reject_existing_ids(job_ids: Sequence[UUID]) -> None:
    for batch in iter_batches(job_ids):
        if job_id := Job.objects.filter_ids(batch).values_list("pk", flat=True).first():
            raise TickerValidationError(
                {"id": f"Job {job_id} already exists. Omit id to add a job, or use update()."}
            )


def reacquire_keys(jobs: Collection[JobNode]) -> list[JobNode]:
    """Give retried jobs that never started their keys again. Omit those whose key is held."""
    by_id = {job.id: job for job in jobs}
    for batch in iter_batches(job.id for job in jobs if not job.started_at and not job.parent_id):
        keyed = Job.objects.filter_ids(batch).filter(key__isnull=False, claims=0).order_by("pk")
        for pk, function, key in keyed.values_list("pk", "function", "key"):
            if _reacquire_key(pk, function, key):
                apply_transition(REOPEN, [by_id[pk]])  # Otherwise the next job could take the key.
            else:
                del by_id[pk]
    return list(by_id.values())


def _reacquire_key(job_id: UUID, function: str, key: str) -> bool:
    key_hash = compute_hash(function, key)
    if holder := _find_key_holder(key_hash, own_id=job_id):
        return holder.pk == job_id
    try:
        with atomic():
            return bool(Job.objects.filter(pk=job_id).update_unchecked(key_hash=key_hash))
    except IntegrityError:
        return False


def _reject_held_key(
    key_hash: str, on_conflict: str = OnConflict.KEEP, own_id: object = None
) -> None:
    holder = _find_key_holder(key_hash, own_id)
    if holder and holder.pk != own_id and not _is_replaceable(holder, on_conflict):
        message = f"Job {holder.pk} holds this key, {holder.key!r}. Use another, or cancel the job."
        raise KeyConflict({"key": message})


def _find_key_holder(key_hash: str, own_id: object = None) -> TimeTicker | None:
    """Lock and return a key's holder. Clear a stale `key_hash`, except on the job `own_id`."""
    # Not `TimeTicker.objects`, which excludes an occurrence that was created with a key.
    jobs: Any = JobQuerySet(TimeTicker).lock_rows()
    holder_ids = _lock_holder_rows([key_hash]).values()
    job: TimeTicker | None = jobs.filter_ids(holder_ids).first() if holder_ids else None
    if job is None or job.key_hash != key_hash:
        job = jobs.filter(key_hash=key_hash).first()
    if job is None:
        return None
    if job.pk == own_id or _has_never_started(job) or _is_within_unique_for(job):
        return cast(TimeTicker, CronOccurrence.objects.get(pk=job.pk)) if job.origin else job
    Job.objects.filter(pk=job.pk).update_unchecked(key_hash=None)
    return None


def _lock_holder_rows(key_hashes: Sequence[str]) -> dict[str, UUID]:
    """Return the holders' ids by hash. On InnoDB, lock each row before its index entry."""
    # A worker locks in that order, so the reverse would deadlock.
    found: dict[str, UUID] = {}
    for batch in iter_batches(key_hashes if get_dialect().LOCKS_INDEX_ENTRIES else ()):
        found.update(Job.objects.filter(key_hash__in=batch).values_list("key_hash", "pk"))
    # In key order, not id order: a key can pass to another job while this waits for a lock.
    for key_hash in sorted(found, key=_get_lock_order):
        locked_hashes = Job.objects.lock_rows().values_list("key_hash", flat=True)
        while key_hash not in locked_hashes.filter_ids([found[key_hash]]):
            successors = Job.objects.filter(key_hash=key_hash).values_list("pk", flat=True)
            if (successor_id := successors.first()) is None:
                del found[key_hash]
                break
            found[key_hash] = successor_id
    return found


def _is_within_unique_for(job: Job) -> bool:
    return job.key_held_until is not None and clock.to_utc(job.key_held_until) > clock.now()


def _is_replaceable(holder: Job, on_conflict: str) -> bool:
    return on_conflict == OnConflict.REPLACE and _has_never_started(holder)


def _has_never_started(job: Job) -> bool:
    return job.status in UNCLAIMED and job.started_at is None
