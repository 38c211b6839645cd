from datetime import timedelta
from uuid import uuid7

import pytest

from django_ticker import Status, clock
from django_ticker.db.types import ClaimRequest, ClaimScope
from django_ticker.execution.inline import InlineRunner
from django_ticker.jobs.leases import rescue_jobs
from django_ticker.jobs.limits import (
    claim_limited_jobs,
    delete_expired_tokens,
    finalize_rate_tokens,
    set_gate_paused,
)
from django_ticker.jobs.outcomes import build_unstarted_outcome
from django_ticker.models import Job, RateToken, TimeTicker
from django_ticker.testing import run_due, virtual_time
from tests.project.app import tickers
from tests.support.jobs import MONDAY, claim_next_job, drain_jobs, reload_instance

pytestmark = pytest.mark.django_db


def test_a_dead_workers_concurrency_slot_is_freed_when_its_lease_expires(advance_clock):
    tickers.concurrency_limited.enqueue_many([{}] * 4)
    for _ in range(3):
        claim_next_job()
    plain = tickers.noop.enqueue()
    assert run_due() == [plain]

    advance_clock(seconds=31)
    rescue_jobs(clock.now())

    assert len(run_due()) == 4


def test_every_attempt_counts_against_a_rate():
    with virtual_time(MONDAY, raise_errors=False) as time:
        job = tickers.two_per_minute.enqueue("failed")
        time.advance(timedelta(minutes=5))

    starts = [(attempt.started_at - MONDAY).total_seconds() for attempt in job.attempt_logs.all()]
    assert starts == [0, 0, 60, 60, 120, 120]


def test_each_tenant_has_its_own_limit_however_its_job_was_stored():
    tickers.hourly_per_tenant.enqueue_many([{"label": n % 250} for n in range(500)])
    TimeTicker.objects.create(function="hourly-per-tenant", arguments={"label": 1})
    moved = tickers.hourly_per_tenant.enqueue("other")
    Job.objects.filter(pk=moved.pk).update(arguments={"label": 2})

    assert sorted(job.arguments["label"] for job in run_due()) == list(range(250))


def test_tokens_of_unstarted_jobs_are_refunded_and_old_ones_dropped(advance_clock):
    tickers.two_per_minute.enqueue_many([{"outcome": "succeeded"}] * 2)
    first, _ = InlineRunner().iter_claims()

    finalize_rate_tokens(
        [(build_unstarted_outcome((first.job_id, first.number)), timedelta(minutes=1))]
    )

    assert delete_expired_tokens(clock.now()) == 0
    advance_clock(seconds=61)
    assert delete_expired_tokens(clock.now()) == 1


@pytest.mark.parametrize(("scope", "name"), [("queue", "mail"), ("function", "echo")])
def test_a_pause_blocks_only_its_own_jobs(scope, name):
    paused, other = tickers.echo.using(queue_name="mail").enqueue(), tickers.noop.enqueue()

    assert set_gate_paused(scope, name, True)
    assert drain_jobs() == [other]
    assert reload_instance(paused).status == Status.READY
    assert set_gate_paused(scope, name, False)
    assert drain_jobs() == [paused]


@pytest.mark.django_db
def test_a_rate_is_judged_by_the_clock_as_it_is_under_the_lock(monkeypatch):
    spec = tickers.twenty_per_second.spec
    tickers.twenty_per_second.enqueue_many([{}] * 40)
    request = ClaimRequest(spec.name, spec.queue_name, "", 0, 40)
    scope = ClaimScope(uuid7(), follows_database_clock=True)
    monkeypatch.setattr(clock, "offset", 0.0)
    assert len(claim_limited_jobs(spec, request, [""], scope, 1).claims) == 20
    RateToken.objects.update(expires_at=clock.now() + timedelta(minutes=10))

    clock.offset = 3600.0  # As read before the clock stepped back.

    assert claim_limited_jobs(spec, request, [""], scope, 1).claims == []
