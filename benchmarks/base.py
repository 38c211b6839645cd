"""The adapter interface for django-ticker and its peers, and the workloads that they share."""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks import counter
from benchmarks.processes import get_process_tree

DATABASE = json.loads(os.environ["BENCH_DATABASE"])
WORKER_LOG = Path(os.environ["BENCH_DIRECTORY"], "workers.log")


class Benchmark:
    # Each is a list of worker commands to run concurrently. A drain reports the fastest.
    configurations = ()

    def enqueue(self, kind, n, delay=0):
        raise NotImplementedError

    def enqueue_many(self, kind, numbers):
        for n in numbers:
            self.enqueue(kind, n)

    def has_unfinished_jobs(self):
        """Return whether any job's outcome is not stored yet."""
        raise NotImplementedError

    def check_outcomes(self):
        """Raise `AssertionError` if a drained job did not succeed."""

    def add_crons(self, count, second):
        raise NotImplementedError

    def analyze_tables(self):
        """Update the planner's statistics, as autovacuum would."""
        if "postgresql" in DATABASE["ENGINE"]:
            import psycopg

            with psycopg.connect(get_database_url(), autocommit=True) as connection:
                connection.execute("VACUUM ANALYZE")
                connection.execute("CHECKPOINT")

    @contextmanager
    def run_workers(self, configuration=None):
        log = WORKER_LOG.open("w+")
        streams = {"stdout": log, "stderr": log}
        commands = configuration or self.configurations[0]
        workers = [subprocess.Popen([sys.executable, *each], **streams) for each in commands]
        try:
            yield workers
        except AssertionError as error:
            error.add_note(WORKER_LOG.read_text()[-3000:])
            raise
        finally:
            log.close()
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.wait()

    def time_drain(self, count, configuration=None):
        """Return the seconds from the first job's start until the last outcome is stored."""
        counter.reset_counts()
        with self.run_workers(configuration):
            starts = counter.wait_for_starts(count)
            while self.has_unfinished_jobs():
                time.sleep(0.004)
            finished_at = time.time()
        counter.check_run_counts(count)
        self.check_outcomes()
        return finished_at - min(starts)

    # Workloads.

    def measure_drain(self, kind, count):
        rates = []
        for configuration in self.configurations:
            for start in range(0, count, 1000):
                self.enqueue_many(kind, range(start, min(count, start + 1000)))
            self.analyze_tables()
            rates.append(count / self.time_drain(count, configuration))
        return max(rates)

    def measure_enqueue_rate(self, size, batches):
        self.enqueue("sync", 0)
        started_at = time.perf_counter()
        for n in range(batches):
            self.enqueue("sync", n) if size == 1 else self.enqueue_many("sync", range(size))
        return size * batches / (time.perf_counter() - started_at)

    def measure_lateness(self, delay, count, interval):
        """Return the median milliseconds from a job's due time to its start, on an idle worker."""
        rng, due = random.Random(1), []
        counter.reset_counts()
        with self.run_workers():
            self.enqueue("sync", 0)
            counter.wait_for_starts(1)
            for n in range(1, count + 1):
                time.sleep(interval * rng.uniform(0.5, 1.5))
                due.append(time.time() + delay)
                self.enqueue("sync", n, delay)
            starts = counter.wait_for_starts(count + 1)[1:]
        counter.check_run_counts(count + 1)
        return 1000 * statistics.median(map(float.__sub__, starts, due, strict=True))

    def measure_cron_burst(self, count):
        """Return the milliseconds from a slot shared by `count` crons to the last job's start."""
        counter.reset_counts()
        slot = int(time.time()) + 6
        self.add_crons(count, slot % 60)
        with self.run_workers():
            last = max(counter.wait_for_starts(count))
        counter.check_run_counts(count)
        return 1000 * (last - slot)

    def measure_idle(self, seconds):
        """Return statements per second, MiB and CPU percent. The server must log statements."""
        log = Path(os.environ["BENCH_DIRECTORY"], "server.log")
        counter.reset_counts()
        with self.run_workers() as workers:
            self.enqueue("sync", 0)
            counter.wait_for_starts(1)
            time.sleep(7)
            processes = get_process_tree(workers[0].pid)

            def read_counters():
                text = log.read_text() if log.exists() else ""
                statements = text.count("LOG:  statement") + text.count("LOG:  execute")
                return statements, sum(sum(each.cpu_times()[:2]) for each in processes)

            before = read_counters()
            time.sleep(seconds)
            statements, cpu = map(
                lambda a, b: (a - b) / seconds, read_counters(), before, strict=True
            )
            return statements, sum(each.memory_info().rss for each in processes) / 2**20, 100 * cpu


def get_database_url():
    return "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**DATABASE)


def run_workload(benchmark_class):
    """Run the workload named on the command line, and print its result as JSON."""
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(getattr(benchmark_class(), name)(*arguments)))
