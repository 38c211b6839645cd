"""Helpers for tests that run jobs inline."""

from datetime import UTC, datetime

from django.core import checks

from django_ticker import clock
from django_ticker.execution.inline import InlineRunner
from django_ticker.jobs.leases import renew_lease
from django_ticker.models import CronTicker, Worker
from django_ticker.registry import registry
from django_ticker.testing import run_due

MONDAY = datetime(2030, 1, 7, 12, 0, 30, tzinfo=UTC)


def drain_jobs():
    return run_due(raise_errors=False)


def reload_instance(instance):
    instance.refresh_from_db()
    return instance


def make_cron(expression="* * * * *", function="noop", **fields):
    return CronTicker.objects.create(expression=expression, function=function, **fields)


def get_history(cron):
    """Return each occurrence's UTC time of day, with its status or its skip reason."""
    return [
        (
            f"{clock.to_utc(job.scheduled_for):%H:%M}",
            job.reason if job.status == "skipped" else job.status,
        )
        for job in cron.occurrences.exclude(scheduled_for=None).order_by("scheduled_for")
    ]


def run_scheduler():
    InlineRunner().run_scheduler(clock.now())


def claim_next_job():
    """Claim the next due job as a live worker would, and return a callable that runs it."""
    runner = InlineRunner()
    renew_lease(runner.worker, clock.now())
    claim = next(runner.iter_claims())
    return lambda: runner.run(claim)


def create_live_worker(**fields):
    defaults = {
        "hostname": "host",
        "pid": 1,
        "processes": 1,
        "functions": sorted(registry.functions),
    }
    worker = Worker(**defaults | {"crons": sorted(registry.crons)} | fields)
    renew_lease(worker, clock.now())
    Worker.objects.filter(pk=worker.pk).update(
        functions=fields.get("functions", defaults["functions"])
    )
    return worker


def get_check_errors():
    return [error.msg for error in checks.run_checks(tags=["django_ticker"])]
