"""Finds out, by trial, whether a function's prefetched jobs drain as fast on fewer slots.

Jobs that are bound by the CPU drain faster: beyond the number of cores, or of GILs, more slots
only add context switches. Jobs that mostly wait are much slower, and keep every slot.
"""

from django_ticker.backoff import Backoff

# After a switch, batches from before it are still running for this long.
_SETTLE_SECONDS = 0.05
_SAMPLE_SECONDS = 0.1
# Samples are noisy, and jobs that mostly wait lose far more than this on few slots.
_MIN_RATE_RATIO = 0.8


class SlotTuner:
    """One function's trials. They take place only while it has batches that wait for a slot."""

    def __init__(self, now: float) -> None:
        self.is_narrowed = False
        self.backlog_seen_at = now
        self._full_rate = 0.0
        self._sample_start, self._job_count = now, 0
        # The choice that keeps winning is put to the test less and less often.
        self._switch_at, self._backoff = now, Backoff(0.5, 10)
        self._prefers_narrow = False

    def is_stale(self, now: float) -> bool:
        """Whether the backlog has ended, so that the rate no longer depends on the slots."""
        return now - self.backlog_seen_at > _SAMPLE_SECONDS

    def record_jobs(self, job_count: int, now: float) -> None:
        if now <= self._sample_start:
            return
        self._job_count += job_count
        if (seconds := now - self._sample_start) < _SAMPLE_SECONDS:
            return
        rate, was_narrowed = self._job_count / seconds, self.is_narrowed
        if not was_narrowed:
            self._full_rate = rate
            self.is_narrowed = self._prefers_narrow or now >= self._switch_at
            if self._prefers_narrow:
                self._switch_at = now + self._backoff.record_failure()
        else:
            self._compare_rates(rate, now)
        self._job_count = 0
        self._sample_start = now + _SETTLE_SECONDS * (self.is_narrowed != was_narrowed)

    def _compare_rates(self, narrow_rate: float, now: float) -> None:
        keeps_up = narrow_rate > _MIN_RATE_RATIO * self._full_rate
        if has_changed := keeps_up != self._prefers_narrow:
            self._prefers_narrow = keeps_up
            self._backoff.reset()
        if has_changed or not keeps_up:
            self._switch_at = now + self._backoff.record_failure()
        self.is_narrowed = keeps_up and now < self._switch_at
