"""Functions that tests run, inline or in real workers."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from contextvars import ContextVar
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.utils import timezone, translation

from django_ticker import Fail, Retry, Skip, Snooze, get_context, group, sequence, ticker_function
from tests.project.app.models import Note
from tests.support import event_log

_LONG_SLEEP_SCRIPT = "import time; time.sleep(600)"

logger = logging.getLogger(__name__)


@ticker_function("noop")
def noop(n: int = 0):
    pass


@ticker_function("echo")
def echo(value=None):
    """Returns what it is given."""
    return value


@ticker_function("async-echo")
async def async_echo(value=None):
    await asyncio.sleep(0)
    return value


@ticker_function("remind")
def remind(order_id: UUID, times: int = 1):
    return f"{order_id.hex} x{times}"


@ticker_function("mark")
def mark(label=None):
    context = get_context()
    event_log.write_event("mark", label=label, job=context.job_id, slot=context.scheduled_for)
    return label


@ticker_function("async-mark")
async def async_mark(label=None):
    await Note.objects.acreate(text=str(label))
    return mark(label)


@ticker_function("pass-on")
def return_parent_result(gate: str = ""):
    if gate:
        _wait_at_gate(gate=gate)
    return get_context().parent_result


@ticker_function("async-return-parent-result")
async def async_return_parent_result():
    return get_context().parent_result


_tenant = ContextVar("tenant", default=None)


@ticker_function("inspect-and-mutate-state")
def inspect_and_mutate_state():
    zone = timezone.get_current_timezone_name()
    state = [translation.get_language(), zone, _tenant.get(), connection.in_atomic_block]
    translation.activate("de")
    timezone.activate("Asia/Tokyo")
    _tenant.set("acme")
    return state


@ticker_function("end-as")
def finish_with(outcome: str, until_retry: int = 10**9):
    if get_context().retry_count >= until_retry:
        return "recovered"
    errors = {
        "failed": ValueError("It broke."),
        "skipped": Skip("Not today."),
        "fail": Fail("For good."),
        "retry": Retry(7),
        "snooze": Snooze(11),
    }
    if outcome in errors:
        raise errors[outcome]
    return outcome


@ticker_function("fan-out")
def fan_out(outcomes: list[str], is_sequential: bool = False):
    steps = [finish_with.step(outcome) for outcome in outcomes]
    return sequence(steps) if is_sequential else group(steps)


@contextmanager
def log_start_and_end(label):
    event_log.write_event("start", label=label, job=get_context().job_id)
    try:
        yield
    finally:
        event_log.write_event("end", label=label, job=get_context().job_id)


def _wait_at_gate(label=None, gate="gate", checks_cancellation=False):
    with log_start_and_end(label):
        while not event_log.is_open(gate):
            (get_context().sleep if checks_cancellation else time.sleep)(0.01)
    return label


def _sleep_for(label=None, seconds=0.0):
    with log_start_and_end(label):
        time.sleep(seconds)


gated = ticker_function("gated")(_wait_at_gate)
gated_once = ticker_function("gated-once", at_most_once=True)(_wait_at_gate)
gated_isolated = ticker_function("gated-isolated", isolated=True)(_wait_at_gate)
gated_single = ticker_function("gated-single", concurrency=1)(_wait_at_gate)
sleep_for = ticker_function("sleep-for")(_sleep_for)
concurrency_limited = ticker_function("concurrency-limited", concurrency=3)(_sleep_for)
twenty_per_second = ticker_function("twenty-per-second", rate="20/s")(_sleep_for)
two_per_minute = ticker_function("two-per-minute", rate="2/m", retries=5, retry_intervals=[0])(
    finish_with.spec.function
)
per_tenant = ticker_function("per-tenant", concurrency=2, rate="50/s", limit_by="label")(_sleep_for)
hourly_per_tenant = ticker_function("hourly-per-tenant", rate="1/h", limit_by="label")(_sleep_for)


@ticker_function("async-gated")
async def async_gated(label=None, checks_cancellation=False):
    with log_start_and_end(label):
        while not event_log.is_open():
            await (get_context().asleep if checks_cancellation else asyncio.sleep)(0.01)


@ticker_function("block-sync-thread")
async def block_sync_thread():
    await sync_to_async(time.sleep)(600)


@ticker_function("write-atomically", atomic=True)
def write_atomically(text: str, outcome: str = "succeeded", gate: str = ""):
    Note.objects.create(text=text)
    transaction.on_commit(lambda: event_log.write_event("committed", label=text))
    if gate:
        _wait_at_gate(text, gate)
    return finish_with(outcome)


@ticker_function("report")
def report(steps: int = 3, blocks: bool = False):
    logger.warning("Starting %d steps.", steps)
    print("A printed line.")
    for step in range(steps):
        get_context().progress(step + 1, steps, f"Step {step + 1}")
    if blocks:
        _wait_at_gate(checks_cancellation=True)


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError("__str__ failed.")


_leaked = []


def _square(n):
    return n * n + Note.objects.count()


@ticker_function("inject-fault")
def inject_fault(fault: str):
    event_log.write_event("inject-fault", label=fault)
    match fault:
        case "sys.exit":
            sys.exit(3)
        case "os._exit":
            os._exit(3)
        case "segfault":
            ctypes.string_at(0)
        case "hang in C":
            ctypes.PyDLL(None).sleep(600)
        case "hold the GIL":
            ctypes.PyDLL(None).sleep(4)
        case "leak":
            _leaked.append(b"x" * 150 * 2**20)
        case "open transaction":
            transaction.atomic().__enter__()
            Note.objects.create(text="uncommitted")
        case "raw transaction":
            connection.cursor().execute("BEGIN")
            Note.objects.create(text="uncommitted")
        case "close the connection":
            connection.ensure_connection()
            connection.connection.close()
        case "NUL":
            raise ValueError("a\0b")
        case "surrogate":
            raise ValueError("a\ud800b")
        case "20 MB":
            logger.warning("x" * 100_000)
            raise ValueError("first" + "é" * 20_000_000 + "last")
        case "unprintable":
            raise UnprintableError
        case "NaN":
            return float("nan")
        case "pool":
            with multiprocessing.Pool(2) as pool:
                return pool.map(_square, [1, 2, 3])
        case "forked background":
            if pid := os.fork():
                return pid
            time.sleep(600)
            os._exit(0)
        case "background":
            return os.spawnl(os.P_NOWAIT, sys.executable, "python", "-c", _LONG_SLEEP_SCRIPT)
        case "subprocess":
            child = subprocess.Popen([sys.executable, "-c", _LONG_SLEEP_SCRIPT])
            event_log.write_event("child", label=child.pid)
            child.wait()
    return None
