"""Pauses, and claims under `concurrency` and `rate` limits, which apply across all workers."""

import math
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID, uuid7

from django.db.models import Count, Min, Q

from django_ticker import clock
from django_ticker.choices import Result, Status
from django_ticker.db import get_dialect
from django_ticker.db.transactions import BATCH_SIZE, atomic, transactional
from django_ticker.db.types import Claim, ClaimRequest, ClaimScope, QueuePartition
from django_ticker.exceptions import InvalidStateError
from django_ticker.jobs.leases import synchronize_clock
from django_ticker.jobs.outcomes import Outcome
from django_ticker.models import Gate, Job, RateToken, Worker
from django_ticker.registry import FunctionSpec, registry

# A claimed job starts within this time or is released, so its rate token counts from then until
# `finalize_rate_tokens` has the actual time.
MAX_START_DELAY = timedelta(seconds=0.4)


class LimitUsage(NamedTuple):
    running: int = 0
    # How many of the running jobs the claiming worker holds.
    own_running: int = 0
    starts: int = 0
    next_expiry: datetime | None = None

    def get_capacity(self, spec: FunctionSpec, depth: int = 1) -> int:
        """Return how many jobs may be claimed. `depth` is how many may queue for each permit.

        Only a worker that holds every permit may queue jobs. It then enforces `concurrency`
        itself, and other workers see the limit as reached, so no permit needs storing.
        """
        depth = depth if self.running == self.own_running else 1
        permits = spec.concurrency * depth - self.running if spec.concurrency else math.inf
        return int(max(0, min(permits, spec.rate.starts - self.starts if spec.rate else math.inf)))

    def get_rate_reopening(self, spec: FunctionSpec) -> datetime | None:
        """Return when the rate next allows a start, or None if it does now."""
        is_exhausted = spec.rate and self.starts >= spec.rate.starts
        return clock.to_utc(self.next_expiry) if is_exhausted else None


class LimitedClaims(NamedTuple):
    claims: list[Claim]
    # What the limits left of the requests.
    requests: list[ClaimRequest]
    # The limit keys that had no capacity, each with the time at which its rate reopens, if full.
    blocked: dict[str, datetime | None]
    # The time, in Unix seconds, after which these jobs must not start.
    start_by: float = math.inf


@transactional
def set_gate_paused(scope: str, name: str, is_paused: bool) -> bool:
    """Return whether `is_paused` changed."""
    ensure_gates(scope, [name])
    gate = Gate.objects.filter(scope=scope, name=name, is_paused=not is_paused)
    get_dialect().session.wake_workers()
    resumed = {} if is_paused else {"resumed_at": clock.now()}
    return bool(gate.update(is_paused=is_paused, **resumed))


def ensure_gates(scope: str, names: Collection[str]) -> None:
    stored = Gate.objects.filter(scope=scope).values_list("name", flat=True)
    rows = [{"id": uuid7(), "name": name} for name in sorted(set(names).difference(stored))]
    shared = {"scope": str(scope), "is_paused": False}
    get_dialect().insert(Gate, shared, rows, skip_duplicates=True)


def get_limit_usage(
    spec: FunctionSpec, keys: Collection[str], now: datetime, worker_id: UUID | None = None
) -> dict[str, LimitUsage]:
    """Return the usage by limit key. Without `limit_by`, all `keys` share one limit."""

    def aggregate_by_key(rows: Any, **totals: Any) -> dict[str, Any]:
        rows = rows.filter(function=spec.name).order_by()
        if not spec.limit_by:
            return dict.fromkeys(keys, tuple(rows.aggregate(**totals).values()))
        grouped = rows.filter(limit_key__in=keys).values_list("limit_key").annotate(**totals)
        return {key: values for key, *values in grouped}

    running, starts = {}, {}
    if spec.concurrency:
        jobs, own = Job.objects.filter(status=Status.RUNNING), Q(worker_id=worker_id)
        running = aggregate_by_key(jobs, count=Count("*"), own_count=Count("pk", filter=own))
    if spec.rate:
        unexpired = RateToken.objects.filter(expires_at__gt=now)
        starts = aggregate_by_key(unexpired, count=Count("*"), next_expiry=Min("expires_at"))
    return {key: LimitUsage(*running.get(key, (0, 0)), *starts.get(key, ())) for key in keys}


def is_limit_in_use(spec: FunctionSpec, now: datetime) -> bool:
    """Whether the function has unexpired rate tokens, or jobs that run or have just succeeded."""
    jobs = Job.objects.filter(function=spec.name)
    tokens = RateToken.objects.filter(function=spec.name, expires_at__gt=now)
    recent = jobs.filter(status=Status.SUCCEEDED, finished_at__gt=now - timedelta(seconds=10))
    return tokens.exists() or jobs.filter(status=Status.RUNNING).exists() or recent.exists()


