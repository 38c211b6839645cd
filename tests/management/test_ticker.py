import io
import json
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.db import connection

from django_ticker import Status, clock, schedule
from django_ticker.models import CronTicker, Job, Worker
from django_ticker.monitoring import health
from django_ticker.scheduling.reconciliation import reconcile_crons
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support.jobs import (
    claim_next_job,
    create_live_worker,
    drain_jobs,
    make_cron,
    reload_instance,
)
from tests.support.workers import run_command

pytestmark = pytest.mark.django_db


def call_ticker(*arguments):
    call_command("ticker", *map(str, arguments), stdout=(output := io.StringIO()))
    return json.loads(output.getvalue()) if "--json" in arguments else output.getvalue()


def test_list(advance_clock):
    schedule.add("declared", tickers.noop).repeat("@daily").using(time_zone="Asia/Tokyo")
    make_cron(name="a-longer-name").run_now()
    make_cron(name="off", is_enabled=False)
    run_due()

    assert call_ticker("list").splitlines() == [
        "NAME           EXPRESSION  ZONE           NEXT RUN                 LAST OUTCOME",
        "a-longer-name  * * * * *   Europe/Berlin  2030-01-07 13:01:00 CET  succeeded",
        "declared       @daily      Asia/Tokyo     2030-01-08 00:00:00 JST  -",
        "off            * * * * *   Europe/Berlin  paused                   -",
    ]
    assert call_ticker("list", "--json")[0]["next_run_at"] == "2030-01-07T12:01:00Z"


def test_run_enqueues_a_function_or_a_cron():
    cron = make_cron(name="Nightly")

    output = call_ticker("run", " ECHO", "--arguments", '{"value": 1}', "--json")
    call_ticker("run", "nightly")

    assert Job.objects.get(pk=output["id"]).arguments == {"value": 1}
    assert cron.occurrences.get().status == Status.READY


def test_run_takes_a_key():
    first = call_ticker("run", "echo", "--key", "k", "--unique-for", "1h", "--json")
    run_due()

    assert (
        call_ticker("run", "echo", "--key", "k")
        == f"Job {first['id']} holds the key, and is succeeded.\n"
    )


def test_run_with_arguments_still_respects_a_crons_lock():
    cron = make_cron(function="echo", name="locked", overlap="skip")

    call_ticker("run", "locked", "--arguments", '{"value": 1}')

    assert (cron.occurrences.get().arguments, reload_instance(cron).arguments) == ({"value": 1}, {})
    with pytest.raises(CommandError, match="overlap"):
        call_ticker("run", "locked", "--arguments", "{}")


def test_health_reports_a_limit_only_if_it_is_in_use(advance_clock):
    tickers.hourly_per_tenant.enqueue_many([{}] * 2)
    advance_clock(minutes=10)
    create_live_worker()
    with pytest.raises(CommandError, match="fallen behind"):
        call_ticker("health")

    run_due()

    assert "held back by its limits" in call_ticker("health")


def test_run_here(transactional_db, tmp_path):
    tickers.noop.enqueue()

    process = run_command(tmp_path, "ticker", "run", "report", "--here", "--json")
    failed = run_command(
        tmp_path,
        "ticker",
        "run",
        "end-as",
        "--arguments",
        '{"outcome": "failed"}',
        "--here",
        check=False,
    )

    assert json.loads(process.stdout)["status"] == Status.SUCCEEDED
    assert "A printed line." in process.stderr
    assert (failed.returncode, "in finish_with" in failed.stderr) == (1, True)
    assert Job.objects.get(function="noop").status == Status.READY
    assert not Worker.objects.exists()


def test_run_here_respects_a_limit():
    tickers.gated_single.enqueue()
    claim_next_job()

    with pytest.raises(CommandError, match="at its limit"):
        call_ticker("run", "gated-single", "--here")

    assert Job.objects.count() == 1


def test_pause_and_resume():
    cron, job = make_cron(name="nightly"), tickers.noop.enqueue()

    assert (
        call_ticker("pause", "nightly", "--queue", "default")
        == "Paused cron nightly.\nPaused queue default.\n"
    )
    assert (reload_instance(cron).is_enabled, run_due()) == (False, [])
    assert "Did you mean 'default'" in call_ticker("pause", "--queue", "defualt")
    assert "already" in call_ticker("pause", "nightly")
    call_ticker("pause", "--function", "noop")
    call_ticker("resume", "nightly", "--queue", "default", "--function", "noop")
    assert (reload_instance(cron).is_enabled, run_due()) == (True, [job])


