"""No job can terminate the worker or change another job's outcome."""

import psutil
import pytest

from django_ticker import Status
from django_ticker.models import Job, Worker
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.jobs import reload_instance
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import has_exited


def wait_until_all_succeed(function):
    wait_until(
        lambda: not Job.objects.filter(function=function).exclude(status=Status.SUCCEEDED).exists()
    )


@pytest.mark.parametrize(
    ("fault", "cause"), [("os._exit", "exit code 3"), ("segfault", "signal 11")]
)
def test_a_crashing_job_fails_after_three_attempts_and_other_jobs_succeed(workers, fault, cause):
    worker = workers.start()
    other_job = wait_for_status(tickers.gated.enqueue(), Status.RUNNING)
    wait_until(lambda: event_log.read_events("start"))
    tickers.noop.enqueue_many([{}] * 2000)

    crashing_job = wait_for_status(
        tickers.inject_fault.using(retries=5).enqueue(fault), Status.FAILED
    )

    assert cause in crashing_job.reason
    assert (crashing_job.retry_count, crashing_job.attempt_logs.count()) == (0, 3)
    assert len(event_log.read_events("inject-fault")) == 3
    event_log.open_gate()
    assert wait_for_status(other_job, Status.SUCCEEDED).interruptions == 1
    wait_until_all_succeed("noop")
    assert Job.objects.filter(function="noop", interruptions__gt=0).count() < 1000
    worker.stop()


def test_malformed_errors_are_stored_without_affecting_their_batch(workers):
    expected = {
        "sys.exit": "SystemExit: 3",
        "NUL": "ValueError: a\\x00b",
        "surrogate": "ValueError: a\\ud800b",
        "20 MB": "ValueError: first",
        "unprintable": "UnprintableError: (Its text could not be read.)",
        "open transaction": "TransactionManagementError: The function left a transaction open",
        "raw transaction": "TransactionManagementError: The function left a transaction open",
    }
    jobs = {}
    for fault in [*expected, "NaN", "close the connection"]:
        jobs[fault] = tickers.inject_fault.enqueue(fault)
        tickers.inspect_and_mutate_state.enqueue()
        tickers.write_atomically.enqueue(fault)
    retried_job = tickers.finish_with.using(retries=10_000).enqueue("failed")
    Job.objects.filter(pk=retried_job.pk).update_unchecked(retry_count=9000)

    workers.run_once("--threads", 1)

    for fault, reason in expected.items():
        assert (reload_instance(jobs[fault]).status, jobs[fault].reason[: len(reason)]) == (
            Status.FAILED,
            reason,
        )
    large_attempt = jobs["20 MB"].attempt_logs.get()
    assert (
        max(
            len(text.encode())
            for text in (large_attempt.error, large_attempt.traceback, large_attempt.log)
        )
        <= 64 * 1024
    )
    assert large_attempt.error.endswith("last")
    assert reload_instance(jobs["NaN"]).status == Status.SUCCEEDED
    assert reload_instance(retried_job).status == Status.SCHEDULED
    assert set(Note.objects.values_list("text", flat=True)) == set(jobs)
    wait_until_all_succeed("inspect-and-mutate-state")


def test_a_timeout_stops_a_job_hung_in_c_and_no_other(workers):
    workers.start(TICKER={"MODULES": ["tests.project.receivers"]})
    other_job = tickers.gated.enqueue()

    job = tickers.inject_fault.using(timeout=0.3, retries=1, retry_intervals=[0]).enqueue(
        "hang in C"
    )

    assert "timed out after 0.3 s" in wait_for_status(job, Status.FAILED).reason
    assert len(event_log.read_events("inject-fault")) == 2
    event_log.open_gate()
    assert wait_for_status(other_job, Status.SUCCEEDED).claims == 1

    def get_failures():
        return [each.detail for each in event_log.read_events("signal") if each.label == "failed"]

    wait_until(lambda: get_failures() == ["JobTimeout True", "JobTimeout False"])
    assert "The job timed out after 0.3 s." in {
        each.text for each in event_log.read_events("signal")
    }


def test_a_job_that_is_killed_keeps_its_log(workers):
    workers.start()

    job = wait_for_status(tickers.report.using(timeout=1).enqueue(blocks=True), Status.FAILED)

    assert "A printed line." in job.attempt_logs.get().log


def test_a_short_timeout_does_not_count_the_start_of_a_process(workers):
    jobs = tickers.remind.using(timeout=0.1).enqueue_many([{"order_id": "0" * 32}] * 20)

    workers.run_once()

    assert {reload_instance(job).status for job in jobs} == {Status.SUCCEEDED}


