"""An executor: runs its supervisor's batches on threads and an event loop."""

import asyncio
import contextvars
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from queue import SimpleQueue
from typing import NoReturn
from uuid import UUID

from django import db

from django_ticker import clock, compat, signals
from django_ticker.choices import Result
from django_ticker.db.transactions import call_with_retries
from django_ticker.db.types import Claim
from django_ticker.decorators import run_seeders
from django_ticker.exceptions import JobTimeout
from django_ticker.execution.connections import (
    ConnectionScope,
    install_scoped_connections,
    thread_state,
)
from django_ticker.execution.context import JobContext, JobLoader, JobRunner
from django_ticker.execution.log_capture import capture_process_output
from django_ticker.execution.runner import run_attempt
from django_ticker.jobs.claim import UNKNOWN_FUNCTION
from django_ticker.jobs.events import Event, get_connected_signals, is_signal_connected, send_events
from django_ticker.jobs.outcomes import Outcome, build_unstarted_outcome
from django_ticker.models import Worker
from django_ticker.options import FUNCTION_OPTIONS
from django_ticker.registry import registry
from django_ticker.worker import bootstrap, protocol
from django_ticker.worker.counters import SharedCounters
from django_ticker.worker.executor import threads
from django_ticker.worker.executor.async_jobs import AsyncJobRunner, BatchRun
from django_ticker.worker.executor.descriptors import DescriptorMonitor
from django_ticker.worker.executor.outbox import Outbox
from django_ticker.worker.executor.sync_calls import nested_calls
from django_ticker.worker.executor.timeouts import TimeoutInterrupter

logger = logging.getLogger("django_ticker")

_MAX_KEPT_ERRORS = 5000
# Until a job's function is called, its deadline has this added, for middleware and arguments.
_SETUP_SECONDS = 10
_PROGRESS_SECONDS = 0.5


def run_executor(connection: socket.socket, pipe_descriptor: int | None) -> NoReturn:
    """Make this process, in which the project is loaded, an executor."""
    with threads.exit_on_error():
        bootstrap.ignore_stop_signals()
        connection.setblocking(True)
        if pipe_descriptor is not None:
            _close_descriptors_in_children(connection, pipe_descriptor)
        # A `multiprocessing` child imports the main module first, and this one loads the project.
        sys.modules["__main__"].__spec__ = find_spec(bootstrap.__name__)
        channel = protocol.Channel(connection)
        messages: list[object] = []
        while not (messages := channel.receive()):
            if channel.is_closed:
                os._exit(1)
        assert isinstance(messages[0], protocol.Configure)
        Executor(channel, messages[0]).serve(messages[1:])
    os._exit(1)


def _close_descriptors_in_children(connection: socket.socket, pipe_descriptor: int) -> None:
    connection.set_inheritable(False)
    os.set_inheritable(pipe_descriptor, False)
    pipe = os.fdopen(pipe_descriptor, "rb", buffering=0)

    def detach_from_worker() -> None:
        connection.close()
        pipe.close()
        for number in bootstrap.STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    os.register_at_fork(after_in_child=detach_from_worker)


