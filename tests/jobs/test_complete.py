"""Retries, control-flow exceptions, logs, signals and the actions on a job."""

import asyncio
import logging
from datetime import timedelta
from itertools import pairwise

import pytest
from django.db import transaction

from django_ticker import Skip, Snooze, Status, get_context, signals, ticker_function
from django_ticker.testing import run_due, virtual_time
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.jobs import MONDAY, claim_next_job, drain_jobs, reload_instance

pytestmark = pytest.mark.django_db


def get_retry_delays(step):
    with virtual_time(MONDAY, raise_errors=False) as clock:
        stored = step.enqueue()
        clock.advance(timedelta(days=2))
    starts = [attempt.started_at for attempt in stored.attempt_logs.all()]
    return [(later - earlier).total_seconds() for earlier, later in pairwise(starts)]


def test_the_last_retry_interval_is_reused():
    step = tickers.finish_with.using(retries=4, retry_intervals=[1, timedelta(minutes=1)]).step(
        "failed"
    )

    assert get_retry_delays(step) == [1, 60, 60, 60]


def test_by_default_the_retry_delay_doubles_up_to_an_hour():
    delays = get_retry_delays(tickers.finish_with.using(retries=9).step("failed"))

    assert delays == pytest.approx([30, 60, 120, 240, 480, 960, 1920, 3600, 3600], rel=0.11)
    assert max(delays) <= 3600


@pytest.mark.parametrize(
    ("ending", "status", "reason", "retry_count", "wait"),
    [
        ("skipped", Status.SKIPPED, "Not today.", 0, 0),
        ("fail", Status.FAILED, "For good.", 0, 0),
        ("retry", Status.SCHEDULED, "Retry: The function asked for a retry.", 1, 7),
        ("snooze", Status.SCHEDULED, "", 0, 11),
    ],
)
def test_a_control_flow_exception_decides_the_next_status(
    advance_clock, ending, status, reason, retry_count, wait
):
    tickers.finish_with.using(retries=3).enqueue(ending)

    (job,) = drain_jobs()

    assert (job.status, job.reason, job.retry_count) == (status, reason, retry_count)
    assert job.run_after == MONDAY + timedelta(seconds=wait)


def test_retry_with_none_left_fails():
    tickers.finish_with.enqueue("retry")

    assert drain_jobs()[0].status == Status.FAILED


def test_a_bad_delay_fails_the_job():
    @ticker_function
    def snooze_with_bad_delay():
        raise Snooze("later")

    snooze_with_bad_delay.enqueue()

    assert "Expected a duration" in drain_jobs()[0].reason


def test_a_task_group_does_not_hide_a_skip():
    async def raise_skip():
        raise Skip("No.")

    @ticker_function
    async def function():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(raise_skip())

    function.enqueue()

    assert run_due()[0].status == Status.SKIPPED


def test_the_context_follows_the_attempts():
    contexts = []

    @ticker_function(retries=2, retry_intervals=[60])
    def function():
        context = get_context()
        contexts.append(
            (context.job_id, context.retry_count, context.is_last_attempt, context.scheduled_for)
        )
        raise ValueError

    with virtual_time(MONDAY, raise_errors=False) as clock:
        job = function.enqueue()
        clock.advance(600)

    assert contexts == [
        (job.pk, 0, False, MONDAY),
        (job.pk, 1, False, MONDAY),
        (job.pk, 2, True, MONDAY),
    ]


def test_an_async_job_times_out():
    job = tickers.async_gated.using(timeout=0.05).enqueue()

    drain_jobs()

    assert (reload_instance(job).status, job.reason) == (
        Status.FAILED,
        "JobTimeout: The job timed out after 0.05 s.",
    )


def test_a_log_keeps_both_ends_even_from_a_logger_that_does_not_propagate(monkeypatch):
    logger = logging.getLogger("quiet")
    monkeypatch.setattr(logger, "propagate", False)

    @ticker_function
    def log_many_lines():
        for n in range(20_000):
            logger.warning("line %d %s", n, "." * 40)

    log_many_lines.enqueue()
    log = run_due()[0].attempt_logs.get().log

    assert len(log.encode()) <= 64 * 1024
    assert "line 0 " in log
    assert "line 19999 " in log


