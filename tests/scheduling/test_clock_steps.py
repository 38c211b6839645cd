"""Repair after the clock has been ahead and is corrected."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import connection

from django_ticker import Status, clock
from django_ticker.choices import Origin
from django_ticker.models import CronTicker, Job, RateToken
from django_ticker.scheduling.clock_steps import repair_future_times
from django_ticker.scheduling.occurrences import OccurrenceBatch
from tests.chaos.audit import find_slot_violations
from tests.project.app import tickers
from tests.project.app.models import Bookmark
from tests.support.clock import set_clock_offset
from tests.support.jobs import (
    MONDAY,
    drain_jobs,
    get_history,
    make_cron,
    reload_instance,
    run_scheduler,
)
from tests.support.read_cost import measure_read_cost
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db

EVERY_SECOND = "* * * * * *"


@pytest.fixture
def clock_ahead(advance_clock):
    @contextmanager
    def step_forward_and_back(**duration):
        advance_clock(**duration)
        yield
        advance_clock(seconds=-timedelta(**duration).total_seconds())

    return step_forward_and_back


@pytest.fixture
def run_for(advance_clock):
    def run_each_second(seconds):
        """Return the slots that ran."""
        slots = []
        for _ in range(seconds):
            advance_clock(seconds=1)
            slots += [clock.to_utc(job.scheduled_for) for job in drain_jobs()]
        return slots

    return run_each_second


def repair_twice():
    change_count = repair_future_times(clock.now())
    assert repair_future_times(clock.now()) == 0
    return change_count


def get_slots(first_second, last_second):
    return [MONDAY + timedelta(seconds=second) for second in range(first_second, last_second + 1)]


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_cron_resumes_after_the_clock_was_a_day_ahead(settings, use_tz, clock_ahead, run_for):
    settings.USE_TZ = use_tz
    make_cron(EVERY_SECOND)
    run_for(2)
    with clock_ahead(days=1):
        run_for(3)
    assert run_for(1) == []

    assert repair_twice() == 2  # The summary and the cursor.

    assert run_for(2) == get_slots(3, 8)


@pytest.mark.parametrize("overlap", ["allow", "skip", "wait"])
@pytest.mark.parametrize("catchup", ["once", "skip", "all"])
@pytest.mark.parametrize("downtime_seconds", [0, 60])
def test_each_slot_is_accounted_for_once(
    advance_clock, clock_ahead, run_for, overlap, catchup, downtime_seconds
):
    cron = make_cron(EVERY_SECOND, catchup=catchup, overlap=overlap)
    slots = run_for(1)
    with clock_ahead(seconds=20):
        slots += run_for(2)
        advance_clock(seconds=2)
        run_scheduler()

    assert repair_twice()
    advance_clock(seconds=downtime_seconds)
    slots += run_for(25)

    assert len(slots) == len(set(slots))
    assert list(find_slot_violations(cron)) == []
    stored = sorted(cron.occurrences.values_list("scheduled_for", flat=True))
    assert (stored[0], stored[-1]) == (MONDAY + timedelta(seconds=1), clock.now())


def test_an_unstarted_occurrence_waits_for_its_slot(advance_clock, clock_ahead):
    cron = make_cron("@hourly")
    with clock_ahead(hours=1):
        run_scheduler()

    repair_twice()

    assert drain_jobs() == []
    advance_clock(hours=1)
    drain_jobs()
    assert get_history(cron) == [("13:00", "succeeded")]


@pytest.mark.parametrize("action", ["cancel", "retry"])
def test_an_occurrence_that_a_user_acted_on_is_kept(clock_ahead, action):
    cron = make_cron("@hourly")
    with clock_ahead(hours=1):
        (drain_jobs if action == "retry" else run_scheduler)()
        assert getattr(cron.occurrences.get(), action)()

    assert repair_twice() == 0


def test_a_summary_that_a_project_row_refers_to_only_loses_its_slot(clock_ahead, run_for):
    cron = make_cron(EVERY_SECOND)
    with clock_ahead(days=1):
        drain_jobs()
    bookmark = Bookmark.objects.create(job=cron.occurrences.get(status=Status.SKIPPED))

    repair_twice()

    assert run_for(1) == get_slots(1, 1)
    assert reload_instance(bookmark).job.scheduled_for is None


def test_the_cursor_is_not_rewound_across_pruned_history(clock_ahead):
    make_cron(EVERY_SECOND)
    with clock_ahead(seconds=20):
        drain_jobs()
        CronTicker.objects.update_unchecked(pruned_until=clock.now())

    assert repair_twice() == 0


def test_a_cron_that_passed_its_end_resumes(clock_ahead, run_for):
    cron = make_cron(EVERY_SECOND, end_at=MONDAY + timedelta(seconds=3), catchup="skip")
    with clock_ahead(days=1):
        drain_jobs()
    assert reload_instance(cron).is_dormant

    repair_twice()

    assert run_for(5) == get_slots(1, 3)


@pytest.mark.parametrize("is_resumed", [True, False])
def test_the_slots_of_a_pause_do_not_run(clock_ahead, run_for, is_resumed):
    cron = make_cron(EVERY_SECOND)
    with clock_ahead(minutes=1):
        drain_jobs()
    cron.pause()
    run_for(3)
    if is_resumed:
        cron.resume()

    assert repair_twice()

    assert run_for(1) == (get_slots(4, 4) if is_resumed else [])


@pytest.mark.parametrize("run_seconds", [0, 2])
def test_a_cron_that_was_created_under_a_later_clock_counts_from_now(
    clock_ahead, run_for, run_seconds
):
    with clock_ahead(days=1):
        make_cron(EVERY_SECOND, catchup="all")
        run_for(run_seconds)

    assert repair_twice() == 1

    assert run_for(2) == get_slots(run_seconds + 1, run_seconds + 2)


@pytest.mark.parametrize("field", ["start_at", "next_run_at"])
@pytest.mark.parametrize("skew_hours", [0, 1])
def test_a_requested_start_is_kept(clock_ahead, field, skew_hours):
    start = MONDAY + timedelta(days=2)
    with clock_ahead(hours=skew_hours):
        cron = make_cron(EVERY_SECOND, **{field: start})

    repair_twice()

    assert reload_instance(cron).next_run_at == start


def test_jobs_from_a_web_host_whose_clock_is_ahead_are_kept(clock_ahead):
    cron = make_cron("@daily")
    with clock_ahead(hours=1):
        cron.run_now()
        tickers.noop.using(run_after=60).enqueue()

    assert repair_twice() == 0


def test_an_invalid_cron_blocks_no_other_repair(clock_ahead, run_for):
    with clock_ahead(days=1):
        invalid, _ = make_cron(EVERY_SECOND), make_cron(EVERY_SECOND)
    CronTicker.objects.filter(pk=invalid.pk).update_unchecked(expression="invalid")

    assert repair_twice() == 2

    assert run_for(1) == get_slots(1, 1)


def test_rate_tokens_expire_after_one_period(advance_clock, clock_ahead):
    tickers.hourly_per_tenant.enqueue("correct")
    drain_jobs()
    tickers.two_per_minute.enqueue_many([{"outcome": "ok"}] * 3)
    with clock_ahead(minutes=30):
        assert len(drain_jobs()) == 2

    assert repair_twice() == 2

    advance_clock(seconds=59)
    assert drain_jobs() == []
    advance_clock(seconds=2)
    assert len(drain_jobs()) == 1
    assert RateToken.objects.count() == 4


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize(("outcome", "delay_seconds"), [("retry", 7), ("snooze", 11)])
def test_a_delay_counts_from_the_repair(settings, use_tz, clock_ahead, outcome, delay_seconds):
    settings.USE_TZ = use_tz
    job = tickers.finish_with.using(retries=1).enqueue(outcome)
    with clock_ahead(days=1):
        drain_jobs()

    assert repair_twice() == 1

    assert clock.to_utc(reload_instance(job).run_after) == MONDAY + timedelta(seconds=delay_seconds)


def test_the_retry_of_an_attempt_that_started_before_the_step_is_repaired(clock_ahead):
    job = tickers.finish_with.using(retries=1).enqueue("retry")
    with clock_ahead(days=1):
        drain_jobs()
    Job.objects.update_unchecked(started_at=MONDAY)

    assert repair_twice() == 1

    assert reload_instance(job).run_after == MONDAY + timedelta(seconds=7)


@pytest.mark.parametrize("outcome", ["retry", "snooze"])
def test_the_delay_of_an_attempt_that_ended_after_the_correction_is_kept(advance_clock, outcome):
    tickers.finish_with.using(retries=1).enqueue(outcome)
    drain_jobs()
    Job.objects.update_unchecked(started_at=MONDAY + timedelta(days=1))

    assert repair_twice() == 0


@pytest.mark.django_db(transaction=True)
def test_concurrent_calls_make_each_change_once(clock_ahead):
    for _ in range(20):
        make_cron(EVERY_SECOND)
    tickers.finish_with.enqueue("snooze")
    with clock_ahead(days=1):
        drain_jobs()
    barrier = threading.Barrier(3)

    def repair_in_thread(_):
        barrier.wait()
        try:
            return repair_future_times(clock.now())
        finally:
            connection.close()

    with ThreadPoolExecutor(3) as executor:
        assert sum(executor.map(repair_in_thread, range(3))) == 41


def test_the_cost_does_not_grow_with_the_history(advance_clock):
    cron = make_cron(EVERY_SECOND, overlap="skip")
    occurrences = OccurrenceBatch([cron], Origin.SLOT, MONDAY)
    for slot in get_slots(-3000, 0):  # All but the first are skipped.
        occurrences.add_slot(cron, slot)
    occurrences.insert_rows()

    assert measure_read_cost(lambda: repair_future_times(clock.now())) < 1000


def test_a_worker_follows_the_stepped_clock(workers):
    job = tickers.noop.using(run_after=3600).enqueue()
    workers.start(TICKER={"MODULES": ["tests.project.stepped_clock"]}).wait_until_registered()

    set_clock_offset(3600)

    wait_until(lambda: reload_instance(job).status == Status.SUCCEEDED)
