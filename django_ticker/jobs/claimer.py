"""Chooses the jobs to claim: by priority, and among equals, each function and queue in turn."""

import heapq
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple, Protocol

from django_ticker import clock
from django_ticker.backoff import Backoff, get_resume_time
from django_ticker.db import get_dialect
from django_ticker.db.types import Claim, ClaimRequest, ClaimScope, PartitionKey, QueuePartition
from django_ticker.jobs.claim import is_incomplete
from django_ticker.jobs.limits import assign_limit_keys, claim_limited_jobs
from django_ticker.models import Worker
from django_ticker.options import MIN_PRIORITY
from django_ticker.registry import registry

# These bound the work of one call of `Claimer.claim_jobs`.
_MAX_QUEUES = 64
_MAX_LIMIT_KEYS = 200
_MAX_ROUNDS = 12
# How many recently served partitions are tried without a scan. It is below `_MAX_ROUNDS`.
_RECENT_COUNT = 8
# The pause after a claim that returns nothing, as a multiple of its duration.
_RETRY_PAUSE_FACTOR = 9
_MAX_RATE_DELAY_SECONDS = 30
# After this long, a rate token has its final expiry time.
_TOKEN_SETTLE_SECONDS = 1


class Allowance(NamedTuple):
    job_count: int
    # How many jobs may queue for each concurrency permit.
    depth: int = 1


class Quota(Protocol):
    """How many jobs the caller can take."""

    @property
    def min_priority(self) -> int: ...

    def accepts_partition(self, partition: QueuePartition) -> bool: ...

    def allocate_jobs(self, heads: Sequence[QueuePartition]) -> Mapping[QueuePartition, Allowance]:
        """`heads` have equal priority, and one each of a function and queue, in order of turn."""


@dataclass
class ClaimResult:
    claims: list[Claim] = field(default_factory=list)
    # By function: the Unix time after which its rate forbids starting these jobs.
    start_by: dict[str, float] = field(default_factory=dict)
    # Whether another call might claim more.
    has_more: bool = False


@dataclass
class Deferral:
    """A partition that gave no job, being limited or locked."""

    since: float
    until: float = 0  # When it is next tried, or 0 once that time has come.
    rate_reopens_at: datetime | None = None
    backoff: Backoff = field(default_factory=lambda: Backoff(0.002, 0.25))

    def extend(self, now: float, rate_reopens_at: datetime | None) -> None:
        delay = self.backoff.record_failure()
        if rate_reopens_at:
            wait = rate_reopens_at.timestamp() - clock.get_timestamp()
            if now - self.since > _TOKEN_SETTLE_SECONDS:
                delay = max(delay, min(wait - _TOKEN_SETTLE_SECONDS, _MAX_RATE_DELAY_SECONDS))
            delay = min(delay, wait)
        self.until, self.rate_reopens_at = now + delay, rate_reopens_at


def select_partitions(
    partitions: Collection[QueuePartition], served_at: Mapping[tuple[str, ...], float]
) -> tuple[list[list[QueuePartition]], int]:
    """Return those of the highest priority, grouped by function and queue, and the next priority.

    Groups, and the limit keys within each, are ordered by `served_at` and then by due time.
    """
    top, *lower = heapq.nlargest(2, {partition.priority for partition in partitions})
    groups = defaultdict(list)
    for partition in partitions:
        if partition.priority == top:
            groups[partition.function, partition.queue_name].append(partition)
    for group in groups.values():
        group.sort(key=lambda partition: (served_at.get(partition.key, 0), partition.run_after))
    order = sorted(groups, key=lambda name: (served_at.get(name, 0), groups[name][0].run_after))
    selected = [groups[name][:_MAX_LIMIT_KEYS] for name in order[:_MAX_QUEUES]]
    return selected, lower[0] if lower else MIN_PRIORITY


