"""Celery's prefork pool, with Redis as the broker and the result backend."""

import json
import os

from celery import Celery as CeleryApp
from redis import Redis

from benchmarks.base import run_workload
from benchmarks.django_base import DjangoBenchmark
from benchmarks.peers.redis_server import RedisServer


def build_configuration(worker_count, concurrency, prefetch_multiplier):
    command = [
        *("-m", "celery", "--app=benchmarks.peers.celery_app", "worker", "--pool=prefork"),
        *("--without-gossip", "--without-mingle", "--without-heartbeat"),
        f"--concurrency={concurrency}",
        f"--prefetch-multiplier={prefetch_multiplier}",
    ]
    return [[*command, f"--hostname=worker-{index}"] for index in range(worker_count)]


class Celery(DjangoBenchmark):
    configurations = (
        build_configuration(worker_count=2, concurrency=1, prefetch_multiplier=64),
        build_configuration(worker_count=2, concurrency=2, prefetch_multiplier=64),
        build_configuration(worker_count=1, concurrency=4, prefetch_multiplier=64),
    )

    def __init__(self):
        super().__init__()
        # With a backend, the producer would subscribe to each result, at a cost to Redis.
        self.producer = CeleryApp(broker=os.environ["BENCH_BROKER"], fixups=[])
        self.results = Redis.from_url(os.environ["BENCH_RESULTS"])
        self.enqueued_count = 0

    def enqueue(self, kind, n, delay=0):
        self.producer.send_task(kind, [n])
        self.enqueued_count += 1

    def has_unfinished_jobs(self):
        return self.results.dbsize() < self.enqueued_count

    def check_outcomes(self):
        results = self.results.mget(self.results.keys())
        statuses = {json.loads(result)["status"] for result in results}
        assert statuses == {"SUCCESS"}, f"Expected only the status SUCCESS, got {statuses}."

    def measure_drain(self, kind, count):
        os.environ["BENCH_KIND"] = kind
        return super().measure_drain(kind, count)


if __name__ == "__main__":
    with RedisServer() as server:
        os.environ.update(BENCH_BROKER=f"{server.url}/0", BENCH_RESULTS=f"{server.url}/1")
        run_workload(Celery)
