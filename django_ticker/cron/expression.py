"""`Cron`: an expression in a time zone."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django_ticker import clock
from django_ticker.choices import ClockGap
from django_ticker.conf import conf
from django_ticker.cron import parser
from django_ticker.cron.timelines import Interval, WallClock
from django_ticker.exceptions import attach_field_error
from django_ticker.validators import allow_empty, build_choice_parser, to_time_zone

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)


class ClockGapSlots(NamedTuple):
    gap_end: datetime
    slot_count: int


class Cron:
    """A cron schedule. Raises `TickerValidationError` if an argument is invalid.

    `expression` has five fields, or six with seconds first, or is a macro such as `@daily` or
    `@every 90m`. `time_zone` defaults to the scheduler time zone; slots are returned in it, and
    naive datetimes are read in it. `on_clock_gap` sets whether a slot in a daylight saving gap is
    skipped or runs after the gap. `@every` counts from `start_at`, or else from the Unix epoch.
    """

    def __init__(
        self,
        expression: str,
        time_zone: str | tzinfo | None = None,
        *,
        on_clock_gap: ClockGap | str = ClockGap.SKIP,
        start_at: datetime | None = None,
    ) -> None:
        with attach_field_error("expression"):
            self.expression = parser.normalize_expression(expression)
            self._rule = parser.parse_expression(self.expression)
        with attach_field_error("time_zone"):
            self._own_zone = allow_empty(to_time_zone)(time_zone)
        with attach_field_error("on_clock_gap"):
            self.on_clock_gap = build_choice_parser(ClockGap)(on_clock_gap)
        self.start_at = start_at

    def __repr__(self) -> str:
        zone = f", time_zone={self.time_zone!r}" if self.time_zone else ""
        return f"Cron({self.expression!r}{zone})"

    def __str__(self) -> str:
        return self.expression

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cron) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def time_zone(self) -> str | None:
        """The name of the `time_zone` argument, or None for the scheduler time zone."""
        return self._own_zone.key if self._own_zone else None

    @property
    def zone(self) -> ZoneInfo:
        """The effective time zone."""
        return self._own_zone or conf.TIME_ZONE

    @property
    def has_seconds(self) -> bool:
        return self._rule % 60 != 0 if isinstance(self._rule, int) else self._rule.has_seconds

    def next_after(self, when: datetime) -> datetime:
        """Return the first slot that is later than `when`."""
        return self._to_datetime(self._timeline.find_first_slot(self._floor_timestamp(when) + 1))

    def matches(self, when: datetime) -> bool:
        """Return whether `when` is in a slot's minute, or in its second if `has_seconds`."""
        second = self._floor_timestamp(when)
        return self._timeline.find_first_slot(second if self.has_seconds else second - 59) <= second

    def upcoming(self, count: int = 5, after: datetime | None = None) -> list[datetime]:
        """Return the first `count` slots later than `after`, which defaults to now."""
        return list(islice(self.iter_slots(self.next_after(after or clock.now())), count))

    def describe(self) -> str:
        """Return a description of the expression in English."""
        from django_ticker.cron.description import describe_rule  # Slow to import, seldom used.

        return describe_rule(self._rule)

    def iter_slots(self, start: datetime, stop: datetime | None = None) -> Iterator[datetime]:
        """Yield the slots from `start` up to, but not including, `stop`."""
        second = self._ceil_timestamp(start)
        limit = math.inf if stop is None else self._ceil_timestamp(stop)
        while second < limit and (second := self._timeline.find_first_slot(second)) < limit:
            yield self._to_datetime(second)
            second += 1

    def count_slots(self, start: datetime, stop: datetime) -> int:
        """Count the slots of `iter_slots(start, stop)` without generating them."""
        return self._timeline.count_slots(self._ceil_timestamp(start), self._ceil_timestamp(stop))

    def get_nth_slot(self, index: int, start: datetime, stop: datetime) -> datetime:
        """Return `list(iter_slots(start, stop))[index]` without building the list."""
        seconds = range(self._ceil_timestamp(start), self._ceil_timestamp(stop))
        count_until = partial(self._timeline.count_slots, seconds.start)
        found = bisect_left(seconds, index + 1, key=lambda second: count_until(second + 1))
        return self._to_datetime(seconds[found])

    def find_gaps(self, start: datetime, stop: datetime) -> list[ClockGapSlots]:
        """Return the clock gaps between `start` and `stop` in which slots are skipped."""
        gaps = self._timeline.iter_gaps(self._ceil_timestamp(start), self._ceil_timestamp(stop))
        return [ClockGapSlots(self._to_datetime(gap_end), count) for gap_end, count in gaps]

    @property
    def _identity(self) -> tuple[object, ...]:
        return self._rule, self.time_zone, self.on_clock_gap, self.start_at

    @cached_property
    def _timeline(self) -> Interval | WallClock:
        if isinstance(self._rule, int):
            return Interval(self._rule, self._ceil_timestamp(self.start_at) if self.start_at else 0)
        return WallClock(self._rule, self.zone, self.on_clock_gap == ClockGap.RUN)

    def _floor_timestamp(self, when: datetime) -> int:
        return (clock.to_utc(when, self.zone) - _EPOCH) // _SECOND

    def _ceil_timestamp(self, when: datetime) -> int:
        return -((_EPOCH - clock.to_utc(when, self.zone)) // _SECOND)

    def _to_datetime(self, second: int) -> datetime:
        return datetime.fromtimestamp(second, self.zone)
