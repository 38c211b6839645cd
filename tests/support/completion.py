"""Helpers for tests that store reports as a worker does."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from django.db import connection

from django_ticker import clock
from django_ticker.db import get_dialect
from django_ticker.models import Job


def claim_successes(worker, value=None, log=""):
    """Claim every `ready` job for `worker`, and return a success for each, ordered by id."""
    now = clock.now()
    ids = Job.objects.filter(status="ready").order_by("pk").values_list("pk", flat=True)
    claims = [get_dialect().claim_job(pk, worker.pk, now) for pk in ids]
    times = round(now.timestamp()), round(now.timestamp()) + 0.5
    return [(*claim.key, *times, value, log, bool(claim.has_dependents)) for claim in claims]


def call_on_new_connection(function):
    """Call `function` in another thread, and so outside this thread's transaction."""

    def call_and_close():
        with closing(connection):
            return function()

    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(call_and_close).result(30)
    finally:
        thread.shutdown(wait=False)  # After a timeout, it may be waiting for this thread's lock.
