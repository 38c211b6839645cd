"""Computes slots as Unix timestamps. Each range includes `start` and excludes `stop`."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django_ticker.cron.pattern import DAY_SECONDS, Pattern
from django_ticker.exceptions import TickerValidationError

# A fifth Monday in February can be 40 years from the last.
_SEARCH_DAYS = (2, 40, 400, 50 * 366)
# `zoneinfo` doesn't list clock changes, so they are searched for and cached in blocks.
_BLOCK_SECONDS = 128 * DAY_SECONDS


class ClockChange(NamedTuple):
    timestamp: int
    offset_before: int
    offset_after: int

    @property
    def is_gap(self) -> bool:
        return self.offset_after > self.offset_before


@dataclass(frozen=True)
class Interval:
    """`@every`: elapsed time, which no clock change affects."""

    seconds: int
    anchor: int

    def find_first_slot(self, start: int) -> int:
        return start + (self.anchor - start) % self.seconds

    def count_slots(self, start: int, stop: int) -> int:
        return len(range(self.find_first_slot(start), stop, self.seconds))

    def iter_gaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        return iter(())


@dataclass(frozen=True)
class WallClock:
    """A pattern in a time zone."""

    pattern: Pattern
    zone: ZoneInfo
    runs_after_gap: bool

    def find_first_slot(self, start: int) -> int:
        for days in _SEARCH_DAYS:
            for low, high, offset in self._iter_segments(start, start + days * DAY_SECONDS):
                if (slot := self.pattern.find_first_slot(low + offset) - offset) < high:
                    return slot
        raise TickerValidationError(
            f"expression never matches in {self.zone}: the time is always in a clock gap. "
            'Choose another hour, or set on_clock_gap="run".'
        )

    def count_slots(self, start: int, stop: int) -> int:
        return sum(
            self.pattern.count_slots(low + offset, high + offset)
            for low, high, offset in self._iter_segments(start, stop)
        )

    def iter_gaps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the end of each gap whose slots are skipped, and the count of those slots."""
        if not self.runs_after_gap:
            for change in _iter_clock_changes(self.zone, start, stop):
                if lost_count := self._count_lost_slots(change):
                    yield change.timestamp, lost_count

    def _count_lost_slots(self, change: ClockChange) -> int:
        # A pattern that matches every hour continues in the hour after the gap.
        if not change.is_gap or self.pattern.is_hourly:
            return 0
        timestamp, offset_before, offset_after = change
        return self.pattern.count_slots(timestamp + offset_before, timestamp + offset_after)

    def _iter_segments(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield the start, stop and UTC offset of each subrange in which the pattern applies."""
        # A fold that began before the range may reach into it.
        for change in _iter_clock_changes(self.zone, start - DAY_SECONDS, stop):
            timestamp, offset_before, offset_after = change
            if timestamp > start:
                yield start, timestamp, offset_before
                start = timestamp
            if not change.is_gap and not self.pattern.runs_twice_in_fold:
                start = max(start, timestamp + offset_before - offset_after)
            elif timestamp == start and self.runs_after_gap and self._count_lost_slots(change):
                # The first second after the gap replaces a slot that was in the gap.
                yield start, start + 1, self.pattern.find_first_slot(start + offset_before) - start
                start += 1
        if start < stop:
            yield start, stop, _get_utc_offset(self.zone, start)


def _get_utc_offset(zone: ZoneInfo, timestamp: int) -> int:
    return int((datetime.fromtimestamp(timestamp, zone).utcoffset() or timedelta()).total_seconds())


def _iter_clock_changes(zone: ZoneInfo, start: int, stop: int) -> Iterator[ClockChange]:
    for block in range((start - 1) // _BLOCK_SECONDS, stop // _BLOCK_SECONDS + 1):
        changes = _find_changes_in_block(zone, block)
        yield from (change for change in changes if start <= change.timestamp < stop)


@lru_cache(maxsize=8192)
def _find_changes_in_block(zone: ZoneInfo, block: int) -> tuple[ClockChange, ...]:
    get_offset, changes = partial(_get_utc_offset, zone), []
    for day in range(block * _BLOCK_SECONDS, (block + 1) * _BLOCK_SECONDS, DAY_SECONDS):
        before, after = get_offset(day), get_offset(day + DAY_SECONDS)
        if before != after:
            seconds = range(day, day + DAY_SECONDS + 1)
            index = bisect_left(seconds, True, key=lambda second: get_offset(second) != before)
            changes.append(ClockChange(seconds[index], before, after))
    return tuple(changes)
