"""The coordinator's main thread. It owns the executors and their jobs, and makes no query."""

import math
import time
from collections import Counter
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE

from django_ticker.db.session import Selector
from django_ticker.db.types import Claim
from django_ticker.jobs.events import is_signal_connected
from django_ticker.jobs.outcomes import Outcome
from django_ticker.registry import registry
from django_ticker.worker import deadlines, messages, protocol
from django_ticker.worker.batches import ExecutorKind
from django_ticker.worker.dispatcher import Dispatcher
from django_ticker.worker.executor_process import ExecutorProcess
from django_ticker.worker.heartbeat import Lease
from django_ticker.worker.mailbox import Mailboxes
from django_ticker.worker.monitor import ExecutorMonitor
from django_ticker.worker.options import WorkerOptions
from django_ticker.worker.pool import STANDBY_COUNT, ExecutorPool
from django_ticker.worker.requests import (
    PAUSE_AT_EVENTS,
    RequestQueue,
    connect_remote_receivers,
    register_remote_function,
)
from django_ticker.worker.updates import UpdateBuilder

# The intervals between checks of the deadlines, with jobs and without.
_BUSY_CHECK_SECONDS, _IDLE_CHECK_SECONDS = 0.025, 0.25
# While prefetched jobs keep the slots busy, reports are collected for this long, since the
# database stores many almost as fast as few.
_UPDATE_SECONDS = 0.02
_MAX_READ_DELAY_SECONDS = 0.01


