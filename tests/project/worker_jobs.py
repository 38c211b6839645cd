"""Jobs that overrun, block or exhaust their executor."""

import asyncio
import ctypes
import os
import resource
import threading
import time

import psutil
from django.db import connection

from django_ticker import get_context, signals, ticker_function
from tests.project.app.models import Note
from tests.project.app.tickers import log_start_and_end
from tests.support import event_log

signals.executor_started.connect(lambda **details: event_log.write_event("executor"), weak=False)


def overrun(how: str = ""):
    with log_start_and_end(how):
        match how:
            case "sleep":
                time.sleep(600)
            case "except Exception":
                while True:
                    try:
                        time.sleep(600)
                    except Exception:
                        event_log.write_event("caught")
            case "return":
                Note.objects.create(text="late")
                try:
                    time.sleep(600)
                except BaseException:
                    return "swallowed"
            case "ignore":
                while True:
                    try:
                        time.sleep(600)
                    except BaseException:
                        event_log.write_event("caught")
            case "query":
                try:
                    connection.cursor().execute("SELECT pg_sleep(600)")
                finally:
                    Note.objects.create(text="cleaned up")
            case "hang in C":
                ctypes.PyDLL(None).pause()
                ctypes.PyDLL(None).sleep(600)
            case "crash":
                os._exit(3)
    return threading.current_thread() is threading.main_thread()


timed = ticker_function("timed", timeout=0.5)(overrun)
timed_atomic = ticker_function("timed-atomic", timeout=0.5, atomic=True)(overrun)
isolated = ticker_function("isolated", isolated=True)(overrun)


@ticker_function("block-loop")
async def block_loop(awaits_first: bool = False, seconds: float = 90):
    if awaits_first:
        await asyncio.sleep(0)
    with log_start_and_end("blocker"):
        time.sleep(seconds)


@ticker_function("clean-up-slowly", timeout=0.1)
async def clean_up_slowly():
    try:
        await asyncio.sleep(600)
    finally:
        await asyncio.sleep(3)
        event_log.write_event("end")


@ticker_function("sleep-until-stopped")
def sleep_until_stopped():
    with log_start_and_end(get_context().is_stopping):
        while not get_context().is_stopping:
            get_context().sleep(0.01)
        event_log.write_event("stopping")
        get_context().sleep(600)


@ticker_function("async-sleep-until-stopped")
async def async_sleep_until_stopped():
    with log_start_and_end(get_context().is_stopping):
        while not get_context().is_stopping:
            await asyncio.sleep(0.01)
        event_log.write_event("stopping")
        await asyncio.sleep(600)


@ticker_function("leak-descriptor")
def leak_descriptor():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    os.open(os.devnull, os.O_RDONLY)
    time.sleep(0.001)


def measure_arguments(text: str):
    event_log.write_event("size", label=psutil.Process().memory_info().rss)
    return len(text)


measure = ticker_function("measure-arguments")(measure_arguments)


@ticker_function("async-measure-arguments")
async def async_measure(text: str):
    return measure_arguments(text)


@ticker_function("leave-orphan")
def leave_orphan():
    os.system("true &")