def test_cancel_and_retry():
    job = tickers.noop.enqueue()
    tickers.echo.using(key="k").enqueue()

    assert call_ticker("cancel", str(job.pk).upper()) == f"Job {job.pk} is cancelled.\n"
    assert call_ticker("cancel", "--function", "echo", "--key", "k", "--json") == {"changed": 1}
    with pytest.raises(CommandError, match="finished already"):
        call_ticker("cancel", job.pk)
    assert call_ticker("retry", job.pk, "--json")["jobs"][0]["status"] == Status.READY
    tickers.finish_with.enqueue_many([{"outcome": "failed"}] * 3)
    drain_jobs()
    assert call_ticker("retry", "--function", "end-as", "--json") == {"changed": 3}


def test_backfill_and_prune(advance_clock):
    make_cron("@hourly", name="hourly")

    assert len(call_ticker("backfill", "hourly", "2030-01-07", "--json")) == 14
    CronTicker.objects.update(is_enabled=False)
    advance_clock(days=15)
    assert call_ticker("prune", "--json") == {"deleted": 4}


def test_health(advance_clock):
    def get_health_error(*arguments):
        with pytest.raises(CommandError) as error:
            call_ticker("health", *arguments)
        return str(error.value)

    assert "No worker is alive" in get_health_error()
    make_cron("@yearly", name="watched", expect_success_within=timedelta(minutes=10))
    tickers.noop.enqueue()
    advance_clock(minutes=4)
    create_live_worker()
    assert call_ticker("health", "--json") == {"ok": True, "workers": 1, "problems": []}
    assert "Queue default has fallen behind" in get_health_error("--max-wait", "3m")
    advance_clock(minutes=7)
    create_live_worker(queues=["mail"])
    assert "No live worker serves queue default" in get_health_error()
    call_ticker("pause", "--queue", "default")
    assert get_health_error() == "Cron watched is overdue: it has had no success within 10 min."


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "ecko"], "Did you mean 'echo'"),
        (["run", "echo", "--arguments", "{value: 1}"], "not JSON"),
        (["run", "remind"], "order_id"),
        (["pause"], "A cron name, --queue or --function is required"),
        (["pause", "nightlie"], "Did you mean 'nightly'"),
        (["pause", "--function", "ecko"], "Did you mean 'echo'"),
        (["cancel", "12\n34"], "no job"),
        (["why", "a\0b"], "no job or cron"),
        (["backfill", "nightly", "yesterday"], "Expected a datetime"),
    ],
)
def test_invalid_input_gives_a_one_line_error(arguments, message):
    make_cron(name="nightly")

    with pytest.raises(CommandError, match=message) as error:
        call_ticker(*arguments)

    assert "\n" not in str(error.value)


def test_an_unmigrated_database_gives_a_one_line_error(empty_database, tmp_path):
    process = run_command(tmp_path, "ticker", "list", check=False, database=empty_database.settings)

    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "not migrated" in process.stderr


def test_why_prints_each_finding():
    job = tickers.noop.using(description="a\x1b[2Jb").enqueue()

    assert call_ticker("why", job.pk).splitlines() == [
        f"Job {job.pk} (a\\x1b[2Jb)",
        "  No worker is alive. Start manage.py runticker.",
    ]


@pytest.mark.only_on("postgresql")
def test_health_names_a_session_that_keeps_dead_rows(monkeypatch):
    create_live_worker()
    assert call_ticker("health", "--json")["problems"] == []

    monkeypatch.setattr(health, "MAX_SNAPSHOT_AGE", timedelta(0))
    report = call_ticker("health", "--json")

    assert report["ok"]
    assert f"session {connection.connection.info.backend_pid} " in report["problems"][0]["message"]


def test_why_finds_the_jobs_of_a_function_that_was_renamed():
    create_live_worker()
    Job.objects.create(function="noop-old")

    assert "Function noop-old is unknown" in call_ticker("why", "noop-old")


def test_an_undeclared_cron_is_marked_immediately(admin_client):
    CronTicker.objects.filter(pk=make_cron(name="old").pk).update_unchecked(is_declared=True)

    reconcile_crons(clock.now(), create_live_worker())

    assert "gone from the code" in call_ticker("list")
    assert "next run" not in call_ticker("why", "old")
    assert "Gone from the code" in admin_client.get("/admin/django_ticker/cronticker/").text


def test_an_error_is_printed_as_json(empty_database, tmp_path):
    process = run_command(
        tmp_path, "ticker", "health", "--json", check=False, database=empty_database.settings
    )

    assert (process.returncode, json.loads(process.stdout)["ok"]) == (1, False)
    assert "not migrated" in json.loads(process.stdout)["error"]
