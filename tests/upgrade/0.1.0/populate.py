"""Fills a database through 0.1.0's public API and a real worker. `capture.py` runs it.

A job's description is its label in the tests. No expected outcome depends on when they run.
"""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import tickers
from django.contrib.auth.models import Group, Permission, User
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_ticker import RunCondition, cron_tickers, group, sequence
from django_ticker.models import CronTicker, Job
from tests.support.waiting import wait_for
from tests.support.workers import WorkerProcess

FUTURE = datetime(2099, 1, 1, 12, 30, 15, 123456, UTC)
VALUE = {"text": "Café 😀 \"'\\%s", "numbers": [2**63, 0.1, 1e30], "nested": {"none": None}}


def label_job(function_name, description, **options):
    return getattr(tickers, function_name).using(description=description, **options)


def create_job(function, description):
    return Job.objects.create(function=function, description=description)


def grant_permissions():
    permissions = Permission.objects.filter(content_type__app_label="django_ticker")
    operators = Group.objects.create(name="operators")
    operators.permissions.set(permissions.filter(codename__in=["change_gate", "view_worker"]))
    operator = User.objects.create(username="operator", is_staff=True)
    operator.groups.add(operators)
    operator.user_permissions.set(permissions.filter(codename__endswith="_cronticker"))
    User.objects.create(username="administrator", is_staff=True).user_permissions.set(permissions)


def enqueue_before_worker():
    call_command("ticker", "pause", "--queue=paused", "--function=paused-function")
    label_job("echo", "succeeded", timeout=30.5, priority=7).enqueue(VALUE)
    label_job("fail", "failed", retries=1, retry_intervals=[0]).enqueue()
    label_job("skip", "skipped").enqueue()
    label_job("echo", "cancelled", key="released").enqueue().cancel()
    label_job("echo", "scheduled", run_after=FUTURE).enqueue(VALUE)
    label_job("fail_once", "retry pending").enqueue()
    label_job("echo", "unique for", key="once", unique_for=timedelta(days=36_000)).enqueue(1)
    label_job("echo", "key held", key="order-7", run_after=FUTURE).enqueue(7)
    label_job("echo_tenant", "rate used").enqueue(1)
    label_job("run_after_resume", "function paused").enqueue()
    label_job("echo", "queue paused", queue_name="paused").enqueue("resumed")
    sequence(
        label_job("echo", "chain root").step(1),
        label_job("echo", "chain step", queue_name="paused").step(2),
        label_job("get_parent_result", "chain end").step(),
    ).with_child(label_job("echo", "on failure").step(), when=RunCondition.ON_FAILURE).enqueue()
    group([tickers.echo.step("a"), tickers.echo.using(queue_name="paused").step("b")]).with_child(
        label_job("get_parent_result", "after group").step()
    ).enqueue()
    label_job("fan_out", "returns work").step("paused").with_child(
        label_job("get_parent_result", "after returned work").step()
    ).enqueue()
    tickers.add.enqueue(1, 2)

    CronTicker.objects.filter(name="edited").update(expression="30 4 * * MON", priority=5)
    CronTicker.objects.get(name="paused").pause()
    CronTicker.objects.get(name="etl").run_now()
    for cron in (
        CronTicker(name="run-time", function="echo", expression="* * * * * *", overlap="skip"),
        CronTicker(
            name="finished-etl",
            function="fan-out",
            arguments={"queue_name": "default"},
            expression="0 9 * * *",
            time_zone="Asia/Tokyo",
            start_at=FUTURE,
            expect_success_within=timedelta(days=2),
        ),
    ):
        cron_tickers.add(cron).unwrap()
    CronTicker.objects.get(name="finished-etl").run_now()


def kill_worker_with_running_jobs(directory):
    blocked = [
        create_job("block", "running"),
        create_job("block", "cancel requested"),
        create_job("block-at-most-once", "running at most once"),
    ]
    runnable = Job.objects.filter(status__in=["ready", "running"]).exclude(queue_name="paused")
    runnable = runnable.exclude(function__in=["paused-function", "block", "block-at-most-once"])
    slots = Job.objects.filter(cron_ticker__name="run-time", status="succeeded")
    failed = Job.objects.filter(description="failed", status="failed")
    worker = WorkerProcess(directory / "worker.log", [], None)
    try:
        wait_for(lambda: all(job.progress for job in blocked) and slots.all() and failed.all())
        wait_for(lambda: not runnable.all())
    finally:
        worker.kill()
    Job.objects.get(description="cancel requested").cancel()
    create_job("block", "concurrency limited")


def enqueue_after_worker():
    label_job("describe_types", "typed").enqueue(UUID(int=7), Decimal("1.10"))
    label_job("echo_variadic", "variadic").enqueue(1, 2, 3, 4, option=5, extra=6)
    label_job("echo_variadic", "variadic by name").enqueue(1, second=2)
    label_job("echo_tenant", "rate limited").enqueue(1)
    tickers.add.enqueue(3, b=4)
    with CaptureQueriesContext(connection) as queries:
        label_job("echo", "ready").enqueue("ready")
    (insert,) = (query["sql"] for query in queries if "INSERT" in query["sql"])
    return insert


def populate(directory):
    grant_permissions()
    enqueue_before_worker()
    kill_worker_with_running_jobs(Path(directory))
    Path(directory, "enqueue.sql").write_text(enqueue_after_worker())
