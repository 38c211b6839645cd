"""Parses one field of a cron expression into the values it names."""

import re
from calendar import Month
from dataclasses import dataclass
from typing import NoReturn

from django_ticker.exceptions import TickerValidationError
from django_ticker.text import format_value

_ITEM = re.compile(r"(?:\*|(?P<first>[0-9a-z]+)(?:-(?P<last>[0-9a-z]+))?)(?:/(?P<step>[0-9]+))?")
_UNSUPPORTED_ITEM = re.compile(r"[hr](\(.*\))?(/[0-9]+)?|(?:[0-9]*|l)w")
_MONTH_NAMES = tuple(month.name.lower() for month in Month)
_WEEKDAY_NAMES = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")


@dataclass(frozen=True)
class Field:
    label: str
    minimum: int
    maximum: int
    unit: str  # The equivalent unit of `@every`.
    names: tuple[str, ...] = ()

    def reject_value(self, text: str, reason: str) -> NoReturn:
        raise TickerValidationError(f"The {self.label} field has {format_value(text)}: {reason}")

    def parse_values(self, text: str) -> tuple[int, ...]:
        return tuple(sorted(set().union(*map(self._parse_item, text.split(",")))))

    def parse_value(self, token: str) -> int:
        expected = f"expected a number from {self.minimum} to {self.maximum}"
        if token.isdigit():
            if self.minimum <= int(token) <= self.maximum:
                return int(token)
            self.reject_value(token, f"{expected}.")
        matching = [name for name in self.names if name.startswith(token)]
        if len(matching) == 1:
            return self.minimum + self.names.index(matching[0])
        if matching:
            candidates = " or ".join(map(str.title, matching))
            self.reject_value(token, f"it could be {candidates}. Use the full name.")
        names = f", or a name such as {self.names[1][:3].upper()}" if self.names else ""
        return self.reject_value(token, f"{expected}{names}.")

    def _parse_item(self, item: str) -> range:
        if not item:
            self.reject_value(",", "a list has an empty item. Remove the extra comma or space.")
        if item == "?":
            self.reject_value(item, "? is valid only as a whole day field. Use *.")
        if _UNSUPPORTED_ITEM.fullmatch(item) and not (item == "w" and self is WEEKDAY):
            self.reject_value(item, "W, H and R are not supported. List values, or use jitter.")
        parts = _ITEM.fullmatch(item)
        if parts is None:
            self.reject_value(item, "expected *, a value, a range (1-5), a step (*/15) or a list.")
        first, last = self._parse_bounds(parts["first"], parts["last"], bool(parts["step"]))
        if first > last:
            split_range = f"{first}-{self.open_end},{self.minimum}-{last}"
            self.reject_value(item, f"the range is descending. Write {split_range}.")
        step = int(parts["step"] or 1)
        if step == 0:
            self.reject_value(item, "a step must be 1 or more.")
        if step > self.open_end - self.minimum + 1:
            interval = f"{step}{self.unit}" if self.unit else f"{step * 30}d"
            self.reject_value(item, f"the step exceeds the field's range. Use '@every {interval}'.")
        return range(first, last + 1, step)

    def _parse_bounds(self, first: str | None, last: str | None, has_step: bool) -> tuple[int, int]:
        if first is None:
            return self.minimum, self.open_end
        low = self.parse_value(first)
        return low, self.open_end if last is None and has_step else self.parse_value(last or first)

    @property
    def open_end(self) -> int:
        """The last value of an open range, such as `*` or `5/15`. Weekday 7 repeats 0."""
        return 6 if self is WEEKDAY else self.maximum


class WeekdayField(Field):
    """Sunday is both 0 and 7."""

    def parse_values(self, text: str) -> tuple[int, ...]:
        return tuple(sorted({day % 7 for day in super().parse_values(text)}))

    def _parse_bounds(self, first: str | None, last: str | None, has_step: bool) -> tuple[int, int]:
        low, high = super()._parse_bounds(first, last, has_step)
        if low == 7 and (high != 7 or has_step):
            return 0, high
        return low, 7 if high == 0 and low > 0 else high


SECOND = Field("second", 0, 59, "s")
MINUTE = Field("minute", 0, 59, "m")
HOUR = Field("hour", 0, 23, "h")
DAY = Field("day of month", 1, 31, "d")
MONTH = Field("month", 1, 12, "", _MONTH_NAMES)
WEEKDAY = WeekdayField("day of week", 0, 7, "d", _WEEKDAY_NAMES)
