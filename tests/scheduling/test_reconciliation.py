"""Declared crons across deploys, with operators' edits in between."""

import pytest

from django_ticker import TickerValidationError, clock, schedule, ticker_seeder
from django_ticker.decorators import run_seeders
from django_ticker.jobs.leases import deregister_worker
from django_ticker.models import CronTicker
from django_ticker.registry import registry
from django_ticker.scheduling.declarations import find_differences
from django_ticker.scheduling.reconciliation import add_declared_crons, reconcile_crons
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support.jobs import create_live_worker, get_history, reload_instance

pytestmark = pytest.mark.django_db


def declare_cron(expression=None, **options):
    registry.crons.clear()
    if expression:
        schedule.add("report", tickers.noop).repeat(expression).using(**options)


def deploy_code(*args, **options):
    declare_cron(*args, **options)
    worker = create_live_worker()
    reconcile_crons(clock.now(), worker)
    return worker


def get_stored_values(*fields):
    return CronTicker.objects.values_list(*fields).get()


def test_an_edited_field_survives_deploys_and_the_others_follow_the_code():
    deploy_code("@daily", retries=1)
    CronTicker.objects.update(expression="@hourly")

    deploy_code("@weekly", retries=2)

    cron = CronTicker.objects.get()
    assert (cron.expression, cron.retries) == ("@hourly", 2)
    assert find_differences(cron) == {"expression": ("@weekly", "@hourly")}
    assert cron.reset_to_code()
    assert (cron.expression, cron.edited_fields) == ("@weekly", [])


def test_a_pause_survives_a_deploy():
    deploy_code("@daily")
    CronTicker.objects.get().pause()

    deploy_code("@hourly")

    assert get_stored_values("expression", "is_enabled") == ("@hourly", False)


def test_the_newest_live_worker_wins_and_a_rollback_converges():
    old = deploy_code("@daily")
    new = deploy_code("@hourly")
    declare_cron("@daily")

    reconcile_crons(clock.now(), old)
    assert get_stored_values("expression") == ("@hourly",)
    deregister_worker(new)
    reconcile_crons(clock.now(), old)
    assert get_stored_values("expression") == ("@daily",)


def test_a_restart_keeps_the_cursor(advance_clock):
    deploy_code("@hourly", jitter=0.5, start_at="2030-01-01")
    advance_clock(minutes=70)

    deploy_code("@hourly", jitter=0.5, start_at="2030-01-01", retries=1)
    advance_clock(seconds=1)

    assert len(run_due()) == 1


def test_an_undeclared_cron_stops_retires_and_can_be_declared_again(advance_clock):
    deregister_worker(deploy_code("@hourly"))
    cron = CronTicker.objects.get()
    deploy_code()
    advance_clock(hours=23)
    deploy_code()
    assert (run_due(), reload_instance(cron).is_retired) == ([], False)
    advance_clock(hours=2)
    deploy_code()
    assert reload_instance(cron).is_retired

    deploy_code("@hourly")
    advance_clock(hours=1)
    run_due()

    assert (reload_instance(cron).is_retired, get_history(cron)) == (
        False,
        [("14:00", "succeeded")],
    )


def test_seeding_can_be_turned_off(settings):
    settings.TICKER = {"SEED_DECLARED_CRONS": False}

    deploy_code("@daily")
    add_declared_crons()

    assert not CronTicker.objects.exists()


def test_seeders_get_the_managers_that_they_name_and_fail_independently(caplog):
    ticker_seeder(lambda: 1 / 0)
    ticker_seeder(
        lambda cron_tickers: cron_tickers.ensure(
            CronTicker(name="a", function="noop", expression="@daily")
        )
    )

    run_seeders()
    run_seeders()

    assert get_stored_values("name") == ("a",)
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(TickerValidationError, match="only time_tickers"):
        ticker_seeder(lambda tenant: None)
