"""Workers that are killed, are suspended or have a skewed clock."""

import signal
import socket
from contextlib import closing
from datetime import timedelta

import psutil
import pytest
from django.db import connection, transaction
from django.utils import timezone

from django_ticker import Status
from django_ticker.models import CronTicker, Job, Worker
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.clock import set_clock_offset
from tests.support.jobs import make_cron, reload_instance
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import has_exited

SHORT_LEASE = {"LEASE": 2}


def test_a_killed_workers_jobs_are_taken_over_after_one_lease(workers):
    killed_worker = workers.start(TICKER=SHORT_LEASE)
    locked = make_cron("@yearly", "gated", overlap="skip")
    jobs = [tickers.gated.enqueue(), locked.run_now(), tickers.gated_single.enqueue()]
    once, blocking_function = tickers.gated_once.enqueue(), tickers.inject_fault.using(timeout=60)
    blocking_function.enqueue("hang in C")
    wait_until(lambda: len(event_log.read_events("start", "inject-fault")) == 5)
    descendants = killed_worker.get_descendants()

    killed_worker.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(has_exited, descendants)))
    lease_end = Worker.objects.get().lease_ends_at
    successor = workers.start(TICKER=SHORT_LEASE)
    Worker.objects.filter(pid=killed_worker.pid).update(
        pid=successor.pid, hostname=socket.gethostname()
    )
    event_log.open_gate()

    for job in jobs:
        assert (wait_for_status(job, Status.SUCCEEDED).interruptions, job.retry_count) == (1, 0)
        assert job.started_at >= lease_end
    assert "at_most_once" in wait_for_status(once, Status.FAILED).reason
    assert len(event_log.read_events("start")) == 7
    wait_for_status(locked.run_now(), Status.SUCCEEDED)


@pytest.mark.parametrize("kills_executors", [False, True])
def test_a_jobs_subprocess_dies_with_its_killed_worker(workers, kills_executors):
    killed_worker = workers.start()
    tickers.inject_fault.enqueue_many([{"fault": "subprocess"}] * 3)
    wait_until(lambda: len(event_log.read_events("child")) == 3)
    children = [psutil.Process(pid) for pid in event_log.get_labels("child")]
    if kills_executors:
        killed_worker.send_signal(signal.SIGSTOP)  # So that it can't clean up after them.
        for executor in {child.parent() for child in children}:
            executor.kill()

    killed_worker.send_signal(signal.SIGKILL)

    wait_until(lambda: all(map(has_exited, children)))


def test_a_job_that_holds_the_gil_for_three_leases_starts_once(workers):
    for worker in [workers.start(TICKER={"LEASE": 1.3}) for _ in range(2)]:
        worker.wait_until_registered()

    job = wait_for_status(tickers.inject_fault.enqueue("hold the GIL"), Status.SUCCEEDED)

    assert (job.interruptions, len(event_log.read_events("inject-fault"))) == (0, 1)


@pytest.mark.only_on("postgresql", "mariadb")
@pytest.mark.parametrize("skew", ["600", "-600"])
def test_a_skewed_clock_starts_nothing_early_and_takes_nothing_over(workers, skew):
    workers.start("--queues", "unskewed", TICKER=SHORT_LEASE)
    unskewed_job = wait_for_status(
        tickers.gated.using(queue_name="unskewed").enqueue(), Status.RUNNING
    )
    settings = SHORT_LEASE | {"MODULES": ["tests.project.skewed_clock"]}
    workers.start(
        "--queues", "default", env={"TEST_SKEW": skew}, TICKER=settings
    ).wait_until_registered()
    skewed_job = tickers.gated.enqueue()

    job = wait_for_status(tickers.mark.using(run_after=4).enqueue(), Status.SUCCEEDED)

    assert event_log.read_events("mark")[0].time - float(skew) >= job.run_after.timestamp()
    assert 0 <= (job.started_at - job.run_after).total_seconds() < 60
    assert reload_instance(unskewed_job).claims == reload_instance(skewed_job).claims == 1


def test_a_suspended_workers_late_outcome_is_ignored_and_it_continues(workers):
    suspended_worker, job = workers.start(TICKER=SHORT_LEASE), tickers.gated.enqueue("first")
    wait_until(lambda: event_log.read_events("start"))
    suspended_worker.suspend()
    Job.objects.update_unchecked(arguments={"label": "second"})
    event_log.open_gate()
    other = workers.start(TICKER=SHORT_LEASE)
    finished_at = wait_for_status(job, Status.SUCCEEDED).finished_at
    other.stop()

    suspended_worker.resume()

    wait_until(lambda: "first" in event_log.get_labels("end"))
    wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)
    suspended_worker.stop()
    assert (reload_instance(job).return_value, job.finished_at) == ("second", finished_at)


@pytest.mark.only_on("postgresql", "mariadb")
def test_an_atomic_job_that_lost_its_claim_writes_nothing(workers):
    suspended_worker, job = (
        workers.start(TICKER=SHORT_LEASE),
        tickers.write_atomically.enqueue("a", gate="gate"),
    )
    wait_until(lambda: event_log.read_events("start"))
    suspended_worker.suspend()
    event_log.open_gate()
    workers.start(TICKER=SHORT_LEASE)
    wait_for_status(job, Status.SUCCEEDED)

    suspended_worker.resume()
    suspended_worker.stop()

    assert len(event_log.read_events("end")) == 2
    assert Note.objects.count() == len(event_log.read_events("committed")) == 1


