"""The thread that renews a worker's lease. It touches no table but that of the workers."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from django import db

from django_ticker import clock
from django_ticker.conf import conf
from django_ticker.jobs.leases import deregister_worker, renew_lease, synchronize_clock
from django_ticker.models import Worker
from django_ticker.worker.connection import ConnectionGroup, WorkerConnection
from django_ticker.worker.database_thread import DatabaseThread
from django_ticker.worker.mailbox import Mailboxes
from django_ticker.worker.messages import ErrorChanged, LeaseRenewed, RenewNow

# Longer than the interval between two attempts to renew.
_MIN_BLOCKED_SECONDS = 1.5


class Lease(NamedTuple):
    """A worker's own view of its lease. Times are on the monotonic clock, which never steps."""

    seconds: float
    renewed_at: float = -math.inf
    # Before this, another worker's expired lease does not show that it is dead.
    rescue_after: float = math.inf
    # The database's time minus the monotonic time, at the renewal.
    clock_base: float = 0
    # On SQLite: no other worker can rescue before this, since one lock has kept all from writing.
    blocked_until: float = -math.inf

    @property
    def interval(self) -> float:
        return min(self.seconds / 6, 5)

    @property
    def safe_until(self) -> float:
        """Until then, no other worker can have rescued this one's jobs."""
        return self.renewed_at + self.seconds * 5 / 6

    @property
    def exclusive_until(self) -> float:
        """Until then, a job that has an overlap policy or `concurrency` may go on running."""
        return max(self.safe_until, self.blocked_until)

    def get_clock_step(self, timestamp: float, now: float) -> float:
        """Return how far the database's clock, now at `timestamp`, stepped since the renewal."""
        step = timestamp - now - self.clock_base
        return step if abs(step) > self.interval and self.renewed_at > -math.inf else 0

    def allows_rescue(self, timestamp: float, now: float) -> bool:
        is_current = self.rescue_after <= now < self.renewed_at + self.seconds / 2
        return is_current and not self.get_clock_step(timestamp, now)

    def renew(
        self, started_at: float, now: float, timestamp: float, *, has_connection_failed: bool
    ) -> Lease:
        """Return the lease after a renewal that ran from `started_at` until `now`."""
        rescue_after = self.rescue_after
        # An outage or a clock step expires every lease, so the others get a whole one to renew.
        # A new worker can't know of either, and waits 2 s.
        if self.renewed_at == -math.inf and not has_connection_failed:
            rescue_after = started_at + min(self.seconds, 2)
        elif now - self.renewed_at > self.seconds / 2 or self.get_clock_step(timestamp, now):
            rescue_after = now + self.seconds
        return Lease(self.seconds, started_at, rescue_after, timestamp - now)


class Heartbeat(DatabaseThread):
    name = "heartbeat"

    def __init__(self, worker: Worker, mailboxes: Mailboxes, group: ConnectionGroup) -> None:
        super().__init__(mailboxes, WorkerConnection(group, checks_migrations=True))
        self._worker, self._group = worker, group
        self._executor_error = ""
        # Other threads read it. It is replaced, never changed.
        self.lease = Lease(conf.LEASE.total_seconds())
        self.get_supervisor_time: Callable[[], float] = time.monotonic
        self.should_deregister = False
        self._due_at = 0.0
        self._has_failed_since_renewal = False

    def handle_message(self, message: object) -> None:
        match message:
            case ErrorChanged(error):
                self._executor_error, self._due_at = error, 0
            case RenewNow():
                self._due_at = 0

    def get_due_time(self) -> float:
        return self._due_at

    def run_step(self) -> None:
        started_at, previous = time.monotonic(), self.lease
        # A supervisor that has stalled enforces nothing, so its jobs must pass to other workers.
        if started_at - self.get_supervisor_time() > max(previous.seconds / 2, 1):
            self._due_at = started_at + 0.1
            return
        synchronize_clock()
        if previous.renewed_at == -math.inf:
            self._worker.started_at = clock.now()
        # At a connection limit, this thread may be the only one that can say why nothing runs.
        self._worker.error = self._executor_error or self._group.get_outage(self.connection)
        renewal_time, renewal_started_at = clock.now(), time.monotonic()
        renew_lease(self._worker, renewal_time)
        now = time.monotonic()
        # Not the clock itself, which another thread may have stepped during the renewal.
        timestamp = renewal_time.timestamp() + now - renewal_started_at
        has_connection_failed = self.connection.has_failed
        self.lease = previous.renew(
            started_at, now, timestamp, has_connection_failed=has_connection_failed
        )
        self._due_at, self._has_failed_since_renewal = started_at + previous.interval, False
        for mailbox in (self.mailboxes.fetcher, self.mailboxes.maintenance):
            mailbox.post_message(LeaseRenewed(previous.get_clock_step(timestamp, now)))

    def handle_database_error(self) -> None:
        session, now = self.connection.session, time.monotonic()
        if session.has_concurrent_writers or not self.connection.is_open:
            return
        is_first_failure, self._has_failed_since_renewal = not self._has_failed_since_renewal, True
        with suppress(db.Error):
            has_new_commits = session.consume_wakeup()
            if now < self.lease.safe_until if is_first_failure else not has_new_commits:
                seconds = max(self.lease.seconds / 3, _MIN_BLOCKED_SECONDS)
                self.lease = self.lease._replace(blocked_until=now + seconds)

    def finish(self) -> None:
        if self.should_deregister and self.connection.is_open:
            self.connection.run_queries(lambda: deregister_worker(self._worker))
