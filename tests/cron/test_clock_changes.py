"""Compares `Cron` with a scan of every minute around a clock change."""

from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

from hypothesis import example, given, settings
from hypothesis import strategies as st

from django_ticker import Cron

MINUTE = timedelta(minutes=1)
ZONES = [
    "Australia/Lord_Howe",
    "America/Santiago",
    "Europe/Berlin",
    "America/Havana",
    "Antarctica/Troll",
]


@cache
def find_clock_changes(zone):
    days = [datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=n) for n in range(365)]
    get_offset = lambda instant: instant.astimezone(ZoneInfo(zone)).utcoffset()  # noqa: E731
    return [day for day in days if get_offset(day) != get_offset(day + timedelta(days=1))]


def build_field_strategy(low, high, boundary_values):
    """A strategy for a field's text and the values that it matches."""
    all_values = range(low, high + 1)
    values = st.sampled_from(boundary_values) | st.sampled_from(all_values)
    return st.one_of(
        st.just(("*", set(all_values))),
        st.integers(2, high // 2).map(lambda step: (f"*/{step}", set(all_values[::step]))),
        st.sets(values, min_size=1, max_size=3).map(
            lambda subset: (",".join(map(str, sorted(subset))), subset)
        ),
        st.tuples(values, values)
        .map(sorted)
        .map(lambda bounds: ("{}-{}".format(*bounds), set(range(bounds[0], bounds[1] + 1)))),
    )


def scan_minutes(minute, hour, weekday, zone, runs_after_gap, start, stop):
    def is_match(wall_time):
        return (
            wall_time.minute in minute[1]
            and wall_time.hour in hour[1]
            and wall_time.isoweekday() % 7 in weekday[1]
        )

    instant, previous = start, (start - MINUTE).astimezone(zone).replace(tzinfo=None)
    while instant < stop:
        wall_time = instant.astimezone(zone).replace(tzinfo=None)
        skipped = [previous + MINUTE * n for n in range(1, (wall_time - previous) // MINUTE)]
        is_allowed_in_fold = not wall_time.fold or "*" in (minute[0][0], hour[0][0])
        replaces_skipped_slot = runs_after_gap and hour[0] != "*" and any(map(is_match, skipped))
        if (is_match(wall_time) and is_allowed_in_fold) or replaces_skipped_slot:
            yield instant
        instant, previous = instant + MINUTE, wall_time


def test_an_hourly_cron_gets_no_extra_run_after_a_gap():
    cron = Cron("17 * * * *", "Europe/Berlin", on_clock_gap="run")

    slots = cron.upcoming(3, after=datetime(2030, 3, 31, 0, 0, tzinfo=UTC))

    assert [f"{slot:%H:%M}" for slot in slots] == ["01:17", "03:17", "04:17"]


@settings(max_examples=250)
@example(("15", {15}), ("2", {2}), ("*", set(range(7))), "Australia/Lord_Howe", 1, "run")
@example(("45", {45}), ("1", {1}), ("*", set(range(7))), "Australia/Lord_Howe", 0, "skip")
@example(("0", {0}), ("0", {0}), ("*", set(range(7))), "America/Santiago", 1, "run")
@example(("30", {30}), ("23", {23}), ("*", set(range(7))), "America/Santiago", 0, "skip")
@given(
    minute=build_field_strategy(0, 59, [0, 15, 30, 45]),
    hour=build_field_strategy(0, 23, [0, 1, 2, 3, 23]),
    weekday=build_field_strategy(0, 6, [0, 6]),
    zone=st.sampled_from(ZONES),
    change=st.integers(0, 1),
    on_gap=st.sampled_from(["skip", "run"]),
)
def test_slots_match_a_scan_of_every_minute(minute, hour, weekday, zone, change, on_gap):
    cron = Cron(f"{minute[0]} {hour[0]} * * {weekday[0]}", zone, on_clock_gap=on_gap)
    start = find_clock_changes(zone)[change] - timedelta(hours=6)
    stop = start + timedelta(hours=36)

    expected = list(
        scan_minutes(minute, hour, weekday, ZoneInfo(zone), on_gap == "run", start, stop)
    )

    assert [slot.astimezone(UTC) for slot in cron.iter_slots(start, stop)] == expected
    assert cron.count_slots(start, stop) == len(expected)
    assert all(map(cron.matches, expected[:50]))