@pytest.mark.parametrize(("then", "note_count"), [("succeeded", 1), ("failed", 0), ("skipped", 0)])
def test_an_atomic_job_commits_only_with_its_success(then, note_count):
    job = tickers.write_atomically.enqueue("a", then)

    drain_jobs()

    assert reload_instance(job).status == then
    assert Note.objects.count() == len(event_log.read_events("committed")) == note_count


def test_cancel():
    job = tickers.noop.enqueue()

    assert job.cancel()
    assert (job.status, job.is_finished) == (Status.CANCELLED, True)
    assert not job.cancel()
    assert run_due() == []


@pytest.mark.parametrize(
    ("ending", "status"), [("succeeded", Status.SUCCEEDED), ("failed", Status.CANCELLED)]
)
def test_a_cancelled_running_job_succeeds_or_else_is_not_retried(ending, status):
    job = tickers.finish_with.using(retries=3).enqueue(ending)
    finish = claim_next_job()

    assert job.cancel()
    finish()

    assert reload_instance(job).status == status


def test_retry_restores_the_retries_and_keeps_the_history():
    job = tickers.finish_with.using(retries=1, retry_intervals=[0]).enqueue("failed")
    assert not job.retry()
    drain_jobs()

    assert job.retry()

    assert (job.status, job.retry_count, job.finished_at) == (Status.READY, 0, None)
    drain_jobs()
    assert job.attempt_logs.count() == 4


def test_run_now():
    job = tickers.noop.using(run_after=3600).enqueue()

    assert job.run_now()
    assert run_due() == [job]
    assert not job.run_now()


def test_a_job_whose_function_is_unknown_waits_unclaimed():
    job = tickers.noop.enqueue()
    type(job).objects.update(function="from-newer-code")

    assert run_due() == []
    assert (reload_instance(job).is_finished, job.claims) == (False, 0)
    assert "has this function" in job.reason


def test_signals(captured_signals):
    tickers.finish_with.using(retries=1, retry_intervals=[0]).enqueue("failed", until_retry=1)

    (job,) = drain_jobs()

    names = ["ticker_started", "ticker_failed", "ticker_started", "ticker_finished"]
    assert [(name, details["job"].pk) for name, details in captured_signals] == [
        (name, job.pk) for name in names
    ]
    assert (type(captured_signals[1][1]["exception"]), captured_signals[1][1]["will_retry"]) == (
        ValueError,
        True,
    )
    assert isinstance(captured_signals[3][1]["duration_ms"], float)


def test_a_cancel_is_signaled_after_its_commit(
    captured_signals, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks(execute=True):
        tickers.noop.step().with_child(tickers.noop.step()).enqueue().cancel()
        assert captured_signals == []

    assert [(name, details.get("reason")) for name, details in captured_signals] == [
        ("ticker_cancelled", None),
        ("ticker_skipped", "condition"),
    ]


def test_a_receiver_that_raises_changes_nothing(monkeypatch):
    def raise_error(**details):
        raise RuntimeError

    for signal in (signals.ticker_started, signals.ticker_finished):
        monkeypatch.setattr(signal, "receivers", [])
        signal.connect(raise_error)
    tickers.noop.enqueue()

    assert run_due()[0].status == Status.SUCCEEDED


@pytest.mark.django_db(transaction=True)
def test_an_atomic_jobs_failing_callback_loses_no_signal(captured_signals):
    @ticker_function(atomic=True)
    def register_failing_callback():
        transaction.on_commit(lambda: 1 / 0)

    register_failing_callback.step().with_child(tickers.noop.step(), when="on_failure").enqueue()
    drain_jobs()

    assert [name for name, _ in captured_signals] == [
        "ticker_started",
        "ticker_finished",
        "ticker_skipped",
    ]
