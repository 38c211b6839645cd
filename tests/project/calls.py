"""Functions and tasks whose calls are checked in real workers. Listed in `TICKER["MODULES"]`."""

import logging
from functools import wraps
from uuid import UUID

from django.tasks import task

from django_ticker import get_context, ticker_function


def report_call(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return [len(args), sorted(kwargs), function(*args, **kwargs)]

    return wrapper


def prepend_client(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function("client", *args, **kwargs)

    return wrapper


@ticker_function
@report_call
@prepend_client
def load_order(client, order_id: UUID, count: int = 1):
    return [client, order_id.int, count]


@task
@report_call
def add(a, b=0):
    return a + b


@task
def repeat_text(count):
    return "x" * count


@ticker_function
async def read_parent_result():
    return get_context().parent_result


@ticker_function
def log_token():
    logging.getLogger("shop").info("The token is %s", "hunter2")
    print("A printed line.")
