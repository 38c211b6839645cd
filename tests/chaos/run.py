"""Enqueues jobs for three workers while injecting process, database, network and clock faults."""

import random
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import cycle

import psutil
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import F

from django_ticker import clock, group, sequence
from django_ticker.choices import UNFINISHED
from django_ticker.models import CronTicker, Job
from tests.chaos import jobs
from tests.chaos.audit import find_violations
from tests.support import event_log
from tests.support.clock import set_clock_offset
from tests.support.proxy import Proxy
from tests.support.sessions import get_unprivileged_login, read_only_period, run_sql
from tests.support.waiting import wait_until
from tests.support.workers import Workers

LEASE = 3
WORKER_COUNT = 3
CLOCK_STEP_SECONDS = 40
MODULES = ["tests.chaos.jobs", "tests.chaos.slow_startup", "tests.project.stepped_clock"]
# With this many faults, the default MAX_INTERRUPTIONS would fail some correct jobs.
TICKER = {"LEASE": LEASE, "MAX_INTERRUPTIONS": 1000, "MODULES": MODULES}


class ChaosRun:
    def __init__(self, server, seed, start_methods, excluded_faults):
        self.server, self.rng = server, random.Random(seed)
        self.start_methods, self.excluded_faults = cycle(start_methods), excluded_faults
        self.workers = Workers(server.directory)
        self.live_workers, self.timers, self.enqueued, self.login = [], [], [], {}
        self.proxies = []  # By worker index.
        self.step_back_at = None  # Set while the clock is ahead.

    def run(self, job_count, fault_count):
        call_command("migrate", verbosity=0)
        self.login = get_unprivileged_login()
        every_second = {"function": "plain", "expression": "* * * * * *"}
        CronTicker.objects.create(name="unlocked", catchup="all", **every_second)
        CronTicker.objects.create(
            name="locked", overlap="skip", arguments={"seconds": 1.2}, **every_second
        )
        with ExitStack() as stack:
            if connection.vendor != "sqlite":
                self.proxies = [
                    stack.enter_context(Proxy(self.server.port)) for _ in range(WORKER_COUNT)
                ]
            stack.callback(self.kill_workers)
            self.live_workers = list(map(self.start_worker, range(WORKER_COUNT)))
            faults = self.inject_faults(job_count, fault_count)
            self.wait_and_stop_workers()
        crashes = [
            each.output[-2000:] for each in self.workers.started if each.process.returncode > 0
        ]
        interrupted = Job.objects.filter(interruptions__gt=0).count()
        summary = f"{Job.objects.count():,} jobs, {interrupted:,} interrupted; {dict(faults)}"
        return summary, crashes + list(find_violations(self.enqueued))

    def iter_faults(self):
        """Yield every type in each round, so that a short run has them all."""
        fault_types = [
            self.kill_worker,
            self.kill_executor,
            self.kill_executor,
            self.terminate_worker,
            self.suspend_worker,
            self.cause_outage,
            self.step_clock,
            self.lock_job_table,
            self.start_slow_worker,
            *[self.make_read_only, self.silence_connections] * (connection.vendor != "sqlite"),
        ]
        fault_types = [each for each in fault_types if each.__name__ not in self.excluded_faults]
        while fault_types:
            yield from self.rng.sample(fault_types, len(fault_types))

    def inject_faults(self, job_count, fault_count):
        faults, large_group = Counter(), None
        for iteration, fault in zip(range(fault_count), self.iter_faults(), strict=False):
            if self.step_back_at and time.monotonic() >= self.step_back_at:
                self.step_clock_back()
            self.wait_for_small_backlog()
            self.enqueue_jobs(job_count // fault_count)
            self.enqueue_keyed_jobs(iteration)
            if iteration in (fault_count // 3, fault_count // 2):
                members = (jobs.plain.step() for _ in range(job_count // 10))
                large_group = (
                    group(members).with_child(jobs.plain.step(), "on_any_completed").enqueue()
                )
                self.enqueued.append(large_group.pk)
            time.sleep(self.rng.uniform(0, 1) ** 2)
            if iteration == fault_count // 2:
                wait_until(large_group.children.filter(status="succeeded").exists, 300, 0.05)
                large_group.cancel()
            fault(self.rng.randrange(WORKER_COUNT))
            faults[fault.__name__] += 1
        return faults

    def wait_for_small_backlog(self):
        """Make faults hit workers that are running jobs, not ones that are still starting."""
        backlog = Job.objects.filter(status="ready", group_id=None)
        wait_until(lambda: not backlog[1000:1001].exists(), 300, 0.1)

    def enqueue_jobs(self, count):
        step = jobs.plain.step
        mix = [
            (700, step),
            (100, jobs.async_sleep.step),
            (30, jobs.exactly_once.step),
            (20, jobs.flaky.step),
            (20, lambda: jobs.stateful.step(self.rng.randint(1, 10**6))),
            (20, lambda: jobs.async_stateful.step(self.rng.randint(1, 10**6))),
            (8, lambda: jobs.plain.step(0.5)),
            (20, lambda: jobs.plain.using(run_after=0.5).step(0.02)),
            (10, lambda: jobs.limited.step(self.rng.choice([0, 0.05, 0.3]))),
            (1, lambda: jobs.limited.step(LEASE + 1)),
            (15, jobs.rate_limited.step),
            (
                15,
                lambda: jobs.tenant_limited.step(self.rng.choice([0, 0.3]), self.rng.randrange(3)),
            ),
            (2, jobs.hanging.step),
            (10, lambda: jobs.once.step(0.05)),
            (
                20,
                lambda: sequence(step(), jobs.exactly_once.step(), step()).with_child(
                    step(), "on_failure"
                ),
            ),
            (5, lambda: jobs.fan_out.step().with_child(step())),
            (2, lambda: jobs.plain.using(timeout=600).step(0.3)),
        ]
        weights, builders = zip(*mix, strict=True)
        chains = [build() for build in self.rng.choices(builders, weights, k=count)]
        self.enqueued += [job.pk for job in jobs.plain.enqueue_many(chains)]

    def enqueue_keyed_jobs(self, iteration):
        for _ in range(10):
            requested_at = time.time()
            job = jobs.keyed.using(key=f"shared-{self.rng.randrange(3)}").enqueue(0.02)
            event_log.write_event("enqueue", job=job.pk, requested_at=requested_at)
            self.enqueued.append(job.pk)
        with transaction.atomic():  # No worker can start the first before the second is enqueued.
            ids = {jobs.keyed.using(key=f"new-{iteration}").enqueue().pk for _ in range(2)}
        if len(ids) > 1:
            event_log.write_event("duplicate-key", ids=list(ids))

    def wait_and_stop_workers(self):
        self.step_clock_back()
        for timer in self.timers:
            timer.join()
        # After a step back, the slots before those that ran early are still to be stored.
        early = Job.objects.filter(scheduled_for__gte=F("cron_ticker__next_run_at"))
        wait_until(lambda: not early.exists(), 2 * CLOCK_STEP_SECONDS, 0.5)
        CronTicker.objects.update_unchecked(is_enabled=False)
        wait_until(lambda: not Job.objects.filter(status__in=UNFINISHED).exists(), 600, 0.5)
        for worker in self.live_workers:
            worker.wait_for_output("django-ticker worker")
            worker.stop()

    def kill_workers(self):
        for worker in self.workers.started:
            worker.kill()

    def start_worker(self, index, startup_seconds=0):
        arguments = ["--threads", 4]
        if start_method := next(self.start_methods, None):
            # A forked executor would not repeat the slow start-up.
            arguments += ["--start-method", "spawn" if startup_seconds else start_method]
        database = self.login | ({"PORT": self.proxies[index].port} if self.proxies else {})
        env = {"TEST_STARTUP_SECONDS": str(startup_seconds)}
        return self.workers.start(*arguments, database=database, env=env, TICKER=TICKER)

    def call_later(self, seconds, function, *args):
        self.timers.append(timer := threading.Timer(seconds, function, args))
        timer.start()

    def resume_worker(self, worker):
        event_log.write_event("resume", target=worker.pid)
        worker.resume()

    def step_clock_back(self):
        if self.step_back_at is None:
            return
        time.sleep(max(0, self.step_back_at - time.monotonic()))
        set_clock_offset(0)
        event_log.write_event("step-back")
        self.step_back_at = None
        summaries = Job.objects.filter(status="skipped", metadata__has_key="missed")
        margin = timedelta(seconds=10)
        try:
            wait_until(lambda: not summaries.filter(created_at__gt=clock.now() + margin), 15, 0.1)
        except AssertionError:
            event_log.write_event("unrepaired")

    # The faults. Each takes the index of a worker.

    def kill_worker(self, index):
        self.live_workers[index].send_signal(signal.SIGKILL)
        self.live_workers[index] = self.start_worker(index)

    def kill_executor(self, index):
        with suppress(psutil.NoSuchProcess, IndexError):
            self.rng.choice(self.live_workers[index].get_descendants()).kill()

    def terminate_worker(self, index):
        self.live_workers[index].send_signal(signal.SIGTERM, include_descendants=True)
        self.live_workers[index] = self.start_worker(index)

    def suspend_worker(self, index):
        worker = self.live_workers[index]
        includes_executors = self.rng.random() < 0.5
        suspended_at = time.time()
        worker.send_signal(signal.SIGSTOP, include_descendants=includes_executors)
        event_log.write_event(
            "suspend",
            time=suspended_at,
            target=worker.pid,
            pids=[process.pid for process in worker.get_descendants()],
            includes_executors=includes_executors,
        )
        self.call_later(self.rng.uniform(0.2, 2 * LEASE), self.resume_worker, worker)

    def cause_outage(self, index):
        if connection.vendor == "sqlite":
            with transaction.atomic():
                time.sleep(self.rng.uniform(0, LEASE + 1))
        else:
            connection.close()
            self.server.restart()

    def make_read_only(self, index):
        with read_only_period():
            time.sleep(self.rng.uniform(0.2, LEASE + 1))

    def step_clock(self, index):
        self.step_clock_back()
        event_log.write_event("step-forward")
        set_clock_offset(CLOCK_STEP_SECONDS)
        self.step_back_at = time.monotonic() + self.rng.uniform(1, 4 * LEASE)

    def lock_job_table(self, index):
        seconds = self.rng.uniform(0.2, 2 * LEASE)
        with transaction.atomic():  # On SQLite, this locks every table.
            if connection.vendor == "mysql":
                run_sql(f"LOCK TABLES {Job._meta.db_table} WRITE")
            elif connection.vendor == "postgresql":
                run_sql(f"LOCK TABLE {Job._meta.db_table}")
            time.sleep(seconds)
            if connection.vendor == "mysql":
                run_sql("UNLOCK TABLES")

    def silence_connections(self, index):
        proxy = self.proxies[index]
        # TCP eventually gives up on a peer that does not answer.
        seconds = self.rng.uniform(LEASE, 3 * LEASE)
        self.call_later(seconds, proxy.close_connections, proxy.silence_connections())

    def start_slow_worker(self, index):
        self.live_workers[index].send_signal(signal.SIGTERM)
        self.live_workers[index] = self.start_worker(index, self.rng.uniform(1, LEASE + 1))
