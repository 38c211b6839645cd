"""Renews workers' leases, and rescues the jobs of workers whose lease has expired."""

import time
from collections import defaultdict
from datetime import datetime
from typing import Any
from uuid import UUID

from django_ticker import clock
from django_ticker.choices import Status
from django_ticker.conf import conf
from django_ticker.db import get_dialect
from django_ticker.db.transactions import BATCH_SIZE, atomic
from django_ticker.jobs.complete import complete_jobs
from django_ticker.jobs.outcomes import Outcome, build_interrupted_outcome
from django_ticker.models import Job, Worker
from django_ticker.models.job import JobQuerySet
from django_ticker.registry import registry

_LEASE_LOST = "Its worker died or lost its lease."


def synchronize_clock() -> None:
    sent_at = time.time()
    clock.synchronize_offset(get_dialect().get_current_time(), sent_at, time.time())


def renew_lease(worker: Worker, now: datetime) -> None:
    lease: dict[str, object] = {"heartbeat_at": now, "lease_ends_at": now + conf.LEASE}
    lease["error"] = worker.error
    if len(worker.functions) < len(registry.functions):  # Django tasks are registered lazily.
        lease["functions"] = sorted(registry.functions)
    is_stored = Worker.objects.filter(pk=worker.pk).update(**lease)
    vars(worker).update(lease)
    if not is_stored:
        worker.save(force_insert=True)


def limit_future_leases(now: datetime) -> None:
    """Shorten the leases that were renewed under a later clock. A live worker renews its own."""
    renewed_later = Worker.objects.filter(heartbeat_at__gt=now + conf.LEASE)
    with atomic():
        ids = renewed_later.lock_ids(skip=True)
        Worker.objects.filter(pk__in=ids).update(heartbeat_at=now, lease_ends_at=now + conf.LEASE)


def get_claim_keys(worker: Worker) -> set[tuple[str, int]]:
    running = Job.objects.filter(status=Status.RUNNING, worker_id=worker.pk)
    return {(pk.hex, claim) for pk, claim in running.values_list("pk", "claims")}


def deregister_worker(worker: Worker) -> None:
    """Delete the row, so that the worker's jobs are rescued before its lease expires."""
    Worker.objects.filter(pk=worker.pk).delete()


def get_abandoned_jobs(now: datetime) -> JobQuerySet:
    alive = Worker.objects.filter_alive(now).values("pk")
    return Job.objects.filter(status=Status.RUNNING).exclude(worker_id__in=alive)  # type: ignore[no-any-return]


def rescue_jobs(now: datetime, rescuer: Worker | None = None) -> int:
    """Mark a batch of dead workers' jobs as interrupted. Return the number of rows processed."""
    own_ids = [rescuer.pk] if rescuer else []
    expired = Worker.objects.filter(lease_ends_at__lte=now).exclude(pk__in=own_ids)
    with atomic():
        # Lock expired rows so that `renew_lease()` blocks until this transaction commits.
        dead: dict[Any, Worker] = {worker.pk: worker for worker in expired.lock_rows(skip=True)}
        others = Worker.objects.exclude(pk__in=dead).values("pk")
        running = Job.objects.filter(status=Status.RUNNING).exclude(worker_id__in=others)
        running = running.exclude(worker_id__in=own_ids)
        outcomes: dict[UUID | None, list[Outcome]] = defaultdict(list)
        for worker_id, pk, claim in running.values_list("worker_id", "pk", "claims")[:BATCH_SIZE]:
            outcome = build_interrupted_outcome((pk.hex, claim), None, now.timestamp(), _LEASE_LOST)
            outcomes[worker_id].append(outcome)
        count = 0
        for worker_id, interrupted in outcomes.items():
            worker = dead.get(worker_id) or Worker(id=worker_id, hostname="unknown", pid=0)
            stored, _ = complete_jobs(interrupted, worker, now)
            count += len(stored)
        if count:
            get_dialect().session.wake_workers()
        if idle := dead.keys() - outcomes.keys():
            Worker.objects.filter(pk__in=idle).delete()
    return count + len(idle)
