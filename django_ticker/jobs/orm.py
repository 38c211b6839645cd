"""`JobWriter`: the rules for creating, editing and deleting jobs through the ORM."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from django.db import models

from django_ticker import clock
from django_ticker.choices import UNCLAIMED, OnConflict, RunCondition, Status
from django_ticker.db import get_dialect
from django_ticker.db.transactions import atomic, iter_batches, lock_crons, lock_jobs, transactional
from django_ticker.db.types import Row, to_row
from django_ticker.exceptions import InvalidStateError, TickerValidationError
from django_ticker.jobs import edits, enqueue, uniqueness
from django_ticker.jobs.nodes import lock_nodes, read_nodes, update_nodes
from django_ticker.jobs.overlap import queue_stored_occurrences
from django_ticker.jobs.resolver import attach_jobs, resolve_dependents
from django_ticker.jobs.writer import Writer
from django_ticker.models import Job
from django_ticker.models.base import BulkOptions
from django_ticker.options import read_option
from django_ticker.validators import to_uuid

_ALWAYS_EDITABLE = {"description", "metadata"}
_EDITABLE = tuple(name for name in ("arguments", *Job.OPTIONS) if name != "key")
# Read-only fields that users may try to change, each with what to do instead.
_ALTERNATIVES_BY_FIELD = {
    "status": "Use cancel(), retry() or run_now().",
    "key": "Add a new job with that key.",
    "parent_id": "Add a new job with that parent.",
    "cron_ticker_id": "Use the cron's run_now() to add an occurrence.",
}


class JobWriter(Writer[Job]):
    model = Job
    prepare_instance = staticmethod(enqueue.prepare_job)
    validate_insert = staticmethod(uniqueness.validate_new_key)

    def insert_instances(self, prepared: Sequence[Job]) -> list[Job]:
        """A job whose key is held is dropped with its children, and the holder is returned."""
        # Checked first, since the insert of a keyed job skips any duplicate, even one of its id.
        uniqueness.reject_existing_ids([job.pk for job in prepared])
        _lock_crons_or_raise(prepared)
        rows, holders = [], dict[UUID | None, Job]()
        for job in prepared:
            if job.parent_id in holders:
                holders[job.pk] = holders[job.parent_id]
            elif not job.key_hash:
                rows.append(to_row(job))
            elif holder := uniqueness.insert_or_find_holders([to_row(job)], [OnConflict.KEEP])[0]:
                holders[job.pk] = holder
        get_dialect().insert(Job, {}, rows)
        _finish_inserts([job for job in prepared if job.pk not in holders])
        return [holders.get(job.pk, job) for job in prepared]

    @contextmanager
    def wrap_insert(self, jobs: Sequence[Job], options: BulkOptions) -> Iterator[dict[str, Any]]:
        """An upsert inserts with `ignore_conflicts`, and then edits the jobs that exist."""
        updated, unique_fields = options.update_fields, options.unique_fields
        if updated and not set(unique_fields or ()) <= {"id", "pk"}:
            raise ValueError(f"unique_fields must be ['id'] for jobs, got {unique_fields!r}.")
        skips_conflicts = options.ignore_conflicts or bool(updated)
        with atomic():
            ids = [to_uuid(job.pk) for job in jobs if job.pk] if skips_conflicts else []
            found = {node.id for node in read_nodes(pk__in=ids)}
            new_jobs = [job for job in jobs if not (found and job.pk and to_uuid(job.pk) in found)]
            for job in new_jobs:
                enqueue.prepare_job(job)
            _lock_crons_or_raise(new_jobs)
            uniqueness.lock_new_keys(new_jobs, ignore_held=options.ignore_conflicts)
            yield {"objs": new_jobs, "ignore_conflicts": skips_conflicts}
            # All of `jobs`, since another caller may have just inserted one of `new_jobs`.
            row_count = len({to_uuid(job.pk) for job in jobs}) if updated else 0
            if updated and Job.objects.bulk_update(jobs, updated) < row_count:
                raise TickerValidationError(
                    "A new job has the key or the cron slot of another job. Give it that job's id."
                )
            _finish_inserts(new_jobs)
        for job in jobs:
            edits.mark_stored(job)
            job.snapshot_fields()

    def lock_ids(self, ids: Collection[UUID]) -> None:
        lock_jobs(ids, "pk")

    lock_chains = lock_ids

    def validate_editable(self, stored: Job) -> None:
        if stored.status not in UNCLAIMED:
            message = f"Job {stored.pk} is {stored.status}, so it can't be changed. Add a new job."
            raise InvalidStateError(message)

    def merge_instance(
        self, job: Job, stored: Job, only: Collection[str] | None = None
    ) -> set[str]:
        changes = edits.find_changes(job, stored, (*_EDITABLE, *_ALTERNATIVES_BY_FIELD))
        for name in changes.keys() & _ALTERNATIVES_BY_FIELD.keys() - (job.loaded or {}).keys():
            # With no loaded value to compare with, the default means "unchanged".
            if not changes[name] or changes[name] == Job._meta.get_field(name).get_default():  # type: ignore[union-attr]
                del changes[name]
        # `update_fields` overrides other callers' edits, but not what a worker has written.
        changes |= {name: getattr(job, name) for name in set(only or ()) - {"status", "run_after"}}
        only = only and {*only, *_ALTERNATIVES_BY_FIELD}
        return edits.merge_changes(job, stored, changes, only, self.apply_changes)

    def apply_changes(self, job: Job, changes: dict[str, Any]) -> set[str]:
        if "key" in changes:
            changes = changes | {"key": read_option("key", changes["key"])}
        given = edits.select_editable(job, changes, _EDITABLE, _ALTERNATIVES_BY_FIELD)
        before = to_row(job)
        changes = {name: given[name] for name in _find_changed_fields(given, before)}
        if changes.keys() <= _ALWAYS_EDITABLE:
            vars(job).update({name: read_option(name, value) for name, value in changes.items()})
            return set(changes)
        if job.kind:
            message = f"Job {job.pk} is a group. Only description and metadata can be changed."
            raise InvalidStateError(message)
        vars(job).update(changes)
        job.normalize()
        changed = set(_find_changed_fields(vars(job), before))
        if changed <= _ALWAYS_EDITABLE:  # The other values normalized to the stored ones.
            return changed
        self.validate_editable(job)
        if "function" in changed and job.key:
            message = (
                f"function cannot be changed to {job.function!r}: job {job.pk} has the key "
                f"{job.key!r}. Cancel it and add a new job."
            )
            raise TickerValidationError({"function": message})
        if "run_condition" in changed and job.parent_id:
            _validate_run_condition(job, before["run_condition"])
        if "run_after" in changed and job.started_at is None and not job.cron_ticker_id:
            job.scheduled_for = job.run_after
        if changed & {"function", "arguments"}:
            job.limit_key = ""  # If this process lacks the function, a worker sets `limit_key`.
        enqueue.apply_function_defaults(job, before, given)
        return set(_find_changed_fields(vars(job), before))

    def finish_edits(self, jobs: Collection[Job], fields: Collection[str]) -> None:
        if "run_condition" in fields:  # The parent may have met the new condition already.
            resolve_dependents(read_nodes(pk__in={job.parent_id for job in jobs}), clock.now())
        if not _ALWAYS_EDITABLE.issuperset(fields):
            get_dialect().session.wake_workers()

    def delete_batches(self, id_batches: list[list[UUID]]) -> Iterator[dict[str, int]]:
        """Delete jobs with their descendants. Raise if one of them is running."""
        # Crons before jobs, which is the lock order of deleting a cron.
        occurrences = Job.objects.filter(cron_ticker__isnull=False).values_list("cron_ticker")
        lock_crons({cron_id for ids in id_batches for (cron_id,) in occurrences.filter_ids(ids)})
        for ids in id_batches:
            jobs = {job.id: job for job in lock_nodes(ids)}
            parent_ids = list(jobs)
            while children := read_nodes(parent_id__in=parent_ids):
                parent_ids = [child.id for child in children if child.id not in jobs]
                jobs |= {child.id: child for child in children}
            # Detach first: a deep cascade overflows the stack, in Python and in the database.
            update_nodes([job for job in jobs.values() if job.parent_id], parent=None)
            for batch in iter_batches(jobs):
                rows = Job.objects.filter_ids(batch)
                if pk := rows.filter(status=Status.RUNNING).values_list("pk", flat=True).first():
                    raise InvalidStateError(f"Job {pk} is running. Cancel it before deleting it.")
                yield models.QuerySet.delete(rows)[1]
            affected = {pk for job in jobs.values() for pk in (job.parent_id, job.group_id) if pk}
            resolve_dependents(read_nodes(pk__in=affected - jobs.keys()), clock.now())


@transactional
def add_or_replace_job(job: Job) -> Job:
    """Insert a new job, or give its time and arguments to the job that holds its key."""
    enqueue.prepare_job(job)
    (holder,) = uniqueness.insert_or_find_holders([to_row(job)], [OnConflict.REPLACE])
    get_dialect().session.wake_workers()
    return holder or Job.objects.get(pk=job.pk)


def _lock_crons_or_raise(jobs: Sequence[Job]) -> None:
    """The lock replaces a foreign key constraint on `cron_ticker`."""
    cron_ids = {job.cron_ticker_id for job in jobs if job.cron_ticker_id}
    if missing := cron_ids - lock_crons(cron_ids):
        message = f"There is no cron ticker with the id {min(missing)}. Save it first."
        raise TickerValidationError({"cron_ticker": message})


def _finish_inserts(jobs: Sequence[Job]) -> None:
    """Attach new children to their chains, and apply overlap policies to new occurrences."""
    children = {job.pk: job for job in jobs if job.parent_id}
    if children and (rootless_ids := attach_jobs(children, clock.now())):
        message = f"The ancestors of job {min(rootless_ids)} form a loop, or one is missing."
        raise TickerValidationError({"parent": message})
    _reload_state(children)
    if any(job.cron_ticker_id for job in jobs):
        _reload_state({job.pk: job for job in queue_stored_occurrences(jobs, clock.now())})
    get_dialect().session.wake_workers()


def _reload_state(jobs: Mapping[UUID, Job]) -> None:
    fields = ("id", "status", "reason", "root_id", "run_after", "finished_at", "is_exclusive")
    for batch in iter_batches(jobs):
        for row in Job.objects.filter_ids(batch).values(*fields):
            vars(jobs[row["id"]]).update(row)


def _find_changed_fields(values: Row, before: Row) -> Iterator[str]:
    for name, value in values.items():
        if name in before and value is not before[name] and edits.is_different(value, before[name]):
            yield name


def _validate_run_condition(job: Job, previous: str | None) -> None:
    if job.status != Status.WAITING:
        problem = f"has status {str(job.status)!r}, expected 'waiting'"
    elif job.group_id == job.parent_id and previous == RunCondition.IN_PROGRESS:
        problem = "is a member of a group, which would wait for it forever"
    else:
        return
    message = f"run_condition cannot be changed to {job.run_condition}: job {job.pk} {problem}."
    raise TickerValidationError({"run_condition": f"{message} Add a new job."})
