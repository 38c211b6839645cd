"""APScheduler, with its jobs stored in PostgreSQL."""

import sys

from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.schedulers.blocking import BlockingScheduler

from benchmarks import counter
from benchmarks.base import Benchmark, get_database_url, run_workload


def get_options():
    store = SQLAlchemyJobStore(get_database_url().replace("postgresql", "postgresql+psycopg", 1))
    return {
        "jobstores": {"default": store},
        "job_defaults": {"misfire_grace_time": 60},
        "timezone": "UTC",
    }


class APScheduler(Benchmark):
    configurations = ([["-m", __spec__.name, "work"]],)

    def add_crons(self, count, second):
        scheduler = BackgroundScheduler(**get_options())
        scheduler.start(paused=True)
        for n in range(count):
            scheduler.add_job(counter.record_start, "cron", [n], second=second)
        scheduler.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "work":
        BlockingScheduler(**get_options()).start()
    else:
        run_workload(APScheduler)
