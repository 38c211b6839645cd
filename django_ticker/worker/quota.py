"""Decides how many jobs of each partition a worker may claim, from the load of its slots."""

import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass

from django_ticker.db.transactions import BATCH_SIZE
from django_ticker.db.types import PartitionKey, QueuePartition
from django_ticker.jobs.claimer import Allowance
from django_ticker.options import MIN_PRIORITY
from django_ticker.registry import FunctionSpec, registry
from django_ticker.worker.messages import Load
from django_ticker.worker.options import WorkerOptions
from django_ticker.worker.prefetch import PREFETCH_SECONDS, PrefetchController


@dataclass(frozen=True, kw_only=True)
class SlotQuota:
    """A `Quota` of sync or async slots: the ordinary ones, or with `is_reserved` the extra ones."""

    options: WorkerOptions
    prefetch: PrefetchController
    load: Load
    quarantined: Container[str]
    is_async: bool
    is_reserved: bool = False
    min_priority: int = MIN_PRIORITY
    # If given, only these partitions are accepted.
    partition_keys: Collection[PartitionKey] | None = None

    @property
    def free_slots(self) -> int:
        capacity = self.load.capacities[self.is_async]
        return capacity.free_reserved if self.is_reserved else capacity.free_slots

    def can_prefetch(self, spec: FunctionSpec) -> bool:
        is_excluded = self.is_reserved or spec.name in self.quarantined
        return not is_excluded and self.prefetch.can_prefetch(spec)

    def count_prefetch_slots(self, spec: FunctionSpec) -> int:
        return min(self.free_slots, self.load.slot_limits.get(spec.name, self.free_slots))

    def accepts_partition(self, partition: QueuePartition) -> bool:
        spec = registry.functions[partition.function]
        if spec.is_async != self.is_async or partition.priority < self.min_priority:
            return False
        if self.partition_keys is not None and partition.key not in self.partition_keys:
            return False
        if not (slot_count := self._count_usable_slots(partition, spec)):
            return False
        # A partition that can't use every slot must not keep lower priorities from the others.
        is_capped = slot_count < self.free_slots and self.can_prefetch(spec)
        return not is_capped or self._count_prefetchable(partition, spec, 1) > 0

    def allocate_jobs(self, heads: Sequence[QueuePartition]) -> dict[QueuePartition, Allowance]:
        """Long-running functions share the free slots. Short ones need one slot between them."""
        allowances: dict[QueuePartition, Allowance] = {}
        prefetchable: list[QueuePartition] = []
        remaining, share = self.free_slots, math.ceil(self.free_slots / len(heads))
        for head in heads:
            spec = registry.functions[head.function]
            if not self.can_prefetch(spec):
                usable = self._count_usable_slots(head, spec, allowances)
                if (count := min(share, remaining, usable)) > 0:
                    allowances[head], remaining = Allowance(count), remaining - count
            elif prefetchable or remaining:
                remaining -= not prefetchable
                prefetchable.append(head)
        return allowances | self._allocate_prefetch(prefetchable)

    def _allocate_prefetch(self, heads: list[QueuePartition]) -> dict[QueuePartition, Allowance]:
        capacity, allowances = self.load.capacities[self.is_async], {}
        if capacity.backlog_seconds > PREFETCH_SECONDS:
            return {}
        capacity_left = self.prefetch.max_window - capacity.prefetched_count
        for head in heads:
            spec = registry.functions[head.function]
            if (count := min(self._count_prefetchable(head, spec, len(heads)), capacity_left)) > 0:
                allowances[head] = Allowance(count, self.prefetch.get_depth(spec.name))
                capacity_left -= count
        return allowances

    def _count_prefetchable(self, head: QueuePartition, spec: FunctionSpec, head_count: int) -> int:
        slot_count = min(self._count_usable_slots(head, spec), self.count_prefetch_slots(spec))
        maximum = self.prefetch.get_max_prefetched(spec, slot_count)
        share = math.ceil(maximum / head_count)
        capacity_left = share - self.load.prefetched[head.function, head.queue_name]
        # A claim of a few jobs would cost more statements than it saves time.
        return min(capacity_left, BATCH_SIZE) if capacity_left >= share / 2 else 0

    def _count_usable_slots(
        self,
        partition: QueuePartition,
        spec: FunctionSpec,
        allocated: Mapping[QueuePartition, Allowance] = {},
    ) -> int:
        """Return how many slots the caps on `partition` leave, after the `allocated` jobs."""

        def count_allocated(is_capped: Callable[[QueuePartition], bool]) -> int:
            return sum(
                allowance.job_count for each, allowance in allocated.items() if is_capped(each)
            )

        count, load, queue_name = self.free_slots, self.load, partition.queue_name
        if limit := self.options.queue_limits.get(queue_name):
            used = count_allocated(lambda each: each.queue_name == queue_name)
            count = min(count, limit - load.running_by_queue[queue_name] - used)
        if spec.at_most_once:
            used = count_allocated(lambda each: registry.functions[each.function].at_most_once)
            count = min(count, load.idle_isolated_count - used)
        if self.is_async and self._may_run_isolated(spec):
            used = count_allocated(
                lambda each: self._may_run_isolated(registry.functions[each.function])
            )
            count = min(count, load.free_isolated_async - used)
        return max(0, count)

    def _may_run_isolated(self, spec: FunctionSpec) -> bool:
        is_declared = spec.isolated or spec.at_most_once
        return is_declared or spec.name in self.quarantined or self.prefetch.is_suspended(spec.name)
