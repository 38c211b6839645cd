"""Running a cron for the slots of a past period."""

from datetime import date

import pytest

from django_ticker import TickerValidationError
from django_ticker.testing import run_due
from tests.support.jobs import drain_jobs, make_cron

pytestmark = pytest.mark.django_db


def test_backfill_runs_the_slots_that_have_not_run(advance_clock):
    cron = make_cron("@hourly")
    advance_clock(hours=3, minutes=10)
    run_due()

    jobs = cron.backfill("2030-01-07 11:00Z", "2030-01-07 16:00Z")

    assert [job.scheduled_for.hour for job in drain_jobs()] == [11, 12, 13, 14]
    assert len(jobs) == 4
    assert cron.backfill("2030-01-07 11:00Z", "2030-01-07 16:00Z") == []


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("2020-01-01", "2030-01-01", "10,000"),
        ("2030-01-02", "2030-01-01", "Swap"),
        ("2031-01-01", "2031-01-02", "future"),
        ("01/02/2030", "2030-01-03", "Expected a datetime"),
    ],
)
def test_an_invalid_period_is_rejected(advance_clock, start, end, message):
    with pytest.raises(TickerValidationError, match=message):
        make_cron().backfill(start, end)


@pytest.mark.parametrize("day", [date(2029, 10, 28), "2029-10-28", " 20291028 "])
def test_a_date_as_the_end_includes_its_whole_day(advance_clock, day):
    cron = make_cron("0 * * * *", time_zone="Europe/Berlin")

    assert len(cron.backfill(day, day)) == 25  # Daylight saving time ended on that day.
