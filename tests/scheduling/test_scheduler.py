"""Which slots run, and the reason stored for each that doesn't."""

from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection

from django_ticker import Status, get_context, ticker_function
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.models import CronOccurrence, CronTicker, Worker
from django_ticker.scheduling.scheduler import recover_from_downtime
from django_ticker.testing import run_due, virtual_time
from tests.support.jobs import (
    MONDAY,
    claim_next_job,
    get_history,
    make_cron,
    reload_instance,
    run_scheduler,
)

pytestmark = pytest.mark.django_db


def test_each_slot_runs_once_on_the_minute(advance_clock):
    cron = make_cron("*/2 * * * *")

    for _ in range(10):
        advance_clock(seconds=30)
        run_due()

    assert get_history(cron) == [("12:02", "succeeded"), ("12:04", "succeeded")]
    assert reload_instance(cron).next_run_at == MONDAY.replace(minute=6, second=0)


@pytest.mark.parametrize(
    ("catchup", "expected", "missed"),
    [
        ("once", [("13:00", "catchup-skip"), ("15:00", "succeeded")], 2),
        ("skip", [("13:00", "catchup-skip")], 3),
        ("all", [("13:00", "succeeded"), ("14:00", "succeeded"), ("15:00", "succeeded")], None),
    ],
)
def test_catch_up_policies(advance_clock, catchup, expected, missed):
    cron = make_cron("@hourly", catchup=catchup)
    advance_clock(hours=3, minutes=10)

    jobs = run_due()

    assert get_history(cron) == expected
    assert [job.scheduled_for for job in jobs] == sorted(job.scheduled_for for job in jobs)
    if missed:
        summary = cron.occurrences.get(status=Status.SKIPPED).description
        assert summary.startswith(f"Missed {missed} slots, from 2030-01-07 14:00:00+01:00 to ")


def test_a_due_slot_replaces_a_catch_up(advance_clock):
    cron = make_cron("@hourly")
    advance_clock(hours=3)

    assert [job.scheduled_for.hour for job in run_due()] == [15]
    assert cron.occurrences.count() == 2


def test_a_week_of_missed_seconds_leaves_one_summary(advance_clock, django_assert_max_num_queries):
    cron = make_cron("* * * * * *")
    advance_clock(days=7)

    with django_assert_max_num_queries(20):
        run_scheduler()

    summary = cron.occurrences.get(status=Status.SKIPPED)
    on_time = cron.occurrences.filter(status=Status.READY)
    assert min(job.scheduled_for for job in on_time) == datetime.now(UTC) - timedelta(seconds=5)
    assert summary.metadata["missed"] + len(on_time) == 7 * 86_400


def test_catchup_all_runs_the_newest_thousand_one_at_a_time(advance_clock):
    cron = make_cron(catchup="all")
    advance_clock(days=1)

    run_scheduler()

    statuses = [status for _, status in get_history(cron)]
    assert statuses == ["catchup-skip", "ready", *["waiting"] * 1000]


def test_the_settings_give_the_defaults(advance_clock, settings):
    settings.TICKER = {"CATCHUP": "SKIP", "MISSED_AFTER": 600}
    cron = make_cron("@hourly")

    advance_clock(minutes=69)
    run_due()
    advance_clock(minutes=62)
    run_due()

    assert get_history(cron) == [("13:00", "succeeded"), ("14:00", "catchup-skip")]


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        ("allow", ["succeeded", "succeeded", "succeeded"]),
        ("skip", ["succeeded", "overlap", "overlap"]),
        ("wait", ["succeeded", "succeeded", "overlap"]),
    ],
)
def test_overlap_policies(advance_clock, overlap, expected):
    cron = make_cron(overlap=overlap)
    advance_clock(seconds=30)
    run_scheduler()
    finish = claim_next_job()

    for _ in range(2):
        advance_clock(minutes=1)
        assert bool(run_due()) == (overlap == "allow")
    finish()
    run_due()

    assert [status for _, status in get_history(cron)] == expected


