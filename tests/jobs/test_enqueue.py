import inspect
import pickle
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.forms.models import model_to_dict

from django_ticker import (
    Frequency,
    Status,
    TickerValidationError,
    cron_tickers,
    get_context,
    ticker_function,
)
from django_ticker.models import Job, TimeTicker
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support.jobs import MONDAY, make_cron, reload_instance

pytestmark = pytest.mark.django_db


def test_a_declared_function_is_still_a_function():
    assert tickers.echo(3) == 3
    assert tickers.echo.__doc__ == "Returns what it is given."
    assert inspect.iscoroutinefunction(tickers.async_echo)
    assert pickle.loads(pickle.dumps(tickers.echo)) is tickers.echo


def test_the_name_defaults_to_the_dotted_path():
    assert (
        ticker_function(reload_instance).enqueue(1).function == "tests.support.jobs.reload_instance"
    )


@pytest.mark.parametrize("schedule", ["*/5 * * * *", "@daily", Frequency.DAILY])
def test_a_schedule_is_not_accepted_as_a_name(schedule):
    with pytest.raises(TickerValidationError, match="cron="):
        ticker_function(schedule)


def test_async_actions():
    cron = make_cron()
    job = tickers.noop.using(key="k", run_after=60).enqueue()

    async def run_actions():
        jobs = [await job.arun_now(), await tickers.noop.acancel(key="k"), await job.aretry()]
        crons = [await cron.apause(), await cron.aresume(), await cron_tickers.aensure(cron)]
        return [*jobs, *crons, await (await cron.arun_now()).acancel()]

    assert all(async_to_sync(run_actions)())


def test_the_context_of_an_ordinary_call_is_inert():
    context = get_context()
    context.progress(1, 2, "half")

    assert (context.job_id, context.retry_count, context.cancelled) == (None, 0, False)


def test_enqueue_is_one_query_and_returns_the_job_as_stored(django_assert_num_queries):
    with django_assert_num_queries(1):
        job = tickers.echo.using(priority=3, retries=2, description="Hello").enqueue("a")

    assert isinstance(job, TimeTicker)
    assert job.id.version == 7
    assert model_to_dict(job) == model_to_dict(Job.objects.get())
    assert (job.status, job.queue_name, job.arguments) == (Status.READY, "default", {"value": "a"})


def test_a_rollback_leaves_no_job():
    with transaction.atomic():
        tickers.noop.enqueue()
        transaction.set_rollback(True)

    assert not Job.objects.exists()


@pytest.mark.parametrize(
    ("run_after", "expected"),
    [
        (None, MONDAY),
        (90, MONDAY + timedelta(seconds=90)),
        (timedelta(hours=-1), MONDAY - timedelta(hours=1)),
        (datetime(2030, 6, 1, 9, tzinfo=UTC), datetime(2030, 6, 1, 9, tzinfo=UTC)),
        (datetime.fromisoformat("2030-06-01 09:00"), datetime(2030, 6, 1, 7, tzinfo=UTC)),
        (" 2030-06-01t09:00z", datetime(2030, 6, 1, 9, tzinfo=UTC)),
    ],
)
def test_run_after(advance_clock, run_after, expected):
    assert reload_instance(tickers.noop.using(run_after=run_after).enqueue()).run_after == expected


def test_a_job_waits_for_its_time(advance_clock):
    job = tickers.noop.using(run_after=60).enqueue()

    advance_clock(seconds=59.999)
    assert run_due() == []
    advance_clock(seconds=0.001)
    assert run_due() == [job]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priority": 101}, "-100 to 100"),
        ({"retries": -1}, "retries"),
        ({"retry_intervals": 30}, "list"),
        ({"timeout": 0}, "zero"),
        ({"run_after": "tomorrow"}, "Expected a datetime"),
        ({"run_after": 1_900_000_000}, "Expected a datetime"),
        ({"timeout": "30 60"}, "Expected a duration"),
        ({"unique_for": 60}, "need a key"),
        ({"queue_name": "a,b"}, "comma"),
        ({"on_conflict": "merge"}, "'keep', 'replace'"),
        ({"queue": "mail"}, "queue_name"),
        ({"atomic": True}, "no option 'atomic'"),
    ],
)
def test_a_bad_option_is_rejected(options, message):
    with pytest.raises(TickerValidationError, match=message):
        tickers.noop.using(**options).enqueue()


def test_using_leaves_the_function_as_it_was():
    urgent = tickers.noop.using(priority=9)

    assert urgent.using(queue_name="mail").enqueue().priority == 9
    assert tickers.noop.enqueue().priority == 0


def test_enqueue_many_is_all_or_nothing():
    with pytest.raises(TickerValidationError):
        tickers.noop.enqueue_many([{"n": 1}, {"n": "two"}])

    assert not Job.objects.exists()
    assert tickers.noop.enqueue_many([]) == []


def test_enqueue_many_takes_steps_and_keeps_the_order():
    jobs = tickers.echo.enqueue_many([{"value": 1}, tickers.noop.using(priority=2).step(), {}])

    assert [(reload_instance(job).function, job.priority) for job in jobs] == [
        ("echo", 0),
        ("noop", 2),
        ("echo", 0),
    ]


def test_large_batches_of_large_arguments_are_stored():
    tickers.echo.enqueue_many([{"value": f"{n}" + "é" * 100_000} for n in range(120)])

    assert Job.objects.count() == 120


def test_async_callers():
    job = async_to_sync(tickers.async_echo.aenqueue)("a")

    assert run_due()[0].return_value == "a" == reload_instance(job).return_value


def test_a_plain_wrapper_around_an_async_function_is_awaited():
    ticker_function("wrapped")(lambda: tickers.async_echo(5)).enqueue()

    assert run_due()[0].return_value == 5