class Executor(JobRunner):
    def __init__(self, channel: protocol.Channel, configuration: protocol.Configure) -> None:
        super().__init__(Worker(**configuration.worker_fields))
        self.is_isolated = configuration.is_isolated
        self._channel, self._thread_count = channel, configuration.thread_count
        self._counters = SharedCounters(name=configuration.counters_name)
        self._counters.unlink()
        self._outbox = Outbox(channel)
        self._batches: SimpleQueue[BatchRun] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)
        self._requests = threads.ScopedThreadPool("signals")
        self._queries = threads.ScopedThreadPool("queries")
        self._interrupter = TimeoutInterrupter() if self.is_isolated else None
        self._descriptors = DescriptorMonitor(channel.socket.fileno())
        self._errors: dict[UUID, BaseException] = {}
        self._is_retired = False
        self._progress_sent_at = 0.0

    def serve(self, early_messages: Sequence[object]) -> None:
        capture_process_output()
        install_scoped_connections()
        compat.set_default_sync_executor(nested_calls)
        thread_state.scope = ConnectionScope()
        signals.send_signal(signals.executor_started, Worker, worker=self.worker)
        threads.clear_connections()
        self._outbox.send_message(protocol.Ready(get_connected_signals()))
        if self.is_isolated:
            threads.start_thread("messages", self._read_messages, early_messages)
            self._run_sync_batches()
        else:
            self._read_messages(early_messages)

    def _read_messages(self, messages: Sequence[object]) -> None:
        while not self._channel.is_closed:
            for message in messages:
                self._handle_message(message)
            messages = self._channel.receive()
        # The coordinator is gone, so other workers will take over its jobs.
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def _handle_message(self, message: object) -> None:
        match message:
            case protocol.RunBatch():
                self._start_batch(message)
            case protocol.SendEvents(events):
                self._requests.submit(self._send_events, events)
            case protocol.Cancel(keys, forced_keys):
                self.set_cancelled_keys(keys)
                if forced_keys and "_async_jobs" in vars(self):
                    self._async_jobs.cancel_jobs(forced_keys)
            case protocol.Stop(is_forced):
                self.set_stopping(is_forced=is_forced)
                if is_forced and "_async_jobs" in vars(self):
                    self._async_jobs.cancel_jobs(None)
            case protocol.ResolveFunction(name):
                self._requests.submit(self._resolve_function, name)
            case protocol.RunSeeders():
                threads.start_thread("seeders", self._run_seeders)
            case protocol.FindBlockingJob():
                threads.start_thread("blocking-job", self._report_blocking_job, self._async_jobs)
            case protocol.Exit():
                _exit_process()

    # The hooks of `JobRunner`.

    def report_progress(self, context: JobContext) -> None:
        self._outbox.add_changed_job(context)

    def record_error(self, context: JobContext, error: BaseException) -> None:
        if is_signal_connected("ticker_failed"):
            self._errors[context.job_id] = error
            if len(self._errors) > _MAX_KEPT_ERRORS:  # Their outcomes were fenced out.
                self._errors.pop(list(self._errors)[0], None)  # noqa: RUF015

    def start_timer(self, context: JobContext, timeout: float) -> float:
        counters, slot = self._counters, context.slot
        deadline = counters.deadlines[slot] = time.monotonic() + timeout
        counters.called[slot] = counters.started[slot]
        return deadline

    def call_with_timeout[T](
        self, context: JobContext, function: Callable[[], T], timeout: float
    ) -> T:
        assert self._interrupter is not None
        deadline = self.start_timer(context, timeout)
        try:
            return self._interrupter.call_function(function, timeout, deadline)
        except JobTimeout:
            if time.monotonic() >= deadline:  # Unwinding may have left any state inconsistent.
                cause = f"a job of {context.spec.name} timed out."
                self._request_replacement(cause, kills_subprocesses=True)
            raise

    def run_query[T](self, read: Callable[[], T]) -> T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return call_with_retries(read)
        return self._queries.submit(call_with_retries, read).result()  # type: ignore[no-any-return]

    release_connections = staticmethod(threads.clear_connections)

    # Jobs.

    @cached_property
    def _async_jobs(self) -> AsyncJobRunner:
        cause = "calls of async jobs that have ended hold its connections."
        request_replacement = partial(self._request_replacement, cause)
        return AsyncJobRunner(self._thread_count, self._counters, request_replacement)

    def _start_batch(self, message: protocol.RunBatch) -> None:
        clock.offset = message.clock_offset
        batch = self._iter_jobs(message)
        if message.is_async:
            self._async_jobs.start_batch(batch)
            return
        if not self.is_isolated and not self._idle_threads.acquire(blocking=False):
            threads.start_thread("job", self._run_sync_batches)
        self._batches.put(batch)

    def _run_sync_batches(self) -> None:
        thread_state.scope, create_context = ConnectionScope(), contextvars.Context
        while True:
            batch = self._batches.get()
            with suppress(StopIteration):
                context = next(batch)
                while True:
                    context = batch.send(create_context().run(run_attempt, context))
            context = batch = None  # type: ignore[assignment]

    def _iter_jobs(self, message: protocol.RunBatch) -> BatchRun:
        slot, start_by, outbox = message.slot, message.start_by, self._outbox
        started, deadlines = self._counters.started, self._counters.deadlines
        claims = list(map(Claim._make, message.claim_rows))
        started[slot] = 1  # A slow import of its module must not look like a hung process.
        spec, loader = registry.find_function(claims[0].function), JobLoader(claims)
        timeout = spec and spec.get_timeout(claims[0].timeout)
        reports = outbox.open_slot(slot)
        for index, claim in enumerate(claims):
            if timeout:
                previous_deadline = deadlines[slot]
                deadlines[slot] = time.monotonic() + _SETUP_SECONDS + timeout
                start_by = min(start_by, previous_deadline or start_by)
            # The counter is written before the clock is read. So if the supervisor finds it
            # unchanged after `start_by`, the job can never start.
            started[slot] = index + 1
            if (now := time.monotonic()) >= self._descriptors.check_at:
                self._check_descriptors()
            if now > start_by or self.is_stopping or self._is_retired:
                started[slot] = index
                break
            if spec is None:  # The code on disk has changed since the coordinator started.
                details = {"delay": 5, "reason": UNKNOWN_FUNCTION}
                reports.append(build_unstarted_outcome(claim.key, Result.SNOOZED, **details))
                continue
            context = JobContext(claim, spec, self, loader, slot)
            reports.append(report := (yield context))
            if context.log:
                outbox.discard_changed_job(context)
            if type(report) is Outcome and report.failure:
                self._check_descriptors()
            if index + 1 == len(claims):
                break
            if self.is_isolated:  # Now, since the next job may crash or be killed.
                outbox.send_reports(slot, is_last=False)
            else:
                outbox.schedule_send()
        if not (message.is_async or self.is_isolated):
            self._idle_threads.release()
        outbox.send_reports(slot, is_last=True)

    def _report_blocking_job(self, runner: AsyncJobRunner) -> None:
        if function := runner.find_blocking_function():
            self._outbox.send_message(protocol.BlockingJobFound(function))

    def _check_descriptors(self) -> None:
        if self._descriptors.is_near_limit():
            self._request_replacement("its jobs have leaked file descriptors.")

    def _request_replacement(self, cause: str, *, kills_subprocesses: bool = False) -> None:
        if kills_subprocesses or not self._is_retired:
            self._is_retired = True
            self._outbox.send_message(protocol.ReplacementRequest(cause, kills_subprocesses))

    # Requests.

    def _send_events(self, events: Sequence[Event]) -> None:
        failed_ids = [event.subject_id for event in events if event.signal == "ticker_failed"]
        errors = {pk: error for pk in failed_ids if (error := self._errors.pop(pk, None))}
        try:
            contextvars.Context().run(send_events, events, errors, self._finish_event)
        except db.Error as error:
            logger.error("Signals about %d jobs were not sent: %s", len(events), error)
        finally:
            self._outbox.send_message(protocol.RequestsDone(len(events)))

    def _finish_event(self) -> None:
        """Show progress, so that slow receivers are not taken for hung ones."""
        threads.clear_connections()
        if time.monotonic() - self._progress_sent_at > _PROGRESS_SECONDS:
            self._progress_sent_at = time.monotonic()
            self._outbox.send_message(protocol.RequestsDone(0))

    def _resolve_function(self, name: str) -> None:
        try:
            if spec := registry.find_function(name):
                fields = {
                    key: getattr(spec, key) for key in ("name", "is_async", *FUNCTION_OPTIONS)
                }
                fields["default_limit_key"] = spec.compute_limit_key({})
                module = sys.modules.get(spec.function.__module__)
                fields["source_file"] = getattr(module, "__file__", None)
                self._outbox.send_message(
                    protocol.FunctionResolved(fields, get_connected_signals())
                )
        finally:
            self._outbox.send_message(protocol.RequestsDone(1))

    def _run_seeders(self) -> None:
        thread_state.scope = ConnectionScope()
        try:
            run_seeders()
        finally:
            threads.clear_connections()
            self._outbox.send_message(protocol.SeedersDone())


def _exit_process() -> NoReturn:
    """Not `sys.exit`, which would wait for any thread that a job has left running."""
    with suppress(Exception):
        compat.run_exit_functions()  # Error reporters and trace exporters flush in these.
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0)
