"""Holds claimed batches, and sends each to an executor when a slot and its limits allow."""

import math
from bisect import insort
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from django_ticker.db.types import Claim
from django_ticker.options import MIN_PRIORITY
from django_ticker.worker.batches import Batch, ExecutorKind, Permit
from django_ticker.worker.executor_process import START_SECONDS, RunningBatch
from django_ticker.worker.messages import Capacity, Load
from django_ticker.worker.options import WorkerOptions
from django_ticker.worker.pool import CPU_COUNT, ExecutorPool
from django_ticker.worker.tuner import SlotTuner


@dataclass
class SlotUsage:
    """What a set of batches uses of each limit."""

    options: WorkerOptions
    slots: list[int] = field(default_factory=lambda: [0, 0])  # By `is_async`.
    isolated_async: int = 0
    queues: Counter[str] = field(default_factory=Counter)
    permits: Counter[Permit] = field(default_factory=Counter)

    def add_batch(self, batch: Batch, *, takes_slot: bool = True) -> None:
        if takes_slot:
            self.slots[batch.spec.is_async] += 1
            self.isolated_async += _is_isolated_async(batch)
        if self.options.queue_limits:
            self.queues[batch.queue_name] += 1
        if batch.permits:
            self.permits.update(batch.permits)

    def has_slot_for(self, batch: Batch) -> bool:
        is_async = batch.spec.is_async
        slot_count = self.options.get_slot_count(is_async, with_reserved=batch.is_reserved)
        return self.slots[is_async] < slot_count

    def is_within_limits(self, batch: Batch) -> bool:
        options, concurrency = self.options, batch.spec.concurrency or math.inf
        if _is_isolated_async(batch) and self.isolated_async >= options.max_isolated_async_jobs:
            return False
        if self.queues[batch.queue_name] >= options.queue_limits.get(batch.queue_name, math.inf):
            return False
        return all(self.permits[permit] < concurrency for permit in batch.permits)


def _is_isolated_async(batch: Batch) -> bool:
    return batch.spec.is_async and batch.executor_kind is ExecutorKind.ISOLATED


class DispatchResult(NamedTuple):
    # They can no longer start in time, and must be released.
    expired: list[Batch]
    # How many batches have a slot but no executor, by kind.
    demand: Counter[ExecutorKind]


