"""A real worker, without faults."""

import signal
from collections import Counter
from datetime import timedelta
from itertools import pairwise
from uuid import uuid7

import pytest
from django.utils import timezone

from django_ticker import RunCondition, Status, group
from django_ticker.models import Attempt, CronTicker, Job, TimeTicker, Worker
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.jobs import make_cron
from tests.support.waiting import wait_for_status, wait_until


def test_once_runs_sync_and_async_jobs_and_exits(workers):
    order_id = uuid7()
    typed, plain = tickers.remind.enqueue(order_id), tickers.async_echo.enqueue({"a": [1.5]})
    later = tickers.noop.using(run_after=timedelta(hours=1)).enqueue()

    worker = workers.run_once()

    assert wait_for_status(typed, Status.SUCCEEDED).return_value == f"{order_id.hex} x1"
    assert wait_for_status(plain, Status.SUCCEEDED).return_value == {"a": [1.5]}
    assert typed.created_at <= typed.started_at <= typed.finished_at
    wait_for_status(later, Status.SCHEDULED)
    assert "django-ticker worker" in worker.output
    assert not Worker.objects.exists()
    assert not Attempt.objects.exists()


def test_once_runs_children_but_no_retry(workers):
    chain = tickers.mark.step(1).with_child(tickers.mark.step(2).with_child(tickers.mark.step(3)))
    chain.enqueue()
    retried = tickers.finish_with.using(retries=5, retry_intervals=[0]).enqueue("failed")

    workers.run_once()

    assert event_log.get_labels("mark") == [1, 2, 3]
    retried.refresh_from_db()
    assert (retried.retry_count, retried.is_finished) == (1, False)


def test_workers_that_run_once_concurrently_leave_nothing_due(workers):
    for queue in "abc":
        tickers.mark.using(queue_name=queue, run_after=0.001).enqueue_many([{}] * 1500)
        make_cron(
            "@yearly", "mark", queue_name=queue, next_run_at=timezone.now() - timedelta(days=400)
        )

    started = [workers.start("--once", "--queues", queue) for queue in "abc"]

    assert [worker.wait() for worker in started] == [0] * 3
    assert len(event_log.read_events("mark")) == 4503


def test_once_waits_for_a_short_rate_window_but_not_a_long_one(workers):
    tickers.twenty_per_second.enqueue_many([{"label": "soon"}] * 30)
    tickers.hourly_per_tenant.enqueue_many([{"label": n % 250} for n in range(500)])

    workers.run_once()

    assert Counter(event_log.get_labels("start")) == Counter(range(250)) + Counter(soon=30)


def test_three_workers_run_each_job_and_each_slot_once(workers):
    cron = CronTicker.objects.create(
        function="mark", arguments={"label": "tick"}, expression="* * * * * *", missed_after=60
    )
    started = [workers.start() for _ in range(3)]
    for worker in started:
        worker.wait_until_registered()

    tickers.mark.enqueue_many([{"label": n} for n in range(10_000)])

    wait_until(lambda: not TimeTicker.objects.exclude(status=Status.SUCCEEDED).exists(), 120, 0.1)
    wait_until(lambda: cron.occurrences.filter(status=Status.SUCCEEDED).count() >= 5)
    for worker in started:
        worker.stop()
    marks = event_log.read_events("mark")
    assert Counter(mark.label for mark in marks if mark.label != "tick") == Counter(range(10_000))
    ticks = Counter(mark.slot for mark in marks if mark.label == "tick")
    assert set(ticks.values()) == {1}
    slots = cron.occurrences.order_by("scheduled_for").values_list("scheduled_for", flat=True)
    assert {later - earlier for earlier, later in pairwise(slots)} == {timedelta(seconds=1)}


def test_a_job_never_starts_early(workers):
    workers.start().wait_until_registered()
    jobs = [tickers.mark.using(run_after=0.3 + n / 20).enqueue(n) for n in range(10)]

    wait_until(lambda: len(event_log.read_events("mark")) == 10)

    assert all(
        mark.time >= jobs[mark.label].run_after.timestamp()
        for mark in event_log.read_events("mark")
    )


def test_priority_holds_across_functions_and_queues(workers):
    for n in range(60):
        priority = n * 37 % 41 - 20
        function = (tickers.mark, tickers.sleep_for)[n % 2]
        function.using(priority=priority, queue_name=f"q{n % 3}").enqueue(priority)

    workers.run_once("--threads", 1)

    order = [entry.label for entry in event_log.read_events("mark", "start")]
    assert len(order) == 60
    assert order == sorted(order, reverse=True)


def test_a_worker_serves_only_its_queues(workers):
    for queue in ("mail", "reports", "default"):
        tickers.mark.using(queue_name=queue).enqueue(queue)

    workers.run_once("--queues", " mail, reports ")

    assert sorted(event_log.get_labels("mark")) == ["mail", "reports"]


@pytest.mark.parametrize(
    ("arguments", "function", "peak"),
    [
        (["--threads", 3], tickers.gated, 3),
        (["--threads", 2, "--processes", 2], tickers.gated, 4),
        (["--async-jobs", 12], tickers.async_gated, 12),
    ],
)
def test_concurrency_matches_the_command_line_options(workers, arguments, function, peak):
    function.enqueue_many([{"label": n} for n in range(20)])
    worker = workers.start("--once", *arguments)

    wait_until(lambda: len(event_log.read_events("start")) >= peak)
    assert Job.objects.filter(status=Status.RUNNING).count() == peak
    event_log.open_gate()

    assert worker.wait() == 0
    assert event_log.get_peak_overlap(event_log.read_events("start", "end")) == peak


