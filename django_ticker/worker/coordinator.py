"""The process of `manage.py runticker`: starts its threads, and ends them in order."""

import logging
import math
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from django_ticker.models import Worker
from django_ticker.registry import registry
from django_ticker.worker.connection import ConnectionGroup
from django_ticker.worker.executor_process import KillReason
from django_ticker.worker.fetcher import Fetcher
from django_ticker.worker.heartbeat import Heartbeat
from django_ticker.worker.launcher import Launcher
from django_ticker.worker.logs import log_in_background
from django_ticker.worker.mailbox import Mailboxes
from django_ticker.worker.maintenance import Maintenance
from django_ticker.worker.messages import FunctionNeeded, RenewNow
from django_ticker.worker.options import WorkerOptions
from django_ticker.worker.pool import ExecutorPool
from django_ticker.worker.shutdown import Shutdown
from django_ticker.worker.supervisor import Supervisor

logger = logging.getLogger("django_ticker")

# After a forced stop, how long the jobs' unwinding and the storing of their outcomes may take.
_FORCED_EXIT_SECONDS = 4
# How long a statement or a thread is waited for when nothing else delays the exit.
_EXIT_TIMEOUT_SECONDS = 2
_RESOLVE_RETRY_SECONDS = 30
# A thread that has a message waits at most this long for the GIL. Python's default is 5 ms.
_SWITCH_INTERVAL_SECONDS = 0.0005


class WorkerError(Exception):
    """The worker has stopped because it could not do its work."""


class Coordinator:
    def __init__(self, options: WorkerOptions, launcher: Launcher, shutdown: Shutdown) -> None:
        self.options, self._shutdown = options, shutdown
        self.worker = worker = Worker(
            hostname=socket.gethostname(),
            pid=os.getpid(),
            version=version("django-ticker"),
            queues=list(options.queues),
            excluded_queues=list(options.excluded_queues),
            threads=options.threads,
            processes=options.processes,
            functions=sorted(registry.functions),
            crons=sorted(registry.crons),
        )
        self._mailboxes = Mailboxes()
        self._connections = ConnectionGroup(
            lambda: self._mailboxes.heartbeat.post_message(RenewNow())
        )
        self._heartbeat = heartbeat = Heartbeat(worker, self._mailboxes, self._connections)
        self._fetcher = Fetcher(options, worker, heartbeat, self._connections)
        self._maintenance = Maintenance(worker, heartbeat, self._connections, once=options.once)
        self._pool = ExecutorPool(options, worker, launcher)
        self._supervisor = Supervisor(options, self._pool, self._mailboxes, lambda: heartbeat.lease)
        heartbeat.get_supervisor_time = lambda: self._supervisor.advanced_at
        shutdown.on_request = self._mailboxes.supervisor.wake_reader
        self._error = ""

    @property
    def is_live(self) -> bool:
        """Whether a restart would not help. It would not if the database is down."""
        is_advancing = time.monotonic() - self._supervisor.advanced_at < 3 * self._timeout
        has_executor = any(executor.is_ready for executor in self._pool.executors)
        return is_advancing and (has_executor or not self._pool.error)

    @property
    def is_ready(self) -> bool:
        is_connected = self._fetcher.connection.is_open
        has_lease = time.monotonic() < self._heartbeat.lease.safe_until
        has_executor = any(executor.is_usable for executor in self._pool.executors)
        return is_connected and has_lease and has_executor and not self._pool.error

    @property
    def _timeout(self) -> float:
        return self._fetcher.connection.timeout

    def run(self) -> None:
        """Return after a stop, or raise `WorkerError`."""
        with log_in_background(logger), self._configure_process():
            for thread in (self._heartbeat, self._maintenance, self._fetcher):
                thread.start()
            is_clean = False
            try:
                is_clean = self._supervise_jobs()
            finally:
                self._end_threads(is_clean)
                self._end_executors()
                self._mailboxes.close()
        if self._error:
            raise WorkerError(self._error)

    @contextmanager
    def _configure_process(self) -> Iterator[None]:
        finders, interval = registry.finders, sys.getswitchinterval()
        requested_at: dict[str, float] = {}

        def request_function(name: str) -> None:
            # Again after a while, in case the executor died before it had replied.
            if time.monotonic() - requested_at.get(name, -math.inf) > _RESOLVE_RETRY_SECONDS:
                requested_at[name] = time.monotonic()
                self._mailboxes.supervisor.post_message(FunctionNeeded(name))

        # A finder imports the project's code, which is for an executor to do.
        registry.finders = [request_function] if finders else []
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        try:
            yield
        finally:
            registry.finders = finders
            sys.setswitchinterval(interval)

    def _supervise_jobs(self) -> bool:
        """Return whether every outcome was stored."""
        supervisor, shutdown = self._supervisor, self._shutdown
        maintenance_deadline = math.inf
        while time.monotonic() < shutdown.force_at + _FORCED_EXIT_SECONDS:
            supervisor.run_iteration()
            for name, error in supervisor.ended_threads.items():
                if error and not self._error:
                    logger.error("The %s thread has failed.", name, exc_info=error)
                    self._error = f"The {name} thread has failed: {error!r}"
                    shutdown.force_stop()  # The fetcher can still store what the jobs report.
                if error and name == self._fetcher.name:
                    return False
            if self.options.once and self._pool.error:
                self._error = self._pool.error
            if shutdown.is_requested or supervisor.is_drained or self._error:
                if not supervisor.is_stopping:
                    if shutdown.is_requested:
                        logger.info("Stopping. Jobs still running: %d.", supervisor.job_count)
                    self._maintenance.stop()
                    maintenance_deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
                supervisor.stop_jobs(is_forced=shutdown.is_forced)
                if self._pool.error:  # No executor could send the remaining signals.
                    supervisor.requests.clear()
            is_exiting = supervisor.is_stopping and (shutdown.is_forced or supervisor.is_idle)
            for connection in self._connections.connections:
                connection.abort_slow_statement(
                    _EXIT_TIMEOUT_SECONDS if is_exiting else connection.timeout
                )
            # The maintenance thread may yet emit events, unless it is waiting for the database.
            ended = supervisor.ended_threads
            has_maintenance_ended = (
                "maintenance" in ended or time.monotonic() > maintenance_deadline
            )
            if has_maintenance_ended and "fetcher" in ended and supervisor.is_idle:
                return True
        return "fetcher" in supervisor.ended_threads

    def _end_threads(self, is_clean: bool) -> None:
        self._heartbeat.should_deregister = is_clean
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        for thread in (self._maintenance, self._fetcher, self._heartbeat):
            thread.stop()
        for executor in self._pool.executors:  # Before the lease ends, and others take over.
            if executor.has_jobs:
                executor.kill(KillReason.SHUTDOWN)
        self._heartbeat.join(deadline)
        if not is_clean:
            self._fetcher.join(deadline)
            self._fetcher.log_unstored_outcomes()

    def _end_executors(self) -> None:
        self._supervisor.stop_jobs(is_forced=False)
        self._supervisor.requests.clear()
        while self._pool.executors:
            for executor in self._pool.executors:
                self._pool.request_exit(executor)
                if time.monotonic() > self._shutdown.force_at + _FORCED_EXIT_SECONDS:
                    executor.kill(KillReason.SHUTDOWN)
            self._supervisor.run_iteration()
            self._supervisor.requests.clear()
