"""A timeout unwinds its job, or else kills it, and affects no other."""

import psutil
import pytest

from django_ticker import Status
from django_ticker.models import Job
from tests.project import worker_jobs
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.jobs import reload_instance
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import has_exited

TICKER = {"MODULES": ["tests.project.worker_jobs", "tests.project.receivers"]}


@pytest.mark.parametrize("how", ["sleep", "except Exception"])
def test_a_timeout_runs_finally_and_replaces_the_executor(workers, how):
    worker = workers.start(TICKER=TICKER)
    job = worker_jobs.timed.enqueue(how)
    executor = psutil.Process(wait_until(lambda: event_log.read_events("start"))[0].pid)

    assert wait_for_status(job, Status.FAILED).reason.endswith("timed out after 0.5 s.")

    assert [entry.event for entry in event_log.read_events("end", "caught")] == ["end"]
    assert "time.sleep(600)" in job.attempt_logs.get().traceback
    wait_until(lambda: has_exited(executor))
    assert "JobTimeout False" in [entry.detail for entry in event_log.read_events("signal")]
    assert f"Replacing executor {executor.pid}: a job of timed timed out." in worker.output


def test_an_atomic_job_that_swallows_its_timeout_fails_and_rolls_back(workers):
    job = worker_jobs.timed_atomic.enqueue("return")

    workers.run_once(TICKER=TICKER)

    assert reload_instance(job).reason.startswith("JobTimeout")
    assert not Note.objects.exists()


def test_a_job_that_ignores_its_timeout_is_interrupted_once_and_then_killed(workers):
    job = worker_jobs.timed.enqueue("ignore")

    workers.run_once(TICKER=TICKER)

    assert reload_instance(job).reason.startswith("JobTimeout")
    assert [entry.event for entry in event_log.read_events("end", "caught")] == ["caught"]


@pytest.mark.only_on("postgresql")
def test_finally_can_query_after_a_timeout_in_a_query(workers):
    job = worker_jobs.timed.enqueue("query")

    workers.run_once(TICKER=TICKER)

    assert reload_instance(job).reason.startswith("JobTimeout")
    assert Note.objects.get().text == "cleaned up"


def test_a_job_that_runs_alone_is_on_the_main_thread_of_a_started_executor(workers):
    jobs = [worker_jobs.timed.enqueue(), worker_jobs.isolated.enqueue()]

    workers.run_once(TICKER=TICKER)

    assert [reload_instance(job).return_value for job in jobs] == [True, True]
    started_at = {entry.pid: entry.time for entry in event_log.read_events("executor")}
    assert len(started_at) == len(event_log.read_events("executor"))
    assert all(started_at[entry.pid] < entry.time for entry in event_log.read_events("start"))


@pytest.mark.parametrize("how", ["sleep", "hang in C", "crash"])
def test_one_job_of_a_prefetched_batch_takes_no_other_with_it(workers, how):
    worker_jobs.timed.enqueue_many([{}] * 1000)
    bad_job = worker_jobs.timed.enqueue(how)
    worker_jobs.timed.enqueue_many([{}] * 1000)

    workers.run_once("--threads", 2, TICKER={"MODULES": ["tests.project.worker_jobs"]})

    assert reload_instance(bad_job).status == Status.FAILED
    others = Job.objects.exclude(pk=bad_job.pk)
    assert set(others.values_list("status", "interruptions")) == {(Status.SUCCEEDED, 0)}
    assert event_log.get_labels("start").count("") == 2000


def test_an_async_job_that_blocks_its_loop_past_its_timeout_is_killed(workers):
    workers.start(TICKER=TICKER)
    others = [tickers.gated.enqueue(), tickers.async_gated.enqueue()]

    job = wait_for_status(worker_jobs.block_loop.using(timeout=0.2).enqueue(), Status.FAILED)

    assert job.reason.startswith("JobTimeout")
    event_log.open_gate()
    assert [wait_for_status(each, Status.SUCCEEDED).interruptions for each in others] == [0, 0]


def test_an_async_job_may_clean_up_at_length_after_its_timeout(workers):
    job = worker_jobs.clean_up_slowly.enqueue()

    workers.run_once(TICKER=TICKER)

    assert reload_instance(job).reason.startswith("JobTimeout")
    assert len(event_log.read_events("end")) == 1


def test_an_async_job_that_returns_late_from_blocking_has_timed_out(workers):
    job = worker_jobs.block_loop.using(timeout=0.1).enqueue(seconds=0.5)

    workers.run_once(TICKER=TICKER)

    assert reload_instance(job).reason.startswith("JobTimeout")
