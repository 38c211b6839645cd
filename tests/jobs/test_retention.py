import pytest
from django.core.management import call_command

from django_ticker import TickerValidationError, clock, sequence
from django_ticker.jobs import retention
from django_ticker.jobs.retention import prune_history
from django_ticker.models import Attempt, Job, RateToken
from django_ticker.testing import virtual_time
from tests.project.app import tickers
from tests.project.app.models import Bookmark
from tests.support.jobs import MONDAY, drain_jobs, make_cron

pytestmark = pytest.mark.django_db


def prune_jobs():
    return sum(prune_history(clock.now()))


def test_failures_are_kept_longer(advance_clock):
    tickers.report.enqueue()
    failed = tickers.finish_with.enqueue("failed")
    drain_jobs()

    advance_clock(days=13)
    assert prune_jobs() == 0
    advance_clock(days=2)
    assert (prune_jobs(), Job.objects.get().pk) == (1, failed.pk)
    advance_clock(days=76)
    assert (prune_jobs(), Attempt.objects.count()) == (1, 0)


def test_none_keeps_all(advance_clock, settings):
    settings.TICKER = {"KEEP_FINISHED": None}
    tickers.noop.enqueue().cancel()
    advance_clock(days=1000)

    assert prune_jobs() == 0


def test_what_is_still_needed_stays_and_blocks_nothing(advance_clock, monkeypatch):
    monkeypatch.setattr(retention, "PRUNE_BATCH_SIZE", 2)
    sequence(tickers.noop.step(), tickers.noop.using(run_after=10**8).step()).enqueue()
    Bookmark.objects.create(job=tickers.noop.enqueue())
    Bookmark.objects.create(ticker=tickers.noop.enqueue())
    tickers.noop.using(key="k", unique_for=10**8).enqueue()
    sequence(tickers.echo.step() for _ in range(7)).enqueue()
    drain_jobs()
    advance_clock(days=20)

    assert prune_jobs() == 7
    assert list(Job.objects.values_list("function", flat=True)) == ["noop"] * 5


def test_a_cron_keeps_ten_occurrences_and_records_the_pruned_slots(advance_clock):
    with virtual_time(MONDAY) as time:
        cron = make_cron()
        time.advance(15 * 60)
    advance_clock(days=20)

    assert (prune_jobs(), cron.occurrences.count()) == (5, 10)
    with pytest.raises(TickerValidationError, match="pruned"):
        cron.backfill(MONDAY, "2030-01-07 13:15")
    assert len(cron.backfill(MONDAY, "2030-01-07 13:15", force=True)) == 5


def test_the_prune_command_deletes_expired_rate_tokens(advance_clock):
    tickers.two_per_minute.enqueue("succeeded")
    tickers.hourly_per_tenant.enqueue("tenant")
    drain_jobs()
    advance_clock(minutes=2)

    call_command("ticker", "prune")

    assert list(RateToken.objects.values_list("function", flat=True)) == ["hourly-per-tenant"]
