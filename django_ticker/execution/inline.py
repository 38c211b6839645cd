"""Claims, runs and completes jobs in the calling thread, for tests and `ticker run --here`."""

import contextvars
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import cached_property
from typing import Any

from asgiref.sync import async_to_sync
from django.db import connections

from django_ticker import clock
from django_ticker.db.types import Claim, QueuePartition
from django_ticker.exceptions import ResultNotStored
from django_ticker.execution.context import JobContext, JobLoader, JobRunner
from django_ticker.execution.log_capture import logging_patch
from django_ticker.execution.runner import run_async_attempt, run_attempt
from django_ticker.jobs.claim import poll_jobs, process_unclaimable_jobs, promote_jobs
from django_ticker.jobs.claimer import Allowance, Claimer
from django_ticker.jobs.complete import store_report
from django_ticker.jobs.events import Event, redirect_events, send_events
from django_ticker.jobs.limits import finalize_rate_tokens
from django_ticker.jobs.outcomes import Outcome, Report
from django_ticker.jobs.overlap import advance_overlap_queues
from django_ticker.jobs.progress import store_progress
from django_ticker.jobs.resolver import release_concurrent_children
from django_ticker.models import Worker
from django_ticker.options import MIN_PRIORITY
from django_ticker.registry import registry
from django_ticker.scheduling.scheduler import PLAN_BATCH_SIZE, plan_crons, recheck_crons


class InlineContext(JobContext):
    _parent_result_error: ResultNotStored | None = None

    @cached_property
    def parent_result(self) -> Any:
        if self._parent_result_error:
            raise self._parent_result_error
        return super().parent_result

    def load_lazy_attributes(self) -> None:
        """An async job needs this: its event loop's thread can't see this thread's transaction."""
        _ = self.cron_info
        try:
            _ = self.parent_result
        except ResultNotStored as error:
            self._parent_result_error = error


class _SingleJobQuota:
    min_priority = MIN_PRIORITY

    def accepts_partition(self, partition: QueuePartition) -> bool:
        return True

    def allocate_jobs(self, heads: Sequence[QueuePartition]) -> dict[QueuePartition, Allowance]:
        return {heads[0]: Allowance(1)}


class InlineRunner(JobRunner):
    """Runs one job at a time. The timeout of a sync job is not enforced."""

    def __init__(self) -> None:
        super().__init__(Worker(hostname=socket.gethostname(), pid=os.getpid()))
        self.error: BaseException | None = None  # Raised by the latest attempt.
        self.next_due: datetime | None = None  # Of any job or cron, as of the latest poll.

    def record_error(self, context: JobContext, error: BaseException) -> None:
        self.error = error

    def wrap_commit(self) -> AbstractContextManager[object]:
        """Entered around each unit of work that a worker would commit."""
        return nullcontext()

    def wrap_attempt(self) -> AbstractContextManager[object]:
        return nullcontext()

    def run_scheduler(self, now: datetime, *, recheck: bool = True) -> None:
        with self.wrap_commit():
            if recheck:
                list(recheck_crons(now, now))
            while plan_crons(now, now) == PLAN_BATCH_SIZE:
                pass

    def iter_claims(self) -> Iterator[Claim]:
        """Claim the due jobs lazily, by priority and then by `run_after`."""
        while True:
            poll = poll_jobs(now := clock.now(), is_inline=True)
            due_times = filter(None, (poll.next_due_job_at, poll.next_due_cron_at))
            self.next_due = min(map(clock.from_timestamp, due_times), default=None)
            if poll.has_unblocked_cron or poll.last_due_job_at:
                with self.wrap_commit():
                    changed_count = advance_overlap_queues(now) if poll.has_unblocked_cron else 0
                    changed_count += promote_jobs(now) if poll.last_due_job_at else 0
                if changed_count:
                    continue
            claimer = Claimer(self.worker)
            claimer.update_partitions(poll.partitions)
            for partition in claimer.unclaimable:
                process_unclaimable_jobs(partition)
            result = claimer.claim_jobs(_SingleJobQuota())
            yield from result.claims
            if not result.has_more:
                reopenings = [each.rate_reopens_at for each in claimer.deferrals.values()]
                self.next_due = min(filter(None, (self.next_due, *reopenings)), default=None)
                return

    def run(self, claim: Claim) -> JobContext:
        """Run a claimed job and store its outcome."""
        self.error = None
        context = InlineContext(claim, registry.functions[claim.function], self, JobLoader([claim]))
        if claim.starts_children:
            release_concurrent_children([claim.job_id], clock.now())
        with logging_patch:
            contextvars.Context().run(self._process_job, context)
        return context

    def _process_job(self, context: InlineContext) -> None:
        with self.wrap_commit(), self.wrap_attempt():
            report = self._run_attempt(context)
        with redirect_events(self._send_events), self.wrap_commit():
            self.complete_attempt(context, report)
            if context.spec.rate:
                finalize_rate_tokens([(Outcome(*report), context.spec.rate.period)])

    def _run_attempt(self, context: InlineContext) -> Report:
        if not context.spec.is_async:
            return contextvars.Context().run(run_attempt, context)
        context.load_lazy_attributes()
        thread_connections = connections.all()

        async def run_async_job() -> Report:
            # Middleware runs on the event loop, and may set up the connection that queries use.
            for connection in thread_connections:
                connections[connection.alias] = connection
            return await run_async_attempt(context)

        return contextvars.Context().run(async_to_sync(run_async_job))

    def complete_attempt(self, context: JobContext, report: Report) -> None:
        if context.latest_progress:
            store_progress({context.claim.job_id: context.latest_progress})
        if not Outcome(*report).is_stored:
            store_report(report, self.worker, clock.now())

    def _send_events(self, events: Sequence[Event]) -> None:
        errors = {event.subject_id: self.error for event in events} if self.error else {}
        send_events(events, errors)
