import time

from django.db import connection

from benchmarks import counter
from benchmarks.project.models import Account, account_exists, read_and_write
from benchmarks.project.production import log_line, run_production_job
from django_ticker import get_context, ticker_function


@ticker_function("sync")
def sync(n: int, padding: str = ""):
    counter.record_start(n)


@ticker_function("async")
async def asynchronous(n: int):
    counter.record_start(n)


@ticker_function("orm")
def orm(n: int):
    counter.record_start(n)
    read_and_write(n)


@ticker_function("one-query")
def one_query(n: int):
    counter.record_start(n)
    account_exists(n)


@ticker_function("async-one-query")
async def async_one_query(n: int):
    counter.record_start(n)
    await Account.objects.filter(pk=n).aexists()


@ticker_function("raw-sql")
def raw_sql(n: int):
    counter.record_start(n)
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")


@ticker_function("one-log-line")
def one_log_line(n: int):
    counter.record_start(n)
    log_line(n)


@ticker_function("production", timeout=60, retries=3)
def production(n: int, seconds: float = 0):
    result = run_production_job(n)
    if seconds:
        time.sleep(seconds)
    return result


@ticker_function("flaky", retries=1, retry_intervals=[0])
def flaky(n: int):
    if not get_context().retry_count:
        counter.record_start(n)
        raise ConnectionError("The first attempt always fails.")


def _record_start(n: int, tenant: int = 0):
    counter.record_start(n)


atomic = ticker_function("atomic", atomic=True)(_record_start)
with_timeout = ticker_function("with-timeout", timeout=60)(_record_start)
concurrent = ticker_function("concurrent", concurrency=8)(_record_start)
rate_limited = ticker_function("rate-limited", rate="100000/s")(_record_start)
per_tenant = ticker_function("per-tenant", concurrency=2, limit_by="tenant")(_record_start)
throttled = ticker_function("throttled", rate="1/h", limit_by="tenant")(lambda tenant: None)
noop = ticker_function("noop")(lambda: None)
many = [ticker_function(f"one-of-many-{index}")(_record_start) for index in range(50)]
