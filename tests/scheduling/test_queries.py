"""The planner's SQL returns what the ORM would, with a fixed number of statements."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_ticker import clock
from django_ticker.db.types import to_row
from django_ticker.models import CronTicker
from django_ticker.scheduling.queries import lock_due_crons
from django_ticker.scheduling.scheduler import plan_crons
from tests.support.jobs import make_cron

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_locked_cron_equals_the_orms(settings, advance_clock, use_tz):
    settings.USE_TZ = use_tz
    make_cron(
        "* * * * *",
        "end-as",
        arguments={"outcome": "failed"},
        retries=2,
        retry_intervals=[1, 2.5],
        jitter=timedelta(seconds=1.5),
        end_at=clock.now() + timedelta(days=200),
    )
    advance_clock(minutes=1)

    (cron,) = lock_due_crons(clock.now(), 10)

    expected = CronTicker.objects.get()
    assert repr(to_row(cron)) == repr(to_row(expected))
    assert cron.loaded == expected.loaded


def test_planning_a_batch_reads_the_crons_once(advance_clock):
    for _ in range(3):
        make_cron("* * * * *")
    advance_clock(minutes=1)

    with CaptureQueriesContext(connection) as queries:
        assert plan_crons(clock.now(), clock.now()) == 3

    statements = [query["sql"] for query in queries]
    assert sum(sql.startswith("SELECT") and "cronticker" in sql for sql in statements) == 1
