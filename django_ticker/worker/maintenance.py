"""The thread that plans crons, rescues dead workers' jobs and runs the periodic tasks."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime

from django import db

from django_ticker import clock
from django_ticker.backoff import get_resume_time
from django_ticker.db.errors import is_transient
from django_ticker.jobs.leases import (
    get_abandoned_jobs,
    limit_future_leases,
    rescue_jobs,
    synchronize_clock,
)
from django_ticker.jobs.limits import delete_expired_tokens
from django_ticker.jobs.overlap import advance_overlap_queues
from django_ticker.jobs.retention import prune_history
from django_ticker.models import Worker
from django_ticker.registry import registry
from django_ticker.scheduling.clock_steps import repair_future_times
from django_ticker.scheduling.overdue import update_overdue_crons
from django_ticker.scheduling.reconciliation import reconcile_crons
from django_ticker.scheduling.scheduler import plan_crons, recheck_crons, recover_from_downtime
from django_ticker.worker.connection import ConnectionGroup, WorkerConnection
from django_ticker.worker.database_thread import DatabaseThread, DueWork
from django_ticker.worker.heartbeat import Heartbeat
from django_ticker.worker.messages import (
    CronsReconciled,
    DueMarkers,
    LeaseRenewed,
    RowsChanged,
    Seeded,
    Settled,
    StartClaiming,
)

logger = logging.getLogger("django_ticker")

_PRUNE_SECONDS = 600
_TOKEN_EXPIRY_SECONDS = 30
# The pause after a step of a task, as a multiple of the step's duration.
_PAUSE_FACTOR = 4


@dataclass
class MaintenanceTask:
    """Periodic work, in steps small enough that a due cron is planned in between."""

    start: Callable[[], Iterator[object]]
    interval: float
    due_at: float = 0
    steps: Iterator[object] | None = None

    def run_step(self) -> bool:
        """Return whether the step changed a row."""
        started_at = time.monotonic()
        self.due_at = started_at + min(self.interval, 5)  # In case the step raises.
        steps, self.steps = self.steps or self.start(), None
        try:
            has_changed = next(steps)
        except StopIteration:
            resume_at = get_resume_time(started_at, pause_factor=20, max_pause=60)
            self.due_at = max(time.monotonic() + self.interval, resume_at)
            return False
        except (db.Error, ValueError, TypeError) as error:
            if is_transient(error):
                raise
            logger.exception("A periodic task failed, and will be tried again.")
            self.due_at = started_at + max(self.interval, 60)
            return False
        self.steps, self.due_at = steps, get_resume_time(started_at, _PAUSE_FACTOR, max_pause=5)
        return bool(has_changed)


class Maintenance(DatabaseThread):
    name = "maintenance"

    def __init__(
        self, worker: Worker, heartbeat: Heartbeat, group: ConnectionGroup, *, once: bool
    ) -> None:
        super().__init__(heartbeat.mailboxes, WorkerConnection(group))
        self._worker, self._heartbeat, self._once = worker, heartbeat, once
        self._is_registered = False
        # Each is called once, in order, before any other work.
        self._setup: list[Callable[[], None]] = []
        self._cutoff: datetime | None = None
        self._markers = DueMarkers()
        self._next_cron_at: float | None = None
        self._crons = DueWork(lambda: plan_crons(until := self._get_cutoff(), until))
        self._overlap_queues = DueWork(lambda: advance_overlap_queues(self._get_cutoff()))
        self._dead_workers = DueWork(self._rescue_jobs)
        self._due_work = (self._crons, self._overlap_queues, self._dead_workers)
        self._tasks: list[MaintenanceTask] = []

    def handle_message(self, message: object) -> None:
        match message:
            case LeaseRenewed(clock_step):
                if clock_step < 0 or not self._is_registered:
                    self._setup.append(self._repair_future_times)
                if not self._is_registered:
                    self._setup.append(self._start)
                self._is_registered = True
            case Seeded() if self._once:
                self._setup.append(self._set_cutoff)
            case DueMarkers():
                self._markers = message
                self._next_cron_at = None if self._once else message.next_due_cron_at
                self._crons.set_marker(message.last_due_cron_at)
                self._overlap_queues.set_marker(message.has_unblocked_cron)
                self._dead_workers.set_marker(message.has_dead_worker)

    def get_due_time(self) -> float:
        if self._setup:
            return 0
        cron_at = (self._next_cron_at or math.inf) + time.monotonic() - clock.get_timestamp()
        return min(
            cron_at,
            *(work.due_at for work in self._due_work),
            *(task.due_at for task in self._tasks),
        )

    def run_step(self) -> None:
        while self._setup:
            self._setup[0]()
            del self._setup[0]
        if self._next_cron_at and self._next_cron_at <= clock.get_timestamp():
            self._crons.set_marker(self._next_cron_at)  # It need not wait for a poll.
            self._next_cron_at = None
        changes = [work.run_if_due() for work in self._due_work]
        task = min(self._tasks, key=lambda task: task.due_at, default=None)
        if task and task.due_at <= time.monotonic():
            changes.append(task.run_step())
        if any(changes):
            self.mailboxes.fetcher.post_message(RowsChanged())
        elif self._once and self._crons.is_settled and self._overlap_queues.is_settled:
            self.mailboxes.fetcher.post_message(Settled(self._markers))

    def _start(self) -> None:
        reconcile_crons(clock.now(), self._worker)
        recover_from_downtime(self._worker, clock.now())
        self.mailboxes.supervisor.post_message(CronsReconciled())
        if not self._once:
            self._tasks = self._create_tasks()
            self.mailboxes.fetcher.post_message(StartClaiming(None))

    def _set_cutoff(self) -> None:
        """`--once` runs what is due when the seeders have finished."""
        self._cutoff = now = clock.now()
        list(recheck_crons(now, now))
        self.mailboxes.fetcher.post_message(StartClaiming(now))

    def _get_cutoff(self) -> datetime:
        return self._cutoff or clock.now()

    def _repair_future_times(self) -> None:
        limit_future_leases(clock.now())
        if repair_future_times(clock.now()):
            logger.warning("Times that were stored under a later clock have been corrected.")
            self.mailboxes.fetcher.post_message(RowsChanged())

    def _is_lease_trusted(self, now: datetime) -> bool:
        return self._heartbeat.lease.allows_rescue(now.timestamp(), time.monotonic())

    def _rescue_jobs(self) -> int:
        return rescue_jobs(now, self._worker) if self._is_lease_trusted(now := clock.now()) else 0

    def _create_tasks(self) -> list[MaintenanceTask]:
        interval = self._heartbeat.lease.interval

        def reconcile() -> Iterator[object]:
            reconcile_crons(clock.now(), self._worker)
            yield from ()

        def rescue_orphans() -> Iterator[object]:
            """A poll does not see the running jobs of a worker that has no row."""
            if get_abandoned_jobs(clock.now()).exists():
                yield from iter(self._rescue_jobs, 0)

        def check_overdue() -> Iterator[object]:
            overdue.interval = min(1, interval) if update_overdue_crons(clock.now()) else 5
            yield from ()

        def expire_tokens() -> Iterator[object]:
            has_rates = any(spec.rate for spec in registry.functions.values())
            while has_rates and delete_expired_tokens(_read_database_time()):
                yield False

        def prune() -> Iterator[object]:
            # A clock that has just stepped forward may be wrong, and deletion can't be undone.
            if self._is_lease_trusted(now := _read_database_time()):
                yield from (False for _ in prune_history(now))

        return [
            MaintenanceTask(reconcile, interval),
            MaintenanceTask(lambda: recheck_crons(clock.now(), clock.now()), interval),
            MaintenanceTask(rescue_orphans, interval),
            overdue := MaintenanceTask(check_overdue, interval),
            MaintenanceTask(expire_tokens, _TOKEN_EXPIRY_SECONDS),
            MaintenanceTask(prune, _PRUNE_SECONDS, time.monotonic() + 5),
        ]


def _read_database_time() -> datetime:
    """For deletions. After a stall, the last reading may be from before a step of the clock."""
    synchronize_clock()
    return clock.now()
