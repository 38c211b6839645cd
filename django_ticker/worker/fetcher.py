"""The thread that polls, claims jobs for the supervisor, and has their reports stored."""

import logging
import math
import time
from datetime import timedelta
from functools import partial
from uuid import UUID

from django_ticker import clock
from django_ticker.backoff import get_resume_time
from django_ticker.db import get_dialect
from django_ticker.db.types import ClaimScope, PollResult
from django_ticker.jobs.actions import process_cancel_requests
from django_ticker.jobs.claim import (
    poll_jobs,
    promote_jobs,
    promote_jobs_with_defaults,
)
from django_ticker.jobs.leases import get_claim_keys
from django_ticker.jobs.outcomes import build_unstarted_outcome
from django_ticker.models import Worker
from django_ticker.registry import registry
from django_ticker.worker import messages
from django_ticker.worker.batch_claimer import BatchClaimer
from django_ticker.worker.completer import Completer
from django_ticker.worker.connection import ConnectionGroup, WorkerConnection
from django_ticker.worker.database_thread import DatabaseThread, DueWork
from django_ticker.worker.heartbeat import Heartbeat
from django_ticker.worker.messages import DueMarkers, Update
from django_ticker.worker.options import WorkerOptions
from django_ticker.worker.unclaimable import UnclaimableScanner

logger = logging.getLogger("django_ticker")

# A burst of enqueues sends few wakeups, so each is followed by polls after these delays.
_FOLLOW_UP_SECONDS = (0.006, 0.05)
_CANCEL_CHECK_SECONDS = 0.1
_MAX_POLL_AGE_SECONDS = 0.02
# A scan that finds more partitions is followed by a pause, which is a multiple of its duration.
_MAX_UNTHROTTLED_PARTITIONS = 16
_PAUSE_FACTOR = 9
_MAX_PAUSE_SECONDS_PER_PARTITION = 0.0002
# `--once` waits no longer than this for a rate to allow more jobs.
_ONCE_MAX_RATE_WAIT = timedelta(minutes=1)


