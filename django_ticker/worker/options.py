"""A worker's command-line options, and the bounds that derive from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    queues: tuple[str, ...] = ()  # Empty means every queue.
    excluded_queues: tuple[str, ...] = ()
    queue_limits: Mapping[str, int] = field(default_factory=dict)
    processes: int = 1
    # These three are for each process.
    threads: int = 8
    reserved_threads: int = 2
    async_jobs: int = 100
    once: bool = False
    shutdown_grace: float | None = None
    max_memory: int | None = None  # Bytes, for each executor.

    def get_slots_per_process(self, is_async: bool, *, with_reserved: bool = False) -> int:
        ordinary = self.async_jobs if is_async else self.threads
        return ordinary + self.reserved_threads * with_reserved

    def get_slot_count(self, is_async: bool, *, with_reserved: bool = False) -> int:
        """Return how many sync or async jobs the worker may run concurrently."""
        return self.processes * self.get_slots_per_process(is_async, with_reserved=with_reserved)

    @property
    def max_isolated_async_jobs(self) -> int:
        """Each takes a process, so there are no more of them than threads."""
        return self.get_slot_count(is_async=False)

    @property
    def max_executors(self) -> int:
        """One for each isolated job, four kinds of shared ones, and four that are spare."""
        sync_count = self.get_slot_count(is_async=False, with_reserved=True)
        return sync_count + self.max_isolated_async_jobs + 4 * self.processes + 4
