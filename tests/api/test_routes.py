from uuid import uuid7

import pytest
from django.db import OperationalError, connection
from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.validation import validate_schema

from django_ticker import Status
from django_ticker.models import CronTicker, Job
from django_ticker.monitoring import pagination
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support.api import call_api
from tests.support.jobs import (
    claim_next_job,
    create_live_worker,
    drain_jobs,
    make_cron,
    reload_instance,
)

pytestmark = pytest.mark.django_db


@pytest.fixture
def api(admin_client):
    def request_json(method, path, body=None, expected_status=200):
        response = call_api(admin_client, method, path, body)
        assert response.status_code == expected_status, response.content
        return response.json() if response.content else None

    return request_json


def test_time_ticker_lifecycle(api):
    body = {
        "function": "echo",
        "arguments": {"value": 1},
        "run_after": "2099-01-01T09:00+02:00",
        "timeout": 5,
    }
    job = api("POST", "time-tickers/", body, 201)
    path = f"time-tickers/{job['id']}/"

    assert (job["status"], job["run_after"], job["timeout"]) == (
        "scheduled",
        "2099-01-01T07:00:00Z",
        5,
    )
    assert api("PUT", path, job | {"priority": 3}) == job | {"priority": 3}
    assert api("PATCH", path, {"arguments": {"value": 2}})["priority"] == 3
    api("POST", f"{path}run-now/")
    run_due()
    assert api("GET", path)["return_value"] == 2
    api("DELETE", path, expected_status=204)
    api("GET", path, expected_status=404)
    api("GET", "time-tickers/0.5/", expected_status=404)


def test_a_nested_chain_with_a_group(api):
    members = [{"function": "echo", "arguments": {"value": n}} for n in range(3)]
    children = [
        {"group": members, "children": [{"function": "pass-on"}]},
        {"function": "noop", "run_condition": "on_failure"},
    ]

    root = api("POST", "time-tickers/", {"function": "noop", "children": children}, 201)

    assert run_due()[-1].return_value == [0, 1, 2]
    assert len(api("GET", f"time-tickers/?root={root['id']}&status=Skipped")["results"]) == 1


def test_a_chain_as_deep_as_the_limit(api):
    def build_nested_body(depth):
        return '{"function": "noop", "children": [' * depth + "]}" * depth

    api("POST", "time-tickers/", build_nested_body(1000), 201)
    assert "1,000 deep" in str(api("POST", "time-tickers/", build_nested_body(1001), 400))


def test_keys(api, log_in):
    body = {"function": "echo", "key": "k", "on_conflict": "replace"}

    assert (
        api("POST", "time-tickers/", body, 201)["id"]
        == api("POST", "time-tickers/", body, 201)["id"]
    )
    assert api("POST", "time-tickers/cancel-by-key/", {"function": "echo", "key": "k"}) == {
        "count": 1
    }
    assert call_api(log_in("add_timeticker"), "POST", "time-tickers/", body).status_code == 403


