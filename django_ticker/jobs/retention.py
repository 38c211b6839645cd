"""Prunes old jobs in small batches, and finds those that a project's rows refer to."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django.apps import apps
from django.db import IntegrityError, models, router
from django.db.models import OuterRef, Q, Subquery

from django_ticker import clock, compat
from django_ticker.choices import FINISHED, Status
from django_ticker.conf import conf
from django_ticker.db import get_dialect
from django_ticker.db.transactions import atomic, iter_batches, lock_crons, update_by_ids
from django_ticker.jobs.limits import delete_expired_tokens
from django_ticker.jobs.results import filter_successes
from django_ticker.models import Attempt, CancelRequest, CronTicker, Job, JobProgress

PRUNE_BATCH_SIZE = 500
KEPT_OCCURRENCES = 10


def prune_history(now: datetime) -> Iterator[int]:
    """Yield the number of jobs that each batch deleted, so that a worker can interleave work."""
    while delete_expired_tokens(now):
        yield 0
    periods = dict.fromkeys(FINISHED, conf.KEEP_FINISHED) | {Status.FAILED: conf.KEEP_FAILED}
    cutoffs = {status: now - period for status, period in periods.items() if period is not None}
    is_old = Q(pk=None)
    for status, cutoff in cutoffs.items():
        is_old |= Q(status=status, finished_at__lt=cutoff)
    for status, cutoff in cutoffs.items():
        old = Job.objects.filter(status=status, finished_at__lt=cutoff)
        page = old = old.order_by("finished_at", "pk")
        while rows := list(page.values_list("finished_at", "pk", "parent_id")[:PRUNE_BATCH_SIZE]):
            try:
                yield _prune_chains([pk for _, pk, parent_id in rows if not parent_id], is_old, now)
            except IntegrityError:
                yield 0  # A project's row has just referenced one. The next run detects that.
            last_at, pk, _ = rows[-1]
            page = old.filter(finished_at__gte=last_at).exclude(finished_at=last_at, pk__lte=pk)


def _prune_chains(root_ids: list[UUID], is_old: Q, now: datetime) -> int:
    """Delete each chain in which every job can be deleted."""
    with atomic():
        jobs = Job.objects.filter_ids(root_ids).exclude(key_held_until__gt=now).filter(is_old)
        columns = ("pk", "cron_ticker_id", "scheduled_for", "has_children")
        roots = list(jobs.select_for_update(skip_locked=True).values_list(*columns, named=True))
        occurrences = [root for root in roots if root.cron_ticker_id]
        root_of = {root.pk: root.pk for root in roots}
        children = Job.objects.filter(root_id__in=[root.pk for root in roots if root.has_children])
        kept = set(children.exclude(is_old).values_list("root_id", flat=True).distinct())
        root_of |= children.exclude(root_id__in=kept).values_list("pk", "root_id")
        kept |= _find_latest_occurrences(occurrences) | _find_locked_occurrences(occurrences)
        foreign_keys = get_project_foreign_keys(Job)
        kept |= {root_of[pk] for pk in find_referenced_ids(root_of, foreign_keys)}
        to_delete = [pk for pk, root_id in root_of.items() if root_id not in kept]
        _update_pruned_until([job for job in occurrences if job.pk not in kept])
        update_by_ids(Job, (pk for pk in to_delete if root_of[pk] != pk), parent=None)
        # If a project's row refers to a job after all, the database rejects the deletion.
        for batch in iter_batches(to_delete):
            for model in (Attempt, JobProgress, CancelRequest):
                compat.delete_without_cascade(model.objects.filter_ids(batch, "job"))
            compat.delete_without_cascade(Job.objects.filter_ids(batch))
    return len(to_delete)


def _find_latest_occurrences(occurrences: list[Any]) -> set[UUID]:
    """Each cron keeps its last `KEPT_OCCURRENCES` occurrences, and its last success."""
    newest = Job.objects.filter(cron_ticker=OuterRef("pk"), scheduled_for__isnull=False)
    slots = newest.order_by("-scheduled_for").values("scheduled_for")
    crons = CronTicker.objects.filter(pk__in={job.cron_ticker_id for job in occurrences})
    rows = crons.values_list(
        "pk",
        Subquery(slots[KEPT_OCCURRENCES - 1 : KEPT_OCCURRENCES]),
        Subquery(filter_successes(OuterRef("pk")).values("scheduled_for")[:1]),
    )
    bounds = {pk: (clock.to_utc(oldest), clock.to_utc(success)) for pk, oldest, success in rows}
    kept = set()
    for job in occurrences:
        if job.cron_ticker_id in bounds and (slot := clock.to_utc(job.scheduled_for)):
            oldest, success = bounds[job.cron_ticker_id]
            if oldest is None or slot >= oldest or slot == success:
                kept.add(job.pk)
    return kept


def _find_locked_occurrences(occurrences: list[Any]) -> set[UUID]:
    """Lock the crons without waiting, since a holder may be waiting for these occurrences."""
    cron_ids = {job.cron_ticker_id for job in occurrences}
    skipped = CronTicker.objects.filter_ids(cron_ids - lock_crons(cron_ids, skip=True))
    skipped_ids = set(skipped.values_list("pk", flat=True))
    return {job.pk for job in occurrences if job.cron_ticker_id in skipped_ids}


def _update_pruned_until(occurrences: list[Any]) -> None:
    """Record each cron's latest pruned slot, so that a backfill does not repeat it."""
    slots = defaultdict(list)
    for job in occurrences:
        if job.scheduled_for:
            slots[job.cron_ticker_id].append(clock.to_utc(job.scheduled_for))
    rows = [
        {"id": pk, "pruned_until": max(*slots[pk], clock.to_utc(earlier or slots[pk][0]))}
        for pk, earlier in CronTicker.objects.filter(pk__in=slots).values_list("pk", "pruned_until")
    ]
    get_dialect().update(CronTicker, rows)


