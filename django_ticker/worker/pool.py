"""A worker's executors: which one takes a batch, and when they are started and replaced."""

import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import psutil

from django_ticker.backoff import Backoff
from django_ticker.conf import conf
from django_ticker.models import Worker
from django_ticker.registry import registry
from django_ticker.worker import protocol
from django_ticker.worker.batches import Batch, ExecutorKind, requires_isolation
from django_ticker.worker.counters import SharedCounters
from django_ticker.worker.executor_process import ExecutorProcess, KillReason
from django_ticker.worker.launcher import Launcher
from django_ticker.worker.logs import log_repeated_error
from django_ticker.worker.options import WorkerOptions

logger = logging.getLogger("django_ticker")

# How long an executor has to exit when asked.
_EXIT_SECONDS = 10
_ISOLATED_IDLE_SECONDS, _SHARED_IDLE_SECONDS = 60, 600
CPU_COUNT = max(2, os.process_cpu_count() or 1)
# How many idle executors are kept for `at_most_once` jobs, while some are ready.
STANDBY_COUNT = 2


def get_start_timeout(own_start_seconds: float) -> float:
    """Return how long an executor may take to start, if the coordinator took that long."""
    return max(10, 2 * conf.LEASE.total_seconds(), 4 * own_start_seconds)


