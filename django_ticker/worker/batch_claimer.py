"""Claims what a worker's slots can take, as batches for the supervisor."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

from django_ticker import clock
from django_ticker.backoff import get_resume_time
from django_ticker.choices import Result
from django_ticker.db.types import Claim
from django_ticker.execution.context import ClaimKey
from django_ticker.jobs.claim import find_ready_occurrences
from django_ticker.jobs.claimer import Claimer, ClaimResult
from django_ticker.jobs.outcomes import build_unstarted_outcome
from django_ticker.models import Worker
from django_ticker.registry import FunctionSpec, registry
from django_ticker.worker import batches
from django_ticker.worker.batches import Batch, ExecutorKind
from django_ticker.worker.completer import Completer
from django_ticker.worker.messages import Load, Update
from django_ticker.worker.options import WorkerOptions
from django_ticker.worker.prefetch import PREFETCH_SECONDS, PrefetchController
from django_ticker.worker.quota import SlotQuota

# How long a function that blocked an executor runs in isolated ones.
QUARANTINE_SECONDS = 600
# The pause after a search for occurrences that finds none, as a multiple of its duration.
_SEARCH_PAUSE_FACTOR = 9


class BatchClaimer:
    def __init__(self, options: WorkerOptions, worker: Worker, completer: Completer) -> None:
        self._options, self._completer = options, completer
        self.claimer = Claimer(worker)
        self._prefetch = PrefetchController(options.processes)
        self._quarantined_until: dict[str, float] = {}
        self._limit_keys: dict[ClaimKey, str] = {}  # Of the claims that count for `concurrency`.
        self._search_at, self._has_skipped_search = 0.0, False
        self._next_is_async = False

    @property
    def next_retry_at(self) -> float:
        search_at = self._search_at if self._has_skipped_search else math.inf
        return min(search_at, self.claimer.next_retry_at)

    def process_update(self, update: Update) -> None:
        completer, now = self._completer, time.monotonic()
        for function, reports in update.reports:
            completer.add_reports(function, reports)
            self._prefetch.record_reports(function, reports)
            if registry.functions[function].concurrency:
                for limit_key in {self._limit_keys.pop(report[:2]) for report in reports}:
                    self.claimer.resume_partitions(function, limit_key)
        completer.progress.update(update.progress)
        completer.started_parent_ids.update(update.started_parent_ids)
        for function in update.long_running_functions:
            self._prefetch.mark_long_running(function)
        for function in update.quarantined_functions:
            self._quarantined_until[function] = now + QUARANTINE_SECONDS

    def claim_batches(self, load: Load, safe_until: float) -> tuple[list[Batch], bool]:
        """Return the batches, and whether another call might claim more.

        `load` is out of date after one claim, so sync and async jobs take turns.
        """
        now, has_more, self._has_skipped_search = time.monotonic(), False, False
        quarantined = {name for name, until in self._quarantined_until.items() if until > now}
        for is_async in (self._next_is_async, not self._next_is_async):
            quota = SlotQuota(
                options=self._options,
                prefetch=self._prefetch,
                load=load,
                quarantined=quarantined,
                is_async=is_async,
                is_reserved=not load.capacities[is_async].free_slots,
            )
            if not quota.free_slots:
                continue
            result = (
                self._claim_reserved(quota) if quota.is_reserved else self.claimer.claim_jobs(quota)
            )
            has_more |= result.has_more
            self._resize_window(quota, len(result.claims))
            if result.claims:
                self._next_is_async = not is_async
                return list(self._build_batches(result, quota, safe_until)), bool(
                    self.claimer.partitions
                )
        return [], has_more

    def _claim_reserved(self, quota: SlotQuota) -> ClaimResult:
        """Claim crons' occurrences, or else jobs of a higher priority than any that is running."""
        started_at = time.monotonic()
        if not any(map(quota.accepts_partition, self.claimer.iter_active())):
            return ClaimResult()
        self._has_skipped_search = started_at < self._search_at
        if not self._has_skipped_search:
            occurrences = replace(quota, partition_keys=find_ready_occurrences())
            if (result := self.claimer.claim_jobs(occurrences, only_occurrences=True)).claims:
                return result
            self._search_at = get_resume_time(started_at, _SEARCH_PAUSE_FACTOR, max_pause=1)
        top_priority = quota.load.capacities[quota.is_async].top_priority
        return self.claimer.claim_jobs(replace(quota, min_priority=top_priority + 1))

    def _resize_window(self, quota: SlotQuota, claim_count: int) -> None:
        capacity = quota.load.capacities[quota.is_async]
        if capacity.backlog_seconds > PREFETCH_SECONDS:
            self._prefetch.narrow_window(quota.is_async, capacity.prefetched_count)
        elif claim_count > quota.free_slots and capacity.backlog_seconds < PREFETCH_SECONDS / 4:
            self._prefetch.widen_window(quota.is_async)

    def _build_batches(
        self, result: ClaimResult, quota: SlotQuota, safe_until: float
    ) -> Iterator[Batch]:
        now = time.monotonic()
        groups = list(batches.group_claims(result.claims))
        specs = [registry.functions[claims[0].function] for claims in groups]
        prefetched = {spec.name for spec in specs if quota.can_prefetch(spec)}
        capacity_left = quota.load.free_isolated_async if quota.is_async else quota.free_slots
        for claims, spec in zip(groups, specs, strict=True):
            kind = batches.choose_executor_kind(claims[0], spec)
            if claims[0].interruptions:
                claims = self._filter_interrupted(claims, spec, capacity_left)
                capacity_left -= len(claims)
            if spec.concurrency:
                self._limit_keys.update({claim.key: claim.limit_key for claim in claims})
            if not claims:
                continue
            size = 1
            if is_prefetched := spec.name in prefetched and not claims[0].interruptions:
                size = self._prefetch.get_batch_size(
                    spec.name, len(claims), quota.count_prefetch_slots(spec)
                )
            rate_deadline = result.start_by.get(spec.name, math.inf) - clock.get_timestamp() + now
            for chunk in batches.split_claims(claims, spec, size):
                yield Batch(
                    claims=chunk,
                    spec=spec,
                    executor_kind=ExecutorKind.ISOLATED if spec.name in quota.quarantined else kind,
                    is_prefetched=is_prefetched,
                    is_reserved=quota.is_reserved,
                    permits=batches.get_permits(chunk, spec),
                    claimed_at=now,
                    start_by=min(safe_until, rate_deadline),
                )

    def _filter_interrupted(
        self, claims: list[Claim], spec: FunctionSpec, capacity_left: int
    ) -> list[Claim]:
        """Keep those that can start now: one more interruption might be a job's last."""
        self._prefetch.suspend_function(spec.name)
        if spec.at_most_once:  # A worker that lacked the function could not know to fail them.
            kept, reason = [], "It was interrupted."
            outcomes = [
                build_unstarted_outcome(claim.key, Result.STOPPED, reason=reason)
                for claim in claims
            ]
        else:
            kept = claims[:capacity_left]
            outcomes = [build_unstarted_outcome(claim.key) for claim in claims[capacity_left:]]
        if outcomes:
            self._completer.add_reports(spec.name, outcomes)
        return kept
