"""The body of every benchmark job: a run count and a start time per job, in shared memory."""

import mmap
import os
import time
from pathlib import Path

MAX_JOBS = 1_000_000

with Path(os.environ["BENCH_DIRECTORY"], "counter").open("a+b") as _file:
    _file.truncate(9 * MAX_JOBS)
    _memory = mmap.mmap(_file.fileno(), 0)
_starts = memoryview(_memory)[MAX_JOBS:].cast("d")


def record_start(n):
    _memory[n] += 1
    _starts[n] = time.time()


def reset_counts():
    _memory[:MAX_JOBS] = bytes(MAX_JOBS)


def wait_for_starts(count, timeout=60):
    """Wait until the first `count` jobs have started, and return their start times.

    `timeout` applies to each job in turn, so a slow drain passes and a stalled one fails.
    """
    awaited, deadline = 0, time.monotonic() + timeout
    while (index := _memory.find(b"\0", awaited, count)) >= 0:
        if index > awaited:
            awaited, deadline = index, time.monotonic() + timeout
        assert time.monotonic() < deadline, f"Job {index} of {count} did not start in {timeout} s."
        time.sleep(0.004)
    return _starts[:count]


def check_run_counts(count):
    assert _memory[:count] == b"\1" * count, f"Expected each of {count} jobs to run exactly once."