class Fetcher(DatabaseThread):
    name = "fetcher"

    def __init__(
        self, options: WorkerOptions, worker: Worker, heartbeat: Heartbeat, group: ConnectionGroup
    ) -> None:
        super().__init__(heartbeat.mailboxes, WorkerConnection(group, listens=True))
        self._worker, self._heartbeat = worker, heartbeat
        self._completer = Completer(
            worker, group, partial(self.mailbox.post_message, messages.RowsChanged())
        )
        self._batches = BatchClaimer(options, worker, self._completer)
        self._claimer = self._batches.claimer
        self._promotion = DueWork(lambda: promote_jobs(self._claimer.scope.cutoff or clock.now()))
        self._update: Update | None = None
        self._claim_number = 0
        self._expects_successor = False
        self._is_started = self._needs_standby = self._has_logged_wait = False
        # A claim that failed may have committed, so the database must be compared with the jobs.
        self._needs_audit = self._awaits_audit = False
        self._markers, self._settled_markers = DueMarkers(), DueMarkers()
        self._next_job_at: float | None = None
        self._poll_at, self._woken_at = math.inf, -math.inf
        self._polled_at = self._scan_at = self._cancel_check_at = 0.0
        self._unclaimable = UnclaimableScanner()

    @property
    def _is_stopping(self) -> bool:
        return self._update is not None and self._update.is_stopping

    @property
    def _has_current_load(self) -> bool:
        return self._update is not None and self._update.claim_number == self._claim_number

    @property
    def _can_claim(self) -> bool:
        has_lease = time.monotonic() < self._heartbeat.lease.safe_until
        return has_lease and not self._completer.is_saturated

    @property
    def _is_idle(self) -> bool:
        has_jobs = not self._update or not self._has_current_load or self._update.load.job_count
        is_audit_pending = self._awaits_audit or (self._needs_audit and self.connection.is_open)
        return not (has_jobs or is_audit_pending) and self._completer.due_at is None

    def is_done(self) -> bool:
        return self._is_stopping and self._is_idle

    def handle_message(self, message: object) -> None:
        match message:
            case messages.StartClaiming(cutoff):
                self._claimer.scope = ClaimScope(
                    self._worker.pk, cutoff, follows_database_clock=True
                )
                self._is_started = True
            case Update():
                self._update = message
                self._batches.process_update(message)
                self._process_update(message)
                return
            case messages.AuditResult(keys):
                unknown = keys - self._completer.get_unstored_keys()
                self._completer.add_outcomes(map(build_unstarted_outcome, unknown))
                self._awaits_audit = False
            case messages.LeaseRenewed():
                self._needs_audit = self._is_started
            case messages.Settled(markers):
                self._settled_markers = markers
        self._poll_at = 0

    def _process_update(self, update: Update) -> None:
        claimer = self._claimer
        if update.has_dependents and not claimer.partitions:
            self._expects_successor = True
        elif update.reports or claimer.partitions or claimer.scope.cutoff or update.is_stopping:
            self._poll_at = 0

    def handle_database_error(self) -> None:
        self._needs_audit, self._poll_at = True, 0
        is_waiting = self._is_stopping and self._completer.get_unstored_keys()
        if is_waiting and not self.connection.is_open and not self._has_logged_wait:
            self._has_logged_wait = True
            logger.warning("Not exiting until the database has the outcomes of this worker's jobs.")

    def get_wakeup_source(self) -> tuple[int | None, float]:
        if not self.connection.is_open:
            return None, math.inf
        session = self.connection.session
        return session.get_wakeup_socket(), session.wakeup_check_seconds or math.inf

    def consume_wakeup(self) -> bool:
        if is_woken := self.connection.is_open and self.connection.session.consume_wakeup():
            self._poll_at, self._woken_at = 0, time.monotonic()
        return is_woken

    def get_due_time(self) -> float:
        flush_at = self._completer.due_at
        # Until the supervisor has answered, the free capacity is unknown.
        poll_at = self._poll_at if self._is_started and self._has_current_load else math.inf
        if self._expects_successor and poll_at < math.inf:
            return 0
        return min(poll_at, math.inf if flush_at is None else flush_at)

    def run_step(self) -> None:
        self._completer.flush()
        if self._is_started and self._has_current_load:
            expects_successor, self._expects_successor = self._expects_successor, False
            if not (expects_successor and self._claim_successor()):
                self._poll_and_claim()
        else:
            self._poll_at = 0
        if failure_ids := self._completer.take_stored_failure_ids():
            self._post_to_supervisor(messages.FailuresStored(failure_ids))
        if self._needs_audit and not self._awaits_audit:
            held_keys = frozenset(get_claim_keys(self._worker))
            self._needs_audit, self._awaits_audit = False, True
            self._post_to_supervisor(messages.AuditRequest(held_keys))

    def finish(self) -> None:
        self._completer.close()

    def log_unstored_outcomes(self) -> None:
        """Call it after `stop`, from any thread."""
        for message in self.mailbox.take_messages():
            self.handle_message(message)
        if keys := sorted(self._completer.get_unstored_keys()):
            logger.error(
                "Forced to exit with outcomes unstored (%d). These jobs will count as "
                "interrupted: %s",
                len(keys),
                ", ".join(str(UUID(job_id)) for job_id, _ in keys),
            )

    def _post_to_supervisor(self, message: object) -> None:
        self.mailboxes.supervisor.post_message(message)

    def _claim_successor(self) -> bool:
        """With nothing else ready, a sequence's next step needs no poll to find it."""
        now = time.monotonic()
        if now >= min(self._poll_at, self._polled_at + _MAX_POLL_AGE_SECONDS) or self._is_stopping:
            return False
        self._claimer.activate_recent_partitions()
        self._poll_at = min(self._poll_at, self._polled_at + _MAX_POLL_AGE_SECONDS)
        claim_number = self._claim_number
        self._claim_jobs()
        return self._claim_number > claim_number

    def _poll_and_claim(self) -> None:
        started_at, cutoff = time.monotonic(), self._claimer.scope.cutoff
        self._polled_at, self._poll_at = (
            started_at,
            started_at + self.connection.session.poll_seconds,
        )
        if self._next_job_at and self._next_job_at <= clock.get_timestamp():
            promote_jobs_with_defaults(clock.now())  # The last poll gave its due time.
        scan = (
            started_at >= self._scan_at or bool(cutoff and self._is_idle)
        ) and not self._is_stopping
        poll = self._run_poll(scan)
        if poll.has_cancel_requests:
            self._process_cancel_requests()
        if self._is_stopping:
            return
        self._update_partitions(poll if scan else None, started_at)
        has_more = self._claim_jobs() | self._promotion.run_if_due()
        is_draining = bool(cutoff and self._is_idle)
        has_more |= self._unclaimable.process_due(self._claimer.unclaimable, is_urgent=is_draining)
        now = time.monotonic()
        due_times = [at for delay in _FOLLOW_UP_SECONDS if (at := self._woken_at + delay) > now]
        due_times.append(self._promotion.due_at)
        if self._can_claim:
            due_times.append(self._batches.next_retry_at)
        if self._next_job_at:
            due_times.append(self._next_job_at + now - clock.get_timestamp())
        if not scan:
            due_times.append(self._scan_at)
        self._poll_at = 0 if has_more else min(self._poll_at, *due_times)
        if cutoff and scan and not has_more and self._update and self._is_drained():
            self._post_to_supervisor(messages.Drained(self._update.number))

    def _run_poll(self, scan: bool) -> PollResult:
        cutoff, sent_at = self._claimer.scope.cutoff, time.time()
        poll = poll_jobs(cutoff or clock.now(), scan=scan)
        clock.synchronize_offset(poll.clock, sent_at, time.time())
        if self._heartbeat.lease.get_clock_step(clock.get_timestamp(), time.monotonic()):
            self.mailboxes.heartbeat.post_message(messages.RenewNow())
        self._next_job_at = None if cutoff or self._is_stopping else poll.next_due_job_at
        # A function that has just been resolved may make more of the due jobs promotable.
        self._promotion.set_marker(
            poll.last_due_job_at is not None and (poll.last_due_job_at, len(registry.functions))
        )
        has_dead_worker = (poll.next_lease_end or math.inf) <= clock.get_timestamp()
        markers = DueMarkers(
            poll.last_due_cron_at, poll.has_unblocked_cron, has_dead_worker, poll.next_due_cron_at
        )
        if markers != self._markers:
            self._markers = markers
            self.mailboxes.maintenance.post_message(markers)
        return poll

    def _update_partitions(self, poll: PollResult | None, started_at: float) -> None:
        if poll is None:
            self._claimer.activate_recent_partitions()
        else:
            self._claimer.update_partitions(poll.partitions)
            if poll.scanned_count > _MAX_UNTHROTTLED_PARTITIONS:
                max_pause = max(0.5, poll.scanned_count * _MAX_PAUSE_SECONDS_PER_PARTITION)
                self._scan_at = get_resume_time(started_at, _PAUSE_FACTOR, max_pause)
            functions = {function for function, _, _ in self._claimer.partitions}
            needs_standby = any(registry.functions[name].at_most_once for name in functions)
            if needs_standby != self._needs_standby:
                self._needs_standby = needs_standby
                self._post_to_supervisor(messages.StandbyChanged(needs_standby))
        self._claimer.activate_due_partitions()

    def _claim_jobs(self) -> bool:
        """Return whether another attempt might claim more."""
        if not (self._update and self._can_claim):
            return False
        safe_until = self._heartbeat.lease.safe_until
        batches, has_more = self._batches.claim_batches(self._update.load, safe_until)
        if batches:
            self._claim_number += 1
            self._post_to_supervisor(messages.Claimed(self._claim_number, batches))
        return has_more

    def _process_cancel_requests(self) -> None:
        if time.monotonic() >= self._cancel_check_at:
            self._cancel_check_at = time.monotonic() + _CANCEL_CHECK_SECONDS
            if job_ids := process_cancel_requests(self._worker, clock.now()):
                self._post_to_supervisor(messages.CancelRequested(frozenset(job_ids)))
        self._poll_at = min(self._poll_at, self._cancel_check_at)

    def _is_drained(self) -> bool:
        markers = self._markers
        is_due = markers.last_due_cron_at or markers.has_unblocked_cron
        if markers.has_dead_worker or (is_due and markers != self._settled_markers):
            return False
        if not (self._is_idle and self._promotion.is_settled):
            return False
        claimer, rate_wait_deadline = self._claimer, clock.now() + _ONCE_MAX_RATE_WAIT
        rate_limited = {
            key
            for key, deferral in claimer.deferrals.items()
            if deferral.rate_reopens_at and deferral.rate_reopens_at > rate_wait_deadline
        }
        return not any(
            get_dialect().has_claimable_job(partition, claimer.scope)
            for key, partition in claimer.partitions.items()
            if key not in rate_limited
        )