def test_a_timeout_kills_the_jobs_subprocesses(workers):
    workers.start()
    job = tickers.inject_fault.using(timeout=1.5).enqueue("subprocess")
    child = psutil.Process(wait_until(lambda: event_log.get_labels("child"))[0])

    wait_for_status(job, Status.FAILED)

    wait_until(lambda: has_exited(child))


def test_a_job_can_use_a_multiprocessing_pool(workers):
    job = tickers.inject_fault.enqueue("pool")

    workers.run_once()

    assert reload_instance(job).return_value == [1, 4, 9]


def test_the_worker_continues_while_a_job_never_releases_the_gil(workers):
    workers.start()
    tickers.inject_fault.enqueue("hang in C")
    wait_until(lambda: event_log.read_events("inject-fault"))

    assert wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED).interruptions == 0


def test_an_executor_over_max_memory_is_replaced_without_interruptions(workers):
    workers.start("--max-memory", 140)
    other_job = tickers.gated.enqueue()
    wait_for_status(tickers.inject_fault.enqueue("leak"), Status.SUCCEEDED)
    leaking_process = psutil.Process(event_log.read_events("inject-fault")[0].pid)

    wait_until(
        lambda: (
            wait_for_status(tickers.mark.enqueue(), Status.SUCCEEDED)
            and event_log.read_events("mark")[-1].pid != leaking_process.pid
        )
    )
    event_log.open_gate()

    assert wait_for_status(other_job, Status.SUCCEEDED).claims == 1
    wait_until(lambda: has_exited(leaking_process))


def test_an_isolated_job_has_its_own_process(workers):
    workers.start()
    tickers.gated_isolated.enqueue_many([{}] * 2)
    tickers.gated.enqueue()

    wait_until(lambda: len(event_log.read_events("start")) == 3)

    assert len({entry.pid for entry in event_log.read_events("start")}) == 3


def test_no_claimed_job_waits_behind_a_slow_one_while_another_worker_is_idle(workers):
    workers.start("--threads", 1)
    tickers.gated.enqueue_many(
        [{"gate": "open"}] * 3000 + [{"label": "slow"}] + [{"gate": "open"}] * 3000
    )
    event_log.open_gate("open")
    wait_until(lambda: "slow" in event_log.get_labels("start"))

    workers.start()

    wait_until(lambda: Job.objects.exclude(status=Status.SUCCEEDED).count() == 1)
    assert len(event_log.read_events("start")) == 6001


def test_a_sync_call_that_outlives_its_timed_out_job_blocks_no_later_job(workers):
    workers.start("--threads", 1)

    wait_for_status(tickers.block_sync_thread.using(timeout=0.2).enqueue(), Status.FAILED)

    wait_for_status(tickers.async_mark.enqueue(), Status.SUCCEEDED)


def test_interrupted_async_jobs_get_no_more_processes_than_there_are_threads(workers):
    tickers.async_gated.enqueue_many([{}] * 10)
    Job.objects.update_unchecked(interruptions=1)
    workers.start("--threads", 2)

    wait_until(lambda: len(event_log.read_events("start")) == 2)
    wait_until(lambda: Job.objects.filter(status=Status.RUNNING).count() == 2)
    event_log.open_gate()

    wait_until_all_succeed("async-gated")
    assert len({entry.pid for entry in event_log.read_events("start")}) == 2


def test_a_hung_receiver_or_log_handler_stops_nothing(workers):
    worker = workers.start(TICKER={"MODULES": ["tests.project.hanging"], "LEASE": 1})

    wait_for_status(tickers.finish_with.enqueue("failed"), Status.FAILED)
    receiver = psutil.Process(wait_until(lambda: event_log.read_events("hanging receiver"))[0].pid)

    wait_until(lambda: has_exited(receiver))
    assert (
        Worker.objects.filter_alive().get().pid
        == event_log.read_events("hanging handler")[0].pid
        == worker.pid
    )
    wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)


def test_an_isolated_job_may_grow_past_the_memory_limit(workers):
    worker = workers.start("--max-memory", 140)

    jobs = tickers.inject_fault.using(timeout=60).enqueue_many([{"fault": "leak"}] * 2)

    assert [wait_for_status(job, Status.SUCCEEDED).claims for job in jobs] == [1, 1]
    worker.wait_for_output("over --max-memory 140")