def test_run_now_and_retry_respect_a_lock():
    cron = make_cron("@yearly", overlap="skip")
    done = cron.run_now()
    run_due()
    cron.run_now()

    assert (cron.run_now().reason, done.retry()) == ("overlap", False)
    run_due()
    assert done.retry()
    assert run_due() == [done]


def test_occurrences_do_not_accumulate_in_a_paused_queue(advance_clock):
    cron = make_cron("@hourly")
    set_gate_paused("queue", "default", True)

    for _ in range(3):
        advance_clock(hours=1)
        run_due()

    assert [status for _, status in get_history(cron)] == ["catchup-skip", "catchup-skip", "ready"]


@pytest.mark.parametrize("overlap", ["allow", "skip", "wait"])
@pytest.mark.parametrize("second_latency", [0, 0.002])
def test_only_the_latest_minute_runs_when_a_queue_is_resumed(
    advance_clock, overlap, second_latency
):
    cron = make_cron(overlap=overlap)
    set_gate_paused("queue", "default", True)
    advance_clock(seconds=30.005)  # The first slot is planned with more latency than the second.
    run_due()
    advance_clock(seconds=59.995 + second_latency)
    run_due()

    set_gate_paused("queue", "default", False)
    run_due()

    assert get_history(cron) == [("12:01", "catchup-skip"), ("12:02", "succeeded")]


def test_a_slot_that_is_less_late_than_missed_after_survives_the_next(advance_clock):
    cron = make_cron(missed_after=61)
    advance_clock(seconds=30)
    run_scheduler()
    advance_clock(seconds=60)

    run_due()

    assert get_history(cron) == [("12:01", "succeeded"), ("12:02", "succeeded")]


def test_catchup_skip_skips_an_occurrence_from_before_downtime_at_startup(advance_clock):
    skipping, other = make_cron("@hourly", catchup="skip"), make_cron("@hourly")
    advance_clock(hours=1)
    run_scheduler()
    advance_clock(minutes=10)

    recover_from_downtime(Worker(), datetime.now(UTC))

    assert (get_history(skipping), get_history(other)) == (
        [("13:00", "catchup-skip")],
        [("13:00", "ready")],
    )


def test_pausing_cancels_and_resuming_fires_nothing_for_the_past(advance_clock):
    cron = make_cron()
    advance_clock(seconds=30)
    run_scheduler()

    assert cron.pause()
    advance_clock(days=1)
    assert cron.resume()

    assert run_due() == []
    assert get_history(cron) == [("12:01", "cancelled")]


def test_editing_the_schedule_fires_nothing_for_the_past(advance_clock):
    cron = make_cron("@yearly")
    advance_clock(days=2)

    cron.expression = "@hourly"
    cron.save()

    assert (run_due(), get_history(cron)) == ([], [])


def test_deleting_cancels_and_keeps_the_history():
    cron = make_cron()
    cron.run_now()

    cron.delete()

    assert CronOccurrence.objects.get().status == Status.CANCELLED


def test_start_at_and_end_at_bound_the_slots():
    with virtual_time(MONDAY) as time:
        cron = make_cron("@every 20m", start_at="2030-01-07 13:10Z", end_at="2030-01-07 13:50Z")
        time.advance(timedelta(days=1))

    assert [slot for slot, _ in get_history(cron)] == ["13:10", "13:30", "13:50"]
    assert reload_instance(cron).next_run_at is None


def test_jitter_is_stable_and_does_not_change_the_slot():
    with virtual_time(MONDAY) as time:
        make_cron("@hourly", name="spread", jitter=600)
        jobs = time.advance(timedelta(hours=3, minutes=10))

    (delay,) = {job.started_at - job.scheduled_for for job in jobs}
    assert len(jobs) == 3
    assert timedelta(0) < delay <= timedelta(minutes=10)


