"""ORM edge cases: forms, copies, upserts, fixtures and internal fields."""

import json
from datetime import timedelta

import pytest
from django.core import serializers
from django.core.management import call_command
from django.db import connection
from django.forms import modelform_factory
from django.utils import timezone

from django_ticker import (
    Status,
    TickerValidationError,
    cron_tickers,
    schedule,
    ticker_function,
    time_tickers,
)
from django_ticker.models import CronOccurrence, CronTicker, Job, TimeTicker
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support.jobs import claim_next_job, make_cron, reload_instance

pytestmark = pytest.mark.django_db


def load_fixture(directory, *rows):
    fixture = [{"model": f"django_ticker.{model}", "fields": fields} for model, fields in rows]
    (path := directory / "fixture.json").write_text(json.dumps(fixture))
    call_command("loaddata", path, verbosity=0)


def test_every_manager_keeps_the_methods_of_a_query_set():
    job = tickers.noop.step().with_child(tickers.noop.step()).enqueue()
    occurrence = make_cron().run_now()

    managers = [Job.objects, TimeTicker.objects, CronOccurrence.objects, job.children]
    managers.append(occurrence.cron_ticker.occurrences)

    assert [len(manager.only("priority")) for manager in managers] == [3, 2, 1, 1, 1]


def test_occurrences_are_a_relation(django_assert_num_queries):
    occurrence = make_cron().run_now()
    make_cron()

    with django_assert_num_queries(2):
        crons = CronTicker.objects.filter(occurrences__status=Status.READY)
        found = [list(cron.occurrences.all()) for cron in crons.prefetch_related("occurrences")]

    assert found == [[occurrence]]
    assert type(found[0][0]) is type(occurrence) is CronOccurrence


def test_a_form_rejects_what_saving_would():
    schedule.add("declared", tickers.noop).repeat("@daily")
    add_declared_crons()
    finished, cron = tickers.noop.enqueue(), CronTicker.objects.get(name="declared")
    run_due()
    held = tickers.noop.using(key="k", run_after=99).enqueue()

    def get_error_fields(instance, **data):
        return list(modelform_factory(type(instance), fields=data)(data, instance=instance).errors)

    assert get_error_fields(TimeTicker(), function="noop", key="k") == ["key"]
    assert get_error_fields(TimeTicker(key="k"), function="noop") == ["__all__"]
    assert get_error_fields(TimeTicker(), function="noop", key="free", parent=held.pk) == ["key"]
    assert get_error_fields(reload_instance(finished), priority=5) == ["__all__"]
    assert get_error_fields(cron, name="renamed") == ["name"]
    assert (
        get_error_fields(held, priority=5, key="k")
        == get_error_fields(reload_instance(finished), description="Fine")
        == []
    )
    assert reload_instance(held).priority == 0


@pytest.mark.parametrize("value", ["junk", "a\0", -1, float("nan"), object(), ["x"], "x" * 70_000])
@pytest.mark.parametrize("model", [TimeTicker, CronTicker])
def test_a_bad_value_in_an_internal_field_is_rejected_or_reads_back(model, value):
    manager = time_tickers if model is TimeTicker else cron_tickers
    required = {"function": "noop"} | ({} if model is TimeTicker else {"expression": "@daily"})

    for field in model._meta.fields:
        if not field.editable and not field.primary_key:
            if result := manager.add(model(**required, **{field.attname: value})):
                assert model._base_manager.get(pk=result.value.pk)
            else:
                assert list(result.exception.error_dict) == [field.name]


def test_a_new_job_must_have_a_runnable_status():
    unnormalized = TimeTicker(
        function="noop", status=" Scheduled", scheduled_for="2020-01-01 10:00"
    )
    blank = TimeTicker(function="noop", status="", parent_id="")
    time_tickers.add_batch([unnormalized, blank]).unwrap()

    assert set(run_due()) == {unnormalized, blank}
    for status in (Status.RUNNING, Status.WAITING):
        with pytest.raises(TickerValidationError, match=f"can't be {status}"):
            Job.objects.create(function="noop", status=status)


def test_a_bad_cursor_is_rejected_in_an_edit():
    cron = make_cron()
    cron.next_run_at = "soon"

    assert list(cron_tickers.update(cron).exception.error_dict) == ["next_run_at"]


