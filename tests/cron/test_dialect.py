from datetime import UTC, datetime

import pytest

from django_ticker import Cron, Frequency, TickerValidationError

TUESDAY = datetime(2030, 1, 1, 10, 7, 3, tzinfo=UTC)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("* * * * *", "01-01 10:08:00, 01-01 10:09:00"),
        ("*/20 * * * * *", "01-01 10:07:20, 01-01 10:07:40"),
        ("5/25 * * * *", "01-01 10:30:00, 01-01 10:55:00"),
        ("0-30/20 * * * *", "01-01 10:20:00, 01-01 11:00:00"),
        ("5-5 * * * *", "01-01 11:05:00, 01-01 12:05:00"),
        (" 0\t9  * *\n mon-Fri ", "01-02 09:00:00, 01-03 09:00:00"),
        ("0 0 1 Sept *", "09-01 00:00:00, 09-01 00:00:00"),
        ("0 0 * * SAT-SUN", "01-05 00:00:00, 01-06 00:00:00"),
        ("0 0 * * 7", "01-06 00:00:00, 01-13 00:00:00"),
        ("0 0 ? * tu", "01-08 00:00:00, 01-15 00:00:00"),
        ("0 0 3 * Sunday", "01-03 00:00:00, 01-06 00:00:00"),
        ("0 0 */10 * 3", "01-02 00:00:00, 01-09 00:00:00"),
        ("0 0 L * *", "01-31 00:00:00, 02-28 00:00:00"),
        ("0 0 * * FRI#2", "01-11 00:00:00, 02-08 00:00:00"),
        ("0 0 * * 5L", "01-25 00:00:00, 02-22 00:00:00"),
        ("@Weekly", "01-06 00:00:00, 01-13 00:00:00"),
        ("@every 90m", "01-01 10:30:00, 01-01 12:00:00"),
    ],
)
def test_next_slots(expression, expected):
    slots = Cron(expression, "UTC").upcoming(2, after=TUESDAY)

    assert ", ".join(f"{slot:%m-%d %H:%M:%S}" for slot in slots) == expected


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ("0 22-2 * * *", "22-23,0-2"),
        ("*/90 * * * *", "@every"),
        ("0 0 30 2 *", "never"),
        ("61 * * * *", "minute"),
        ("0 0 * Ju *", "June or July"),
        ("0 0 0 * * * 2030", "fields"),
        ("0 0 15W * *", "day"),
        ("H * * * *", "minute"),
        ("0 3 * * * /usr/bin/backup", "command"),
        ("", "expression"),
        ("@every 0s", "@every"),
        ("1," * 600 + "1 * * * *", "1,000"),
    ],
)
def test_errors_name_the_cause(expression, expected_message):
    with pytest.raises(TickerValidationError) as error:
        Cron(expression)

    assert expected_message in str(error.value)


def test_time_zone_names_are_normalized():
    assert Cron("@daily", " america/new york").time_zone == "America/New_York"
    assert Cron("@daily").zone.key == "Europe/Berlin"
    with pytest.raises(TickerValidationError, match="Did you mean 'Europe/Berlin'"):
        Cron("@daily", "Europe/Berln")


def test_matches_and_describe():
    cron = Cron("7 10 * * TUE", "UTC")

    assert cron.matches(TUESDAY)
    assert not cron.matches(TUESDAY.replace(minute=8))
    assert "Tuesday" in cron.describe()
    assert " or " in Cron("0 0 */2 * 1").describe()


@pytest.mark.parametrize(
    ("cron", "expression"),
    [
        (Frequency.MINUTELY.at(), "* * * * *"),
        (Frequency.HOURLY.at(15), "15 * * * *"),
        (Frequency.DAILY.at("03:00"), "0 3 * * *"),
        (Frequency.DAILY.at(" 3:30 PM"), "30 15 * * *"),
        (Frequency.WEEKLY.at(), "0 0 * * SUN"),
        (Frequency.WEEKLY.at("08:00", day="MON"), "0 8 * * 1"),
        (Frequency.MONTHLY.at(day=15), "0 0 15 * *"),
    ],
)
def test_frequencies(cron, expression):
    assert cron == Cron(expression)


@pytest.mark.parametrize("at", ["25:00", "3", "noon"])
def test_an_invalid_time_of_day_is_rejected(at):
    with pytest.raises(TickerValidationError, match="HH:MM"):
        Frequency.DAILY.at(at)