class Supervisor:
    def __init__(
        self,
        options: WorkerOptions,
        pool: ExecutorPool,
        mailboxes: Mailboxes,
        get_lease: Callable[[], Lease],
    ) -> None:
        self._options, self._pool, self._mailboxes = options, pool, mailboxes
        self._dispatcher, self.requests = Dispatcher(options, pool), RequestQueue(pool)
        self.advanced_at = time.monotonic()
        self.is_stopping = self.is_drained = False
        self.ended_threads: dict[str, BaseException | None] = {}
        self._builder = UpdateBuilder()
        self._monitor = ExecutorMonitor(pool, self._builder, get_lease, self._read_messages)
        self._claim_number = 0
        self._updated_at = self._checked_at = 0.0
        self._reported_error = ""
        self._needs_dispatch = False

    @property
    def job_count(self) -> int:
        return self._dispatcher.get_load(time.monotonic(), is_paused=False).job_count

    @property
    def is_idle(self) -> bool:
        has_unsent = self._dispatcher.pending or self.requests.has_unsent
        return not has_unsent and all(executor.is_idle for executor in self._pool.executors)

    def run_iteration(self) -> None:
        """Wait for a message or a deadline, and act on it."""
        self._receive_from_executors()
        now = self.advanced_at = time.monotonic()
        for message in self._mailboxes.supervisor.take_messages():
            self._handle_thread_message(message, now)
        if now >= self._checked_at + _BUSY_CHECK_SECONDS:
            self._checked_at, self._needs_dispatch = now, True
            for executor in self._monitor.check_executors(now, is_stopping=self.is_stopping):
                self._end_seeding(executor)
        self.requests.send_requests()
        if self._needs_dispatch:
            self._needs_dispatch = False
            self._dispatch_batches(now)
        builder = self._builder
        if builder.is_urgent or (builder.is_due and now >= self._updated_at + _UPDATE_SECONDS):
            self._send_update(now)

    def stop_jobs(self, *, is_forced: bool) -> None:
        """Start no more jobs. If `is_forced`, unwind those that are running, and then kill them."""
        if self.is_stopping and (not is_forced or self._monitor.kill_at < math.inf):
            return
        self.is_stopping = self._builder.is_urgent = True
        self.requests.needs_seeding, self.requests.function_names = False, []
        self._release_pending(lambda claim: True)
        if is_forced:
            self._monitor.kill_at = time.monotonic() + deadlines.FORCED_UNWIND_SECONDS
        for executor in self._pool.executors:
            executor.channel.send(protocol.Stop(is_forced))
        self._mailboxes.supervisor.wake_reader()

    # Messages.

    def _receive_from_executors(self) -> None:
        executors, now = self._pool.executors, time.monotonic()
        is_busy = any(each.batches or each.is_retired for each in executors)
        is_busy = is_busy or bool(self._dispatcher.pending)
        deadline = self._checked_at + (_BUSY_CHECK_SECONDS if is_busy else _IDLE_CHECK_SECONDS)
        if self._builder.is_due:
            deadline = min(deadline, self._updated_at + _UPDATE_SECONDS)
        selector = Selector()
        selector.register(self._mailboxes.supervisor, EVENT_READ)
        for executor in executors:
            if executor.read_after > now:
                deadline = min(deadline, executor.read_after)
            elif not (channel := executor.channel).is_closed:
                events = EVENT_READ | EVENT_WRITE if channel.unsent else EVENT_READ
                selector.register(channel.socket.fileno(), events, executor)
        for key, _ in selector.select(deadline - now):
            if key.data:
                key.data.channel.flush()
                self._read_messages(key.data)

    def _read_messages(self, executor: ExecutorProcess) -> None:
        for message in executor.channel.receive():
            if isinstance(message, protocol.Reports):
                self._handle_reports(executor, message)
            else:
                self._handle_executor_message(executor, message)
        if executor.channel.is_closed:
            self._checked_at = 0

    def _handle_reports(self, executor: ExecutorProcess, message: protocol.Reports) -> None:
        running, reports = executor.batches[message.slot], message.reports
        function = running.batch.spec.name
        running.reported_count += len(reports)
        self._builder.has_dependents |= bool(running.batch.claims[0].has_dependents)
        executor.remove_claims(running, 0, len(reports))
        self._builder.add_reports(function, reports)
        self._dispatcher.record_reports(running.batch, len(reports), now := time.monotonic())
        if failed_ids := [
            each.job_id for each in reports if type(each) is Outcome and each.failure
        ]:
            executor.failed_job_ids.update(
                failed_ids if is_signal_connected("ticker_failed") else ()
            )
        if executor.kind is ExecutorKind.ISOLATED:
            # It sends each report at once. Waking for each would cost more than a short job does.
            delay = 0 if message.is_last else running.estimate_remaining_seconds(now) / 2
            executor.read_after = now + min(delay, _MAX_READ_DELAY_SECONDS)
        if message.is_last:
            unstarted = executor.remove_claims(running, 0, len(running.claims))
            self._builder.release_claims(function, unstarted)
            executor.free_slot(message.slot)
            self._needs_dispatch = self._builder.is_due = True
            self._builder.is_urgent |= running.is_long_running or not self._dispatcher.pending

    def _handle_executor_message(self, executor: ExecutorProcess, message: object) -> None:
        builder = self._builder
        match message:
            case protocol.JobStates(states):
                keys = {claim.key for each in executor.iter_batches() for claim in each.claims}
                for key, progress, log in states:
                    if key in keys:
                        executor.logs[key] = log
                        if progress:
                            builder.progress[key[0]], builder.is_due = progress, True
                return
            case protocol.RequestsDone(count):
                builder.is_due |= self._options.once or self.requests.backlog > PAUSE_AT_EVENTS
                executor.request_count = max(0, executor.request_count - count)
                executor.request_progress_at = time.monotonic()
                return
            case protocol.Ready(signal_names):
                connect_remote_receivers(signal_names)
                self._pool.record_ready(executor)
            case protocol.FunctionResolved(spec_fields, signal_names):
                connect_remote_receivers(signal_names)
                register_remote_function(spec_fields)
            case protocol.SeedersDone():
                self._end_seeding(executor)
            case protocol.BlockingJobFound(function):
                executor.blocking_function = function
                self._monitor.record_blocking_function(function)
            case protocol.ReplacementRequest(cause, kills_subprocesses):
                self._pool.retire_executor(executor, cause)
                if kills_subprocesses:
                    executor.kills_subprocesses = True
                    executor.process.kill(only_subprocesses=True)
        builder.is_urgent = self._needs_dispatch = True

    def _handle_thread_message(self, message: object, now: float) -> None:
        match message:
            case messages.Claimed(number, batches):
                self._claim_number = number
                self._builder.is_urgent = self._needs_dispatch = True
                self._dispatcher.add_batches(batches)
                if self.is_stopping:
                    self._release_pending(lambda claim: True)
            case messages.EventsCommitted(events):
                self.requests.add_events(events)
            case messages.FailuresStored(job_ids):
                for executor in self._pool.executors:
                    executor.failed_job_ids -= job_ids
            case messages.CancelRequested(job_ids):
                self._release_pending(lambda claim: claim.job_id in job_ids)
                for executor in self._pool.executors:
                    deadlines.request_cancellation(executor, job_ids, now)
            case messages.AuditRequest(held_keys):
                self._audit_claims(held_keys)
            case messages.StandbyChanged(is_needed):
                self._pool.standby_count = STANDBY_COUNT if is_needed else 0
                self._needs_dispatch = True
            case messages.FunctionNeeded(name) if not self.is_stopping:
                self.requests.function_names.append(name)
            case messages.CronsReconciled() if not self.is_stopping:
                self.requests.needs_seeding = bool(registry.seeders)
                if not registry.seeders:
                    self._mailboxes.maintenance.post_message(messages.Seeded())
            case messages.Drained(update_number):
                is_current = (
                    update_number == self._builder.update_number and not self._builder.is_due
                )
                self.is_drained = is_current and self.is_idle
            case messages.ThreadEnded(name, error):
                self.ended_threads[name] = error

    def _send_update(self, now: float) -> None:
        self._updated_at = now
        load = self._dispatcher.get_load(now, is_paused=self.requests.backlog > PAUSE_AT_EVENTS)
        update = self._builder.take_update(load, self._claim_number, is_stopping=self.is_stopping)
        self._mailboxes.fetcher.post_message(update)

    # Jobs.

    def _dispatch_batches(self, now: float) -> None:
        expired, demand = self._dispatcher.dispatch_batches(now)
        for batch in expired:
            self._builder.release_claims(batch.spec.name, batch.claims)
        if self.requests.has_unsent:
            demand += Counter([ExecutorKind.SHARED])
        self._pool.stop_retired_executors()
        self._pool.start_executors(demand, is_stopping=self.is_stopping)
        if self._pool.error != self._reported_error:
            self._reported_error = self._pool.error
            self._mailboxes.heartbeat.post_message(messages.ErrorChanged(self._pool.error))

    def _release_pending(self, matches: Callable[[Claim], bool]) -> None:
        for function, claims in self._dispatcher.remove_claims(matches):
            self._builder.release_claims(function, claims)

    def _audit_claims(self, held_keys: frozenset[tuple[str, int]]) -> None:
        """Compare the claims that the database gives this worker with those that it has."""
        self._release_pending(lambda claim: claim.key not in held_keys)
        keys = {claim.key for batch in self._dispatcher.pending for claim in batch.claims}
        for executor in self._pool.executors:
            for running in executor.iter_batches():
                keys |= (own_keys := {claim.key for claim in running.claims})
                # An atomic job stores its own outcome, so it may be missing for a good reason.
                is_exclusive = running.batch.is_lease_bound and not running.batch.spec.atomic
                if is_exclusive and not own_keys <= held_keys:
                    self._monitor.kill_for_lease(executor)
        self._send_update(time.monotonic())  # Its reports must arrive first.
        self._mailboxes.fetcher.post_message(messages.AuditResult(held_keys - keys))

    def _end_seeding(self, executor: ExecutorProcess) -> None:
        if executor.is_seeding:
            executor.is_seeding = False
            self._mailboxes.maintenance.post_message(messages.Seeded())
