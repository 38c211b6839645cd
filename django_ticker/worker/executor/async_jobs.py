"""Runs batches of async jobs on an event loop, each job as a task of its own."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Collection, Generator
from contextlib import AsyncExitStack
from functools import partial

from asgiref.sync import ThreadSensitiveContext

from django_ticker.execution.connections import thread_state
from django_ticker.execution.context import ClaimKey, JobContext
from django_ticker.execution.runner import run_async_attempt
from django_ticker.jobs.outcomes import Report
from django_ticker.worker.counters import SharedCounters
from django_ticker.worker.executor.sync_calls import SyncCallExecutor
from django_ticker.worker.executor.threads import exit_on_error, start_thread

logger = logging.getLogger("django_ticker")

_LOOP_TIME_SECONDS = 0.5
_BLOCKING_SECONDS = 0.05

# Yields the context of each job that may start, and takes its report.
type BatchRun = Generator[JobContext, Report]


class AsyncJobRunner:
    def __init__(
        self, thread_count: int, counters: SharedCounters, request_replacement: Callable[[], None]
    ) -> None:
        self._counters = counters
        self._tasks: dict[asyncio.Task[Report], JobContext] = {}
        self._starting: JobContext | None = None
        self._sync_calls = SyncCallExecutor(thread_count, request_replacement)
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(self._sync_calls.shared_threads)
        task = self._loop.create_task(self._create_base_context(), context=contextvars.Context())
        self._base_context = self._loop.run_until_complete(task)
        self._loop.call_soon(self._record_loop_time)
        start_thread("loop", self._run_loop)

    def start_batch(self, batch: BatchRun) -> None:
        self._loop.call_soon_threadsafe(self._run_next_jobs, batch, None)

    def cancel_jobs(self, keys: Collection[ClaimKey] | None) -> None:
        """Cancel the tasks of these jobs, or with None of all."""

        def cancel_tasks() -> None:
            for task, context in self._tasks.items():
                if keys is None or context.claim.key in keys:
                    task.cancel()

        self._loop.call_soon_threadsafe(cancel_tasks)

    def find_blocking_function(self) -> str | None:
        """Return the function of a job that holds the loop throughout this call."""
        context = self._get_current_job()
        time.sleep(_BLOCKING_SECONDS)
        return context.spec.name if context and context is self._get_current_job() else None

    def _get_current_job(self) -> JobContext | None:
        return self._starting or self._tasks.get(asyncio.current_task(self._loop))  # type: ignore[arg-type]

    async def _create_base_context(self) -> contextvars.Context:
        """Return the context that each job copies. It is entered once, and never exited."""
        sync_context = ThreadSensitiveContext(executor=self._sync_calls)
        await AsyncExitStack().enter_async_context(sync_context)
        return contextvars.copy_context()

    def _record_loop_time(self) -> None:
        self._counters.loop_time[0] = time.monotonic()
        self._loop.call_later(_LOOP_TIME_SECONDS, self._record_loop_time)

    def _run_loop(self) -> None:
        thread_state.runs_event_loop = True
        while True:
            try:
                self._loop.run_forever()
            except BaseException:  # sys.exit() in a task that a job started.
                logger.exception("A task tried to stop the event loop.")

    @exit_on_error()
    def _run_next_jobs(self, batch: BatchRun, finished: asyncio.Task[Report] | None) -> None:
        """Start the batch's jobs until one has to wait, and go on when that one has finished."""
        self._tasks.pop(finished, None)  # type: ignore[arg-type]
        while True:
            try:
                context = self._starting = (
                    batch.send(finished.result()) if finished else next(batch)
                )
            except StopIteration:
                return
            finished = asyncio.Task(
                self._run_job(context),
                loop=self._loop,
                context=self._base_context.copy(),
                eager_start=True,
            )
            self._starting = None
            if not finished.done():
                self._tasks[finished] = context
                finished.add_done_callback(partial(self._run_next_jobs, batch))
                return

    async def _run_job(self, context: JobContext) -> Report:
        self._sync_calls.start_job()
        report = await run_async_attempt(context, self._sync_calls.end_job)
        if (task := asyncio.current_task()) and task.cancelling():
            while task.uncancel():  # A pending cancellation would discard the report.
                pass
        return report
