"""The cost of large tables. Each workload returns a result without the load, then with it."""

import statistics
import time
from datetime import timedelta

import psutil
from django.db import connection

from benchmarks import counter
from benchmarks.base import run_workload
from benchmarks.features import Features
from benchmarks.processes import get_cpu_seconds, get_process_tree
from benchmarks.ticker import RUNTICKER

JOBS_PER_PARTITION = 5


class Scale(Features):
    def fill_history(self, count, status="succeeded", **fields):
        """Insert `count` jobs with `status`, with timestamps spread over ten days."""
        from uuid import uuid7

        from django_ticker import clock
        from django_ticker.db import get_dialect

        shared_fields = {
            "function": "sync",
            "queue_name": "default",
            "priority": 0,
            "metadata": {},
            "status": status,
        }
        times = [
            "created_at",
            "scheduled_for",
            "run_after",
            *["started_at", "finished_at"] * (status != "scheduled"),
        ]
        first = clock.now() + timedelta(days=10 if status == "scheduled" else -10)
        for start in range(0, count, 5000):
            rows = [
                {"id": uuid7(), "arguments": {"n": n}}
                | dict.fromkeys(times, first + timedelta(days=10) * n / count)
                for n in range(start, min(count, start + 5000))
            ]
            get_dialect().insert(self.models.Job, shared_fields | fields, rows)

    def analyze_tables(self):
        super().analyze_tables()
        if connection.vendor == "mysql":
            connection.cursor().execute("ANALYZE TABLE django_ticker_job")

    def has_unfinished_jobs(self):
        return self.models.Job.objects.filter(status="running").exists()

    def measure_plain_drain(self, count=20_000):
        rates = []
        for _ in range(3):
            self.prepare_plain(count)
            self.analyze_tables()
            rates.append(count / self.time_drain(count))
        return statistics.median(rates)

    def measure_claim_with_history(self, count):
        """Return the milliseconds to poll and claim 100 jobs, without and with other rows."""
        from django_ticker import clock
        from django_ticker.db import get_dialect
        from django_ticker.db.types import ClaimRequest, ClaimScope
        from django_ticker.jobs.claim import poll_jobs

        def time_claim():
            self.prepare_plain(10_000)
            self.analyze_tables()
            worker, times = self.models.Worker(), []
            for _ in range(100):
                started_at = time.perf_counter()
                (partition,) = poll_jobs(clock.now()).partitions
                request = ClaimRequest(
                    partition.function, partition.queue_name, partition.limit_key, 0, 100
                )
                claims = get_dialect().claim_jobs([request], ClaimScope(worker.pk), clock.now())
                assert len(claims) == 100
                times.append(time.perf_counter() - started_at)
            return 1000 * statistics.median(times)

        before = time_claim()
        self.fill_history(count)
        self.fill_history(count, "scheduled")
        return before, time_claim()

    def measure_drain_with_blocked_jobs(self, count):
        """Return jobs per second: alone, then adding paused, rate-limited and per-tenant jobs."""
        from django_ticker.jobs.limits import set_gate_paused

        rates = [self.measure_plain_drain()]
        set_gate_paused("function", "noop", True)
        self.tickers.noop.enqueue_many([{}] * count)
        rates.append(self.measure_plain_drain())
        succeeded = self.models.Job.objects.filter(function="throttled", status="succeeded")
        for tenants in ([0] * count, [*range(count // 10)] * 2):
            self.tickers.throttled.enqueue_many({"tenant": tenant} for tenant in tenants)
            with self.run_workers():  # Until each tenant's window is full.
                while succeeded.count() < len(set(tenants)):
                    time.sleep(1)
            rates.append(self.measure_plain_drain())
        return rates

    def measure_with_partitions(self, variant, count):
        """Return jobs per second and latency, each without and with `count` other partitions."""
        if variant == "unserved_queues":
            self.configurations = ([[*RUNTICKER, "--queues=default"]],)

        def measure_rate_and_latency():
            return self.measure_plain_drain(), self.measure_lateness(0, 40, 0.1)

        before = measure_rate_and_latency()
        for index in range(count):
            function = getattr(self, f"build_for_{variant}")(f"other-{index}")
            function.enqueue_many([{}] * JOBS_PER_PARTITION)
        after = measure_rate_and_latency()
        ready_count = self.models.Job.objects.filter(status="ready").count()
        expected = count * JOBS_PER_PARTITION
        assert ready_count == expected, f"Expected {expected} ready jobs, got {ready_count}."
        return list(zip(before, after, strict=True))

    def build_for_unserved_queues(self, name):
        return self.tickers.noop.using(queue_name=name)

    def build_for_unknown_functions(self, name):
        from django_ticker import ticker_function

        return ticker_function(name)(lambda: None)  # Registered in this process only.

    def build_for_paused_queues(self, name):
        self.models.Gate.objects.create(scope="queue", name=name, is_paused=True)
        return self.tickers.noop.using(queue_name=name)

    def measure_idle_with_crons(self, count):
        """Return the CPU percent of an idle worker and its database, with 10 and `count` crons."""

        def measure_cpu(crons):
            cron = self.models.CronTicker
            new_crons = [
                cron(function="noop", expression=f"{n % 60} 3 29 2 *", name=f"{crons}-{n}")
                for n in range(crons)
            ]
            cron.objects.bulk_create(new_crons, batch_size=1000)
            self.analyze_tables()
            counter.reset_counts()
            with self.run_workers():
                self.enqueue("sync", 0)
                counter.wait_for_starts(1)
                time.sleep(6)
                # The database server is a child of the process that started this one.
                processes = psutil.Process().parent().children(recursive=True)
                before = get_cpu_seconds(processes)
                time.sleep(15)
                return 100 * (get_cpu_seconds(processes) - before) / 15

        return measure_cpu(10), measure_cpu(count - 10)

    def measure_worker_memory(self, count):
        """Return a worker's MiB after a tenth of `count` jobs, and after all of them."""
        for start in range(0, count, 10_000):
            self.tickers.sync.enqueue_many([{"n": n} for n in range(start, start + 10_000)])
        counter.reset_counts()
        with self.run_workers() as (worker,):
            sizes = []
            for job_count in (count // 10, count):
                counter.wait_for_starts(job_count, timeout=300)
                processes = get_process_tree(worker.pid)
                sizes.append(sum(each.memory_info().rss for each in processes) / 2**20)
        counter.check_run_counts(count)
        return sizes

    def measure_prune_memory(self, count):
        """Return the MiB in use after pruning a tenth of `count` rows, and the peak."""
        from django_ticker import clock
        from django_ticker.jobs.retention import prune_history

        self.fill_history(count)
        self.analyze_tables()
        sizes = [
            psutil.Process().memory_info().rss / 2**20
            for _ in prune_history(clock.now() + timedelta(days=15))
        ]
        assert not self.models.Job.objects.exists()
        return sizes[len(sizes) // 10], max(sizes)

    def measure_catchup(self):
        """Return the milliseconds to plan a per-second cron after 1 s and 1 week of downtime."""
        from django_ticker import clock
        from django_ticker.scheduling.scheduler import plan_crons

        self.models.CronTicker.objects.create(function="noop", expression="* * * * * *")
        times = []
        for outage in (timedelta(seconds=1), timedelta(weeks=1)):
            now, started_at = clock.now() + outage, time.perf_counter()
            assert plan_crons(now, now)
            times.append(1000 * (time.perf_counter() - started_at))
        return times


if __name__ == "__main__":
    run_workload(Scale)