class Dispatcher:
    def __init__(self, options: WorkerOptions, pool: ExecutorPool) -> None:
        self._options, self._pool = options, pool
        self.pending: list[Batch] = []
        # By `is_async`: when the oldest batch that lacks only a slot was claimed.
        self._backlog_since = [math.inf, math.inf]
        self._tuners: dict[str, SlotTuner] = {}
        # By function: how many slots its prefetched batches may use, if that is not all.
        self._slot_limits: dict[str, int] = {}

    def record_reports(self, batch: Batch, job_count: int, now: float) -> None:
        if tuner := self._tuners.get(function := batch.spec.name):
            tuner.record_jobs(job_count, now)
            self._slot_limits.pop(function, None)
            if tuner.is_stale(now):
                del self._tuners[function]
            elif tuner.is_narrowed:
                is_isolated = batch.executor_kind is ExecutorKind.ISOLATED
                # With two threads in a process, one can run while the other waits for a reply.
                self._slot_limits[function] = (
                    CPU_COUNT if is_isolated else 2 * self._options.processes
                )

    def _record_backlog(self, batch: Batch, now: float) -> None:
        is_async, function = batch.spec.is_async, batch.spec.name
        self._backlog_since[is_async] = min(self._backlog_since[is_async], batch.claimed_at)
        if batch.is_prefetched and not is_async:
            if function not in self._tuners or self._tuners[function].is_stale(now):
                self._tuners[function] = SlotTuner(now)
                self._slot_limits.pop(function, None)
            self._tuners[function].backlog_seen_at = now

    def add_batches(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            # An `at_most_once` job was claimed for an idle executor, which no other may take.
            insort(self.pending, batch, key=lambda b: (not b.spec.at_most_once, -b.priority))

    def remove_claims(
        self, matches: Callable[[Claim], bool]
    ) -> list[tuple[str, Collection[Claim]]]:
        """Remove the pending claims that match, and return them by function."""
        removed: list[tuple[str, Collection[Claim]]] = []
        kept = []
        for batch in self.pending:
            if claims := set(filter(matches, batch.claims)):
                removed.append((batch.spec.name, claims))
                batch = replace(batch, claims=tuple(c for c in batch.claims if c not in claims))
            if batch.claims:
                kept.append(batch)
        self.pending = kept
        return removed

    def iter_running(self) -> Iterator[RunningBatch]:
        return (each for executor in self._pool.executors for each in executor.iter_batches())

    def dispatch_batches(self, now: float) -> DispatchResult:
        result, self._backlog_since = DispatchResult([], Counter()), [math.inf, math.inf]
        if not self.pending:
            return result
        usage, pending, self.pending = SlotUsage(self._options), self.pending, []
        short_counts = Counter[str]()
        for running in self.iter_running():
            usage.add_batch(running.batch, takes_slot=not running.is_abandoned)
            short_counts[running.batch.spec.name] += not running.is_long_running
        for batch in pending:
            deadline = min(batch.start_by, batch.claimed_at + START_SECONDS)
            if now >= batch.start_by or not usage.is_within_limits(batch):
                pass
            elif not usage.has_slot_for(batch) or self._is_narrowed(batch, short_counts):
                self._record_backlog(batch, now)
            else:
                short_counts[batch.spec.name] += batch.is_prefetched
                usage.add_batch(batch)
                if executor := self._pool.find_executor(batch):
                    executor.send_batch(batch, now)
                    continue
                result.demand[batch.executor_kind] += 1
                if self._can_wait_for_executor(batch):
                    deadline = batch.start_by
            (self.pending if now < deadline else result.expired).append(batch)
        return result

    def _is_narrowed(self, batch: Batch, short_counts: Counter[str]) -> bool:
        limit = self._slot_limits.get(batch.spec.name, math.inf)
        return batch.is_prefetched and short_counts[batch.spec.name] >= limit

    def _can_wait_for_executor(self, batch: Batch) -> bool:
        is_starting = any(not e.is_ready for e in self._pool.iter_executors(batch.executor_kind))
        is_excluded = batch.is_prefetched or batch.spec.at_most_once or self._pool.error
        return is_starting and not is_excluded

    def get_load(self, now: float, *, is_paused: bool) -> Load:
        """With `is_paused`, report no free capacity."""
        options, usage = self._options, SlotUsage(self._options)
        prefetched = Counter[tuple[str, str]]()
        prefetched_counts, top_priorities, job_count = [0, 0], [MIN_PRIORITY - 1] * 2, 0
        entries = [
            (batch, len(batch.claims), not batch.is_prefetched, True) for batch in self.pending
        ]
        entries += [
            (each.batch, len(each.claims), each.is_long_running, not each.is_abandoned)
            for each in self.iter_running()
        ]
        for batch, count, is_long_running, takes_slot in entries:
            is_async, job_count = batch.spec.is_async, job_count + count
            if is_long_running:
                usage.add_batch(batch, takes_slot=takes_slot)
                top_priorities[is_async] = max(top_priorities[is_async], batch.priority)
            else:
                prefetched[batch.spec.name, batch.queue_name] += count
                prefetched_counts[is_async] += count

        def get_capacity(is_async: bool) -> Capacity:
            shared = self._pool.iter_executors(ExecutorKind.SHARED)
            usable_count = 0 if is_paused else sum(each.accepts_jobs(is_async) for each in shared)
            free_slots, free_reserved = (
                min(
                    options.get_slot_count(is_async, with_reserved=with_reserved)
                    - usage.slots[is_async],
                    options.get_slots_per_process(is_async, with_reserved=with_reserved)
                    * usable_count,
                )
                for with_reserved in (False, True)
            )
            return Capacity(
                free_slots=max(0, free_slots),
                free_reserved=max(0, free_reserved),
                top_priority=top_priorities[is_async],
                prefetched_count=prefetched_counts[is_async],
                backlog_seconds=max(0, now - self._backlog_since[is_async]),
            )

        idle_count = len(self._pool.get_idle_isolated())
        waiting = [each for each in self.pending if each.executor_kind is ExecutorKind.ISOLATED]
        if waiting:  # They may take any idle executor but those on standby.
            idle_count = min(idle_count, self._pool.standby_count)
        return Load(
            capacities=(get_capacity(False), get_capacity(True)),
            idle_isolated_count=max(0, idle_count - sum(b.spec.at_most_once for b in waiting)),
            free_isolated_async=max(0, options.max_isolated_async_jobs - usage.isolated_async),
            running_by_queue=usage.queues,
            prefetched=prefetched,
            slot_limits=dict(self._slot_limits),
            job_count=job_count,
        )
