"""The supervisor's periodic checks of each executor: its exit, its deadlines and its responses."""

import logging
import math
import os
import time
from collections.abc import Callable

from django_ticker.conf import conf
from django_ticker.worker import deadlines
from django_ticker.worker.executor_process import COUNTER_LAG_SECONDS, ExecutorProcess, KillReason
from django_ticker.worker.heartbeat import Lease
from django_ticker.worker.pool import ExecutorPool
from django_ticker.worker.updates import UpdateBuilder

logger = logging.getLogger("django_ticker")

_EXIT_CHECK_SECONDS = 0.5
# An executor that starts no job for this long is replaced.
_UNRESPONSIVE_SECONDS = 2
# An async function that delays other jobs this often, within this time, is isolated.
_MAX_BLOCKS, _BLOCK_WINDOW_SECONDS = 3, 60


class ExecutorMonitor:
    def __init__(
        self,
        pool: ExecutorPool,
        builder: UpdateBuilder,
        get_lease: Callable[[], Lease],
        read_messages: Callable[[ExecutorProcess], None],
    ) -> None:
        self._pool, self._builder = pool, builder
        self._get_lease, self._read_messages = get_lease, read_messages
        self.kill_at = math.inf  # When a forced stop kills the jobs that are still running.
        self._exits_checked_at = 0.0
        self._blocked_at: dict[str, list[float]] = {}  # By function.

    def check_executors(self, now: float, *, is_stopping: bool) -> list[ExecutorProcess]:
        """Return those that have exited."""
        exited = []
        retired_count = sum(executor.is_retired for executor in self._pool.executors)
        if checks_exits := now >= self._exits_checked_at + _EXIT_CHECK_SECONDS:
            self._exits_checked_at = now
        for executor in list(self._pool.executors):
            # A process that a job has forked may keep the socket open after the executor's exit.
            may_have_exited = checks_exits or executor.channel.is_closed or executor.kill_reason
            if may_have_exited and (description := executor.process.poll_exit()):
                self._reap_executor(executor, description, is_stopping)
                exited.append(executor)
            else:
                self._check_start_deadlines(executor, now)
                self._check_running_jobs(executor, now)
                self._check_responsiveness(executor, now)
        self._pool.check_executors(now)
        if sum(executor.is_retired for executor in self._pool.executors) != retired_count:
            self._builder.is_urgent = True
        if checks_exits and os.getpid() == 1:
            self._pool.reap_orphans()
        return exited

    def _check_start_deadlines(self, executor: ExecutorProcess, now: float) -> None:
        for running in executor.iter_batches():
            if running.is_past_deadline or now < running.start_by + COUNTER_LAG_SECONDS:
                continue
            spec, started_count = running.batch.spec, executor.count_started(running)
            running.is_past_deadline = self._builder.is_urgent = True
            unstarted = executor.remove_claims(running, started_count, len(running.claims))
            self._builder.release_claims(spec.name, unstarted)
            if not executor.counters.started[running.slot]:
                executor.mark_unresponsive(spec.is_async, now)
            elif running.batch.is_prefetched:
                self._builder.long_running_functions.append(spec.name)

    def _check_running_jobs(self, executor: ExecutorProcess, now: float) -> None:
        if now >= self.kill_at and (executor.has_jobs or executor.is_seeding):
            executor.kill(KillReason.SHUTDOWN)
        if not executor.batches:
            return
        deadlines.enforce_timeouts(executor, self._pool, now)
        for running in executor.iter_batches():
            if running.holds_children and executor.count_started(running):
                running.holds_children, self._builder.is_urgent = False, True
                self._builder.started_parent_ids.append(running.claims[0].job_id)
        if executor.force_times:
            self._builder.is_urgent |= deadlines.enforce_cancellations(executor, self._pool, now)
        is_lease_unsafe = now > self._get_lease().exclusive_until
        if is_lease_unsafe and any(each.batch.is_lease_bound for each in executor.iter_batches()):
            self.kill_for_lease(executor)

    def _check_responsiveness(self, executor: ExecutorProcess, now: float) -> None:
        if executor.channel.is_closed and executor.exit_requested_at == math.inf:
            executor.is_retired = True
            executor.process.kill()  # It is exiting, or a job has closed its socket.
        request_timeout = 2 * conf.LEASE.total_seconds()
        if executor.request_count and now - executor.request_progress_at > request_timeout:
            logger.error(
                "A signal receiver hangs, and %d signals are lost.", executor.request_count
            )
            executor.request_count, self._builder.is_due = 0, True
            self._pool.retire_executor(executor, "a signal receiver or an import hangs in it.")
        if executor.is_retired:
            return
        executor.check_event_loop(now)
        sync_since, async_since = (since or now for since in executor.unresponsive_since)
        if now - sync_since > _UNRESPONSIVE_SECONDS:
            self._pool.retire_executor(executor, "it starts no jobs, as when one holds the GIL.")
            for function in {each.batch.spec.name for each in executor.iter_batches()}:
                self._quarantine_function(function, "may have held the GIL")
        elif now - async_since > _UNRESPONSIVE_SECONDS:
            self._pool.retire_executor(executor, "a job blocks its event loop.")
            if executor.blocking_function:
                self._quarantine_function(executor.blocking_function, "blocked an event loop")

    def _reap_executor(
        self, executor: ExecutorProcess, description: str, is_stopping: bool
    ) -> None:
        self._read_messages(executor)
        self._pool.executors.remove(executor)
        is_expected = executor.kill_reason or executor.exit_requested_at < math.inf
        if not is_expected or executor.kills_subprocesses:
            executor.process.kill()
        for running in executor.iter_batches():
            outcomes = executor.build_final_outcomes(running, description)
            self._builder.add_reports(running.batch.spec.name, outcomes)
        executor.close()
        self._builder.is_urgent = True
        if is_expected:
            return
        if executor.is_ready:
            logger.warning("Replacing %s: it died (%s).", executor, description)
        elif not is_stopping:
            error = f"An executor died while it was starting ({description}). See its output."
            self._pool.record_start_failure(executor.kind, error)

    def kill_for_lease(self, executor: ExecutorProcess) -> None:
        self._pool.retire_executor(executor, "its jobs may not run without the worker's lease.")
        executor.kill(KillReason.LEASE)

    def record_blocking_function(self, function: str) -> None:
        """One brief block, such as an import, is no reason to isolate a function."""
        now = time.monotonic()
        times = [
            at for at in self._blocked_at.pop(function, ()) if now - at < _BLOCK_WINDOW_SECONDS
        ]
        if len(times) + 1 >= _MAX_BLOCKS:
            self._quarantine_function(function, "blocked an event loop")
        else:
            self._blocked_at[function] = [*times, now]

    def _quarantine_function(self, function: str, cause: str) -> None:
        logger.warning("Function %s %s, so it runs in isolation for a while.", function, cause)
        self._builder.quarantined_functions.append(function)
