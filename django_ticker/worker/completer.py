"""Keeps the reports of executors until the database has them."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from datetime import timedelta
from itertools import starmap
from uuid import UUID

from django import db

from django_ticker import clock
from django_ticker.backoff import Backoff, get_resume_time
from django_ticker.context import Progress
from django_ticker.db import get_dialect
from django_ticker.db.completion.base import Success
from django_ticker.db.errors import ErrorKind, classify_error, is_transient
from django_ticker.db.transactions import BATCH_SIZE
from django_ticker.execution.context import ClaimKey
from django_ticker.jobs.complete import complete_jobs, complete_successes, complete_with_fallbacks
from django_ticker.jobs.limits import finalize_rate_tokens
from django_ticker.jobs.outcomes import POSTPONED_PREFIX, Outcome, Report
from django_ticker.jobs.progress import store_progress
from django_ticker.jobs.resolver import release_concurrent_children
from django_ticker.models import Worker
from django_ticker.registry import registry
from django_ticker.text import to_single_line
from django_ticker.worker.connection import ConnectionGroup, WorkerConnection
from django_ticker.worker.logs import log_repeated_error

logger = logging.getLogger("django_ticker")

# In one flush. Waiting on more rows that others hold would delay claims.
_MAX_LOCK_WAITS = 4
# In one flush. It is enough to bisect a batch down to a few rows that fail.
_MAX_ERRORS = 32
# With this many outcomes waiting to be retried, the worker claims no more jobs.
MAX_UNSTORED = 5000
# For fewer successes, a second connection costs more than it saves.
_MIN_BACKGROUND_BATCH = 100
_BACKGROUND_IDLE_SECONDS = 10


class BatchCompleter:
    """Stores a large batch of successes on a second connection, while more jobs are claimed."""

    def __init__(self, worker: Worker, group: ConnectionGroup, on_done: Callable[[], None]) -> None:
        self._worker, self._connection, self._on_done = worker, WorkerConnection(group), on_done
        self._thread = ThreadPoolExecutor(1, "ticker-completer", self._connection.install)
        self._used_at = self._failed_at = -math.inf
        self.batch: list[Success] = []
        self._future: Future[list[Outcome] | None] | None = None

    @property
    def is_busy(self) -> bool:
        return self._future is not None and not self._future.done()

    def accepts_batch(self, success_count: int) -> bool:
        return (
            success_count >= _MIN_BACKGROUND_BATCH
            and self._connection.session.has_concurrent_writers
            and time.monotonic() - self._failed_at >= _BACKGROUND_IDLE_SECONDS
        )

    def submit_batch(self, successes: list[Success]) -> None:
        self.batch, self._used_at = successes, time.monotonic()
        self._future = self._thread.submit(copy_context().run, self._store_successes, successes)
        self._future.add_done_callback(lambda future: self._on_done())

    def take_unstored(self) -> tuple[list[Success], list[Outcome]]:
        """Return what the batch has left to store. Call it when it is not busy."""
        batch, remaining = self.batch, self._future.result() if self._future else []
        self.batch, self._future = [], None
        return (batch, []) if remaining is None else ([], remaining)

    def close_if_idle(self, seconds: float = _BACKGROUND_IDLE_SECONDS) -> None:
        is_idle = not self.is_busy and time.monotonic() - self._used_at >= seconds
        if is_idle and self._connection.is_open:
            self._connection.close()

    def _store_successes(self, successes: Sequence[Success]) -> list[Outcome] | None:
        # The fetcher's own connection repeats a batch that fails, and reports the error.
        with suppress(Exception), self._connection.guard_statements():
            return complete_successes(successes, self._worker)
        self._connection.close()
        self._failed_at = time.monotonic()
        return None


class Completer:
    def __init__(self, worker: Worker, group: ConnectionGroup, on_done: Callable[[], None]) -> None:
        """`on_done` is called from another thread, when a batch needs no more waiting for."""
        self._worker, self._background = worker, BatchCompleter(worker, group, on_done)
        self.progress: dict[str, Progress] = {}
        # Running jobs whose `IN_PROGRESS` children are yet to be released.
        self.started_parent_ids: set[str] = set()
        self._successes: list[Success] = []
        self._outcomes: list[Outcome] = []
        self._blocked: list[Outcome] = []
        self._failed_ids: set[str] = set()
        self._tokens: list[tuple[Outcome, timedelta]] = []
        self._retry_at = 0.0
        self._backoff = Backoff(0.002, 0.25)
        self._lock_wait_count = self._error_count = 0

    @property
    def due_at(self) -> float | None:
        """When a flush is due, on the monotonic clock, or None if all is stored."""
        has_successes = self._successes or self._background.batch
        if self._outcomes or self.progress or self._tokens:
            return 0
        if has_successes and not self._background.is_busy:
            return 0
        if self._blocked or self.started_parent_ids:
            return self._retry_at
        return math.inf if has_successes else None

    @property
    def is_saturated(self) -> bool:
        # Claims run ahead of storage by a few batches at most.
        return len(self._blocked) >= MAX_UNSTORED or len(self._successes) >= 2 * BATCH_SIZE

    def get_unstored_keys(self) -> set[ClaimKey]:
        successes = starmap(Outcome, (*self._successes, *self._background.batch))
        return {outcome.key for outcome in (*successes, *self._outcomes, *self._blocked)}

    def take_stored_failure_ids(self) -> frozenset[str]:
        if not self._failed_ids:
            return frozenset()
        unstored = {each.job_id for each in (*self._outcomes, *self._blocked)}
        stored, self._failed_ids = self._failed_ids - unstored, self._failed_ids & unstored
        return frozenset(stored)

    def add_reports(self, function: str, reports: Sequence[Report]) -> None:
        self.add_outcomes([report for report in reports if isinstance(report, Outcome)])
        self._successes += [report for report in reports if not isinstance(report, Outcome)]
        if rate := registry.functions[function].rate:
            self._tokens += [(Outcome(*report), rate.period) for report in reports]
        if logger.isEnabledFor(logging.DEBUG):
            for each in (Outcome(*report) for report in reports):
                job = UUID(each.job_id), to_single_line(function)
                logger.debug("Job %s (%s): %s after %.3f s.", *job, each.result, each.seconds)

    def add_outcomes(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if not outcome.is_stored:
                self._outcomes.append(outcome)
                if outcome.failure:
                    self._failed_ids.add(outcome.job_id)
                if outcome.reason.startswith(POSTPONED_PREFIX):
                    log_repeated_error(f"A job did not start. {outcome.reason}")

    def flush(self) -> None:
        """Store the reports, or start to. What is not stored stays, whatever is raised."""
        background = self._background
        if not (is_busy := background.is_busy):
            successes, outcomes = background.take_unstored()
            self._successes += successes
            self._outcomes += outcomes
            if is_busy := background.accepts_batch(len(self._successes)):
                background.submit_batch(self._successes)
                self._successes = []
            background.close_if_idle()
        self._store_reports(with_successes=not is_busy)

    def close(self) -> None:
        self._background.close_if_idle(0)

    def _store_reports(self, *, with_successes: bool) -> None:
        started_at = time.monotonic()
        self._lock_wait_count = self._error_count = 0
        if self.progress:
            self._store_progress()
        if self._successes and with_successes:
            self._outcomes += self._store_successes(self._successes)
            self._successes = []
        if started_at >= self._retry_at:
            self._release_children()
            random.shuffle(
                self._blocked
            )  # So that each is tried eventually, however few a flush tries.
            self._outcomes, self._blocked = self._outcomes + self._blocked, []
        while batch := self._outcomes[:BATCH_SIZE]:
            self._blocked += self._store_outcomes(batch)
            del self._outcomes[:BATCH_SIZE]
        if self._tokens:
            finalize_rate_tokens(self._tokens)
            self._tokens = []
        if not (self._blocked or self.started_parent_ids):
            self._retry_at = 0
            self._backoff.reset()
        elif (now := time.monotonic()) >= self._retry_at:
            factor = 2 if self._lock_wait_count or self._error_count else 0
            resume_at = get_resume_time(started_at, factor, max_pause=10)
            self._retry_at = max(now + self._backoff.record_failure(), resume_at)

    def _store_progress(self) -> None:
        try:
            store_progress(self.progress)
        except db.Error as error:
            if is_transient(error):
                raise
            log_repeated_error("The progress of running jobs could not be stored:", error)
        self.progress.clear()

    def _release_children(self) -> None:
        try:
            if job_ids := self.started_parent_ids:
                self.started_parent_ids = release_concurrent_children(job_ids, clock.now())
        except db.Error as error:
            self._record_error(error, "The children of running jobs could not be released:")

    def _store_successes(self, successes: list[Success]) -> list[Outcome]:
        try:
            return complete_successes(successes, self._worker)
        except Exception as error:
            if classify_error(error) == ErrorKind.UNAVAILABLE:
                raise
            if not is_transient(error):
                message = "Successes are stored one step at a time, after this error:"
                log_repeated_error(message, error)
            return [Outcome(*success) for success in successes]

    def _store_outcomes(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Return the outcomes to retry. Bisection keeps one that fails from delaying the rest."""
        if self._lock_wait_count >= _MAX_LOCK_WAITS or self._error_count >= _MAX_ERRORS:
            return outcomes
        half = len(outcomes) // 2
        try:
            if half:
                return complete_jobs(outcomes, self._worker, clock.now())[1]
            return complete_with_fallbacks(outcomes[0], self._worker, clock.now())[1]
        except Exception as error:
            kind = classify_error(error)
            if kind != ErrorKind.DATA or not half:
                self._record_error(error, "Outcomes could not be stored, and will be retried:")
            has_one_lock = not get_dialect().session.has_concurrent_writers
            if not half or (kind == ErrorKind.CONTENTION and has_one_lock):
                return outcomes
        return self._store_outcomes(outcomes[:half]) + self._store_outcomes(outcomes[half:])

    def _record_error(self, error: Exception, message: str) -> None:
        """Count `error` against this flush's limits, or raise it if the database is unavailable."""
        match classify_error(error):
            case ErrorKind.UNAVAILABLE:
                raise error
            case ErrorKind.CONTENTION:
                self._lock_wait_count += 1
            case _:
                self._error_count += 1
                log_repeated_error(message, error)
