import pytest

from django_ticker import Status
from tests.project.app import tickers
from tests.support import event_log
from tests.support.jobs import reload_instance
from tests.support.waiting import wait_for_status, wait_until


def wait_for_start(job):
    wait_until(lambda: str(job.pk) in [entry.job for entry in event_log.read_events("start")])
    return job


@pytest.mark.parametrize("function", [tickers.gated, tickers.async_gated], ids=repr)
def test_a_job_that_checks_for_cancellation_is_not_killed(workers, function):
    workers.start(TICKER={"CANCEL_GRACE": 600})
    job = wait_for_start(function.using(retries=3).enqueue(checks_cancellation=True))

    job.cancel()

    wait_for_status(job, Status.CANCELLED)
    assert len(event_log.read_events("end")) == 1


def test_an_async_job_that_ignores_cancellation_is_the_only_one_stopped(workers):
    workers.start(TICKER={"CANCEL_GRACE": 0.1})
    job, other_job = (wait_for_start(tickers.async_gated.enqueue()) for _ in range(2))

    job.cancel()

    wait_for_status(job, Status.CANCELLED)
    assert (reload_instance(other_job).status, other_job.claims) == (Status.RUNNING, 1)


def test_a_sync_job_that_ignores_cancellation_is_killed_after_other_jobs_finish(workers):
    workers.start("--threads", 2, TICKER={"CANCEL_GRACE": 0.1})
    job, other_job = (
        wait_for_start(tickers.gated.enqueue(gate="never")),
        wait_for_start(tickers.gated.enqueue()),
    )

    job.cancel()

    wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)  # Uses the freed capacity.
    assert reload_instance(job).status == Status.RUNNING
    event_log.open_gate()
    assert wait_for_status(other_job, Status.SUCCEEDED).claims == 1
    wait_for_status(job, Status.CANCELLED)


def test_a_job_that_returns_before_it_is_killed_succeeds(workers):
    workers.start()
    job = wait_for_start(tickers.gated.enqueue())

    job.cancel()
    event_log.open_gate()

    wait_for_status(job, Status.SUCCEEDED)


def test_a_job_that_returns_before_it_is_killed_stops_its_chain(workers):
    workers.start(TICKER={"CANCEL_GRACE": 600})
    chain = tickers.gated.step().with_child(tickers.noop.step())
    job = wait_for_start(chain.with_child(tickers.noop.step(), when="on_cancelled").enqueue())

    assert job.cancel()
    event_log.open_gate()

    wait_for_status(job, Status.SUCCEEDED)
    assert [child.status for child in job.children.all()] == [Status.CANCELLED] * 2


@pytest.mark.only_on("postgresql", "mariadb")
def test_a_cancelled_atomic_job_is_rolled_back(workers):
    workers.start(TICKER={"CANCEL_GRACE": 0.1})
    job = wait_for_start(tickers.write_atomically.enqueue("a", gate="never"))

    job.cancel()

    wait_for_status(job, Status.CANCELLED)
    assert not tickers.Note.objects.exists()
