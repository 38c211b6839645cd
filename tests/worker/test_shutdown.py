import os
import random
import signal
import time

import psutil
import pytest
from django.db import connection

from django_ticker import Status
from django_ticker.models import Job, Worker
from tests.project import worker_jobs
from tests.project.app import tickers
from tests.support import event_log
from tests.support.jobs import reload_instance
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import has_exited


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_running_jobs_finish_and_no_more_are_claimed(workers, signal_number):
    worker, job = workers.start(), tickers.gated.enqueue()
    wait_until(lambda: event_log.read_events("start"))

    worker.send_signal(signal_number, include_descendants=True)
    worker.wait_for_output("Stopping")
    later = tickers.noop.enqueue()
    event_log.open_gate()

    assert worker.wait() == 0
    assert (reload_instance(job).status, reload_instance(later).status) == (
        Status.SUCCEEDED,
        Status.READY,
    )
    assert not Worker.objects.exists()


@pytest.mark.parametrize("uses_grace_period", [True, False])
def test_a_forced_shutdown_releases_jobs_without_using_a_retry(workers, uses_grace_period):
    worker = workers.start(*["--shutdown-grace", 0.2] * uses_grace_period)
    jobs = [tickers.gated.enqueue(), tickers.async_gated.enqueue()]
    once = tickers.gated_once.enqueue()
    wait_until(lambda: len(event_log.read_events("start")) == 3)

    worker.send_signal(signal.SIGTERM)
    worker.wait_for_output("Stopping")
    if not uses_grace_period:
        worker.send_signal(signal.SIGTERM)

    assert worker.wait() == 0
    assert {(reload_instance(job).status, job.retry_count, job.interruptions) for job in jobs} == {
        (Status.READY, 0, 0)
    }
    assert reload_instance(once).status == Status.FAILED


@pytest.mark.timeout(400)
def test_sigterm_at_random_times(workers):
    rng = random.Random(4)
    for iteration in range(int(os.environ.get("TEST_SIGTERMS", 12))):
        if Job.objects.filter(status=Status.READY).count() < 5000:
            tickers.mark.enqueue_many([{}] * 20_000)
        tickers.sleep_for.using(timeout=30, priority=1).enqueue(seconds=0.05)
        worker = workers.start()
        worker.wait_for_output("django-ticker worker")
        time.sleep(rng.uniform(0, 0.8))  # Randomizes when SIGTERM arrives.
        descendants = worker.get_descendants()

        if iteration % 3 == 0:
            os.killpg(worker.pid, signal.SIGTERM)
        else:
            worker.send_signal(signal.SIGTERM, include_descendants=iteration % 3 == 1)

        assert worker.wait(15) == 0, worker.output
        assert all(map(has_exited, descendants))
        assert not Job.objects.filter(status=Status.RUNNING).exists()
    job_ids = [entry.job for entry in event_log.read_events("mark")]
    assert (
        len(job_ids)
        == len(set(job_ids))
        == Job.objects.filter(function="mark", status=Status.SUCCEEDED).count()
    )


def test_reload_loads_new_code_and_waits_while_it_is_broken(workers, tmp_path):
    code = "from django_ticker import ticker_function\nticker_function('version')(lambda: {})\n"
    module = tmp_path / "changing.py"
    module.write_text(code.format(1))
    worker = workers.start("--reload", TICKER={"MODULES": ["changing"]})
    assert (
        wait_for_status(Job.objects.create(function="version"), Status.SUCCEEDED).return_value == 1
    )

    module.write_text("not python")
    worker.wait_for_output("Waiting for the code to be fixed")
    module.write_text(code.format(22))

    assert (
        wait_for_status(Job.objects.create(function="version"), Status.SUCCEEDED).return_value == 22
    )
    worker.stop()


@pytest.mark.parametrize("fault", ["background", "forked background"])
def test_a_clean_exit_does_not_kill_a_jobs_background_process(workers, fault):
    job = tickers.inject_fault.enqueue(fault)

    workers.run_once()

    background = psutil.Process(wait_for_status(job, Status.SUCCEEDED).return_value)
    with pytest.raises(psutil.TimeoutExpired):
        background.wait(0.2)  # A kill would have been sent by now, but maybe not delivered.
    assert not has_exited(background)
    background.kill()


@pytest.mark.only_on("postgresql", "mariadb")
def test_shutdown_during_an_outage_logs_pending_and_discarded_outcomes(workers, server):
    worker = workers.start()
    job = tickers.gated.enqueue()
    wait_until(lambda: event_log.read_events("start"))
    connection.close()
    server.stop()
    try:
        event_log.open_gate()
        worker.wait_for_output("Waiting for the database")
        worker.send_signal(signal.SIGTERM)
        worker.wait_for_output("Not exiting until the database has the outcomes")
        worker.send_signal(signal.SIGTERM)
        assert worker.wait() == 0
    finally:
        server.start()

    assert f"count as interrupted: {job.pk}" in worker.output


def test_jobs_see_the_stop_and_a_forced_one_runs_their_finally_blocks(workers):
    worker = workers.start(TICKER={"MODULES": ["tests.project.worker_jobs"]})
    jobs = [
        worker_jobs.sleep_until_stopped.enqueue(),
        worker_jobs.sleep_until_stopped.using(timeout=600).enqueue(),
        worker_jobs.async_sleep_until_stopped.enqueue(),
    ]
    wait_until(lambda: len(event_log.read_events("start")) == 3)

    worker.send_signal(signal.SIGTERM)
    wait_until(lambda: len(event_log.read_events("stopping")) == 3)
    assert not event_log.read_events("end")
    worker.send_signal(signal.SIGTERM)

    assert worker.wait() == 0
    assert event_log.get_labels("end") == [False] * 3
    assert {(reload_instance(job).status, job.retry_count, job.interruptions) for job in jobs} == {
        (Status.READY, 0, 0)
    }
