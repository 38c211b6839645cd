"""The first job's latency and the worker's memory, in a project that is slow to start and large."""

import json
import os
import re
import time

from django.db import transaction

from benchmarks import counter
from benchmarks.base import WORKER_LOG, run_workload
from benchmarks.processes import get_cpu_seconds, get_process_tree, get_pss_mebibytes
from benchmarks.sentry_mock import serve_sentry_mock
from benchmarks.ticker import Ticker
from tests.support.waiting import wait_until

RUNNING_JOB_COUNT = 8
START_TIMEOUT = 180


def is_idle(pid):
    """Return whether the process tree of `pid` uses under 5% of a core for the next second."""
    before = get_cpu_seconds(get_process_tree(pid))
    time.sleep(1)
    return abs(get_cpu_seconds(get_process_tree(pid)) - before) < 0.05


def read_start_method():
    match = re.search(r"^  start method: (.+)$", WORKER_LOG.read_text(), re.MULTILINE)
    return match[1] if match else "not reported"


class Startup(Ticker):
    def __init__(self):
        super().__init__()
        from benchmarks.heavy_project import tickers

        self.tickers = tickers

    def measure_startup(self, telemetry):
        """Return the start method, the milliseconds to the first job's start, and the PSS."""
        with transaction.atomic():  # Keeps the first call's imports out of the latency.
            self.tickers.record_start.enqueue(0)
            transaction.set_rollback(True)
        with serve_sentry_mock() as dsn:
            os.environ.update(
                DJANGO_SETTINGS_MODULE="benchmarks.heavy_project.settings",
                BENCH_TELEMETRY=json.dumps(telemetry),
                BENCH_SENTRY_DSN=dsn,
            )
            with self.run_workers() as (worker,):
                wait_until(self.models.Worker.objects.exists, START_TIMEOUT)
                wait_until(lambda: is_idle(worker.pid), START_TIMEOUT)
                milliseconds = self.time_first_job()
                mebibytes = self.measure_busy_memory(worker.pid)
                wait_until(lambda: not self.has_unfinished_jobs())
        counter.check_run_counts(1 + RUNNING_JOB_COUNT)
        self.check_outcomes()
        return read_start_method(), milliseconds, mebibytes

    def time_first_job(self):
        enqueued_at = time.time()
        self.tickers.record_start.enqueue(0)
        return 1000 * (counter.wait_for_starts(1, START_TIMEOUT)[0] - enqueued_at)

    def measure_busy_memory(self, pid):
        release_file = WORKER_LOG.with_name("release")
        self.tickers.wait_for_file.enqueue_many(
            {"n": 1 + index, "path": str(release_file)} for index in range(RUNNING_JOB_COUNT)
        )
        try:
            counter.wait_for_starts(1 + RUNNING_JOB_COUNT, START_TIMEOUT)
            # A spare executor may still be starting.
            wait_until(lambda: is_idle(pid), START_TIMEOUT)
            return get_pss_mebibytes(get_process_tree(pid))
        finally:
            release_file.touch()


if __name__ == "__main__":
    run_workload(Startup)
