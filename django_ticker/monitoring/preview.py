"""Previews a schedule's next runs, and marks those that a UTC offset change affects."""

from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from django.utils.translation import gettext as _

from django_ticker import clock
from django_ticker.models import CronTicker
from django_ticker.scheduling.cursor import MICROSECOND


def preview_schedule(**fields: Any) -> dict[str, Any]:
    """Return the description and the next five runs of a cron that has these `fields`."""
    ticker = CronTicker.from_schedule(**fields)
    cron, now = ticker.cron, clock.now() + MICROSECOND
    start = max(now, clock.to_utc(ticker.start_at or now))
    stop = clock.to_utc(ticker.end_at) + MICROSECOND if ticker.end_at else None
    slots = list(islice(cron.iter_slots(start, stop), 5))
    runs: list[dict[str, Any]] = []  # Each `at` is in the cron's zone.
    offset = start.astimezone(cron.zone).utcoffset()
    for slot in slots:
        note = _describe_clock_change(slot, offset)
        runs.append({"at": slot, "is_skipped": False, "clock_change": note})
        offset = slot.utcoffset()
    for gap_end, _skipped_slots in cron.find_gaps(start, slots[-1] + MICROSECOND) if slots else ():
        note = _("Skipped: the clocks go forward past this time.")
        runs.append({"at": gap_end, "is_skipped": True, "clock_change": note})
    runs.sort(key=lambda run: (clock.to_utc(run["at"]), not run["is_skipped"]))
    return {"description": cron.describe(), "runs": runs}


def _describe_clock_change(slot: datetime, previous_offset: timedelta | None) -> str:
    if slot.replace(fold=0).utcoffset() != slot.replace(fold=1).utcoffset():
        if slot.fold:
            return _("The clocks go back: this local time repeats, and this is the second.")
        return _("The clocks go back: this local time repeats, and this is the first.")
    return _("The clocks change before this run.") if slot.utcoffset() != previous_offset else ""
