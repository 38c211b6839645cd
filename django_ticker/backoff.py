"""Backoff, for job retries and for a worker's own retries and pauses."""

import time
from dataclasses import dataclass


def compute_backoff(retry_count: int, initial: float, maximum: float) -> float:
    """Return `initial` doubled `retry_count` times, and at most `maximum`."""
    return min(maximum, initial * 2.0 ** min(retry_count, 60))


@dataclass
class Backoff:
    """A delay in seconds that is zero until the first failure, and doubles with each one."""

    initial: float
    maximum: float
    failure_count: int = 0

    @property
    def delay(self) -> float:
        if not self.failure_count:
            return 0
        return compute_backoff(self.failure_count - 1, self.initial, self.maximum)

    def record_failure(self) -> float:
        """Return the increased delay."""
        self.failure_count += 1
        return self.delay

    def reset(self) -> None:
        self.failure_count = 0


def get_resume_time(started_at: float, pause_factor: float, max_pause: float) -> float:
    """Return when work that began at `started_at`, on the monotonic clock, may run again.

    The pause is a multiple of its duration. That may include a stall, which `max_pause` bounds.
    """
    now = time.monotonic()
    return now + min(pause_factor * (now - started_at), max_pause)