def get_project_foreign_keys(target: type[models.Model]) -> list[Any]:
    """Return the foreign keys from other apps to crons, or else to jobs and their attempts."""
    targets = (CronTicker,) if target is CronTicker else (Job, Attempt)
    return [
        field
        for model in apps.get_models(include_auto_created=True)
        if model._meta.app_label != Job._meta.app_label and not model._meta.proxy
        for field in model._meta.local_fields
        if isinstance(field, models.ForeignKey)
        and field.related_model._meta.concrete_model in targets
    ]


def find_referenced_ids(ids: Collection[UUID], keys: Collection[Any]) -> set[UUID]:
    found: set[UUID] = set()
    for key in keys:
        path = f"{key.name}__job_id" if key.related_model is Attempt else key.attname
        rows = key.model._base_manager.using(router.db_for_write(key.model))
        for batch in iter_batches(ids):
            found.update(rows.filter(**{f"{path}__in": batch}).values_list(path, flat=True))
    return found


def find_undeletable_ids(user: Any, model: type[models.Model], ids: Sequence[UUID]) -> set[UUID]:
    """Return the `ids` whose deletion could cascade to a row that `user` may not delete."""
    keys = [
        key
        for key in get_project_foreign_keys(model)
        if key.remote_field.on_delete is models.CASCADE
        and not user.has_perm(f"{key.model._meta.app_label}.delete_{key.model._meta.model_name}")
    ]
    if model is CronTicker or not keys:
        return find_referenced_ids(ids, keys)
    roots = Job.objects.filter_ids(ids).values_list("pk", "root_id")
    root_of = {pk: root_id or pk for pk, root_id in roots}
    chain_roots = {root: root for root in root_of.values()}
    chain_roots |= Job.objects.filter_ids(chain_roots, "root_id").values_list("pk", "root_id")
    referenced = {chain_roots[pk] for pk in find_referenced_ids(chain_roots, keys)}
    return {pk for pk, root in root_of.items() if root in referenced}
