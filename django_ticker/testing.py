"""Test helpers that run jobs inline, in the test's transaction and on its database."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import datetime, timedelta
from inspect import isbuiltin
from typing import Any

from django.db import connections, transaction
from django.test import TestCase

from django_ticker import clock, compat
from django_ticker.db import VENDORS, get_dialect
from django_ticker.exceptions import Fail, Retry
from django_ticker.execution.inline import InlineRunner
from django_ticker.models import CronTicker, Job
from django_ticker.scheduling.crons import write_cron_edits
from django_ticker.scheduling.cursor import MICROSECOND, reset_cursor
from django_ticker.scheduling.overdue import update_overdue_crons
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.validators import Duration, to_duration

__all__ = ["VirtualClock", "run_due", "virtual_time"]

# More attempts than these, with no time passing, are treated as an infinite loop.
MAX_ATTEMPTS = 200_000
_MAX_ATTEMPTS_PER_JOB = 1000


def run_due(*, raise_errors: bool = True) -> list[Job]:
    """Run the jobs that are due, and those that become due as a result. Return them in order.

    A job's exception is stored and then re-raised, unless `raise_errors` is false or it is a
    `Retry` with retries left. Raises `RuntimeError` if jobs keep becoming due without end.
    """
    runner, now = _TestRunner(), clock.now()
    if not _is_clock_mocked():
        # Real time that has passed since the test database was created must not fire a cron.
        due = CronTicker.objects.filter(is_declared=True, next_run_at__lte=now, error="")
        _reset_crons([cron for cron in due if cron.next_run_at == _get_first_slot(cron)], now)
    with get_dialect().prepare_in_transactions():
        runner.run_scheduler(now)
        runner.drain_jobs(lambda exc, is_last: raise_errors and (is_last or type(exc) is not Retry))
    return runner.pop_jobs()


@contextmanager
def virtual_time(
    start: datetime | str | None = None, *, raise_errors: bool = True
) -> Iterator[VirtualClock]:
    """Freeze time at `start` (default: now), restart crons from there, and yield a `VirtualClock`.

    `raise_errors` is the default for `advance()`. Raises `ImportError` without the testing extra.
    """
    try:
        import time_machine
    except ImportError:
        raise ImportError("virtual_time() needs time-machine, from the testing extra.") from None
    start_at = clock.now() if start is None else clock.to_datetime(start)
    with time_machine.travel(start_at.timestamp(), tick=False) as traveler:
        add_declared_crons()
        _reset_crons(list(CronTicker.objects.filter(error="")), start_at)
        yield VirtualClock(traveler, raise_errors)


class VirtualClock:
    """The clock that `virtual_time()` yields. Only `advance()` and `context.sleep()` move it."""

    def __init__(self, traveler: Any, raise_errors: bool) -> None:
        self._traveler = traveler
        self._raise_errors = raise_errors
        self._runner = _TestRunner()
        self._runner.wait_until = self._skip_wait  # type: ignore[method-assign]

    @property
    def now(self) -> datetime:
        """The current virtual time, in UTC."""
        return clock.now()

    def advance(self, duration: Duration, *, raise_errors: bool | None = None) -> list[Job]:
        """Move forward by `duration`, running each job at its due time. Return the jobs in order.

        A job's final failure is re-raised if `raise_errors` (default: as in `virtual_time()`).
        """
        end = self.now + to_duration(duration)
        raises = self._raise_errors if raise_errors is None else raise_errors
        with get_dialect().prepare_in_transactions():
            return self._run_until(end, raises)

    def _run_until(self, end: datetime, raises: bool) -> list[Job]:
        runner = self._runner
        overdue_at: datetime | None = end  # None once no cron can become overdue.
        runner.run_scheduler(self.now)
        while True:
            planned_at = self.now
            runner.drain_jobs(lambda exc, is_last: raises and (is_last or isinstance(exc, Fail)))
            if planned_at < self.now < end:  # A job has slept, perhaps past a cron's slot.
                runner.run_scheduler(self.now, recheck=False)
                continue
            if overdue_at:
                with runner.wrap_commit():
                    overdue_at = update_overdue_crons(self.now)
            if self.now >= end:
                return runner.pop_jobs()
            next_event_at = min(end, runner.next_due or end, (overdue_at or end) + MICROSECOND)
            self._traveler.move_to(max(next_event_at, self.now + MICROSECOND).timestamp())
            runner.run_scheduler(self.now, recheck=self.now == end)

    def _skip_wait(self, predicate: Callable[[], bool], timeout: float) -> bool:
        self._traveler.move_to((self.now + timedelta(seconds=timeout)).timestamp())
        return predicate()


class _TestRunner(InlineRunner):
    def __init__(self) -> None:
        super().__init__()
        self._job_ids: dict[str, None] = {}  # An ordered set.

    def wrap_commit(self) -> ExitStack:
        """Run the `on_commit` callbacks, because a test's transaction never commits."""
        return _wrap_open_transactions(
            lambda alias: TestCase.captureOnCommitCallbacks(using=alias, execute=True)
        )

    def wrap_attempt(self) -> ExitStack:
        return _wrap_open_transactions(_use_savepoint)

    def drain_jobs(self, should_raise: Callable[[BaseException, bool], bool]) -> None:
        """`should_raise` takes a job's exception, and whether that was its last attempt."""
        attempt_counts = Counter[str]()
        for total, claim in enumerate(self.iter_claims(), 1):
            self._job_ids.setdefault(claim.job_id)
            attempt_counts[claim.job_id] += 1
            context = self.run(claim)
            if self.error and should_raise(self.error, context.is_last_attempt):
                raise self.error
            if total > MAX_ATTEMPTS or attempt_counts[claim.job_id] > _MAX_ATTEMPTS_PER_JOB:
                message = f"Infinite loop: {claim.function} is due again after {total} attempts."
                raise RuntimeError(message)

    def pop_jobs(self) -> list[Job]:
        job_ids, self._job_ids = list(self._job_ids), {}
        jobs = {job.pk.hex: job for job in Job.objects.filter_ids(job_ids)}
        return [jobs[pk] for pk in job_ids if pk in jobs]


def _wrap_open_transactions(wrap: Callable[[str], AbstractContextManager[object]]) -> ExitStack:
    stack = ExitStack()
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:
            stack.enter_context(wrap(connection.alias))
    return stack


@contextmanager
def _use_savepoint(alias: str) -> Iterator[None]:
    """Keep a job's failed query from aborting the test's transaction."""
    savepoint, connection = transaction.atomic(alias), connections[alias]
    compat.allow_durable_blocks(savepoint)
    with savepoint:
        yield
        if connection.vendor in VENDORS and get_dialect(connection).session.has_aborted():
            connection.set_rollback(True)


def _is_clock_mocked() -> bool:
    """time-machine patches `time.time` in place, whereas freezegun and mocks replace it."""
    time_machine = sys.modules.get("time_machine")
    is_traveling = time_machine and time_machine.escape_hatch.is_travelling()
    return not isbuiltin(time.time) or bool(is_traveling)


def _get_first_slot(cron: CronTicker) -> datetime:
    start = clock.to_utc(cron.counts_from or cron.created_at)
    return clock.to_model_datetime(cron.cron.next_after(start))


def _reset_crons(crons: list[CronTicker], now: datetime) -> None:
    for cron in crons:
        reset_cursor(cron, now)
        cron.created_at = min(cron.created_at, clock.to_model_datetime(now))
    if crons:
        write_cron_edits(crons, (*CronTicker.CURSOR, "created_at"))
