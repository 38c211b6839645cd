"""Generates one day of sample job history for the demo's admin."""

import math
import random
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.utils import timezone

from django_ticker.models import Attempt, CronTicker, Job
from example_project.shop import orders

TRACEBACK = """Traceback (most recent call last):
  File "example_project/shop/tickers.py", line 43, in notify_warehouse
    raise ConnectionError("The warehouse answered 503 Service Unavailable.")
"""
OUTAGE_ERROR = "ConnectionError: The warehouse answered 503 Service Unavailable."

rng = random.Random(1)


def build_finished_job(function: str, due: datetime, **fields: Any) -> Job:
    started = due + timedelta(milliseconds=rng.uniform(2, 9))
    finished = started + timedelta(seconds=rng.lognormvariate(-1.5, 0.7))
    # Ids are ordered by time, so these must be as old as their jobs.
    job_id = UUID(int=int(due.timestamp() * 1000) << 80 | rng.getrandbits(80), version=7)
    times = {"created_at": due, "run_after": due, "started_at": started, "finished_at": finished}
    return Job(id=job_id, function=function, claims=1, **{"status": "succeeded"} | times | fields)


def build_shop_jobs(now: datetime) -> list[Job]:
    jobs, due = [], now - timedelta(days=1)
    while (
        due := due + timedelta(seconds=rng.expovariate(get_load_factor(due) / 50))
    ) < now - timedelta(seconds=5):
        order = {"order_id": UUID(int=rng.getrandbits(128), version=4)}
        minutes_ago = (now - due).total_seconds() / 60
        if (kind := rng.random()) < 0.25:
            jobs.append(build_finished_job("send-reminder", due, arguments=order))
        elif kind < 0.6:
            arguments = {
                "seller": rng.choice(["acme", "globex"]),
                "sku": f"SKU-{rng.randrange(120)}",
            }
            jobs.append(build_finished_job("push-stock", due, arguments=arguments))
        elif 22 < minutes_ago < 36 or 400 < minutes_ago < 460:
            jobs.append(
                build_finished_job(
                    "notify-warehouse",
                    due,
                    arguments=order,
                    status="failed",
                    reason=OUTAGE_ERROR,
                    retry_count=4,
                )
            )
        else:
            jobs.append(
                build_finished_job(
                    "notify-warehouse", due, arguments=order, return_value=f"parcel-{len(jobs)}"
                )
            )
    return jobs


def get_load_factor(timestamp: datetime) -> float:
    return 1 + 0.6 * math.sin((timezone.localtime(timestamp).hour - 12) / 24 * math.tau)


def build_occurrences(now: datetime) -> list[Job]:
    jobs = []
    for cron in CronTicker.objects.all():
        first, second = cron.cron.upcoming(2)
        slots = cron.cron.iter_slots(now - 12 * (second - first), now - timedelta(seconds=2))
        jobs += [
            build_finished_job(
                cron.function,
                slot,
                arguments=cron.arguments,
                cron_ticker=cron,
                scheduled_for=slot,
                origin="slot",
            )
            for slot in slots
        ]
    return jobs


def create_sample_history() -> None:
    now = timezone.now()
    arguments = {"seller": "acme", "sku": "SKU-1"}
    CronTicker.objects.create(
        name="acme-stock",
        function="push-stock",
        arguments=arguments,
        expression="*/15 6-22 * * *",
        time_zone="America/New_York",
    )
    jobs = Job.objects.bulk_create(build_shop_jobs(now) + build_occurrences(now))
    Attempt.objects.bulk_create(
        Attempt(
            job=job,
            claim=1,
            retry_count=job.retry_count,
            result="failed",
            error=OUTAGE_ERROR,
            traceback=TRACEBACK + OUTAGE_ERROR,
            worker="web-1:4121",
            started_at=job.started_at,
            finished_at=job.finished_at,
        )
        for job in jobs
        if job.status == "failed"
    )
    CronTicker.objects.filter(name="backup").update(expression="30 3 * * *")
    for hours in (2, 9, 21):
        orders.place_order(f"customer-{hours}@example.com", remind_after=timedelta(hours=hours))
