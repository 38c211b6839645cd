from datetime import timedelta
from uuid import uuid7

import pytest
from django.db import transaction

from django_ticker import Status, clock, cron_tickers, time_tickers
from django_ticker.models import CronTicker, Job, TimeTicker
from django_ticker.models.job import JobQuerySet
from django_ticker.operations import ACTIONS
from django_ticker.testing import run_due
from tests.project.app.tickers import echo, finish_with, noop
from tests.support.jobs import MONDAY, claim_next_job, drain_jobs, make_cron, reload_instance

pytestmark = pytest.mark.django_db


def test_a_second_enqueue_returns_the_first():
    first = echo.using(key=7).enqueue("first")

    assert echo.using(key="7").enqueue("second") == first
    assert reload_instance(first).arguments == {"value": "first"}
    assert noop.using(key=7).enqueue() != first
    assert echo.using(key="K").enqueue() != echo.using(key="k").enqueue()


def test_replace_debounces(advance_clock):
    debounced = echo.using(key="k", on_conflict="replace", run_after=60)
    first = debounced.enqueue("first")
    advance_clock(seconds=50)

    assert debounced.enqueue("second") == first
    assert (reload_instance(first).arguments, first.run_after) == (
        {"value": "second"},
        MONDAY + timedelta(seconds=110),
    )


def test_a_key_is_free_once_its_job_has_started():
    first = echo.using(key="k").enqueue()
    claim_next_job()

    assert echo.using(key="k").enqueue() != first


def test_a_retrying_job_and_its_successor_coexist(advance_clock):
    keyed = finish_with.using(key="k", retries=1, retry_intervals=[60])
    first = keyed.enqueue("failed", until_retry=1)
    finish = claim_next_job()
    second = keyed.using(run_after=100).enqueue("succeeded")
    finish()

    assert keyed.enqueue("succeeded") == second
    advance_clock(seconds=100)
    assert run_due() == [first, second]
    assert first.retry()


def test_unique_for_outlasts_the_job(advance_clock):
    daily = echo.using(key="customer-1", unique_for=timedelta(days=1))
    first = daily.enqueue()
    run_due()

    advance_clock(hours=23)
    assert daily.enqueue() == first
    advance_clock(hours=1)
    assert daily.enqueue() != first


def test_cancel_by_key_takes_every_unfinished_job_in_the_callers_transaction():
    retrying = finish_with.using(key="k", retries=1).enqueue("failed")
    drain_jobs()
    waiting = finish_with.using(key="k").enqueue("failed")

    with transaction.atomic():
        assert finish_with.cancel(key="k") == 2
        transaction.set_rollback(True)
    assert finish_with.cancel(key="k") == 2

    assert reload_instance(retrying).status == reload_instance(waiting).status == Status.CANCELLED
    assert finish_with.cancel(key="k") == 0
    assert finish_with.using(key="k").enqueue("failed") != waiting


def test_a_chain_whose_key_is_held_stores_no_job():
    chain = echo.using(key="k").step().with_child(noop.step())

    assert chain.enqueue() == chain.enqueue()
    assert Job.objects.count() == 2


def test_one_batch_with_one_key_makes_one_job():
    assert len(set(echo.using(key="k").enqueue_many([{}] * 5))) == Job.objects.count() == 1


def test_a_job_that_never_started_is_retried_only_with_its_key():
    keyed = noop.using(key="k", run_after=99)
    (first := keyed.enqueue()).cancel()
    second = keyed.enqueue()

    assert not first.retry()
    second.cancel()
    assert len(ACTIONS["retry"]([first.pk, second.pk], clock.now())) == 1
    assert keyed.enqueue() == Job.objects.get(status=Status.READY)


def test_unique_for_holds_a_key_that_a_job_had_already_and_is_not_extended(advance_clock):
    first, hourly = noop.using(key="k").enqueue(), noop.using(key="k", unique_for=3600)
    assert hourly.enqueue() == first
    drain_jobs()

    advance_clock(minutes=59)
    assert hourly.enqueue() == first
    advance_clock(minutes=2)
    assert hourly.enqueue() != first


@pytest.mark.parametrize("key", ["new", "k", None])
def test_adding_a_job_with_an_existing_id_fails(key):
    existing = echo.using(key="k").enqueue(1)

    result = time_tickers.add(TimeTicker(id=existing.pk, function="echo", key=key))

    assert str(existing.pk) in result.exception.message_dict["id"][0]
    assert list(Job.objects.values_list("key", "arguments")) == [("k", {"value": 1})]


def test_adding_two_keyed_jobs_with_one_id_fails():
    job_id = uuid7()

    result = time_tickers.add_batch(TimeTicker(id=job_id, function="noop", key=key) for key in "ab")

    assert list(result.exception.message_dict) == ["id"]
    assert not Job.objects.exists()


def test_ensuring_a_cron_with_an_existing_id_fails():
    cron = CronTicker(id=make_cron().pk, name="new", function="noop", expression="@daily")

    assert list(cron_tickers.ensure(cron).exception.message_dict) == ["id"]


def test_an_occurrence_holds_its_key_until_it_starts():
    occurrence = Job.objects.create(function="noop", key="k", cron_ticker=make_cron("@yearly"))

    assert reload_instance(noop.using(key="k").enqueue()) == occurrence
    assert run_due() == [occurrence]
    assert noop.using(key="k").enqueue() != occurrence


def test_get_or_create_returns_a_job_that_took_the_key_after_its_lookup(monkeypatch):
    get, holders = JobQuerySet.get, []

    def get_then_enqueue(jobs, **lookup):
        try:
            return get(jobs, **lookup)
        finally:
            holders.append(noop.using(key="k").enqueue())

    monkeypatch.setattr(JobQuerySet, "get", get_then_enqueue)

    assert Job.objects.get_or_create(function="noop", key="k") == (holders[0], False)