def test_a_locked_cron_never_overlaps_across_three_workers(workers):
    for _ in range(3):
        workers.start()
    cron = make_cron("* * * * * *", "sleep-for", arguments={"seconds": 1.3}, overlap="skip")

    wait_until(lambda: cron.occurrences.filter(status=Status.SUCCEEDED).count() >= 3)

    assert event_log.get_peak_overlap(event_log.read_events("start", "end")) == 1
    assert cron.occurrences.filter(reason="overlap").count() >= 2


def start_release(workers, name, *arguments):
    return workers.start(
        *arguments,
        env={"TEST_RELEASE": name},
        TICKER={"MODULES": ["tests.project.release"], "LEASE": 6},
    )


def test_eight_processes_seeding_at_once_leave_one_row(workers):
    started = [start_release(workers, "old", "--once") for _ in range(8)]

    assert [(worker.wait(), "ERROR" in worker.output) for worker in started] == [(0, False)] * 8
    assert sorted(CronTicker.objects.values_list("name", flat=True)) == ["seeded", "tick"]


def test_a_rolling_deploy_and_its_rollback(workers):
    def wait_for_runs(label):
        event_count = len(event_log.read_events("mark"))
        wait_until(lambda: event_log.get_labels("mark")[event_count:][-2:] == [label] * 2)

    old = start_release(workers, "old")
    wait_for_runs("old")
    CronTicker.objects.filter(name="tick").update(priority=9)
    waiting = Job.objects.create(function="only-new")
    wait_until(lambda: "has this function" in reload_instance(waiting).reason)

    new = start_release(workers, "new")
    wait_for_runs("new")
    assert wait_for_status(waiting, Status.SUCCEEDED).claims == 1
    new.stop()
    wait_for_runs("old")
    old.stop()

    assert CronTicker.objects.get(name="tick").priority == 9
    slots = [entry.slot for entry in event_log.read_events("mark")]
    assert len(slots) == len(set(slots))


STEPPED_CLOCK = {"LEASE": 3, "MODULES": ["tests.project.stepped_clock"]}


def wait_for_renewals(count):
    heartbeats = set()

    def count_renewals():
        heartbeats.add(Worker.objects.order_by("pk")[0].heartbeat_at)
        return len(heartbeats) > count

    wait_until(count_renewals)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_a_clock_that_steps_forward_takes_no_job_from_a_live_worker(workers, worker_count):
    for worker in [workers.start(TICKER=STEPPED_CLOCK) for _ in range(worker_count)]:
        worker.wait_until_registered()
    jobs = [*tickers.gated_single.enqueue_many([{}] * 2), tickers.gated.enqueue()]
    wait_until(lambda: len(event_log.read_events("start")) == 2)
    wait_for_renewals(5)  # From here on, a worker may rescue jobs.

    set_clock_offset(40)
    wait_for_renewals(8)

    assert len(event_log.read_events("start")) == 2
    event_log.open_gate()
    assert [wait_for_status(job, Status.SUCCEEDED).interruptions for job in jobs] == [0] * 3


def test_a_cron_and_a_rescue_go_on_after_a_clock_that_was_a_day_ahead(workers):
    cron = make_cron("* * * * * *")
    runs = cron.occurrences.filter(status=Status.SUCCEEDED)
    workers.start("--queues", "default", TICKER=STEPPED_CLOCK)
    killed_worker = workers.start("--queues", "other", TICKER=STEPPED_CLOCK)
    job = tickers.gated.using(queue_name="other").enqueue()
    wait_until(lambda: event_log.read_events("start") and runs.exists())
    tomorrow = timezone.now() + timedelta(hours=23)
    set_clock_offset(86_400)
    wait_until(lambda: runs.filter(scheduled_for__gt=tomorrow).count() >= 3)
    killed_worker.kill()

    set_clock_offset(0)

    corrected = runs.filter(scheduled_for__range=(timezone.now(), tomorrow))
    wait_until(lambda: corrected.count() >= 3)
    wait_until(lambda: reload_instance(job).interruptions == 1)


@pytest.mark.only_on("postgresql", "mariadb")
def test_a_lock_on_the_job_table_does_not_expire_the_lease(workers):
    for _ in range(2):
        workers.start(TICKER=SHORT_LEASE).wait_until_registered()
    job = tickers.gated_single.enqueue()
    wait_until(lambda: event_log.read_events("start"))
    holder = connection.copy()
    statements = {
        "mysql": "LOCK TABLES django_ticker_job WRITE",
        "postgresql": "BEGIN; LOCK TABLE django_ticker_job",
    }

    with closing(holder):
        holder.cursor().execute(statements[connection.vendor])
        wait_for_renewals(12)  # Two leases.
        assert Worker.objects.filter_alive().count() == 2
    event_log.open_gate()

    assert wait_for_status(job, Status.SUCCEEDED).claims == 1


def test_a_resumed_worker_kills_its_limited_job_without_the_database(workers):
    worker = workers.start(TICKER=SHORT_LEASE)
    tickers.gated_single.enqueue()
    executor = psutil.Process(wait_until(lambda: event_log.read_events("start"))[0].pid)
    worker.suspend()
    wait_until(lambda: not Worker.objects.filter_alive().exists())

    with transaction.atomic():
        Worker.objects.update(threads=0)  # Its lock keeps the worker from renewing.
        worker.resume()

        wait_until(lambda: has_exited(executor), timeout=10)