class ExecutorPool:
    def __init__(self, options: WorkerOptions, worker: Worker, launcher: Launcher) -> None:
        self._options, self._launcher = options, launcher
        self._worker_fields = {"id": worker.id, "hostname": worker.hostname, "pid": worker.pid}
        self.executors: list[ExecutorProcess] = []
        # Why the latest attempt to start an executor failed, or empty if one has started since.
        self.error = ""
        self.standby_count = 0
        self._retry_at = 0.0
        self._failed_kind = ExecutorKind.SHARED
        self._backoff = Backoff(0.5, 30)
        self._start_timeout = get_start_timeout(time.time() - psutil.Process().create_time())
        # With one started already, the first isolated job need not wait for the project to load.
        has_isolated = any(map(requires_isolation, registry.functions.values()))
        self._keeps_isolated = has_isolated and not options.once

    def iter_executors(self, kind: ExecutorKind) -> Iterator[ExecutorProcess]:
        """Yield those that are usable or starting."""
        return (each for each in self.executors if each.kind is kind and not each.is_retired)

    def get_shared_executor(self) -> ExecutorProcess | None:
        return next((e for e in self.iter_executors(ExecutorKind.SHARED) if e.is_ready), None)

    def get_idle_isolated(self) -> list[ExecutorProcess]:
        isolated = self.iter_executors(ExecutorKind.ISOLATED)
        return [each for each in isolated if each.accepts_jobs(is_async=True) and not each.batches]

    def find_executor(self, batch: Batch) -> ExecutorProcess | None:
        is_async = batch.spec.is_async
        if batch.executor_kind is ExecutorKind.ISOLATED:
            idle = self.get_idle_isolated()
            return (
                idle[0]
                if len(idle) > (0 if batch.spec.at_most_once else self.standby_count)
                else None
            )
        counts = {
            each: sum(running.batch.spec.is_async == is_async for running in each.batches.values())
            for each in self.iter_executors(batch.executor_kind)
            if each.accepts_jobs(is_async)
        }
        best = min(counts, key=counts.__getitem__, default=None)
        limit = self._options.get_slots_per_process(is_async, with_reserved=batch.is_reserved)
        return best if best and counts[best] < limit else None

    def start_executors(self, demand: Counter[ExecutorKind], *, is_stopping: bool) -> None:
        """Start what is missing. `demand` counts the batches or requests that wait, by kind."""
        if time.monotonic() < self._retry_at:
            return
        for kind in self._find_missing_kinds(demand, is_stopping):
            if len(self.executors) >= self._options.max_executors:
                error = f"All {len(self.executors)} executors that are allowed are still running."
                if self.get_shared_executor():
                    log_repeated_error(error)
                else:
                    self.record_start_failure(kind, error)
                return
            try:
                self.executors.append(self._start_executor(kind))
            except OSError as error:
                self.record_start_failure(kind, f"An executor could not be started: {error}.")
                return

    def _find_missing_kinds(
        self, demand: Counter[ExecutorKind], is_stopping: bool
    ) -> list[ExecutorKind]:
        live = Counter(each.kind for each in self.executors if not each.is_retired)
        if is_stopping:
            return [ExecutorKind.SHARED] * (
                min(1, demand[ExecutorKind.SHARED]) - live[ExecutorKind.SHARED]
            )
        if self.error:  # Only a start that succeeds clears it.
            demand = demand | Counter([self._failed_kind])
        missing = []
        for kind in dict.fromkeys([ExecutorKind.SHARED, *demand]):
            if kind is not ExecutorKind.ISOLATED:
                missing += [kind] * (self._options.processes - live[kind])
        isolated_count = max(
            self._keeps_isolated - live[ExecutorKind.ISOLATED],
            self._count_missing_isolated(demand[ExecutorKind.ISOLATED]),
        )
        return missing + [ExecutorKind.ISOLATED] * isolated_count

    def _count_missing_isolated(self, batch_count: int) -> int:
        if not (batch_count or self.standby_count):
            return 0
        starting = sum(not each.is_ready for each in self.iter_executors(ExecutorKind.ISOLATED))
        missing_standby = max(0, self.standby_count - len(self.get_idle_isolated()))
        # More would start no sooner, but each would take longer.
        return min(CPU_COUNT, batch_count + missing_standby) - starting

    def _start_executor(self, kind: ExecutorKind) -> ExecutorProcess:
        options, is_isolated = self._options, kind is ExecutorKind.ISOLATED
        slot_counts = [options.get_slots_per_process(a, with_reserved=True) for a in (False, True)]
        counters = SharedCounters(slot_count=1 if is_isolated else sum(slot_counts))
        try:
            executor = ExecutorProcess(kind, *self._launcher.start_process(), counters)
        except BaseException:
            counters.close()
            raise
        executor.channel.send(
            protocol.Configure(self._worker_fields, counters.name, options.threads, is_isolated)
        )
        return executor

    def record_ready(self, executor: ExecutorProcess) -> None:
        executor.is_ready, executor.last_active_at = True, time.monotonic()
        if self.error:
            logger.warning("An executor has started.")
        self.error = ""
        self._backoff.reset()

    def record_start_failure(self, kind: ExecutorKind, error: str) -> None:
        logger.error("%s", error)
        self.error, self._failed_kind = error, kind
        self._retry_at = time.monotonic() + self._backoff.record_failure()

    def retire_executor(self, executor: ExecutorProcess, cause: str) -> None:
        """Send it no more jobs, and have it exit when its running ones have ended."""
        if not executor.is_retired:
            logger.warning("Replacing %s: %s", executor, cause)
            executor.is_retired = True

    def request_exit(self, executor: ExecutorProcess) -> None:
        if executor.exit_requested_at == math.inf:
            executor.is_retired, executor.exit_requested_at = True, time.monotonic()
            if not executor.is_ready:
                executor.kill(KillReason.SHUTDOWN)
            elif not executor.kills_subprocesses:
                executor.process.pipe.allow_exit()
            executor.channel.send(protocol.Exit())

    def check_executors(self, now: float) -> None:
        """Enforce the limits on an executor's start-up, memory, idle time and exit."""
        max_memory = self._options.max_memory
        for executor in self.executors:
            if now - executor.exit_requested_at > _EXIT_SECONDS:
                executor.kill(KillReason.SHUTDOWN)
            elif executor.is_retired:
                continue
            elif not executor.is_ready:
                if now - executor.created_at > self._start_timeout:
                    executor.kill(KillReason.TIMEOUT)
                    error = f"An executor did not start within {self._start_timeout:.0f} s."
                    self.record_start_failure(executor.kind, error)
            elif self._has_idle_timeout_expired(executor, now):
                self.request_exit(executor)
            elif max_memory and executor.has_run_jobs:
                self._check_memory(executor, max_memory)

    def _check_memory(self, executor: ExecutorProcess, max_memory: int) -> None:
        if (size := executor.process.get_resident_bytes()) > max_memory:
            cause = f"it uses {size >> 20} MiB, over --max-memory {max_memory >> 20}."
            self.retire_executor(executor, cause)

    def stop_retired_executors(self) -> None:
        for executor in self.executors:
            is_done = executor.is_idle and not executor.failed_job_ids
            # One whose socket has closed is reaped as having died.
            if executor.is_retired and is_done and not executor.channel.is_closed:
                self.request_exit(executor)

    def _has_idle_timeout_expired(self, executor: ExecutorProcess, now: float) -> bool:
        if executor.kind is ExecutorKind.SHARED or not executor.is_idle or executor.failed_job_ids:
            return False
        if executor.kind is not ExecutorKind.ISOLATED:
            return now - executor.last_active_at > _SHARED_IDLE_SECONDS
        kept_count = max(self.standby_count, self._keeps_isolated)
        is_old = now - executor.last_active_at > _ISOLATED_IDLE_SECONDS
        return is_old and len(self.get_idle_isolated()) > kept_count

    def reap_orphans(self) -> None:
        """As process 1, the worker inherits every orphan, which stays a zombie until reaped."""
        own_ids = {self._launcher.template_pid, *(each.process.pid for each in self.executors)}
        for child in psutil.Process().children():
            if child.pid not in own_ids:
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)
