"""The wall times that match an expression, as seconds since 1970 without a UTC offset."""

from bisect import bisect_left
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, lru_cache

DAY_SECONDS = 86_400

_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001


@dataclass(frozen=True)
class Pattern:
    """croniter finds the days. Times of day are arithmetic, so years of slots count quickly."""

    seconds: tuple[int, ...]
    minutes: tuple[int, ...]
    hours: tuple[int, ...]
    months: tuple[int, ...]
    days: str | None
    weekdays: str | None
    has_seconds: bool
    is_hourly: bool
    runs_twice_in_fold: bool

    def find_first_slot(self, start: int) -> int:
        """Return the first wall time at or after `start`."""
        day, second = divmod(start, DAY_SECONDS)
        index = self._count_times_before(second)
        if index == self._times_per_day:
            day, index = day + 1, 0
        matching_day = self._find_first_day(day)
        index = index if matching_day == day else 0
        return matching_day * DAY_SECONDS + self._get_second_of_day(index)

    def count_slots(self, start: int, stop: int) -> int:
        """Count the wall times in `[start, stop)`."""
        total = 0
        day = self._find_first_day(start // DAY_SECONDS)
        while (midnight := day * DAY_SECONDS) < stop:
            total += self._count_times_before(stop - midnight)
            total -= self._count_times_before(start - midnight)
            day = self._find_first_day(day + 1)
        return total

    @cached_property
    def _times_per_day(self) -> int:
        return len(self.hours) * len(self.minutes) * len(self.seconds)

    def _get_second_of_day(self, index: int) -> int:
        index, second = divmod(index, len(self.seconds))
        hour, minute = divmod(index, len(self.minutes))
        return self.hours[hour] * 3600 + self.minutes[minute] * 60 + self.seconds[second]

    def _count_times_before(self, second_of_day: int) -> int:
        if 0 < second_of_day < DAY_SECONDS:
            indexes = range(self._times_per_day)
            return bisect_left(indexes, second_of_day, key=self._get_second_of_day)
        return self._times_per_day if second_of_day > 0 else 0

    def _find_first_day(self, day: int) -> int:
        return min((_find_matching_day(rule, day) for rule in self._day_rules), default=day)

    @cached_property
    def _day_rules(self) -> tuple[str, ...]:
        """A day matches if any rule does. croniter is wrong when given both day fields at once."""
        months = ",".join(map(str, self.months))
        if self.days is None and self.weekdays is None:
            return () if len(self.months) == 12 else (f"0 0 * {months} *",)
        by_day = [f"0 0 {self.days} {months} *"] if self.days else []
        by_weekday = [f"0 0 * {months} {self.weekdays}"] if self.weekdays else []
        return (*by_day, *by_weekday)


@lru_cache(maxsize=16_384)
def _find_matching_day(rule: str, day: int) -> int:
    from croniter import croniter  # Slow to import, and most web processes never need it.

    just_before = _EPOCH + timedelta(days=day, minutes=-1)
    return (croniter(rule, just_before).get_next(datetime) - _EPOCH).days
