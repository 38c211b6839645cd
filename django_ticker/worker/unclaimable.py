"""Processes the partitions that no claim can take, a few at a time, so that claims go on."""

import math
import time
from collections.abc import Sequence

from django_ticker.backoff import get_resume_time
from django_ticker.db.types import PartitionKey, QueuePartition
from django_ticker.jobs.claim import process_unclaimable_jobs

_RECHECK_SECONDS = 5
_STEP_SECONDS = 0.005
# The pause after a step, as a multiple of its duration.
_PAUSE_FACTOR = 19


class UnclaimableScanner:
    def __init__(self) -> None:
        self._checked_at: dict[PartitionKey, float] = {}
        self._step_at = 0.0

    def process_due(self, partitions: Sequence[QueuePartition], *, is_urgent: bool) -> bool:
        """Return whether any job changed. With `is_urgent`, process all that are due."""
        started_at = time.monotonic()
        if not partitions or (started_at < self._step_at and not is_urgent):
            return False
        checked_at = {each.key: self._checked_at.get(each.key, -math.inf) for each in partitions}
        self._checked_at, has_changed = checked_at, False
        for partition in sorted(partitions, key=lambda each: checked_at[each.key]):
            now = time.monotonic()
            if now - checked_at[partition.key] < _RECHECK_SECONDS:
                break
            # One that has changed may have more rows, so it is due again after the others.
            is_changed = process_unclaimable_jobs(partition) > 0
            checked_at[partition.key] = now - _RECHECK_SECONDS * is_changed
            has_changed |= is_changed
            if now - started_at > _STEP_SECONDS and not is_urgent:
                break
        self._step_at = get_resume_time(started_at, _PAUSE_FACTOR, _RECHECK_SECONDS)
        return has_changed
