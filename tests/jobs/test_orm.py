"""Creating, editing and deleting tickers through the ORM."""

import json
from uuid import uuid7

import pytest
from django.core.management import call_command
from django.forms import modelform_factory

from django_ticker import Status, TickerValidationError, group
from django_ticker.models import CronOccurrence, CronTicker, Job, TimeTicker
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.project.app.models import Bookmark
from tests.support.jobs import claim_next_job, drain_jobs, get_history, make_cron, reload_instance

pytestmark = pytest.mark.django_db


def test_each_way_of_creating_gives_a_job_that_runs():
    TimeTicker.objects.create(function="echo", arguments={"value": 1})
    TimeTicker(function="echo", arguments={"value": 2}).save()
    TimeTicker.objects.update_or_create(
        description="a", defaults={"function": "echo", "arguments": {"value": 3}}
    )
    TimeTicker.objects.bulk_create([TimeTicker(function="echo", arguments={"value": 4})])

    assert sorted(job.return_value for job in run_due()) == [1, 2, 3, 4]


def test_a_minimal_fixture_works(tmp_path, advance_clock):
    parent = str(uuid7())
    rows = [
        ("timeticker", parent, {"function": "echo", "arguments": {"value": 1}}),
        ("job", str(uuid7()), {"function": "pass-on", "parent": parent}),
        ("cronticker", str(uuid7()), {"name": "c", "function": "noop", "expression": "* * * * *"}),
    ]
    fixture = [
        {"model": f"django_ticker.{model}", "pk": pk, "fields": fields}
        for model, pk, fields in rows
    ]
    (tmp_path / "rows.json").write_text(json.dumps(fixture))

    call_command("loaddata", tmp_path / "rows.json", verbosity=0)

    assert [job.return_value for job in run_due()] == [1, 1]
    advance_clock(minutes=1)
    assert len(run_due()) == 1


def test_a_dump_loads_completely(tmp_path):
    group(tickers.echo.step(1), tickers.finish_with.step("failed")).enqueue()
    make_cron(jitter=5).run_now()
    drain_jobs()
    before = list(Job.objects.order_by("pk").values("pk", "status", "arguments", "parent"))
    call_command("dumpdata", "django_ticker", output=tmp_path / "dump.json", verbosity=0)
    Job.objects.all().delete()
    CronTicker.objects.all().delete()

    call_command("loaddata", tmp_path / "dump.json", verbosity=0)

    assert list(Job.objects.order_by("pk").values("pk", "status", "arguments", "parent")) == before


def test_saving_a_stale_job_undoes_nothing():
    job = tickers.echo.enqueue(1)
    run_due()

    job.description = "Noted"
    job.save()

    assert (reload_instance(job).status, job.return_value, job.description) == (
        Status.SUCCEEDED,
        1,
        "Noted",
    )
    assert run_due() == []


def test_saving_a_stale_cron_moves_no_cursor_back(advance_clock):
    cron = make_cron()
    advance_clock(minutes=1)
    run_due()

    cron.description = "Noted"
    cron.save()

    assert run_due() == []
    assert get_history(cron) == [("12:01", "succeeded")]


def test_a_running_job_cannot_be_changed():
    job = tickers.echo.enqueue(1)
    claim_next_job()
    job.arguments = {"value": 2}

    with pytest.raises(TickerValidationError, match="running"):
        job.save()


@pytest.mark.parametrize("by_update", [False, True])
def test_a_ready_job_that_is_postponed_does_not_start_early(advance_clock, by_update):
    job = tickers.noop.enqueue()
    job.run_after = job.run_after.replace(year=2031)

    Job.objects.update(run_after=job.run_after) if by_update else job.save()

    assert run_due() == []


def test_a_child_added_later_follows_its_parents_outcome():
    parent = tickers.echo.enqueue(5)
    run_due()

    met = parent.children.create(function="pass-on")
    unmet = TimeTicker.objects.create(function="noop", parent=parent, run_condition="on_failure")

    assert (unmet.status, unmet.reason) == (Status.SKIPPED, "condition")
    assert [(job.pk, job.return_value) for job in run_due()] == [(met.pk, 5)]


def test_updating_a_crons_schedule_counts_from_now(advance_clock):
    cron = make_cron("0 0 1 1 *")
    advance_clock(hours=1)

    CronTicker.objects.update(expression="*/5 * * * *")
    assert run_due() == []
    advance_clock(minutes=5)
    run_due()
    CronTicker.objects.update(is_enabled=False)
    advance_clock(minutes=5)
    run_due()

    assert get_history(cron) == [("13:05", "succeeded")]
    with pytest.raises(TickerValidationError, match="expression"):
        CronTicker.objects.update(expression="sometimes")


def test_model_forms_put_errors_on_the_right_fields():
    fields = ["function", "arguments", "expression", "time_zone", "priority"]
    form = modelform_factory(CronTicker, fields=fields)
    valid = {"function": "echo", "arguments": "{}", "expression": "@daily", "time_zone": "utc"}
    invalid = {
        "arguments": '{"x": 1}',
        "expression": "61 * * * *",
        "time_zone": "Mars",
        "priority": 500,
    }

    assert set(form(valid | invalid).errors) == set(invalid)
    assert set(form(valid | {"function": "ecko"}).errors) == {"function"}
    assert form(valid).save().time_zone == "UTC"


def test_the_proxies_divide_the_jobs():
    ticker, occurrence = tickers.noop.enqueue(), make_cron().run_now()

    assert list(TimeTicker.objects.all()) == [ticker]
    assert list(CronOccurrence.objects.all()) == [occurrence]


def test_a_users_foreign_key_cascades():
    job = tickers.noop.enqueue()
    Bookmark.objects.create(job=job)

    job.delete()

    assert not Bookmark.objects.exists()


@pytest.mark.only_on("sqlite", "postgresql")
def test_an_upsert_moves_a_crons_cursor(advance_clock):
    make_cron("@yearly", name="a")
    new = CronTicker(name="a", function="noop", expression="* * * * *")

    CronTicker.objects.bulk_create(
        [new], update_conflicts=True, unique_fields=["name"], update_fields=["expression"]
    )
    advance_clock(minutes=1)

    assert len(run_due()) == 1
