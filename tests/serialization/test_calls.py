"""A worker's call equals the direct call, or the declaration is rejected."""

import sys
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial, wraps
from types import ModuleType
from typing import Annotated, NotRequired, Optional, TypedDict, Unpack
from uuid import UUID

import pydantic
import pytest
from asgiref.sync import async_to_sync, sync_to_async

from django_ticker import (
    TickerValidationError,
    group,
    schedule,
    sequence,
    ticker_function,
    ticker_seeder,
)
from django_ticker.decorators import run_seeders
from django_ticker.models import Job
from django_ticker.testing import run_due
from tests.project import calls
from tests.project.calls import prepend_client, report_call
from tests.support.jobs import get_check_errors, reload_instance

pytestmark = pytest.mark.django_db

ID = UUID(int=7)


def forward_call(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def supply_keyword(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, client="client", **kwargs)

    return wrapper


def supply_default(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        kwargs.setdefault("client", "client")
        return function(*args, **kwargs)

    return wrapper


def supply_by_own_signature(function):
    @wraps(function)
    def wrapper(order_id):
        return function("client", order_id)

    return wrapper


def consume_tenant(function):
    @wraps(function)
    def wrapper(tenant, *args, region="eu", **kwargs):
        return [tenant, region, function(*args, **kwargs)]

    return wrapper


def accept_positional_only(function):
    @wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def make_async(function):
    @wraps(function)
    async def wrapper(*args, **kwargs):
        return [len(args), function("client", *args, **kwargs)]

    return wrapper


def make_sync(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return async_to_sync(function)(*args, **kwargs)

    return wrapper


def echo_client_first(client, order_id: UUID, count: int = 1):
    return repr([client, order_id, count])


def echo_client_last(order_id: UUID, client):
    return repr([order_id, client])


def echo_no_client(order_id: UUID, count: int = 1):
    return repr([order_id, count])


async def echo_no_client_async(order_id: UUID):
    return repr(order_id)


def echo_variadic(*args, **kwargs):
    return [list(args), kwargs]


def echo_positional_only(a=0, b=1, /, **kwargs):
    return [a, b, kwargs]


def echo_positional_or_keyword(a, b=1, *rest):
    return [a, b, list(rest)]


class Prices(TypedDict):
    tax: Decimal
    order_id: NotRequired[UUID]


def echo_typed_keywords(**kwargs: Unpack[Prices]):
    return repr(sorted(kwargs.items()))


class Orders:
    @prepend_client
    @staticmethod
    def load_static(client, order_id: UUID):
        return repr([client, order_id])

    @classmethod
    @report_call
    def load(cls, order_id: UUID):
        return repr([cls, order_id])

    @forward_call
    def __call__(self, order_id: UUID):
        return repr(order_id)


CALLS = {
    "positional": (report_call(echo_no_client), (ID, 2), {}),
    "mixed": (report_call(echo_no_client), (ID,), {"count": 2}),
    "keywords": (report_call(echo_no_client), (), {"order_id": ID}),
    "omitted default": (report_call(echo_positional_only), (5,), {}),
    "keyword before *rest": (report_call(echo_positional_or_keyword), (1,), {"b": 2}),
    "keywords before *rest": (report_call(echo_positional_or_keyword), (), {"a": 2}),
    "prepended": (prepend_client(echo_client_first), (ID,), {}),
    "prepended, with an optional": (prepend_client(echo_client_first), (ID, 2), {}),
    "supplied keyword": (supply_keyword(echo_client_last), (ID,), {}),
    "supplied default": (supply_default(echo_client_last), (ID,), {}),
    "overridden default": (supply_default(echo_client_last), (ID,), {"client": "other"}),
    "own signature": (supply_by_own_signature(echo_client_first), (ID,), {}),
    "consumed": (consume_tenant(echo_no_client), ("acme", ID), {"region": "us"}),
    "only *args": (accept_positional_only(echo_no_client), (ID,), {}),
    "stacked": (
        consume_tenant(report_call(prepend_client(echo_client_first))),
        ("acme", ID, 3),
        {},
    ),
    "cached": (cache(echo_no_client), (ID,), {}),
    "async over sync": (make_async(echo_client_first), (ID,), {}),
    "sync_to_async": (sync_to_async(report_call(echo_no_client)), (ID,), {}),
    "sync over async": (report_call(make_sync(echo_no_client_async)), (ID,), {}),
    "partial": (partial(echo_no_client, count=3), (ID,), {}),
    "partial of a wrapper": (partial(report_call(echo_client_first), "client"), (ID,), {}),
    "wrapper of a partial": (report_call(partial(echo_client_first, "client")), (ID,), {}),
    "staticmethod": (Orders.load_static, (ID,), {}),
    "classmethod": (Orders.load, (ID,), {}),
    "instance": (Orders(), (ID,), {}),
    "keyword named args": (echo_variadic, (), {"args": [1]}),
    "args both ways": (echo_variadic, (1,), {"args": [2], "kwargs": 3, "**args": 4}),
    "positional-only name as a keyword": (echo_positional_only, (), {"a": 2}),
    "positional-only both ways": (echo_positional_only, (1,), {"a": 2, "b": 3}),
    "unpacked TypedDict": (echo_typed_keywords, (), {"tax": Decimal("0.2"), "order_id": ID}),
}


@pytest.mark.parametrize(("function", "args", "kwargs"), CALLS.values(), ids=CALLS)
def test_job_call_equals_direct_call(function, args, kwargs):
    declared = ticker_function("declared")(function)
    call = async_to_sync(function) if declared.spec.is_async else function

    job = declared.enqueue(*args, **kwargs)
    job.save()  # Validating the stored arguments again must not change them.
    run_due()

    assert reload_instance(job).return_value == call(*args, **kwargs)


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "message"),
    [
        (prepend_client(echo_client_first), ("x",), {}, "'order_id'.*UUID"),
        (prepend_client(echo_client_first), (ID,), {"cuont": 1}, "Did you mean 'count'"),
        (prepend_client(echo_client_first), (), {}, "needs a value for 'order_id'"),
        (supply_keyword(echo_client_last), ("x",), {}, "'order_id'.*UUID"),
        (supply_keyword(echo_client_last), (ID,), {"other": 1}, "no parameter 'other'"),
        (forward_call(echo_no_client), (), {}, "needs a value for 'order_id'"),
        (consume_tenant(echo_no_client), (), {"order_id": ID}, "needs a value for 'tenant'"),
        (echo_positional_or_keyword, (1,), {"rest": [2]}, "'rest' cannot be a keyword"),
        (echo_typed_keywords, (), {"tax": [1]}, "'tax'"),
    ],
)
def test_invalid_call_is_rejected(function, args, kwargs, message):
    with pytest.raises(TickerValidationError, match=message):
        ticker_function("declared")(function).enqueue(*args, **kwargs)

    assert not Job.objects.exists()


def test_arguments_are_stored_by_name_and_the_count_only_for_wrappers():
    wrapped = ticker_function("wrapped")(prepend_client(echo_client_first)).enqueue(ID)
    plain = ticker_function("plain")(echo_no_client).enqueue(ID)

    assert (
        reload_instance(wrapped).arguments
        == reload_instance(plain).arguments
        == {"order_id": str(ID)}
    )
    assert (wrapped.positional_count, plain.positional_count) == (1, None)


def test_chains_and_returned_work_keep_positional_arguments():
    declared = ticker_function("declared")(report_call(echo_positional_or_keyword))
    parent = ticker_function("parent")(lambda: group(declared.step(1, 2), declared.step(a=1)))

    sequence(declared.step(1), parent.step()).enqueue()
    run_due()

    jobs = Job.objects.filter(function="declared")
    assert sorted(job.return_value[0] for job in jobs) == [0, 1, 2]


def test_replace_takes_the_new_call():
    declared = ticker_function("declared")(report_call(echo_no_client))
    replacing = declared.using(key="k", on_conflict="replace")

    replacing.enqueue(order_id=ID)
    replacing.enqueue(ID, 2)
    assert run_due()[0].return_value[:2] == [2, []]

    replacing.enqueue(ID, 2)
    replacing.enqueue_many([{"order_id": ID}])
    assert run_due()[0].return_value[:2] == [0, ["order_id"]]


def test_edited_arguments_take_precedence_over_the_count():
    job = ticker_function("declared")(report_call(echo_positional_or_keyword)).enqueue(1)
    job.arguments = {"a": 5, "rest": [6]}
    job.save()

    assert run_due()[0].return_value == [3, [], [5, 1, [6]]]


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (echo_variadic, {"args": [1], "a": 2}, [[1], {"a": 2}]),
        (echo_positional_only, {"b": 5}, [0, 5, {}]),
        (report_call(echo_no_client), {"order_id": str(ID)}, [0, ["order_id"], echo_no_client(ID)]),
        (report_call(echo_positional_or_keyword), {"a": 3}, [2, [], [3, 1, []]]),
        (prepend_client(echo_positional_or_keyword), {"a": 3, "b": 4}, ["client", 3, [4]]),
    ],
)
def test_row_without_a_count_runs_as_in_the_first_release(function, arguments, expected):
    job = Job.objects.create(function="declared", arguments=arguments)
    ticker_function("declared")(function)

    run_due()

    assert reload_instance(job).return_value == expected


