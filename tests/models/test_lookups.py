"""Lookups on the app's fields give what they give on Django's own."""

from functools import reduce

import pytest
from django.db.models import F, JSONNull, Q

from django_ticker.models import Job
from tests.project.app import tickers

pytestmark = pytest.mark.django_db

DEEP = reduce(lambda value, _: [value], range(40), 1)
VALUES = {
    "number": 7,
    "digits": "7",
    "lower": "abc",
    "upper": "ABC",
    "accent": "ábc",
    "emoji": "😀",
    "other emoji": "😎",
    "list": [1, 2],
    "dict": {"a": "x", "é": 2},
    "null": None,
}


@pytest.fixture(autouse=True)
def _jobs(db):
    for description, value in VALUES.items():
        tickers.echo.using(description=description).enqueue(value)


def find_descriptions(*conditions, **lookups):
    return {job.description for job in Job.objects.filter(*conditions, **lookups)}


@pytest.mark.parametrize("description", VALUES)
def test_exact(description):
    arguments = {"value": VALUES[description]}

    assert find_descriptions(arguments=arguments) == {description}
    assert find_descriptions(arguments__in=[arguments, {"value": 0}]) == {description}
    assert find_descriptions(~Q(arguments=arguments)) == VALUES.keys() - {description}


@pytest.mark.parametrize(
    ("lookup", "value", "expected"),
    [
        ("value", "abc", {"lower"}),
        ("value", "😀", {"emoji"}),
        ("value", [1, 2], {"list"}),
        ("value", {"a": "x", "é": 2}, {"dict"}),
        ("value", JSONNull(), {"null"}),
        ("value__in", ["abc", "😀"], {"lower", "emoji"}),
        ("value__iexact", "ABC", {"lower", "upper"}),
        ("value__istartswith", "AB", {"lower", "upper"}),
        ("value__icontains", "aB", {"lower", "upper"}),
        ("value__regex", "^ab", {"lower"}),
        ("value__1", 2, {"list"}),
        ("value__a", "x", {"dict"}),
        ("value__a", "X", set()),
        ("value__a__isnull", False, {"dict"}),
        ("value__has_key", "a", {"dict"}),
        ("value__has_key", "A", set()),
        ("has_key", "value", set(VALUES)),
        ("has_key", "VALUE", set()),
        ("in", [], set()),
    ],
)
def test_lookup(lookup, value, expected):
    assert find_descriptions(**{f"arguments__{lookup}": value}) == expected


def test_values_and_expressions():
    assert Job.objects.values_list("arguments__value").get(description="list") == ([1, 2],)
    assert find_descriptions(arguments=F("arguments")) == set(VALUES)
    assert find_descriptions(arguments=F("metadata")) == set()


def test_exact_on_a_deep_value():
    tickers.echo.using(description="deep").enqueue(DEEP)

    assert find_descriptions(arguments={"value": DEEP}) == {"deep"}
    assert find_descriptions(~Q(arguments={"value": 7})) >= {"deep"}


@pytest.mark.only_on("postgresql", "mariadb")
def test_containment_and_key_order():
    assert find_descriptions(arguments__contains={"value": "abc"}) == {"lower"}
    assert find_descriptions(arguments__contained_by={"value": "abc", "other": 1}) == {"lower"}
    assert find_descriptions(arguments={"value": {"é": 2, "a": "x"}}) == {"dict"}


@pytest.mark.parametrize(
    ("lookup", "value"),
    [
        ("iexact", "ECHO"),
        ("icontains", "CH"),
        ("istartswith", "EC"),
        ("iendswith", "HO"),
        ("iregex", "^E.HO$"),
    ],
)
def test_a_name_can_be_matched_in_any_case(lookup, value):
    tickers.noop.using(description="other").enqueue()

    assert find_descriptions(**{f"function__{lookup}": value}) == set(VALUES)
    assert find_descriptions(function="ECHO") == set()
