import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

from django_ticker import Status, TickerValidationError, ticker_function
from django_ticker.models import Job
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.project.app.models import Note
from tests.support.jobs import drain_jobs, reload_instance

if TYPE_CHECKING:
    from collections.abc import Sized

pytestmark = pytest.mark.django_db


class Color(enum.Enum):
    RED = "red"


@dataclass
class OrderItem:
    price: Decimal
    due: date


class Basket(pydantic.BaseModel):
    items: list[OrderItem]


def declare_function(annotation):
    received = []

    def function(value):
        received.append(value)

    function.__annotations__ = {"value": annotation}
    return ticker_function("annotated")(function), received


def build_nested_list(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


ID, ITEM = UUID(int=7), OrderItem(Decimal("1.10"), date(2030, 1, 2))


@pytest.mark.parametrize(
    ("annotation", "argument", "expected"),
    [
        (UUID, ID, ID),
        (UUID, str(ID), ID),
        (datetime, "2030-01-02T03:04:05Z", datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)),
        (datetime, *[datetime(2030, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo"))] * 2),
        (timedelta, *[timedelta(days=1, microseconds=5)] * 2),
        (Decimal, "1.10", Decimal("1.10")),
        (Color, "red", Color.RED),
        (OrderItem, {"price": "1.10", "due": "2030-01-02"}, ITEM),
        (Basket, *[Basket(items=[ITEM])] * 2),
        (tuple[int, str], (1, "a"), (1, "a")),
        (set[int] | None, {1, 2}, {1, 2}),
        (object, *[{"big": 2**70, "huge": 1e30, "text": "é'\"\\%s😀", "none": None}] * 2),
        (object, *[build_nested_list(100)] * 2),
    ],
)
def test_arguments_are_decoded_to_their_annotated_types(annotation, argument, expected):
    function, received = declare_function(annotation)

    function.enqueue(argument)
    run_due()

    assert received == [expected]
    assert type(received[0]) is type(expected)


@pytest.mark.parametrize(
    ("annotation", "argument", "message"),
    [
        (object, Note(pk=1), "primary key"),
        (object, ID, "Annotate"),
        (object, (1, 2), "Annotate"),
        (object, {1: "a"}, "string keys"),
        (object, float("nan"), "nan"),
        (float, float("inf"), "inf"),
        (str, "a\0b", "NUL"),
        (str, "a\ud800", "surrogate"),
        (datetime, 5, "datetime"),
        (datetime, "20300102", "ISO 8601"),
        (list[date], ["86400"], "ISO 8601"),
        (bool, "no", "boolean"),
        (int, "7", "integer"),
        (pydantic.SecretStr, pydantic.SecretStr("key"), "secret"),
        pytest.param(str, "x" * 2**20, "1 MiB", id="large"),
        (object, build_nested_list(101), "100 deep"),
    ],
)
def test_a_value_that_does_not_round_trip_is_rejected(annotation, argument, message):
    function, _ = declare_function(annotation)

    with pytest.raises(TickerValidationError, match=f"'value'.*{message}"):
        function.enqueue(argument)

    assert not Job.objects.exists()


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "needs a value for 'order_id'"),
        ((ID, 1, 2), {}, "at most 2 positional"),
        ((ID,), {"order_id": ID}, "twice"),
        ((ID,), {"time": 2}, "Did you mean 'times'"),
    ],
)
def test_a_call_that_violates_the_signature_is_rejected(args, kwargs, message):
    with pytest.raises(TickerValidationError, match=message):
        tickers.remind.enqueue(*args, **kwargs)


def test_every_kind_of_parameter_works():
    @ticker_function
    def function(a, /, b: Sized, *rest: int, self=4, **extra: Decimal):
        return [a, b, rest, self, str(extra)]

    job = function.enqueue(1, [2], 3, 4, self=5, tax=Decimal("0.2"))
    run_due()

    assert job.arguments == {"a": 1, "b": [2], "rest": [3, 4], "self": 5, "tax": "0.2"}
    assert reload_instance(job).return_value == [1, [2], [3, 4], 5, "{'tax': Decimal('0.2')}"]


def test_a_changed_signature_fails_the_job_and_names_the_parameter():
    job = tickers.remind.enqueue(ID)
    Job.objects.update_unchecked(arguments={"order": str(ID)})

    drain_jobs()

    assert reload_instance(job).status == Status.FAILED
    assert "no parameter 'order'" in job.reason


@pytest.mark.parametrize(
    "value", [float("nan"), object(), Note(pk=1), "a\0", "x" * 2**21], ids=type
)
def test_a_return_value_that_cannot_be_stored_leaves_a_success_with_a_reason(value):
    job = ticker_function("returns")(lambda: value).enqueue()

    run_due()

    assert (reload_instance(job).status, job.return_value) == (Status.SUCCEEDED, None)
    assert "was not stored" in job.reason


def test_a_return_value_is_converted_to_json():
    job = ticker_function("returns")(lambda: {"id": ID, "items": (ITEM,)}).enqueue()

    run_due()

    assert reload_instance(job).return_value == {
        "id": str(ID),
        "items": [{"price": "1.10", "due": "2030-01-02"}],
    }
