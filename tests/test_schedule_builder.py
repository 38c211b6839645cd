"""Declaring crons, and the errors that `manage.py check` reports for invalid declarations."""

from dataclasses import fields
from datetime import timedelta

import pytest
from django.core.management import BaseCommand, CommandError

from django_ticker import (
    Catchup,
    Cron,
    Frequency,
    Status,
    TickerValidationError,
    schedule,
    ticker_function,
)
from django_ticker.models import CronTicker, Job
from django_ticker.options import CRON_OPTIONS, FUNCTION_OPTIONS, JOB_OPTIONS
from django_ticker.registry import FunctionSpec
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.testing import virtual_time
from tests.project.app import tickers
from tests.support.jobs import MONDAY, drain_jobs, get_check_errors

pytestmark = pytest.mark.django_db


class Counter:
    call_count = 0

    def __call__(self, by: int = 1):
        self.call_count += by
        return self.call_count


class AsyncJob:
    async def __call__(self):
        return "awaited"


class GreetCommand(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument("exit_mode")

    def handle(self, exit_mode, **options):
        self.stdout.write("Hello.")
        if exit_mode != "return":
            raise CommandError("No.") if exit_mode == "error" else SystemExit(int(exit_mode))


@pytest.mark.parametrize(
    ("target", "arguments", "expected"),
    [
        (tickers.echo, {"value": "eu"}, ["eu", "eu"]),
        (lambda: 5, None, [5, 5]),
        (Counter, {"by": 2}, [2, 2]),
        (Counter(), None, [1, 2]),
        (AsyncJob, None, ["awaited", "awaited"]),
        (AsyncJob(), None, ["awaited", "awaited"]),
    ],
)
def test_each_kind_of_target_runs(target, arguments, expected):
    schedule.add("job", target, arguments=arguments).repeat(Frequency.DAILY, at="03:00")

    with virtual_time(MONDAY) as time:
        assert [job.return_value for job in time.advance(timedelta(days=2))] == expected


def test_the_builder_sets_the_crons_fields():
    entry = schedule.add("report", tickers.noop.using(priority=4))
    entry.repeat(Cron("0 8 * * MON", time_zone="Europe/Paris")).lock().recover(Catchup.ALL).using(
        retries=2
    )

    add_declared_crons()

    columns = ("name", "function", "time_zone", "overlap", "catchup", "retries", "priority")
    assert CronTicker.objects.values_list(*columns).get() == (
        "report",
        "noop",
        "Europe/Paris",
        "skip",
        "all",
        2,
        4,
    )


def test_a_decorators_cron_is_named_after_its_function():
    ticker_function("sync", "0 */15 * * * *", overlap="wait")(lambda: None)

    add_declared_crons()

    assert CronTicker.objects.values_list("name", "overlap").get() == ("sync", "wait")


@pytest.mark.parametrize(
    ("exit_mode", "status"),
    [
        ("return", Status.SUCCEEDED),
        ("0", Status.SUCCEEDED),
        ("2", Status.FAILED),
        ("error", Status.FAILED),
    ],
)
def test_a_commands_output_goes_to_the_log(exit_mode, status):
    schedule.command("greet", GreetCommand(), exit_mode).repeat("@daily")
    add_declared_crons()

    CronTicker.objects.get().run_now()
    (job,) = drain_jobs()

    assert (job.status, job.attempt_logs.get().log) == (status, "Hello.\n")


def build_declaration(**options):
    def function(tenant):
        pass

    return lambda: ticker_function("misconfigured", **options)(function)


@pytest.mark.parametrize(
    ("declare_invalid", "message"),
    [
        (build_declaration(cron="61 * * * *"), "minute"),
        (build_declaration(cron="@daily"), "needs a value for 'tenant'"),
        (build_declaration(time_zone="UTC"), "is for a cron"),
        (build_declaration(rate="fast"), "Expected a rate"),
        (build_declaration(concurrency=1, limit_by="tennant"), "names no parameter"),
        (build_declaration(limit_by="tenant"), "no limit"),
        (build_declaration(at_most_once=True, retries=1), "can't be combined"),
        (
            lambda: ticker_function("misconfigured", atomic=True)(tickers.async_echo.spec.function),
            "sync",
        ),
        (lambda: [build_declaration()(), build_declaration()()], "Two functions"),
        (lambda: schedule.add("misconfigured", tickers.noop), "repeat"),
        (
            lambda: (
                schedule.add("misconfigured", tickers.noop).repeat("@daily").using(time_zone="Mars")
            ),
            "zone",
        ),
        (
            lambda: schedule.add("misconfigured", tickers.noop).repeat(Frequency.DAILY, at="25:00"),
            "HH:MM",
        ),
        (
            lambda: [schedule.add("misconfigured", tickers.noop).repeat("@daily") for _ in "ab"],
            "Two crons",
        ),
        (
            lambda: schedule.command("misconfigured", "clearsession").repeat("@daily"),
            "'clearsessions'",
        ),
        (
            lambda: schedule.command("misconfigured", "clearsessions", "--nope").repeat("@daily"),
            "--nope",
        ),
    ],
)
def test_check_names_the_invalid_declaration(declare_invalid, message):
    assert get_check_errors() == []

    declare_invalid()

    (error,) = get_check_errors()
    assert "misconfigured" in error
    assert message in error


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"LEESE": 30}, "Did you mean 'LEASE'"),
        ({"lease": 30}, "Did you mean 'LEASE'"),
        ({"LEASE": "long"}, "Expected a duration"),
        ({"TIME_ZONE": "Mars"}, "Expected an IANA time zone"),
        ({"MIDDLEWARE": ["no.such.Thing"]}, "can't be imported"),
        ([], "must be a dict"),
    ],
)
def test_check_reports_an_invalid_setting(settings, setting, message):
    settings.TICKER = setting

    (error,) = get_check_errors()
    assert message in error


@pytest.mark.parametrize(
    "declare_invalid",
    [
        build_declaration(retrys=3),
        build_declaration(priority="high"),
        lambda: schedule.add("misconfigured", 5),
        lambda: schedule.add("misconfigured", tickers.noop).using(atomic=True),
    ],
)
def test_an_invalid_option_raises_at_declaration(declare_invalid):
    with pytest.raises(TickerValidationError, match="misconfigured"):
        declare_invalid()


def test_each_option_has_a_field_to_hold_it():
    assert set(FUNCTION_OPTIONS) <= {field.name for field in fields(FunctionSpec)}
    assert set(JOB_OPTIONS) <= {field.name for field in Job._meta.fields}
    assert {*JOB_OPTIONS, *CRON_OPTIONS} <= {field.name for field in CronTicker._meta.fields}