def test_a_copy_of_a_cron_counts_from_now_and_is_not_declared(advance_clock):
    schedule.add("declared", tickers.noop).repeat("@yearly")
    add_declared_crons()
    copy = CronTicker.objects.get(name="declared")
    copy.pk, copy.name, copy.expression = None, "copy", "* * * * *"

    copy.save()
    advance_clock(minutes=1)

    assert [job.cron_ticker.name for job in run_due()] == ["copy"]
    assert not reload_instance(copy).is_declared


def test_an_upsert_of_crons_is_an_edit(advance_clock):
    cron = make_cron("0 3 * * *", name="c", time_zone="UTC")
    occurrence = cron.run_now()

    def upsert_crons(**fields):
        given = [
            CronTicker(**{"name": name, "function": "noop", "expression": "@daily"} | fields)
            for name in ("c", "new")
        ]
        CronTicker.objects.bulk_create(given, **build_upsert_options(fields, "name"))

    upsert_crons(expression="0 13 * * *")
    assert reload_instance(cron).next_run_at.isoformat() == "2030-01-07T13:00:00+00:00"
    upsert_crons(is_enabled=False)
    assert reload_instance(occurrence).status == Status.CANCELLED
    assert CronTicker.objects.filter(name="new", is_enabled=False).exists()


def test_an_upsert_that_postpones_a_job_keeps_it_from_running():
    job = tickers.noop.using(key="k").enqueue()
    later = Job(pk=job.pk, function="noop", key="k", run_after=timezone.now() + timedelta(hours=1))

    Job.objects.bulk_create([later], **build_upsert_options(["run_after"], "id"))

    assert run_due() == []


def build_upsert_options(fields, unique):
    target = [unique] if connection.features.supports_update_conflicts_with_target else None
    return {"update_conflicts": True, "update_fields": list(fields), "unique_fields": target}


def test_a_fixtures_crons_get_names_and_its_jobs_hold_their_keys(tmp_path):
    cron = ("cronticker", {"function": "noop", "expression": "@daily"})

    load_fixture(tmp_path, cron, cron, ("timeticker", {"function": "noop", "key": "k"}))

    assert CronTicker.objects.filter(name__startswith="noop-").count() == 2
    assert tickers.noop.using(key="k").enqueue() == Job.objects.get()


def test_a_dump_with_a_retried_job_and_its_keys_new_holder_loads(tmp_path):
    first = tickers.noop.using(key="k").enqueue()
    run_due()
    first.retry()
    second = tickers.noop.using(key="k").enqueue()
    call_command("dumpdata", "django_ticker.job", output=(path := tmp_path / "d.json"), verbosity=0)

    call_command("loaddata", path, verbosity=0)
    Job.objects.all().delete()
    call_command("loaddata", path, verbosity=0)

    assert set(Job.objects.all()) == {first, second}
    assert tickers.noop.using(key="k").enqueue() == second


def test_an_upsert_of_loaded_rows_keeps_their_internal_fields():
    schedule.add("declared", tickers.noop).repeat("@yearly")
    add_declared_crons()
    cron, job = CronTicker.objects.get(name="declared"), tickers.noop.enqueue()
    claim_next_job()
    reload_instance(job).description = "Renamed"

    CronTicker.objects.bulk_create(
        [cron], **build_upsert_options(["is_declared", "expression"], "id")
    )
    Job.objects.bulk_create([job], **build_upsert_options(["description"], "id"))

    assert reload_instance(cron).is_declared
    assert (reload_instance(job).status, job.description) == (Status.RUNNING, "Renamed")


@pytest.mark.django_db(transaction=True)
def test_a_keyed_job_is_deserialized_outside_a_transaction():
    rows = [{"model": "django_ticker.job", "fields": {"function": "noop", "key": "k"}}]

    next(serializers.deserialize("python", rows)).save()

    assert tickers.noop.using(key="k").enqueue() == Job.objects.get()


def test_an_unset_queue_follows_a_jobs_new_function():
    @ticker_function("urgent", queue_name="fast", priority=5)
    def urgent(): ...

    job = tickers.noop.enqueue()
    job.function, job.queue_name = "urgent", None

    time_tickers.update(job).unwrap()

    assert (reload_instance(job).queue_name, job.priority) == ("fast", 5)


def test_a_stale_cron_writes_the_fields_that_it_names():
    stale = make_cron()
    CronTicker.objects.get(pk=stale.pk).pause()

    stale.save()
    assert not CronTicker.objects.get(pk=stale.pk).is_enabled
    stale = CronTicker.objects.get(pk=stale.pk)
    CronTicker.objects.get(pk=stale.pk).resume()
    stale.save(update_fields=["is_enabled"])

    assert not reload_instance(stale).is_enabled
