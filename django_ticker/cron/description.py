"""Describes a parsed expression in English."""

import re
from itertools import groupby, pairwise

from cron_descriptor import DescriptionTypeEnum as Part
from cron_descriptor import ExpressionDescriptor, Options

from django_ticker.cron.fields import HOUR, MINUTE, MONTH, SECOND, Field
from django_ticker.cron.pattern import Pattern

_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))


def describe_rule(rule: Pattern | int) -> str:
    if isinstance(rule, int):
        unit, count = next((unit, rule // size) for unit, size in _UNITS if rule % size == 0)
        return f"Every {unit}" if count == 1 else f"Every {count} {unit}s"

    def describe_part(part: Part, day: str = "*", weekday: str = "*") -> str:
        fields = [_format_field(MINUTE, rule.minutes), _format_field(HOUR, rule.hours)]
        if rule.seconds != (0,):
            fields.insert(0, _format_field(SECOND, rule.seconds))
        text = " ".join([*fields, day, _format_field(MONTH, rule.months), weekday])
        options = Options(locale_code="en_US", use_24hour_time_format=True)
        return str(ExpressionDescriptor(text, options).get_description(part)).strip(", ")

    # cron-descriptor joins the day fields as if both had to match, so it gets one at a time.
    days = []
    if rule.days:
        forms = (_format_ranges(rule.days.removesuffix("L")), "L" * rule.days.endswith("L"))
        days += [describe_part(Part.DAYOFMONTH, day=form) for form in forms if form]
    if weekdays := rule.weekdays:
        if weekdays.startswith("L"):
            weekdays = f"{weekdays[1:]}L"
        elif "#" not in weekdays:
            weekdays = _format_ranges(weekdays)
        days.append(describe_part(Part.DAYOFWEEK, weekday=weekdays))
    if len(days) > 1:
        days = [text.removeprefix("only ") for text in days]
    months = describe_part(Part.MONTH) if len(rule.months) < 12 else ""
    times = re.sub(r"(, every minute)?, every hour$", "", describe_part(Part.TIMEOFDAY))
    text = ", ".join(filter(None, [times, " or ".join(days), months]))
    return text[0].upper() + text[1:]


def _format_field(field: Field, values: tuple[int, ...]) -> str:
    """Return the shortest common form of a field, which gives the simplest description."""
    size = field.maximum - field.minimum + 1
    steps = {later - earlier for earlier, later in pairwise(values)}
    if len(steps) == 1 and values[0] == field.minimum and len(values) * min(steps) == size:
        return "*" if len(values) == size else f"*/{min(steps)}"
    return _format_ranges(",".join(map(str, values)))


def _format_ranges(text: str) -> str:
    """Shorten 1,2,3,7 to 1-3,7."""
    values = [int(value) for value in text.split(",") if value]
    runs = (
        [str(value) for _, value in run]
        for _, run in groupby(enumerate(values), lambda pair: pair[1] - pair[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs)
