"""PgQueuer, with asyncpg, uvloop, a pool and batches of 1,000."""

import asyncio
import signal
import sys
import time
from datetime import timedelta

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks import counter
from benchmarks.base import Benchmark, get_database_url, run_workload


async def run_worker():
    async with asyncpg.create_pool(get_database_url()) as pool:
        manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))

        @manager.entrypoint("sync")
        async def sync(job):
            await asyncio.to_thread(counter.record_start, int(job.payload))

        @manager.entrypoint("async")
        async def asynchronous(job):
            counter.record_start(int(job.payload))

        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        await manager.run(batch_size=1000)


class PgQueuer(Benchmark):
    configurations = ([["-m", __spec__.name, "work"]],)

    def __init__(self):
        self.run_coroutine = uvloop.new_event_loop().run_until_complete
        self.run_coroutine(self.connect())

    async def connect(self):
        self.connection = await asyncpg.connect(get_database_url())
        self.queries = Queries(AsyncpgDriver(self.connection))
        await self.queries.install()

    def enqueue(self, kind, n, delay=0):
        self.run_coroutine(self.queries.enqueue(kind, b"%d" % n, 0, timedelta(seconds=delay)))

    def enqueue_many(self, kind, numbers):
        payloads = [b"%d" % n for n in numbers]
        entrypoint, keys = ("sync", list(map(str, numbers))) if kind == "keys" else (kind, None)
        self.run_coroutine(
            self.queries.enqueue(
                [entrypoint] * len(payloads), payloads, [0] * len(payloads), dedupe_key=keys
            )
        )

    def measure_enqueue_rate(self, size, batches):
        if size > 1:
            return super().measure_enqueue_rate(size, batches)

        async def enqueue_in_one_coroutine():  # Avoids starting the loop for each call.
            started_at = time.perf_counter()
            for n in range(batches):
                await self.queries.enqueue("sync", b"%d" % n)
            return batches / (time.perf_counter() - started_at)

        return self.run_coroutine(enqueue_in_one_coroutine())

    def has_unfinished_jobs(self):
        return self.run_coroutine(self.connection.fetchval("SELECT EXISTS (SELECT FROM pgqueuer)"))


if __name__ == "__main__":
    if sys.argv[1] == "work":
        uvloop.run(run_worker())
    else:
        run_workload(PgQueuer)