@pytest.mark.parametrize(
    ("route", "extra"), [("time-tickers", {}), ("cron-tickers", {"expression": "@daily"})]
)
def test_batches_are_atomic(api, route, extra):
    valid = {"function": "noop"} | extra
    assert list(api("POST", f"{route}/batch/", [valid, valid | {"priority": 999}], 400)) == [
        "1.priority"
    ]
    first, second = (item["id"] for item in api("POST", f"{route}/batch/", [valid] * 2, 201))

    changes = [{"id": first, "retries": 1}, {"id": second, "retries": -1}]
    assert list(api("PATCH", f"{route}/batch/", changes, 400)) == ["1.retries"]
    api("PATCH", f"{route}/batch/", [changes[0], {"id": str(uuid7())}], 400)
    api("POST", f"{route}/batch-delete/", {"ids": [first, str(uuid7())]}, 400)
    assert [item["retries"] for item in api("GET", f"{route}/")["results"]] == [None, None]
    assert api("PATCH", f"{route}/batch/", changes[:1])[0]["retries"] == 1
    assert api("POST", f"{route}/batch-delete/", {"ids": [first, second]}) == {"count": 2}
    assert "10,000" in str(api("POST", f"{route}/batch/", [{}] * 10_001, 400))


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("time-tickers", {}, "function"),
        ("time-tickers", {"function": "os.system"}, "function"),
        ("time-tickers", {"function": ["noop"]}, "function"),
        ("time-tickers", {"function": "noop", "arguments": {"n": "1"}}, "arguments"),
        ("time-tickers", {"function": "echo", "arguments": {"value": "\ud800"}}, "arguments"),
        ("time-tickers", '{"function": "echo", "arguments": {"value": NaN}}', "arguments"),
        ("time-tickers", {"function": "noop", "run_after": "0001-01-01"}, "run_after"),
        ("time-tickers", {"function": "noop", "retrys": 1}, "retrys"),
        ("time-tickers", {"function": "noop", "children": [{"function": "noop"}, 5]}, "children.1"),
        ("time-tickers", {"group": [{"function": "noop", "timeout": -1}]}, "group.0.timeout"),
        ("time-tickers", "[" * 500_000, "detail"),
        ("time-tickers", [], "detail"),
        ("cron-tickers", {"function": "noop"}, "expression"),
        ("cron-tickers", {"function": "noop", "expression": 5}, "expression"),
        (
            "cron-tickers",
            {"function": "noop", "expression": "@daily", "time_zone": "../x"},
            "time_zone",
        ),
        (
            "cron-tickers",
            {"function": "noop", "expression": "@daily", "is_enabled": []},
            "is_enabled",
        ),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_validation_error_names_its_field(api, route, body, field):
    assert list(api("POST", f"{route}/", body, 400)) == [field]
    assert not Job.objects.exists()


def test_an_oversized_body_gets_a_413(api):
    api("POST", "time-tickers/", " " * (16 * 2**20 + 1), 413)


def test_an_action_in_the_wrong_status_gets_a_409(api):
    path = f"time-tickers/{tickers.noop.enqueue().pk}/"
    finish = claim_next_job()

    for method, suffix in (("POST", "retry/"), ("POST", "run-now/"), ("DELETE", ""), ("PATCH", "")):
        api(method, path + suffix, {"priority": 1}, 409)
    finish()
    api("POST", f"{path}cancel/", expected_status=409)
    assert api("POST", f"{path}retry/")["status"] == Status.READY


def test_cron_lifecycle(advance_clock, api):
    cron = api(
        "POST",
        "cron-tickers/",
        {"function": "report", "expression": "@hourly", "overlap": "skip"},
        201,
    )
    path = f"cron-tickers/{cron['id']}/"

    assert api("PUT", path, cron) == cron
    job = api("POST", f"{path}run-now/", expected_status=201)
    api("POST", f"{path}run-now/", expected_status=409)
    assert (
        len(
            api("POST", f"{path}backfill/", {"start": "2030-01-07", "end": "2030-01-07 02:00"}, 201)
        )
        == 3
    )
    run_due()
    assert api("GET", f"occurrences/{job['id']}/")["progress"] == {
        "done": 3,
        "total": 3,
        "message": "Step 3",
    }
    assert (
        "Starting 3 steps" in api("GET", f"occurrences/{job['id']}/attempts/")["results"][0]["log"]
    )
    assert len(api("GET", f"occurrences/?cron={cron['name']}&status=succeeded")["results"]) == 4
    assert api("POST", f"{path}pause/")["next_run_at"] is None
    assert api("GET", f"{path}why/")[0]["cause"] == "paused"
    api("POST", f"{path}reset-to-code/", expected_status=409)
    api("DELETE", path, expected_status=204)


