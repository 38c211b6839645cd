"""The project's code, the same before and after the upgrade. It uses only 0.1.0's public API."""

import logging
import os
import threading
from decimal import Decimal
from uuid import UUID

from django.tasks import task

from django_ticker import Skip, get_context, group, schedule, sequence, ticker_function

IS_CAPTURING = "TEST_CAPTURE" in os.environ


@ticker_function("echo")
def echo(value=None):
    return value


@ticker_function("typed")
async def describe_types(order_id: UUID, amount: Decimal):
    return [type(order_id).__name__, str(amount)]


@ticker_function("variadic")
def echo_variadic(first, /, second, *args, option=None, **kwargs):
    return [first, second, args, option, kwargs]


@ticker_function("parent-result")
def get_parent_result():
    return get_context().parent_result


@ticker_function("fail")
def fail():
    logging.getLogger("shop").warning("Café ☕ 😀")
    raise ValueError("Permanent failure.")


@ticker_function("skip")
def skip():
    raise Skip("Nothing to do.")


@ticker_function("fail-once", retries=2, retry_intervals=[3600])
def fail_once():
    if not get_context().retry_count:
        raise ConnectionError("Transient failure.")
    return get_context().retry_count


def block():
    get_context().progress(3, 10, "Exporting")
    if IS_CAPTURING:
        threading.Event().wait()
    return "finished"


ticker_function("block", concurrency=2)(lambda: block())
ticker_function("block-at-most-once", at_most_once=True)(lambda: block())


@ticker_function("limited", concurrency=1, rate="100/h", limit_by="tenant_id")
def echo_tenant(tenant_id: int):
    return tenant_id


@ticker_function("paused-function")
def run_after_resume():
    return "resumed"


@ticker_function("fan-out")
def fan_out(queue_name):
    return group(echo.using(queue_name=queue_name).step(number) for number in (1, 2))


@ticker_function("pipeline")
def build_pipeline(queue_name):
    return sequence(echo.step("extract"), echo.using(queue_name=queue_name).step("load"))


@task
def add(a, b):
    return a + b


DISTANT = {"start_at": "2099-01-01"}
schedule.add("declared", echo, {"value": "declared"}).repeat("@daily").using(**DISTANT, jitter=90)
schedule.add("edited", echo).repeat("@daily").using(**DISTANT, retries=1)
schedule.add("paused", echo).repeat("@hourly")
schedule.add("etl", build_pipeline, {"queue_name": "paused"}).repeat("@daily").lock().using(
    **DISTANT
)
