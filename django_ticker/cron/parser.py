"""Parses cron expressions."""

import re
from functools import lru_cache

from django_ticker.cron.fields import DAY, HOUR, MINUTE, MONTH, SECOND, WEEKDAY
from django_ticker.cron.pattern import Pattern
from django_ticker.exceptions import TickerValidationError
from django_ticker.text import format_value
from django_ticker.validators import MAX_DURATION, parse_seconds

MAX_LENGTH = 1000

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_NTH_WEEKDAY = re.compile(r"(?P<day>[0-9a-z]+)#(?P<nth>[0-9]+)|(?P<last>[0-9]+|[a-z]{3,})l")
_MAX_MONTH_LENGTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_FORMAT_HINT = "Use five fields (minute hour day month weekday), or six with seconds first."


def normalize_expression(expression: object) -> str:
    if not isinstance(expression, str):
        raise TickerValidationError(
            f"expression must be a string, got {format_value(expression)}. {_FORMAT_HINT}"
        )
    if len(expression) > MAX_LENGTH:
        raise TickerValidationError(
            f"expression must have at most {MAX_LENGTH:,} characters, got {len(expression):,}. "
            "Use ranges and steps."
        )
    return " ".join(expression.split())


@lru_cache(maxsize=4096)
def parse_expression(expression: str) -> Pattern | int:
    """Return the pattern of a normalized expression, or the seconds of an `@every`."""
    text = expression.lower()
    if text.startswith("@every"):
        return _parse_interval(text.removeprefix("@every"))
    if text.startswith("@") and text not in _MACROS:
        raise TickerValidationError(
            f"{format_value(expression)} is not a macro. Use {', '.join(_MACROS)} or '@every 90m'."
        )
    tokens = _MACROS.get(text, text).split()
    _check_tokens(tokens)
    second, minute, hour, day, month, weekday = tokens if len(tokens) == 6 else ["0", *tokens]
    day, weekday = ("*" if token == "?" else token for token in (day, weekday))
    return Pattern(
        seconds=SECOND.parse_values(second),
        minutes=MINUTE.parse_values(minute),
        hours=HOUR.parse_values(hour),
        months=(months := MONTH.parse_values(month)),
        days=_parse_days(day, months, is_only_day_field=weekday == "*"),
        weekdays=_parse_weekdays(weekday, is_only_day_field=day == "*"),
        has_seconds=len(tokens) == 6,
        is_hourly=hour == "*",
        runs_twice_in_fold="*" in (minute[0], hour[0]),
    )


def _parse_interval(text: str) -> int:
    seconds = parse_seconds(text)
    if not seconds or seconds > MAX_DURATION.total_seconds():
        raise TickerValidationError(
            "@every needs an integer and a unit (s, m, h or d) from 1s to 100 years, "
            f"as in '@every 90m', got {format_value(text.strip())}."
        )
    return seconds


def _check_tokens(tokens: list[str]) -> None:
    if tokens and "tz=" in tokens[0]:
        raise TickerValidationError("expression must not include a time zone. Use time_zone.")
    if any(token.endswith(",") or token.startswith(",") for token in tokens):
        raise TickerValidationError("expression has an empty list item. Write lists like 1,3,5.")
    if len(tokens) > 5 and re.search(r"^[./~$]|[.&|>;_]|^(cd|sh|python.*)$", tokens[5]):
        raise TickerValidationError(
            "expression seems to include a crontab command. Pass only the five time fields."
        )
    if len(tokens) not in (5, 6):
        extra = " Omit any year or command." if len(tokens) > 6 else ""
        raise TickerValidationError(f"expression has {len(tokens)} fields. {_FORMAT_HINT}{extra}")


def _parse_days(text: str, months: tuple[int, ...], *, is_only_day_field: bool) -> str | None:
    """Return the days of the month in croniter's syntax, or None if the field is unrestricted."""
    if text == "*":
        return None
    items = text.split(",")
    numbered = [item for item in items if item != "l"]
    last_day = max(_MAX_MONTH_LENGTHS[month - 1] for month in months)
    values = DAY.parse_values(",".join(numbered)) if numbered else ()
    days = [str(day) for day in values if day <= last_day]
    if "l" in items:
        days.append("L")
    if is_only_day_field and not days:
        DAY.reject_value(text, "that day never occurs in those months. Use L for the last day.")
    return ",".join(days)


def _parse_weekdays(text: str, *, is_only_day_field: bool) -> str | None:
    """Return the weekdays in croniter's syntax, or None if the field is unrestricted."""
    if text == "*":
        return None
    if not any(_NTH_WEEKDAY.fullmatch(item) for item in re.split("[,-]", text)):
        return ",".join(map(str, WEEKDAY.parse_values(text)))
    parts = _NTH_WEEKDAY.fullmatch(text)
    if parts is None or not is_only_day_field:
        WEEKDAY.reject_value(text, "# and L must be the whole field, and the day of month *.")
    if parts["last"]:
        return f"L{WEEKDAY.parse_value(parts['last']) % 7}"
    if not 1 <= int(parts["nth"]) <= 5:
        WEEKDAY.reject_value(text, "expected a number from 1 to 5 after the #.")
    return f"{WEEKDAY.parse_value(parts['day']) % 7}#{int(parts['nth'])}"