def claim_limited_jobs(
    spec: FunctionSpec, request: ClaimRequest, keys: Sequence[str], scope: ClaimScope, depth: int
) -> LimitedClaims:
    """Share `request.limit` among the first of the limit `keys` that have capacity."""
    with atomic():
        gate = Gate.objects.filter(scope=Gate.Scope.FUNCTION, name=spec.name)
        if not gate.lock_ids(skip=True):
            if gate.exists():
                return LimitedClaims([], [], dict.fromkeys(keys))
            ensure_gates(Gate.Scope.FUNCTION, [spec.name])
            gate.lock_ids()
        if spec.rate and scope.follows_database_clock:
            synchronize_clock()  # It may have stepped during the wait for the lock.
        usage = get_limit_usage(spec, keys, clock.now(), scope.worker_id)
        capacity = {key: usage[key].get_capacity(spec, depth) for key in keys}
        open_keys = [key for key in keys if capacity[key]][: request.limit]
        requests = [
            request._replace(
                limit_key=key, limit=min(request.limit // len(open_keys), capacity[key])
            )
            for key in open_keys
        ]
        claims = get_dialect().claim_jobs(requests, scope, clock.now()) if requests else []
        start_by = _acquire_tokens(spec, claims)
    blocked = {key: usage[key].get_rate_reopening(spec) for key in keys if not capacity[key]}
    return LimitedClaims(claims, requests, blocked, start_by)


def claim_stored_job(job: Job, worker: Worker) -> Claim:
    """Claim a job that the caller's transaction has just stored, if its limits allow."""
    spec = registry.get_function_or_raise(job.function)
    if spec.is_limited:
        ensure_gates(Gate.Scope.FUNCTION, [spec.name])
        list(Gate.objects.filter(scope=Gate.Scope.FUNCTION, name=spec.name).lock_rows())
        usage = get_limit_usage(spec, [job.limit_key], clock.now())[job.limit_key]
        if not usage.get_capacity(spec):
            message = f"{spec.name} is at its limit. Enqueue the job, or try again later."
            raise InvalidStateError(message)
    claim = get_dialect().claim_job(job.pk, worker.pk, clock.now())
    _acquire_tokens(spec, [claim])
    return claim


def _acquire_tokens(spec: FunctionSpec, claims: list[Claim]) -> float:
    if not spec.rate or not claims:
        return math.inf
    start_by = clock.now() + MAX_START_DELAY
    shared = {"function": spec.name, "expires_at": start_by + spec.rate.period}
    tokens = [
        {"id": _format_token_id(*claim.key), "limit_key": claim.limit_key} for claim in claims
    ]
    get_dialect().insert(RateToken, shared, tokens)
    return start_by.timestamp()


def _format_token_id(job_id: str, claim_number: int) -> str:
    return f"{job_id}:{claim_number}"


def finalize_rate_tokens(outcomes: Sequence[tuple[Outcome, timedelta]]) -> None:
    """Delete the tokens of unstarted jobs, and base short jobs' tokens on the actual time."""
    unused, adjusted = [], []
    for outcome, period in outcomes:
        if outcome.result == Result.UNSTARTED:
            unused.append(_format_token_id(*outcome.key))
        elif outcome.started and outcome.seconds < MAX_START_DELAY.total_seconds() / 4:
            expires_at = clock.from_timestamp(outcome.finished) + period
            adjusted.append({"id": _format_token_id(*outcome.key), "expires_at": expires_at})
    with atomic():
        RateToken.objects.filter(pk__in=unused).delete()
        get_dialect().update(RateToken, adjusted)


def delete_expired_tokens(now: datetime) -> int:
    with atomic():
        ids = RateToken.objects.filter(expires_at__lte=now).lock_ids(skip=True, limit=BATCH_SIZE)
        return int(RateToken.objects.filter(pk__in=ids).delete()[0])


def assign_limit_keys(spec: FunctionSpec, partition: QueuePartition) -> int:
    """Set `limit_key` on a batch of the jobs in `partition` that were stored without one."""
    jobs = Job.objects.filter(function=partition.function, queue_name=partition.queue_name)
    with atomic():
        rows, locked = [], jobs.filter(status=Status.READY, limit_key="").lock_rows(skip=True)
        for pk, arguments in locked.values_list("pk", "arguments")[:BATCH_SIZE]:
            limit_key = spec.compute_limit_key(arguments if isinstance(arguments, dict) else {})
            rows.append({"id": pk, "limit_key": limit_key})
        get_dialect().update(Job, rows)
    return len(rows)
