from uuid import uuid7

import pytest
from asgiref.sync import async_to_sync

from django_ticker import Status, TickerValidationError, cron_tickers, time_tickers
from django_ticker.models import CronTicker, Job, TimeTicker
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.project.app.models import Bookmark
from tests.support.jobs import claim_next_job, reload_instance

pytestmark = pytest.mark.django_db


def build_job(**fields):
    return TimeTicker(**{"function": "echo"} | fields)


def build_cron(**fields):
    return CronTicker(**{"function": "echo", "expression": "@daily"} | fields)


parametrize_managers = pytest.mark.parametrize(
    ("manager", "build_ticker"), [(time_tickers, build_job), (cron_tickers, build_cron)]
)


@parametrize_managers
def test_add_update_and_delete(manager, build_ticker):
    ticker = manager.add(build_ticker(retries=2, retry_intervals=[60])).unwrap()
    ticker.arguments = {"value": 1}

    assert manager.update(ticker).ok
    assert (reload_instance(ticker).arguments, ticker.retries) == ({"value": 1}, 2)
    assert manager.delete(str(ticker.pk)).value == 1
    assert not manager.model.objects.exists()


@parametrize_managers
def test_async_methods(manager, build_ticker):
    async def call_async_methods():
        (ticker,) = (await manager.aadd_batch([build_ticker()])).unwrap()
        ticker.priority = 5
        return [
            await manager.aupdate(ticker),
            await manager.adelete(ticker),
            await manager.aadd(None),
        ]

    assert [result.ok for result in async_to_sync(call_async_methods)()] == [True, True, False]


@parametrize_managers
@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"function": "ecko"}, "function"),
        ({"arguments": {"valeu": 1}}, "arguments"),
        ({"arguments": [1]}, "arguments"),
        ({"priority": 10**9}, "priority"),
        ({"description": "a\0"}, "description"),
        ({"timeout": "soon"}, "timeout"),
    ],
)
def test_invalid_input_fails_the_whole_batch_and_is_logged(
    manager, build_ticker, fields, field, caplog
):
    result = manager.add_batch([build_ticker(), build_ticker(**fields)])

    assert not result
    assert list(result.exception.message_dict) == [field]
    assert "Item 1" in caplog.text
    assert not manager.model.objects.exists()
    with pytest.raises(TickerValidationError):
        result.unwrap()


@parametrize_managers
@pytest.mark.parametrize("method_name", ["add_batch", "update_batch", "delete_batch"])
def test_an_empty_batch_succeeds_and_a_none_item_fails(manager, build_ticker, method_name):
    method = getattr(manager, method_name)

    assert [bool(method(batch)) for batch in (None, [], [None], "text", 5)] == [
        True,
        True,
        False,
        False,
        False,
    ]


@parametrize_managers
def test_a_missing_ticker_is_neither_updated_nor_deleted(manager, build_ticker):
    stored = manager.add(build_ticker()).unwrap()

    for result in (
        manager.update(build_ticker()),
        manager.delete_batch([stored, uuid7()]),
        manager.delete("x"),
    ):
        assert isinstance(result.exception, TickerValidationError)
    assert list(manager.model.objects.all()) == [stored]
    assert not manager.add(stored)
    assert not manager.add(build_ticker(id=stored.pk))


@parametrize_managers
def test_a_rejected_update_can_be_corrected_and_repeated(manager, build_ticker):
    first, second = manager.add_batch([build_ticker(), build_ticker()]).unwrap()
    first.priority, second.function = 5, "ecko"
    assert not manager.update_batch([first, second])
    assert manager.model.objects.filter(priority=5).count() == 0

    second.function = "noop"

    assert manager.update_batch([first, second])
    assert (reload_instance(first).priority, reload_instance(second).function) == (5, "noop")


def test_a_running_job_is_immutable_and_a_finished_one_can_only_be_deleted():
    job = time_tickers.add(build_job()).unwrap()
    finish = claim_next_job()
    job.description = "New"

    assert "running" in str(time_tickers.update(job).exception)
    assert "running" in str(time_tickers.delete(job).exception)
    finish()
    assert not time_tickers.update(job)
    assert time_tickers.delete(job)


def test_a_protected_job_is_not_deleted():
    job = tickers.noop.enqueue()
    Bookmark.objects.create(ticker=job)

    assert "protected" in str(time_tickers.delete(job).exception)


def test_add_accepts_chains_children_and_keys():
    parent = build_job(arguments={"value": 1}, key="k")
    chain = tickers.noop.step().with_child(tickers.noop.step())

    added = time_tickers.add_batch(
        [parent, chain, build_job(function="pass-on", parent=parent)]
    ).unwrap()

    assert added[2].status == Status.WAITING
    assert time_tickers.add(build_job(key="k")).value == parent
    assert len(run_due()) == Job.objects.count() == 4
    assert reload_instance(added[2]).return_value == 1


def test_cron_names_are_unique_or_generated():
    assert cron_tickers.add(build_cron(name="nightly"))
    assert cron_tickers.add(build_cron(name="Nightly"))

    assert list(cron_tickers.add(build_cron(name=" nightly")).exception.message_dict) == ["name"]
    assert (
        len({cron.name for cron in cron_tickers.add_batch([build_cron(), build_cron()]).value}) == 2
    )


def test_ensure_adds_only_a_missing_cron():
    first = cron_tickers.ensure(build_cron(name="nightly")).unwrap()

    second = cron_tickers.ensure(build_cron(name="nightly", expression="@hourly")).unwrap()

    assert (second, second.expression) == (first, "@daily")


@parametrize_managers
def test_ids_may_be_strings(manager, build_ticker):
    ticker = manager.add(build_ticker(id=str(uuid7()))).unwrap()

    assert manager.model.objects.get(pk=ticker.pk) == ticker
    assert not manager.add(build_ticker(id="not-a-uuid"))


def test_parent_id_may_be_a_string():
    parent = tickers.noop.enqueue()

    assert time_tickers.add(build_job(parent_id=str(parent.pk))).value == parent.children.get()
    assert not time_tickers.add(build_job(parent_id="not-a-uuid"))


def test_the_item_index_in_an_error_counts_preceding_chains():
    chain = tickers.noop.step()

    result = time_tickers.add_batch([chain, chain, TimeTicker(function="ecko")])

    assert str(result.exception).startswith("Item 2: function")
    assert not TimeTicker.objects.exists()


def test_the_error_for_non_json_metadata_names_the_fix():
    result = time_tickers.add(TimeTicker(function="noop", metadata={"tenant": uuid7()}))

    assert "str(id)" in result.exception.message_dict["metadata"][0]