def test_preview_flags_a_clock_change(api):
    body = {"expression": "30 2 * * *", "start_at": "2099-03-28"}

    preview = api("POST", "cron-tickers/preview/", body)

    assert "02:30" in preview["description"]
    assert [(run["at"][5:16], run["is_skipped"]) for run in preview["runs"][:3]] == [
        ("03-28T02:30", False),
        ("03-29T03:00", True),
        ("03-30T02:30", False),
    ]
    assert not CronTicker.objects.exists()


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"SAMPLE_SIZE": 0, "RECENT_ROW_COUNT": 5},
        {"SAMPLE_SIZE": 0, "RECENT_ROW_COUNT": 5, "MAX_SORTED_ROWS": 1},
    ],
    ids=str,
)
def test_filters_and_cursors(advance_clock, api, monkeypatch, sizes):
    for name, size in sizes.items():  # Each set of limits selects a different query strategy.
        monkeypatch.setattr(pagination, name, size)
    old = tickers.echo.using(queue_name="mail", key="k").enqueue()
    run_due()
    advance_clock(hours=1)
    tickers.noop.enqueue_many([{}] * 20)

    for query in (
        "function=echo",
        "queue=mail",
        "key=k",
        "status=failed,succeeded",
        "created_before=2030-01-07T13:30+01:00",
        "finished_after=2030-01-07",
    ):
        assert [job["id"] for job in api("GET", f"time-tickers/?{query}")["results"]] == [
            str(old.pk)
        ]
    page, listed_ids = {"next": "time-tickers/?limit=8"}, []
    while page["next"]:
        page = api("GET", page["next"].rpartition("/ticker/")[2])
        listed_ids += [job["id"] for job in page["results"]]
    assert listed_ids == [str(job.pk) for job in Job.objects.order_by("-pk")]
    for query in ("status=done", "key=%00", "due_after=soon", "cursor=1", "limit=0", "parent=x"):
        assert list(api("GET", f"time-tickers/?{query}", expected_status=400)) == [
            query.partition("=")[0]
        ]


def test_summaries(api):
    tickers.finish_with.enqueue("failed")
    drain_jobs()
    api("GET", "health/", expected_status=503)
    create_live_worker()
    api("POST", "gates/pause/", {"scope": "queue", "name": "default"})
    job = tickers.noop.enqueue()

    stats = api("GET", "stats/")
    assert (stats["counts"]["failed"], stats["backlog"][0]["is_paused"]) == (1, True)
    assert sum(bucket["failed"] for bucket in stats["last_hour"]) == 1
    assert api("GET", "health/")["ok"]
    assert api("GET", "workers/")["results"][0]["is_alive"]
    assert (run_due(), reload_instance(job).status) == ([], Status.READY)
    (remind,) = (item for item in api("GET", "functions/") if item["name"] == "remind")
    assert (remind["schema"]["required"], remind["schema"]["properties"]["order_id"]["format"]) == (
        ["order_id"],
        "uuid",
    )
    api("POST", "time-tickers/", {"function": "remind", "arguments": remind["example"]}, 201)


def test_the_schema_is_valid_and_raises_no_warning(api):
    GENERATOR_STATS.reset()

    validate_schema(api("GET", "schema/"))

    assert not GENERATOR_STATS


def test_list_query_count_is_independent_of_row_count(admin_client, django_assert_max_num_queries):
    tickers.report.enqueue_many([{}] * 30)
    make_cron().run_now()
    run_due()

    with django_assert_max_num_queries(6):
        assert len(call_api(admin_client, "GET", "time-tickers/").json()["results"]) == 30


def test_an_error_in_a_batch_of_one_includes_the_index(api):
    invalid = {"function": "noop", "expression": "often"}

    assert list(api("POST", "cron-tickers/batch/", [invalid], 400)) == ["0.expression"]
    assert list(api("POST", "cron-tickers/", invalid, 400)) == ["expression"]


def test_a_misspelled_function_is_rejected_and_a_stored_one_is_accepted(api):
    Job.objects.create(function="only-new", key="k")
    cancel = "time-tickers/cancel-by-key/"

    assert "noop" in api("POST", cancel, {"function": "nop", "key": "k"}, 400)["function"][0]
    assert list(api("POST", "gates/pause/", {"scope": "function", "name": "nop"}, 400)) == ["name"]
    api("POST", "gates/pause/", {"scope": "function", "name": "only-new"})
    assert api("POST", cancel, {"function": "only-new", "key": "k"}) == {"count": 1}


def test_a_database_that_is_down_gets_a_503(api):
    def raise_connection_error(execute, sql, *args):
        if "django_ticker" in sql:
            raise OperationalError("connection refused")
        return execute(sql, *args)

    with connection.execute_wrapper(raise_connection_error):
        assert "database" in api("GET", "health/", expected_status=503)["detail"]
