"""`Frequency`: the common schedules, without writing an expression."""

import re
from datetime import time, tzinfo
from enum import StrEnum, auto

from django_ticker.cron.expression import Cron
from django_ticker.exceptions import TickerValidationError
from django_ticker.text import format_value

_TIME = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::00)?\s*(am|pm)?")
_MINUTE = re.compile(r"(?:0{0,2}:)?([0-5]?[0-9])")


class Frequency(StrEnum):
    """A common schedule. Pass one to `repeat()`, or call `at()` to get its `Cron`."""

    MINUTELY = auto()
    HOURLY = auto()
    DAILY = auto()
    WEEKLY = auto()
    MONTHLY = auto()

    def at(
        self,
        at: str | int | time | None = None,
        *,
        day: str | int | None = None,
        time_zone: str | tzinfo | None = None,
    ) -> Cron:
        """Return the `Cron` for this frequency in `time_zone`, or raise `TickerValidationError`.

        `at` is a time of day such as "15:30" (default midnight), or the minute for `HOURLY`.
        `day` is a weekday for `WEEKLY` (default Sunday), or a day for `MONTHLY` (default 1).
        """
        if day is not None and self not in (Frequency.WEEKLY, Frequency.MONTHLY):
            raise _build_error("day", f"omitted for {self.name}", day)
        if self is Frequency.MINUTELY:
            if at is not None:
                raise _build_error("at", "omitted for MINUTELY", at)
            return Cron("* * * * *", time_zone)
        if self is Frequency.HOURLY:
            if not (parts := _MINUTE.fullmatch("0" if at is None else str(at).strip())):
                raise _build_error("at", "a minute from 0 to 59", at)
            return Cron(f"{int(parts[1])} * * * *", time_zone)
        hour, minute = _parse_time_of_day(at)
        days = "* * *"
        if self is Frequency.WEEKLY:
            days = f"* * {_parse_day(day, default=0)}"
        elif self is Frequency.MONTHLY:
            days = f"{_parse_day(day, default=1)} * *"
        return Cron(f"{minute} {hour} {days}", time_zone)


def _parse_day(day: str | int | None, default: int) -> str:
    # An extra space would shift the fields and so change their meaning.
    tokens = re.sub(r"\s*([,-])\s*", r"\1", str(default if day is None else day)).split()
    if len(tokens) != 1:
        raise _build_error("day", "a weekday or a day of the month, such as 'MON' or 15", day)
    return tokens[0]


def _parse_time_of_day(at: object) -> tuple[int, int]:
    if parts := _TIME.fullmatch("0:00" if at is None else str(at).strip().lower()):
        hour, minute, meridiem = int(parts[1]), int(parts[2]), parts[3]
        if minute < 60 and (1 <= hour <= 12 if meridiem else hour < 24):
            return (hour % 12 + 12 * (meridiem == "pm") if meridiem else hour), minute
    raise _build_error("at", "a time of day as 'HH:MM', from '00:00' to '23:59'", at)


def _build_error(name: str, expected: str, value: object) -> TickerValidationError:
    return TickerValidationError({name: f"{name} must be {expected}, got {format_value(value)}."})