def test_a_failure_is_retried_recorded_and_logged_once(workers):
    worker = workers.start()
    job = tickers.finish_with.using(retries=2, retry_intervals=[0.05]).enqueue("failed")

    wait_for_status(job, Status.FAILED)
    wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)
    worker.stop()

    assert (job.reason, job.retry_count) == ("ValueError: It broke.", 2)
    attempts = list(job.attempt_logs.all())
    assert [attempt.retry_count for attempt in attempts] == [0, 1, 2]
    assert all("in finish_with" in attempt.traceback for attempt in attempts)
    assert attempts[0].worker.endswith(f":{worker.pid}")
    assert worker.output.count("ERROR") == worker.output.count("Traceback") == 1


def test_async_jobs_use_the_orm(workers):
    tickers.async_mark.enqueue_many([{"label": n} for n in range(300)])

    workers.run_once()

    assert Note.objects.count() == 300
    assert not Job.objects.exclude(status=Status.SUCCEEDED).exists()


def test_an_async_job_reads_its_parents_result(workers):
    workers.start()
    parent = (
        tickers.async_echo.step([1, 2])
        .with_child(tickers.async_return_parent_result.step())
        .enqueue()
    )

    assert wait_for_status(parent.children.get(), Status.SUCCEEDED).return_value == [1, 2]


def test_progress_is_seen_while_it_runs_and_the_log_is_kept(workers):
    workers.start()
    job = tickers.report.enqueue(blocks=True)

    wait_until(lambda: job.progress == (3, 3, "Step 3"))
    event_log.open_gate()

    log = wait_for_status(job, Status.SUCCEEDED).attempt_logs.get().log
    assert log.count("Starting 3 steps.") == 1
    assert "A printed line." in log


def test_an_in_progress_child_runs_concurrently_with_its_parent(workers):
    workers.start()
    step = tickers.gated.step().with_child(tickers.mark.step(), when=RunCondition.IN_PROGRESS)
    parent = step.enqueue()

    wait_for_status(parent.children.get(), Status.SUCCEEDED)
    wait_for_status(parent, Status.RUNNING)


def test_a_group_passes_its_results_in_order(workers):
    root = (
        group(tickers.echo.step(n) for n in range(500))
        .with_child(tickers.return_parent_result.step())
        .enqueue()
    )

    workers.run_once()

    assert root.children.get(function="pass-on").return_value == list(range(500))


def test_each_attempt_starts_with_default_state(workers):
    jobs = tickers.inspect_and_mutate_state.enqueue_many([{}] * 20)

    workers.run_once("--threads", 1)

    results = Job.objects.filter(pk__in=[job.pk for job in jobs]).values_list("return_value")
    assert list(results) == [(["en-us", "Europe/Berlin", None, False],)] * 20


def test_signals_are_sent_by_an_executor_with_the_real_exception(workers):
    tickers.finish_with.enqueue("succeeded")
    tickers.finish_with.step("failed").with_child(tickers.noop.step()).enqueue()

    worker = workers.run_once(TICKER={"MODULES": ["tests.project.receivers"]})

    captured_signals = event_log.read_events("signal")
    assert Counter((entry.label, entry.status, entry.detail) for entry in captured_signals) == {
        ("started", "running", None): 2,
        ("finished", "succeeded", "float"): 1,
        ("failed", "failed", "ValueError False"): 1,
        ("skipped", "skipped", "condition"): 1,
    }
    assert worker.pid not in {entry.pid for entry in captured_signals}


def test_a_worker_waits_for_the_database_to_be_migrated(workers, empty_database):
    worker = workers.start(database=empty_database.settings)
    worker.wait_for_output("not migrated yet")

    empty_database.migrate()

    worker.wait_for_output("The database is ready.")
    worker.send_signal(signal.SIGINT)
    assert worker.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--threads", "0"], "--threads: Expected an integer from 1 to"),
        (["--queues", " , "], "names no queue"),
        (["--shutdown-grace", "soon"], "Expected a duration"),
        (["--queue-limit", "reports"], "--queue-limit: Expected a queue and a positive integer"),
        (["--queue-limit", "=2"], "such as reports=2, got '=2'"),
        (["--queue-limit", "reports=0"], "such as reports=2, got 'reports=0'"),
        (["--queue-limit", "a=1", "--queue-limit", "a=2"], "Queue a has two limits"),
        (["--queues", "a", "--exclude-queues", "b"], "can't be combined"),
        (["--reserved-threads", "-1"], "--reserved-threads: Expected an integer from 0 to"),
        (["--start-method", "thread"], "--start-method: Expected auto, fork or spawn"),
        (["--max-memory", "20"], "MiB that the project uses at start-up, got 20"),
    ],
)
def test_bad_arguments_print_a_one_line_error(workers, arguments, message):
    worker = workers.start(*arguments)

    assert worker.wait() == 1
    assert message in worker.output
    assert worker.output.count("\n") == 1


def test_each_outcome_is_printed_only_at_verbosity_two(workers):
    quiet_job = tickers.noop.enqueue()
    quiet = workers.run_once()
    job = tickers.noop.enqueue()
    verbose = workers.run_once("-v", "2")

    assert str(quiet_job.pk) not in quiet.output
    assert f"Job {job.pk} (noop): succeeded after" in verbose.output


def test_a_misspelled_queue_gets_a_hint(workers):
    assert "Did you mean 'default'?" in workers.run_once("--queues", "defualt,mail").output
