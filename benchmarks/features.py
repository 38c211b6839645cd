"""The throughput of each feature, for comparison with plain jobs."""

import json
import os
import time
from datetime import timedelta

from django.db import connection, transaction

from benchmarks.base import DATABASE, run_workload
from benchmarks.durations import THREAD_COUNT, build_durations
from benchmarks.ticker import RUNTICKER, Ticker
from tests.support.proxy import Proxy

UNFINISHED = ("running", "ready", "scheduled", "waiting", "running")
MIDDLEWARE = {"MIDDLEWARE": ["benchmarks.project.middleware.NoOpMiddleware"]}
RECEIVERS = {"MODULES": ["benchmarks.project.receivers"]}


def set_worker_settings(ticker_settings):
    os.environ["BENCH_TICKER"] = json.dumps(ticker_settings)


def build_arguments(count, **extra):
    return [{"n": n, **extra} for n in range(count)]


def measure_rate(count, function):
    started_at = time.perf_counter()
    function()
    return count / (time.perf_counter() - started_at)


class Features(Ticker):
    def has_unfinished_jobs(self):
        jobs = self.models.Job.objects
        return any(jobs.filter(status=status).exists() for status in UNFINISHED)

    def drain_with(self, feature, count):
        """Enqueue `count` jobs that use `feature`, and return the jobs drained per second."""
        configuration = getattr(self, f"prepare_{feature}")(count)
        if feature != "no_statistics":
            self.analyze_tables()
        return count / self.time_drain(count, configuration)

    def prepare_plain(self, count):
        self.tickers.sync.enqueue_many(build_arguments(count))

    prepare_no_statistics = prepare_plain

    def prepare_large_arguments(self, count):
        self.tickers.sync.enqueue_many(build_arguments(count, padding=os.urandom(5000).hex()))

    def prepare_many_partitions(self, count):
        steps = (
            self.tickers.many[n % 50].using(queue_name=f"q{n % 3}", priority=n % 7).step(n)
            for n in range(count)
        )
        self.tickers.sync.enqueue_many(steps)

    def prepare_scheduled(self, count):
        self.tickers.sync.using(run_after=0.001).enqueue_many(build_arguments(count))

    def prepare_retries(self, count):
        self.tickers.flaky.enqueue_many(build_arguments(count))

    def prepare_chains(self, count):
        from django_ticker import sequence

        step = self.tickers.sync.step
        self.tickers.sync.enqueue_many(
            sequence(map(step, range(n, n + 4))) for n in range(0, count, 4)
        )

    def prepare_one_sequence(self, count):
        from django_ticker import sequence

        sequence(map(self.tickers.sync.step, range(count))).enqueue()

    def prepare_group(self, count):
        from django_ticker import group

        group(map(self.tickers.sync.step, range(count))).enqueue()

    def prepare_keys(self, count):
        self.tickers.sync.enqueue_many(self.tickers.sync.using(key=n).step(n) for n in range(count))

    def prepare_async(self, count):
        self.tickers.asynchronous.enqueue_many(build_arguments(count))

    def prepare_one_query(self, count):
        self.tickers.one_query.enqueue_many(build_arguments(count))

    def prepare_async_one_query(self, count):
        self.tickers.async_one_query.enqueue_many(build_arguments(count))

    def prepare_raw_sql(self, count):
        self.tickers.raw_sql.enqueue_many(build_arguments(count))

    def prepare_atomic(self, count):
        self.tickers.atomic.enqueue_many(build_arguments(count))

    def prepare_timeout(self, count):
        self.tickers.with_timeout.enqueue_many(build_arguments(count))

    def prepare_concurrency(self, count):
        self.tickers.concurrent.enqueue_many(build_arguments(count))

    def prepare_rate(self, count):
        self.tickers.rate_limited.enqueue_many(build_arguments(count))

    def prepare_tenants(self, count):
        self.tickers.per_tenant.enqueue_many({"n": n, "tenant": n % 500} for n in range(count))

    def prepare_receiver(self, count):
        set_worker_settings(RECEIVERS)
        self.prepare_plain(count)

    def prepare_middleware(self, count):
        set_worker_settings(MIDDLEWARE)
        self.prepare_plain(count)

    def prepare_middleware_and_receivers(self, count):
        set_worker_settings(MIDDLEWARE | RECEIVERS)
        self.prepare_plain(count)

    def prepare_log_line(self, count):
        self.tickers.one_log_line.enqueue_many(build_arguments(count))

    def prepare_production(self, count, arguments=None):
        set_worker_settings(MIDDLEWARE | RECEIVERS)
        self.tickers.production.enqueue_many(arguments or build_arguments(count))

    def prepare_production_four_workers(self, count):
        self.prepare_production(count)
        return [RUNTICKER] * 4

    def prepare_production_network_latency(self, count):
        self.add_network_latency()
        self.prepare_production(count)

    def prepare_production_mixed_durations(self, count):
        durations = enumerate(build_durations(count))
        self.prepare_production(count, [{"n": n, "seconds": seconds} for n, seconds in durations])
        return [[*RUNTICKER, f"--threads={THREAD_COUNT}"]]

    def prepare_tasks(self, count):
        from benchmarks.project import tasks

        with transaction.atomic():
            for n in range(count):
                tasks.sync.enqueue(n)

    def prepare_four_workers(self, count):
        self.prepare_plain(count)
        return [RUNTICKER] * 4

    def prepare_old_snapshot(self, count):
        self.snapshot_connection = connection.copy()
        self.snapshot_connection.cursor().execute(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1 FROM django_ticker_gate"
        )
        self.prepare_plain(count)

    def prepare_network_latency(self, count):
        self.add_network_latency()
        self.prepare_plain(count)

    def add_network_latency(self):
        """Connect the workers through a proxy that adds 1 ms in each direction."""
        self.proxy = Proxy(DATABASE["PORT"], delay=0.001).__enter__()
        os.environ["BENCH_DATABASE"] = json.dumps(DATABASE | {"PORT": self.proxy.port})

    def measure_calls(self, count):
        """Return the rows per second of each call that does not need a worker."""
        from django.test.utils import override_settings

        from benchmarks.project import tasks
        from django_ticker import clock, cron_tickers, group, time_tickers
        from django_ticker.db.transactions import iter_id_batches
        from django_ticker.jobs.retention import prune_history
        from django_ticker.operations import ACTIONS

        sync, models, sample = self.tickers.sync, self.models, range(count // 10)
        jobs = [models.TimeTicker(function="sync", arguments={"n": n}) for n in range(count)]
        crons = [
            models.CronTicker(function="noop", expression=f"{n % 60} 3 * * *") for n in range(count)
        ]

        def update_priorities(manager, tickers):
            for ticker in tickers:
                ticker.priority = 5
            manager.update_batch(tickers).unwrap()

        def apply_action(action):
            for ids in iter_id_batches(models.Job.objects.all()):
                ACTIONS[action](ids, clock.now())

        rates = {
            "time_tickers.add_batch": measure_rate(
                count, lambda: time_tickers.add_batch(jobs).unwrap()
            ),
            "time_tickers.update_batch": measure_rate(
                count, lambda: update_priorities(time_tickers, jobs)
            ),
            "cancel, in bulk": measure_rate(count, lambda: apply_action("cancel")),
            "retry, in bulk": measure_rate(count, lambda: apply_action("retry")),
            "time_tickers.delete_batch": measure_rate(
                count, lambda: time_tickers.delete_batch(jobs).unwrap()
            ),
            "cron_tickers.add_batch": measure_rate(
                count, lambda: cron_tickers.add_batch(crons).unwrap()
            ),
            "cron_tickers.update_batch": measure_rate(
                count, lambda: update_priorities(cron_tickers, crons)
            ),
            "enqueue_many": measure_rate(count, lambda: sync.enqueue_many(build_arguments(count))),
            "enqueue_many, with keys": measure_rate(count, lambda: self.prepare_keys(count)),
            "group().enqueue": measure_rate(
                count, lambda: group(map(sync.step, range(count))).enqueue()
            ),
            "enqueue": measure_rate(len(sample), lambda: [sync.enqueue(n) for n in sample]),
            "enqueue, with a key": measure_rate(
                len(sample), lambda: [sync.using(key=f"k{n}").enqueue(n) for n in sample]
            ),
            "task.enqueue": measure_rate(
                len(sample), lambda: [tasks.sync.enqueue(n) for n in sample]
            ),
        }
        apply_action("cancel")
        self.analyze_tables()
        with override_settings(TICKER={"KEEP_FINISHED": 0}):
            total, tomorrow = models.Job.objects.count(), clock.now() + timedelta(days=1)
            return rates | {"prune": measure_rate(total, lambda: sum(prune_history(tomorrow)))}

    def measure_virtual_week(self):
        from django_ticker.testing import virtual_time

        with virtual_time("2030-03-28") as clock:
            self.models.CronTicker.objects.create(function="noop", expression="*/5 * * * *")
            return 1 / measure_rate(1, lambda: clock.advance(timedelta(days=7)))


if __name__ == "__main__":
    run_workload(Features)
