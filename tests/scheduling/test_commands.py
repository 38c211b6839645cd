"""A scheduled command has real streams, and leaves its process as it found it."""

import gc
import linecache
import os
import signal
import sys
import threading
from itertools import count

import pytest

from django_ticker import Status, TickerValidationError
from django_ticker.execution.inline import InlineRunner
from django_ticker.models import CronTicker, Job
from django_ticker.registry import registry
from django_ticker.scheduling import command_output, commands
from django_ticker.scheduling.reconciliation import add_declared_crons
from tests.project.command_jobs import declare_command
from tests.support import event_log
from tests.support.jobs import claim_next_job, drain_jobs
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import run_command

TICKER = {"MODULES": ["tests.project.declared_commands"]}
PASSED_STREAMS_LOG = "first\nsecond\nthird\nfourth\nfifth \\xff\n"
SOURCES = ["print", "a subprocess", "a logger", "descriptor 2", "sys.stderr", "C"]


@pytest.fixture(autouse=True)
def _stop_background_writers():
    yield
    event_log.open_gate()


def run_inline(action):
    declare_command(action)
    add_declared_crons()
    CronTicker.objects.get().run_now()
    (job,) = drain_jobs()
    return get_log(job)


def run_in_worker(action):
    return get_log(wait_until(lambda: CronTicker.objects.get(name=action)).run_now())


def get_log(job):
    return wait_for_status(job, Status.SUCCEEDED).attempt_logs.get().log


def test_a_command_is_always_isolated():
    entry = declare_command("set_alarm").using(atomic=True)

    with pytest.raises(TickerValidationError, match="always runs isolated"):
        entry.using(isolated=False)
    assert registry.functions["set_alarm"].isolated


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("action", "expected"), [("pass_streams", PASSED_STREAMS_LOG), ("write_from_fork", "child\n")]
)
def test_a_subprocess_can_write_to_the_commands_streams(db, action, expected):
    assert run_inline(action) == expected


def test_output_that_exceeds_the_pipes_capacity_is_read(db):
    log = run_inline("write_large_output")

    assert (log[:4], log[-7:]) == ("1\n2\n", "500000\n")


def test_a_background_subprocess_does_not_delay_the_job(db):
    assert run_inline("start_background_writer").startswith("started\n")


def test_a_command_that_runs_here_has_real_streams(transactional_db, tmp_path):
    run_command(tmp_path, "ticker", "run", "pass_streams", "--here", TICKER=TICKER)

    assert get_log(Job.objects.get()) == PASSED_STREAMS_LOG


class InjectedTimeout(BaseException):
    pass


# An exception during set-up leaves some files for the garbage collector to close.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_exception_at_any_line_leaves_the_process_restored(transactional_db, monkeypatch):
    monkeypatch.setattr(InlineRunner, "is_isolated", True)
    monkeypatch.setattr(commands, "_TIMERS", [])  # pytest-timeout owns the alarm.
    monkeypatch.setattr(signal, "alarm", lambda seconds: 0)
    monkeypatch.setattr(signal, "valid_signals", lambda: [signal.SIGUSR2])
    declare_command("set_alarm")
    add_declared_crons()
    traced_files = (commands.__file__, command_output.__file__)

    def get_process_state():
        inodes = [os.fstat(descriptor).st_ino for descriptor in (1, 2)]
        return inodes, signal.getsignal(signal.SIGUSR2), command_output.active_redirect

    def raise_at_line(frame, event, argument):
        # The interpreter never runs a signal handler between a `with` block and its exit.
        is_with_statement = (
            linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
            .lstrip()
            .startswith("with ")
        )
        if event == "line" and not is_with_statement and next(line_counter) == line_index:
            raise InjectedTimeout
        return raise_at_line if frame.f_code.co_filename in traced_files else None

    expected, previous_trace = get_process_state(), sys.gettrace()
    for line_index in count():
        line_counter, job = count(), CronTicker.objects.get().run_now()
        run_job = claim_next_job()
        sys.settrace(raise_at_line)
        try:
            run_job()
        finally:
            sys.settrace(previous_trace)
        assert get_process_state() == expected, line_index
        if next(line_counter) <= line_index:
            break
    wait_until(lambda: "ticker-output" not in {each.name for each in threading.enumerate()})
    gc.collect()
    assert line_index > 50
    assert get_log(job)


def test_a_worker_gives_a_command_real_streams(workers):
    workers.start(TICKER=TICKER)

    assert run_in_worker("pass_streams") == PASSED_STREAMS_LOG
    assert run_in_worker("start_background_writer").startswith("started\n")


@pytest.mark.parametrize("handlers", [[], ["console"]], ids=["unconfigured", "console"])
def test_each_line_reaches_the_log_and_the_workers_output_once(workers, handlers):
    configuration = {
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"console": {"class": "logging.StreamHandler"}},
        "root": {"handlers": handlers},
    }
    worker = workers.start(TICKER=TICKER, LOGGING=configuration)

    for run_count in (1, 2):
        log = run_in_worker("inherit_descriptors")

        assert [line.partition("from ")[2] for line in log.splitlines()] == SOURCES
        assert {worker.output.count(f"from {source}\n") for source in SOURCES} == {run_count}


def test_a_commands_signal_handler_and_alarm_do_not_outlive_it(workers):
    workers.start(TICKER=TICKER)

    first_log, second_log = run_in_worker("set_alarm"), run_in_worker("set_alarm")

    assert first_log == second_log, "The process id, the handler or the alarm differs."
    assert second_log.endswith(" False 0\n")
