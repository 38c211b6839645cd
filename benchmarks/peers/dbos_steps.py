"""DBOS, running the steps of one workflow."""

import sys

import psycopg
from dbos import DBOS

from benchmarks import counter
from benchmarks.base import Benchmark, get_database_url, run_workload


@DBOS.step()
def run_step(n):
    counter.record_start(n)


@DBOS.workflow()
def run_sequence(count):
    for n in range(count):
        run_step(n)


def run_worker(count):
    DBOS(
        config={
            "name": "benchmarks",
            "system_database_url": get_database_url(),
            "db_engine_kwargs": {"pool_pre_ping": False},  # Saves a round trip for each checkout.
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    run_sequence(count)
    DBOS.destroy()


class DBOSSteps(Benchmark):
    def __init__(self):
        self.connection = psycopg.connect(get_database_url(), autocommit=True)

    def has_unfinished_jobs(self):
        query = "SELECT EXISTS (SELECT FROM dbos.workflow_status WHERE status = 'PENDING')"
        return self.connection.execute(query).fetchone()[0]

    def measure_sequence(self, count):
        return count / self.time_drain(count, [["-m", __spec__.name, "work", str(count)]])


if __name__ == "__main__":
    if sys.argv[1] == "work":
        run_worker(int(sys.argv[2]))
    else:
        run_workload(DBOSSteps)
