"""Measures how long jobs take, to decide how many to claim ahead of free slots."""

import math
import time
from collections.abc import Sequence

from django_ticker.choices import Result
from django_ticker.conf import conf
from django_ticker.jobs.outcomes import Outcome, Report
from django_ticker.registry import FunctionSpec

# A prefetched job should start within this long.
PREFETCH_SECONDS = 0.05
MAX_PREFETCHED_PER_PROCESS = 2000
_MIN_WINDOW, _INITIAL_WINDOW = 32, 256
# A batch is long enough to be worth its messages, and short enough to delay no urgent job.
_MIN_BATCH_SECONDS, _MAX_BATCH_SECONDS = 0.001, PREFETCH_SECONDS / 2
_MAX_BATCH_SIZE = 250
_SAMPLE_SIZE = 4
_SUSPENSION_SECONDS = 1


class PrefetchController:
    def __init__(self, process_count: int) -> None:
        self.max_window = MAX_PREFETCHED_PER_PROCESS * process_count
        self._windows = [_INITIAL_WINDOW, _INITIAL_WINDOW]  # By `is_async`.
        self._seconds: dict[str, float] = {}  # By function, a moving average.
        self._suspended_until: dict[str, float] = {}

    def record_reports(self, function: str, reports: Sequence[Report]) -> None:
        for report in reports[:: 1 + len(reports) // _SAMPLE_SIZE]:
            if (outcome := Outcome(*report)).result != Result.UNSTARTED:
                seconds = max(outcome.seconds, 1e-6)
                self._seconds[function] = 0.9 * self._seconds.get(function, seconds) + 0.1 * seconds

    def mark_long_running(self, function: str) -> None:
        self._seconds[function] = max(self._seconds.get(function, 0), PREFETCH_SECONDS)

    def suspend_function(self, function: str) -> None:
        """Stop prefetching it for a moment, since some of its ready jobs were interrupted."""
        self._suspended_until[function] = time.monotonic() + _SUSPENSION_SECONDS

    def is_suspended(self, function: str) -> bool:
        return self._suspended_until.get(function, 0) > time.monotonic()

    def can_prefetch(self, spec: FunctionSpec) -> bool:
        return (
            self._seconds.get(spec.name, math.inf) < PREFETCH_SECONDS / 2
            and not self.is_suspended(spec.name)
            # If the worker died, jobs that never started would fail permanently.
            and not spec.at_most_once
            and conf.MAX_INTERRUPTIONS > 1
        )

    def get_depth(self, function: str) -> int:
        """Return how many of its jobs one slot can start within `PREFETCH_SECONDS`."""
        return int(PREFETCH_SECONDS / self._seconds[function])

    def get_max_prefetched(self, spec: FunctionSpec, slot_count: int) -> int:
        by_time = slot_count * self.get_depth(spec.name)
        return max(slot_count, min(self._windows[spec.is_async], by_time))

    def get_batch_size(self, function: str, job_count: int, slot_count: int) -> int:
        seconds = self._seconds[function]
        size = max(math.ceil(job_count / slot_count), _MIN_BATCH_SECONDS / seconds)
        return max(1, int(min(size, _MAX_BATCH_SECONDS / seconds, _MAX_BATCH_SIZE)))

    def widen_window(self, is_async: bool) -> None:
        self._windows[is_async] = min(self.max_window, 2 * self._windows[is_async])

    def narrow_window(self, is_async: bool, job_count: int) -> None:
        """`job_count` prefetched jobs were too many to start within `PREFETCH_SECONDS`."""
        self._windows[is_async] = max(_MIN_WINDOW, min(self._windows[is_async], job_count // 2))
