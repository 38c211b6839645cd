"""Formats datetimes and durations for display."""

from datetime import datetime, timedelta, tzinfo

from django.utils import timezone
from django.utils.translation import gettext as _

from django_ticker import clock


def format_duration(duration: timedelta) -> str:
    seconds = abs(duration.total_seconds())
    if seconds < 1:
        return _("%d ms") % (seconds * 1000)
    if seconds < 60:
        return _("%s s") % f"{seconds:.1f}".removesuffix(".0")
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86_400)
    if days:
        parts = [_("%d d") % days, hours % 24 and _("%d h") % (hours % 24)]
    elif hours:
        parts = [_("%d h") % hours, minutes % 60 and _("%d min") % (minutes % 60)]
    else:
        parts = [_("%d min") % minutes, int(seconds % 60) and _("%d s") % (seconds % 60)]
    return " ".join(part for part in parts if part)


def format_datetime(value: datetime, zone: tzinfo | None = None) -> str:
    """Format `value` in `zone` (default: the current time zone), with the zone's abbreviation."""
    local = clock.to_utc(value).astimezone(zone or timezone.get_current_timezone())
    return local.strftime("%Y-%m-%d %H:%M:%S %Z")


def describe_datetime(value: datetime) -> dict[str, str]:
    """Return `value` as an absolute `time`, and as a `relative` one such as "in 5 min"."""
    offset = clock.to_utc(value) - clock.now()
    duration = format_duration(timedelta(seconds=max(1, round(abs(offset.total_seconds())))))
    relative = _("in %s") % duration if offset > timedelta(0) else _("%s ago") % duration
    return {"time": format_datetime(value), "relative": relative}
