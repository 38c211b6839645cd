"""The jobs of a chaos run. Each writes its start and its end to the event log."""

import asyncio
import time

from asgiref.sync import sync_to_async

from django_ticker import get_context, group, ticker_function
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.sessions import get_marker, set_marker

HEARTBEAT_SECONDS = 0.1
# For the jobs that a fault can fail: those with queries of their own, or a short timeout.
RETRY_OPTIONS = {"retries": 100, "retry_intervals": [0.2]}


def record_start():
    context = get_context()
    event_log.write_event("start", job=context.job_id, slot=context.scheduled_for)


def record_run(seconds=0.0, tenant=None):
    """The heartbeats show how long an attempt ran if it is killed."""
    record_start()
    job_id, deadline = get_context().job_id, time.monotonic() + seconds
    while deadline - time.monotonic() > HEARTBEAT_SECONDS:
        time.sleep(HEARTBEAT_SECONDS)
        event_log.write_event("heartbeat", job=job_id)
    time.sleep(max(0, deadline - time.monotonic()))
    event_log.write_event("end", job=job_id)


plain = ticker_function("plain")(record_run)
once = ticker_function("once", at_most_once=True)(record_run)
keyed = ticker_function("keyed")(record_run)
limited = ticker_function("limited", concurrency=2)(record_run)
rate_limited = ticker_function("rate-limited", rate="5/s")(record_run)
tenant_limited = ticker_function("tenant-limited", concurrency=1, rate="3/s", limit_by="tenant")(
    record_run
)


@ticker_function("hanging", timeout=0.5, **RETRY_OPTIONS)
def hanging():
    record_start()
    if not get_context().retry_count:
        time.sleep(30)
        event_log.write_event("overrun", job=get_context().job_id)


@ticker_function("async-sleep")
async def async_sleep():
    record_start()
    await asyncio.sleep(0.01)


@ticker_function("flaky", retries=1, retry_intervals=[0.2])
def flaky():
    record_start()
    if not get_context().retry_count:
        raise ConnectionError("The first attempt always fails.")


@ticker_function("exactly-once", atomic=True, **RETRY_OPTIONS)
def exactly_once():
    record_run()
    Note.objects.create(text=str(get_context().job_id))


@ticker_function("fan-out-five")
def fan_out():
    record_run()
    return group(plain.step() for _ in range(5))


def check_marker(expected):
    actual = get_marker()
    if actual != expected:
        event_log.write_event("leak", job=get_context().job_id, expected=expected, actual=actual)


def check_and_set_marker(marker):
    check_marker(0)
    set_marker(marker)


@ticker_function("stateful", **RETRY_OPTIONS)
def stateful(marker: int):
    record_start()
    check_and_set_marker(marker)
    time.sleep(0.005)
    check_marker(marker)


@ticker_function("async-stateful", **RETRY_OPTIONS)
async def async_stateful(marker: int):
    record_start()
    await sync_to_async(check_and_set_marker)(marker)
    await asyncio.sleep(0.02)
    await sync_to_async(check_marker)(marker)