def test_the_context_gives_the_slot_and_the_last_success_in_the_crons_zone():
    @ticker_function("window")
    def get_window():
        context = get_context()
        assert context.scheduled_for.hour != 23
        return [str(context.previous_success), str(context.scheduled_for)]

    with virtual_time(MONDAY, raise_errors=False) as time:
        make_cron("@hourly", "window", time_zone="Asia/Tokyo")
        jobs = time.advance(timedelta(hours=3))

    assert [job.return_value for job in jobs] == [
        ["None", "2030-01-07 22:00:00+09:00"],
        None,
        ["2030-01-07 22:00:00+09:00", "2030-01-08 00:00:00+09:00"],
    ]


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize(
    ("start", "expression", "on_gap", "expected"),
    [
        ("2030-03-30 12:00", "30 2 * * *", "skip", [("00:59", "clock-change")]),
        ("2030-03-30 12:00", "30 2 * * *", "run", [("01:00", "succeeded")]),
        ("2030-10-26 12:00", "30 2 * * *", "skip", [("00:30", "succeeded")]),
        (
            "2030-10-26 12:00",
            "*/31 2 * * *",
            "skip",
            [(slot, "succeeded") for slot in ("00:00", "00:31", "01:00", "01:31")],
        ),
    ],
)
def test_clock_changes(settings, use_tz, start, expression, on_gap, expected):
    settings.USE_TZ = use_tz
    with virtual_time(start) as time:
        cron = make_cron(expression, on_clock_gap=on_gap)
        time.advance(timedelta(days=1))

    assert get_history(cron) == expected


@pytest.mark.parametrize(
    "assignment",
    [
        "expression = 'sometimes'",
        "time_zone = 'Mars'",
        "overlap = 'x'",
        "arguments = '[1]'",
        "priority = 999",
    ],
)
def test_an_invalid_row_stores_its_error_and_blocks_no_other_cron(advance_clock, assignment):
    invalid, valid = make_cron(name="broken"), make_cron()
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE django_ticker_cronticker SET {assignment} WHERE name = 'broken'")
    advance_clock(minutes=1)

    assert [job.cron_ticker for job in run_due()] == [valid]
    assert reload_instance(invalid).error
    assert invalid.pause()


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("text", ["soon", "0"])
def test_a_cursor_that_is_not_a_datetime_blocks_no_other_cron(advance_clock, text):
    make_cron(name="broken")
    with connection.cursor() as cursor:
        cursor.execute("UPDATE django_ticker_cronticker SET next_run_at = %s", [text])
    assert run_due() == []
    valid = make_cron()
    advance_clock(minutes=1)

    assert valid in [job.cron_ticker for job in run_due()]


def test_a_rewound_cursor_duplicates_no_slot(advance_clock):
    cron = make_cron(catchup="all")
    first_slot = cron.next_run_at
    advance_clock(minutes=3)
    run_due()

    CronTicker.objects.update(next_run_at=first_slot)

    assert run_due() == []


@pytest.mark.parametrize(
    ("backfilled_hour", "expected"), [(13, [("14", 3)]), (14, [("13", 1), ("15", 2)])]
)
def test_a_missed_summary_omits_only_the_stored_slots(advance_clock, backfilled_hour, expected):
    cron = make_cron("@hourly", catchup="skip")
    first_slot = cron.next_run_at
    advance_clock(hours=4, minutes=10)
    slot = MONDAY.replace(hour=backfilled_hour, second=0)
    cron.backfill(slot, slot)

    for _ in range(2):  # The second pass finds the summaries of the first.
        CronTicker.objects.update(next_run_at=first_slot)
        run_due()

        summaries = cron.occurrences.filter(status=Status.SKIPPED).order_by("scheduled_for")
        assert [
            (f"{job.scheduled_for:%H}", job.metadata["missed"]) for job in summaries
        ] == expected


def test_overdue_and_recovered_signals_are_each_sent_once(captured_signals):
    with virtual_time(MONDAY, raise_errors=False) as time:
        cron = make_cron(
            "*/10 * * * *", "end-as", arguments={"outcome": "failed"}, expect_success_within=1800
        )
        time.advance(timedelta(hours=2))
        CronTicker.objects.update(arguments={"outcome": "succeeded"})
        time.advance(timedelta(hours=1))

    alerts = [
        (name, details["cron_ticker"])
        for name, details in captured_signals
        if name.startswith("cron")
    ]
    assert alerts == [("cron_overdue", cron), ("cron_recovered", cron)]