def test_call_in_a_real_worker(workers):
    job, result = calls.load_order.enqueue(ID, count=2), calls.add.enqueue(1, b=2)

    workers.run_once(TICKER={"MODULES": ["tests.project.calls"]})

    result.refresh()
    assert reload_instance(job).return_value == [1, ["count"], ["client", 7, 2]]
    assert result.return_value == [1, ["b"], 3]


ItemList = list["Item"]
type LazyItems = list["Item"]


class Basket(pydantic.BaseModel):
    items: list[Item]


@dataclass
class Item:
    order_id: UUID


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list["Item"], [Item(ID)]),
        ("list['Item']", [Item(ID)]),
        (dict[str, tuple["Item", ...]], {"a": (Item(ID),)}),
        (Optional["Item"], Item(ID)),
        (Annotated[list["Item"], pydantic.Field(min_length=1)], [Item(ID)]),
        (ItemList, [Item(ID)]),
        ("LazyItems", [Item(ID)]),
        (Basket, None),
    ],
    ids=str,
)
def test_forward_references_are_resolved(annotation, value):
    received = []

    def function(value):
        received.append(value)

    function.__annotations__ = {"value": annotation}
    if annotation is Basket:
        value = Basket(items=[Item(ID)])

    ticker_function(function).enqueue(value)
    run_due()

    assert received == [value]


