from datetime import timedelta

import pytest

from django_ticker import schedule
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.models import CronTicker, Job
from django_ticker.monitoring.diagnostics import explain_ticker
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.testing import run_due, virtual_time
from tests.project.app import tickers
from tests.support.jobs import (
    claim_next_job,
    create_live_worker,
    drain_jobs,
    make_cron,
    reload_instance,
    run_scheduler,
)

pytestmark = pytest.mark.django_db


def get_findings(subject):
    return {finding.cause: finding.message for finding in explain_ticker(reload_instance(subject))}


def test_no_worker_on_that_queue():
    create_live_worker(queues=["default"])

    assert (
        "serves queue mail"
        in get_findings(tickers.noop.using(queue_name="mail").enqueue())["no-worker"]
    )
    assert "serves queue mail" in get_findings(make_cron(queue_name="mail"))["no-worker"]
    assert list(get_findings(tickers.noop.enqueue())) == ["queued"]


@pytest.mark.parametrize(("scope", "name"), [("queue", "default"), ("function", "noop")])
def test_a_paused_queue_or_function(scope, name):
    create_live_worker()
    set_gate_paused(scope, name, True)

    assert list(get_findings(tickers.noop.enqueue())) == ["paused"]


def test_a_paused_cron():
    assert list(get_findings(make_cron(is_enabled=False))) == ["paused"]


def test_held_by_a_limit():
    create_live_worker()
    tickers.hourly_per_tenant.enqueue("acme")
    run_due()
    tickers.gated_single.enqueue()
    claim_next_job()

    assert "concurrency=1" in get_findings(tickers.gated_single.enqueue())["limit"]
    assert (
        "1 per 1 h is used up for this label"
        in get_findings(tickers.hourly_per_tenant.enqueue("acme"))["limit"]
    )
    assert list(get_findings(tickers.hourly_per_tenant.enqueue("globex"))) == ["queued"]


def test_waiting_on_a_parent_and_then_skipped_by_its_condition():
    parent = tickers.noop.step().with_child(tickers.noop.step(), when="on_failure").enqueue()
    child = parent.children.get()

    assert str(parent.pk) in get_findings(child)["parent"]
    run_due()
    assert list(get_findings(child)) == ["condition"]


def test_an_unknown_function():
    create_live_worker(functions=["noop"])

    assert list(get_findings(tickers.echo.enqueue())) == ["unknown-function"]
    assert list(get_findings(Job.objects.create(function="gone"))) == ["unknown-function"]


def test_a_cron_that_no_worker_declares():
    create_live_worker()
    schedule.add("new", tickers.noop).repeat("@daily")
    add_declared_crons()

    assert "undeclared" in get_findings(CronTicker.objects.get())


@pytest.mark.parametrize("overlap", ["skip", "wait"])
def test_overlap(overlap):
    cron = make_cron("@yearly", overlap=overlap)
    cron.run_now()

    assert list(get_findings(cron.run_now())) == ["overlap"]
    assert "overlap" in get_findings(cron)


def test_downtime(advance_clock):
    cron, job = make_cron("@hourly"), tickers.noop.enqueue()
    advance_clock(hours=3, minutes=10)
    assert "no worker has planned it" in get_findings(cron)["downtime"]

    run_due()

    assert "started 3 h 10 min late" in " ".join(get_findings(job).values())
    assert "downtime" in get_findings(cron)
    assert "Missed 2 slots" in get_findings(cron.occurrences.get(status="skipped"))["downtime"]


def test_a_clock_change():
    with virtual_time("2030-03-30 12:00") as time:
        cron = make_cron("30 2 * * *")
        assert "skips a slot" in get_findings(cron)["clock-change"]
        time.advance(timedelta(days=2))
        assert "jumped over 1 slot" in get_findings(cron)["clock-change"]


def test_a_retry_and_a_dead_worker(advance_clock):
    job = tickers.finish_with.using(retries=1).enqueue("failed")
    drain_jobs()
    assert "It broke" in get_findings(job)["retry"]

    advance_clock(minutes=1)
    run_scheduler()
    claim_next_job()
    assert "running" in get_findings(job)
    advance_clock(minutes=1)
    assert "has died" in get_findings(job)["no-worker"]


@pytest.mark.parametrize(("scope", "name"), [("queue", "default"), ("function", "noop")])
def test_a_late_start_after_a_pause(advance_clock, scope, name):
    set_gate_paused(scope, name, True)
    job = tickers.noop.enqueue()
    advance_clock(minutes=5)
    set_gate_paused(scope, name, False)
    run_due()

    assert explain_ticker(reload_instance(job))[-1] == (
        "paused",
        f"It started 5 min late. The {scope} {name} was paused until 2030-01-07 13:05:30 CET.",
    )


def test_arguments_that_no_longer_match_the_signature():
    create_live_worker()
    job = tickers.noop.using(run_after=99).enqueue()
    Job.objects.filter(pk=job.pk).update_unchecked(arguments={"gone": 1})

    assert [
        (cause, "gone" in message) for cause, message in explain_ticker(reload_instance(job))
    ] == [
        ("not-due", False),
        ("arguments", True),
    ]
