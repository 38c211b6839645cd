"""`run_due` and `virtual_time`."""

from datetime import timedelta

import pytest
import time_machine
from django.db import connection, transaction
from django.test import TestCase
from django.utils import timezone

from django_ticker import Snooze, Status, clock, get_context, schedule, signals, ticker_function
from django_ticker.models import CronTicker, Job
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.testing import run_due, virtual_time
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support.jobs import MONDAY, make_cron, reload_instance
from tests.support.sessions import run_sql

pytestmark = pytest.mark.django_db


class DjangoTestCaseTests(TestCase):
    def test_jobs_see_the_tests_rows(self):
        tickers.async_mark.enqueue("async")
        tickers.write_atomically.enqueue("sync")

        assert [job.status for job in run_due()] == [Status.SUCCEEDED] * 2
        assert Note.objects.count() == 2


def test_run_due_reraises_after_storing_the_failure():
    job = tickers.finish_with.enqueue("failed")

    with pytest.raises(ValueError, match="It broke"):
        run_due()

    assert reload_instance(job).status == Status.FAILED


def test_on_commit_callbacks_run_and_their_jobs_too():
    @ticker_function
    def enqueue_on_commit():
        with transaction.atomic(durable=True):
            transaction.on_commit(tickers.noop.enqueue)

    enqueue_on_commit.enqueue()

    assert [job.function for job in run_due()] == [enqueue_on_commit.name, "noop"]


def test_a_failed_query_does_not_break_the_test():
    ticker_function("bad-sql")(lambda: connection.cursor().execute("SELECT nonsense")).enqueue()

    assert run_due(raise_errors=False)[0].status == Status.FAILED
    assert Job.objects.count() == 1


def test_an_infinite_loop_is_reported():
    @ticker_function
    def snooze_forever():
        raise Snooze(0)

    snooze_forever.enqueue()

    with pytest.raises(RuntimeError, match="Infinite loop"):
        run_due()


def test_real_time_alone_fires_no_declared_cron():
    schedule.add("tick", tickers.noop).repeat("* * * * *")
    with time_machine.travel(timezone.now() - timedelta(minutes=2)):
        add_declared_crons()

    assert run_due() == []
    with time_machine.travel(CronTicker.objects.get().next_run_at):
        assert len(run_due()) == 1


@pytest.mark.django_db(transaction=True)
def test_a_week_with_retries_and_a_clock_change():
    with virtual_time("2030-03-28 00:00") as time:
        frequent = make_cron("*/5 * * * *")
        flaky = make_cron(
            "30 2 * * *", "end-as", arguments={"outcome": "failed", "until_retry": 2}, retries=2
        )

        jobs = time.advance(timedelta(days=7))

        assert timezone.now() == time.now == jobs[-1].started_at
    assert frequent.occurrences.filter(status=Status.SUCCEEDED).count() == 7 * 288
    outcomes = list(
        flaky.occurrences.order_by("scheduled_for").values_list("status", "retry_count")
    )
    assert outcomes == [("succeeded", 2)] * 3 + [("skipped", 0)] + [("succeeded", 2)] * 3
    assert [job.scheduled_for for job in jobs] == sorted(job.scheduled_for for job in jobs)


def test_a_final_failure_is_reraised_and_sleep_takes_no_time():
    @ticker_function(retries=1)
    def sleep_and_fail():
        get_context().sleep(3600)
        raise KeyError

    with virtual_time(MONDAY) as time:
        job = sleep_and_fail.enqueue()
        with pytest.raises(KeyError):
            time.advance(timedelta(days=1))

    assert reload_instance(job).duration == timedelta(hours=1)


def test_a_cron_goes_on_after_a_job_has_slept_past_its_slot():
    sleep_briefly = ticker_function("sleep-briefly")(lambda: get_context().sleep(40))

    with virtual_time(MONDAY) as time:
        cron = CronTicker.objects.create(function="noop", expression="* * * * *")
        sleep_briefly.enqueue()
        time.advance(timedelta(minutes=10))

    assert list(cron.occurrences.values_list("status", flat=True)) == ["succeeded"] * 10


def test_a_mocked_clock_fires_a_declared_cron_at_its_first_slot():
    schedule.add("tick", tickers.noop).repeat("* * * * * *")
    add_declared_crons()

    with time_machine.travel(CronTicker.objects.get().next_run_at, tick=False):
        assert len(run_due()) == 1


def test_overdue_signals_follow_virtual_time(captured_signals):
    sent_at = []

    def record_time(**details):
        sent_at.append(f"{clock.now():%d %H:%M}")

    signals.cron_overdue.connect(record_time)
    with virtual_time("2030-01-01T00:00Z") as virtual:
        make_cron("0 12 * * *", time_zone="UTC", expect_success_within=6 * 3600)
        virtual.advance(timedelta(days=2))

    assert sent_at == ["01 06:00", "01 18:00", "02 18:00"]
    assert [name for name, _ in captured_signals].count("cron_recovered") == 2


@pytest.mark.only_on("postgresql")
class TestPreparedStatements:
    @pytest.fixture(autouse=True)
    def _use_own_session(self, transactional_db):
        connection.close()
        with transaction.atomic():
            yield
        connection.close()

    @pytest.mark.parametrize("setting", ["on", "off"])
    def test_jobs_and_the_test_keep_their_planner_setting(self, setting):
        ticker_function("show-setting")(lambda: run_sql("SHOW enable_seqscan")[0])
        run_sql(f"SET LOCAL enable_seqscan = {setting}")

        with virtual_time(MONDAY) as time:
            make_cron("* * * * *", "show-setting")
            jobs = time.advance(timedelta(minutes=20))

        assert run_sql("SELECT 1 FROM pg_prepared_statements WHERE statement LIKE '%claimed%'")
        assert [job.return_value for job in jobs] == [setting] * 20
        assert run_sql("SHOW enable_seqscan") == (setting,)

    @pytest.mark.parametrize("is_planned_first", [True, False])
    def test_deallocation_loses_no_slot(self, is_planned_first):
        with virtual_time(MONDAY) as time:
            cron = make_cron("* * * * *")
            time.advance(timedelta(minutes=15))
            run_sql("DEALLOCATE ALL")
            if is_planned_first:
                with time_machine.travel(time.now + timedelta(minutes=1), tick=False):
                    run_due()
            time.advance(timedelta(minutes=5))

        assert [job.status for job in cron.occurrences.all()] == [Status.SUCCEEDED] * 20
        assert reload_instance(cron).error == ""

    def test_planning_creates_no_multixact_on_the_cron(self):
        schedule.add("tick", tickers.noop).repeat("* * * * *")

        with virtual_time(MONDAY) as time:
            xids_sql = "SELECT xmin::text, xmax::text FROM django_ticker_cronticker"
            time.advance(timedelta(minutes=3))
            first = run_sql(xids_sql)
            time.advance(timedelta(minutes=3))

        # One transaction id both wrote and locks each version of the row.
        assert run_sql(xids_sql) == first == (first[0], first[0])