@pytest.fixture
def load_module(monkeypatch):
    def execute_source(source):
        module = ModuleType("declarations")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        imports = (
            "from django.db import transaction\n"
            "from django.tasks import task\n"
            "from django_ticker import schedule, ticker_function\n"
            "def wrap_opaquely(function): return lambda *args: function(*args)\n"
            "def return_unchanged(function): return function\n"
        )
        exec(imports + source, vars(module))
        return module

    return execute_source


@pytest.mark.parametrize(
    "source",
    [
        "@transaction.atomic\n@ticker_function(cron='@daily')\ndef f(): ...",
        "@wrap_opaquely\n@wrap_opaquely\n@ticker_function('named')\ndef f(): ...",
        "@transaction.atomic\n@task(cron='@daily')\ndef f(): ...",
        "@transaction.atomic()\n@task(cron='@daily')\ndef f(): ...",
        "class C:\n @classmethod\n @ticker_function\n def f(owner): ...",
        "@ticker_function\ndef f(): ...\nschedule.add('s', transaction.atomic(f)).repeat('@daily')",
    ],
)
def test_decorator_above_the_declaration_is_a_check_error(load_module, source):
    load_module(source)

    (error,) = get_check_errors()
    assert "the outermost decorator" in error


@pytest.mark.parametrize(
    "source",
    [
        "@ticker_function(cron='@daily')\n@transaction.atomic\ndef f(): ...",
        "@return_unchanged\n@ticker_function\ndef f(): ...",
        "def f(): ...\njob = ticker_function(f)",
        "@ticker_function('a')\ndef _(): ...\n@ticker_function('b')\ndef _(): ...",
        "@ticker_function\ndef f(): ...\natomic_f = transaction.atomic(f)",
        "class C:\n @staticmethod\n @ticker_function\n def f(a): ...",
        "class C:\n @ticker_function\n @staticmethod\n def f(a): ...",
    ],
)
def test_valid_declaration_passes_the_check(load_module, source):
    load_module(source)

    assert get_check_errors() == []


@pytest.mark.parametrize(
    "body",
    ["@ticker_function\n def send(self, text)", "@classmethod\n @ticker_function\n def send(cls)"],
)
def test_method_is_rejected(load_module, body):
    with pytest.raises(TickerValidationError, match=r"C\.send.*method.*@staticmethod"):
        load_module(f"class C:\n {body}: ...")


def test_scheduled_class_still_needs_its_arguments():
    schedule.add("orders", Orders).repeat("@daily")

    (error,) = get_check_errors()
    assert "needs a value for 'order_id'" in error


def test_async_seeder_behind_a_sync_wrapper_is_awaited():
    seeded = []

    async def seed():
        seeded.append(True)

    ticker_seeder(accept_positional_only(seed))
    run_seeders()

    assert seeded == [True]