class Claimer:
    """Remembers the latest scan's partitions, and which of them have given no job."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.scope = ClaimScope(worker.pk)
        self.partitions: dict[PartitionKey, QueuePartition] = {}
        # Those whose function is unknown, or whose first row is incomplete.
        self.unclaimable: list[QueuePartition] = []
        self.deferrals: dict[PartitionKey, Deferral] = {}
        self._active: dict[PartitionKey, QueuePartition] = {}
        self._recent: dict[PartitionKey, QueuePartition] = {}
        self._retry_heap: list[tuple[float, PartitionKey]] = []
        self._retry_at = 0.0
        self._queue_names: dict[str, set[str]] = {}  # By function.
        self._served_at: dict[tuple[str, ...], float] = {}

    @property
    def next_retry_at(self) -> float:
        """When a deferred partition is next tried, on the monotonic clock."""
        return max(self._retry_at, self._retry_heap[0][0]) if self._retry_heap else math.inf

    def update_partitions(self, scanned: Iterable[QueuePartition]) -> None:
        self.partitions, self.unclaimable, self._queue_names = {}, [], defaultdict(set)
        for partition in scanned:
            if partition.queue_name and not self.worker.serves_queue(partition.queue_name):
                continue
            if registry.find_function(partition.function) and not is_incomplete(partition):
                self.partitions[partition.key] = partition
                self._queue_names[partition.function].add(partition.queue_name)
            else:
                self.unclaimable.append(partition)
        known = self.partitions
        self.deferrals = {key: each for key, each in self.deferrals.items() if key in known}
        waiting = {key for key, deferral in self.deferrals.items() if deferral.until}
        self._active = {key: each for key, each in known.items() if key not in waiting}
        names = {(each.function, each.queue_name) for each in known.values()}
        self._served_at = {
            key: at for key, at in self._served_at.items() if key in known or key in names
        }

    def iter_active(self) -> Iterable[QueuePartition]:
        return self._active.values()

    def activate_recent_partitions(self) -> None:
        """In place of a scan, assume that the partitions served last have new jobs."""
        for key, partition in self._recent.items():
            if key not in self.deferrals:
                self._active.setdefault(key, partition)

    def resume_partitions(self, function: str, limit_key: str) -> None:
        """End the deferrals that a concurrency permit, which is now free, may have caused."""
        for queue_name in self._queue_names.get(function, ()):
            if self.deferrals.pop(key := (function, queue_name, limit_key), None):
                self._active[key] = self.partitions[key]

    def activate_due_partitions(self) -> None:
        now, heap, count = time.monotonic(), self._retry_heap, 0
        while now >= self.next_retry_at and count < _MAX_LIMIT_KEYS:
            until, key = heapq.heappop(heap)
            if key in self.deferrals and self.deferrals[key].until == until:
                self._active[key], count = self.partitions[key], count + 1
                self.deferrals[key].until = 0

    def claim_jobs(self, quota: Quota, *, only_occurrences: bool = False) -> ClaimResult:
        """Claim from the highest priority that `quota` accepts and that has a claimable job."""
        result, scope = ClaimResult(), self.scope._replace(only_occurrences=only_occurrences)
        for _ in range(_MAX_ROUNDS):
            if not (eligible := list(filter(quota.accepts_partition, self._active.values()))):
                return result
            groups, min_priority = select_partitions(eligible, self._served_at)
            if not (allowances := quota.allocate_jobs([group[0] for group in groups])):
                return result
            lowest_priority = (
                MIN_PRIORITY if only_occurrences else max(min_priority, quota.min_priority)
            )
            started_at, deferred_count = time.monotonic(), len(self._retry_heap)
            self._claim_groups(groups, allowances, lowest_priority, scope, result)
            if result.claims:
                break
            if len(self._retry_heap) > deferred_count:
                self._retry_at = get_resume_time(started_at, _RETRY_PAUSE_FACTOR, max_pause=1)
        result.has_more = True
        return result

    def _claim_groups(
        self,
        groups: list[list[QueuePartition]],
        allowances: Mapping[QueuePartition, Allowance],
        min_priority: int,
        scope: ClaimScope,
        result: ClaimResult,
    ) -> None:
        requests = []
        for group in groups:
            if allowance := allowances.get(head := group[0]):
                request = ClaimRequest(*head.key, min_priority, allowance.job_count)
                if registry.functions[head.function].is_limited:
                    self._claim_limited(group, request, scope, allowance.depth, result)
                else:
                    requests.append(request)
        if requests:
            claims = get_dialect().claim_jobs(requests, scope, clock.now())
            self._record_claims(requests, claims)
            result.claims += claims

    def _claim_limited(
        self,
        group: list[QueuePartition],
        request: ClaimRequest,
        scope: ClaimScope,
        depth: int,
        result: ClaimResult,
    ) -> None:
        spec = registry.functions[request.function]
        keys = [partition.limit_key for partition in (group if spec.limit_by else group[:1])]
        if spec.limit_by and "" in keys:
            result.has_more |= assign_limit_keys(spec, unassigned := group[keys.index("")]) > 0
            self._defer_partition(unassigned.key, None)
            return
        limited = claim_limited_jobs(spec, request, keys, scope, depth)
        for limit_key, reopens_at in limited.blocked.items():
            self._defer_partition((request.function, request.queue_name, limit_key), reopens_at)
        self._record_claims(limited.requests, limited.claims)
        result.claims += limited.claims
        if limited.claims:
            result.start_by.setdefault(spec.name, limited.start_by)

    def _record_claims(self, requests: list[ClaimRequest], claims: list[Claim]) -> None:
        counts = Counter(map(attrgetter("function", "queue_name", "limit_key"), claims))
        now = time.monotonic()
        for function, queue_name, limit_key, _, limit in requests:
            key = function, queue_name, limit_key
            self._served_at[key] = self._served_at[function, queue_name] = now
            if not counts[key]:
                self._defer_partition(key, None)
                continue
            self.deferrals.pop(key, None)
            self._recent.pop(key, None)
            self._recent[key] = self._active[key]
            if len(self._recent) > _RECENT_COUNT:
                del self._recent[next(iter(self._recent))]
            if counts[key] < limit:  # It is empty, or its next job has a lower priority.
                del self._active[key]
                self.partitions.pop(key, None)

    def _defer_partition(self, key: PartitionKey, rate_reopens_at: datetime | None) -> None:
        del self._active[key]
        if key in self.partitions:  # Otherwise no scan has found a job in it.
            deferral = self.deferrals.setdefault(key, Deferral(time.monotonic()))
            deferral.extend(time.monotonic(), rate_reopens_at)
            heapq.heappush(self._retry_heap, (deferral.until, key))
