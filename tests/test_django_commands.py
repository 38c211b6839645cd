"""Django's own commands, and their standard options."""

import io
from datetime import datetime
from uuid import uuid7

import pytest
from django.core import serializers
from django.core.management import call_command, load_command_class
from django.db import IntegrityError, connection
from django.db.migrations.loader import MigrationLoader

from django_ticker import schedule
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.models import CronTicker, Gate, Job
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support.jobs import make_cron
from tests.support.workers import run_command


def truncate_time(value):
    """Django's JSON serializer keeps only milliseconds."""
    return value.isoformat(timespec="milliseconds") if isinstance(value, datetime) else value


def read_tables():
    rows = [row for model in (CronTicker, Job) for row in model.objects.order_by("pk").values()]
    return [{name: truncate_time(value) for name, value in row.items()} for row in rows]


@pytest.mark.parametrize(
    ("extension", "flags"),
    [("json", []), ("jsonl", ["--natural-foreign", "--natural-primary"]), ("xml", [])],
)
def test_a_dump_replaces_the_seeded_cron(transactional_db, tmp_path, extension, flags):
    schedule.add("report", tickers.echo, {"value": "é"}).repeat("@daily").using(jitter=1.5)
    add_declared_crons()
    CronTicker.objects.update(expression="@hourly")
    CronTicker.objects.get().run_now()
    run_due()
    expected, path = read_tables(), tmp_path / f"dump.{extension}"
    call_command("dumpdata", "django_ticker", *flags, format=extension, output=path, verbosity=0)
    call_command("flush", interactive=False)
    assert CronTicker.objects.get().expression == "@daily"

    for _ in range(2):
        call_command("loaddata", path, verbosity=0)
        assert read_tables() == expected


def load_copy(instance, tmp_path):
    """Loads a fixture that has the same row under another id."""
    instance.pk = uuid7()
    (path := tmp_path / "copy.json").write_text(serializers.serialize("json", [instance]))
    call_command("loaddata", path, verbosity=0)


def test_a_fixture_does_not_replace_a_run_time_cron(db, tmp_path):
    with pytest.raises(IntegrityError):
        load_copy(make_cron(), tmp_path)


def test_a_fixture_updates_an_existing_gate(db, tmp_path):
    set_gate_paused(Gate.Scope.QUEUE, "mail", True)
    gate = Gate.objects.get()
    gate.is_paused = False

    load_copy(gate, tmp_path)

    assert not Gate.objects.get().is_paused


def test_migrations_can_be_reversed_and_applied_again(empty_database, tmp_path):
    settings = {"INSTALLED_APPS": ["django_ticker"], "ROOT_URLCONF": None, "MIDDLEWARE": []}

    for target in ([], ["zero"], []):
        empty_database.migrate("django_ticker", *target, **settings)


@pytest.mark.parametrize("flags", [[], ["--backwards"]])
def test_sqlmigrate(transactional_db, flags):
    names = MigrationLoader(None).graph.nodes
    for name in (name for app_label, name in names if app_label == "django_ticker"):
        sql = call_command("sqlmigrate", "django_ticker", name, *flags, stdout=io.StringIO())
        is_for_other_database = name.startswith("0004") and connection.vendor != "mysql"
        assert "django_ticker_" in sql or "ticker_job" in sql or is_for_other_database
        assert "None" not in sql


@pytest.mark.parametrize(
    ("option", "name", "expected"),
    [
        ("-v2", "verbosity", 2),
        ("--settings=other", "settings", "other"),
        ("--pythonpath=lib", "pythonpath", "lib"),
        ("--traceback", "traceback", True),
        ("--no-color", "no_color", True),
        ("--force-color", "force_color", True),
        ("--skip-checks", "skip_checks", True),
    ],
)
@pytest.mark.parametrize("subcommand", [["list"], ["backfill", "nightly", "2030-01-01", "--force"]])
def test_a_standard_option_is_accepted_before_or_after_the_subcommand(
    subcommand, option, name, expected
):
    parser = load_command_class("django_ticker", "ticker").create_parser("manage.py", "ticker")

    assert getattr(parser.parse_args([*subcommand, option]), name) == expected
    assert getattr(parser.parse_args([option, *subcommand]), name) == expected
    assert getattr(parser.parse_args(subcommand), name) != expected


def test_settings_and_traceback_after_the_subcommand(transactional_db, tmp_path):
    (tmp_path / "tokyo.py").write_text(
        "from tests.project.settings import *\nTIME_ZONE = 'Asia/Tokyo'\n"
    )
    make_cron()

    assert "Asia/Tokyo" in run_command(tmp_path, "ticker", "list", "--settings=tokyo", "-v2").stdout
    failure = run_command(tmp_path, "ticker", "why", "absent", "--traceback", check=False)
    assert (failure.returncode, "TickerValidationError" in failure.stderr) == (1, True)
