"""Huey on SQLite. It deletes a job when it dequeues it, and stores no outcome."""

from huey import SqliteHuey

from benchmarks import counter
from benchmarks.base import DATABASE, Benchmark, run_workload

huey = SqliteHuey(filename=DATABASE["NAME"])
sync = huey.task()(counter.record_start)


class Huey(Benchmark):
    configurations = tuple(
        [["-m", "huey.bin.huey_consumer", f"{__spec__.name}.huey", "--quiet", *options]]
        for options in ([], ["-w", "4"], ["-w", "2", "-k", "process"])
    )

    def enqueue(self, kind, n, delay=0):
        sync(n)

    def has_unfinished_jobs(self):
        return huey.pending_count() > 0


if __name__ == "__main__":
    run_workload(Huey)
