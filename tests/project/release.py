"""Declarations that differ between releases. `TEST_RELEASE` selects the release."""

import os

from django_ticker import schedule, ticker_function, ticker_seeder
from django_ticker.models import CronTicker
from tests.project.app.tickers import mark

RELEASE = os.environ["TEST_RELEASE"]

schedule.add("tick", mark, {"label": RELEASE}).repeat("* * * * * *").using(missed_after=60)

if RELEASE == "new":
    ticker_function("only-new")(lambda: "ran")


@ticker_seeder
def seed_crons(cron_tickers):
    cron_tickers.ensure(CronTicker(name="seeded", function="noop", expression="@yearly")).unwrap()
