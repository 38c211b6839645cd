"""The number of rows that a poll reads must not grow with the size of the tables."""

import pytest

from django_ticker import clock
from django_ticker.jobs.claim import poll_jobs
from django_ticker.models import CronTicker
from django_ticker.scheduling.scheduler import recheck_crons
from tests.project.app import tickers
from tests.support.read_cost import measure_read_cost

pytestmark = [pytest.mark.django_db, pytest.mark.only_on("sqlite", "mariadb")]


def run_poll():
    now = clock.now()
    poll_jobs(now)
    list(recheck_crons(now, now))


def insert_jobs_and_crons(count):
    tickers.hourly_per_tenant.enqueue_many({"label": n % 3} for n in range(count))
    crons = [CronTicker(function="noop", expression="@yearly") for _ in range(count)]
    CronTicker.objects.bulk_create(crons)


def test_poll_cost_is_independent_of_job_and_cron_count():
    insert_jobs_and_crons(10)
    baseline = measure_read_cost(run_poll)

    insert_jobs_and_crons(2000)

    assert measure_read_cost(run_poll) < baseline + 500
