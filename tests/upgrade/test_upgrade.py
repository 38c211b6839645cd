"""A database that 0.1.0 filled, under the current migrations and code."""

import io
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection

from django_ticker.models import CronTicker, Job, Worker
from tests.support.waiting import wait_until
from tests.support.workers import run_command
from tests.upgrade import tables
from tests.upgrade.capture import DATABASE, PROJECT_SETTINGS

RELEASE = Path(__file__).parent / "0.1.0"
CAPTURED = RELEASE / DATABASE
TABLES = json.loads((CAPTURED / "rows.json").read_text())
UNFINISHED = ("waiting", "scheduled", "ready", "running")

# By description: the status that 0.1.0 stored, the final status, and the return value.
EXPECTED_JOBS = {
    "failed": ("failed", "failed", None),
    "skipped": ("skipped", "skipped", None),
    "cancelled": ("cancelled", "cancelled", None),
    "ready": ("ready", "succeeded", "ready"),
    "retry pending": ("scheduled", "succeeded", 1),
    "unique for": ("succeeded", "succeeded", 1),
    "key held": ("scheduled", "succeeded", 7),
    "running": ("running", "succeeded", "finished"),
    "cancel requested": ("running", "cancelled", None),
    "running at most once": ("running", "failed", None),
    "concurrency limited": ("scheduled", "succeeded", "finished"),
    "rate limited": ("ready", "succeeded", 1),
    "function paused": ("ready", "succeeded", "resumed"),
    "queue paused": ("ready", "succeeded", "resumed"),
    "chain step": ("ready", "succeeded", 2),
    "chain end": ("waiting", "succeeded", 2),
    "on failure": ("waiting", "skipped", None),
    "after group": ("waiting", "succeeded", ["a", "b"]),
    "after returned work": ("waiting", "succeeded", [1, 2]),
    "typed": ("ready", "succeeded", ["UUID", "1.10"]),
    "variadic": ("ready", "succeeded", [1, 2, [3, 4], 5, {"extra": 6}]),
    "variadic by name": ("ready", "succeeded", [1, 2, [], None, {}]),
}
VALUE = {"text": "Café 😀 \"'\\%s", "numbers": [2**63, 0.1, 1e30], "nested": {"none": None}}
EXPECTED_JOBS["succeeded"] = ("succeeded", "succeeded", VALUE)
EXPECTED_JOBS["scheduled"] = ("scheduled", "succeeded", VALUE)

ENQUEUE_WITH_KEYS = """
import tickers
print(tickers.echo.using(key="order-7").enqueue().description)
print(tickers.echo.using(key="once").enqueue().description)
print(tickers.echo.using(key="released", description="new").enqueue().description)
"""


@pytest.fixture
def run_project_command(empty_database, tmp_path):
    """Points this process at a blank database, and runs the captured project's commands on it."""
    shutil.copy(RELEASE / "tickers.py", tmp_path)
    original_name = connection.settings_dict["NAME"]
    connection.close()
    connection.settings_dict.update(empty_database.settings)
    yield partial(run_command, tmp_path, **PROJECT_SETTINGS)
    connection.close()
    connection.settings_dict["NAME"] = original_name


def get_job(description):
    return Job.objects.get(description=description)


def check_returned_work_is_linked():
    linked = Job.objects.filter(active_cron_id__isnull=False)
    cron = CronTicker.objects.get(name="etl")
    assert list(linked.values_list("kind", "parent__cron_ticker", "active_cron_id")) == [
        ("returned", cron.pk, cron.pk)
    ]


def check_permissions():
    assert User.objects.get(username="operator").get_all_permissions() == {
        *(f"django_ticker.{action}_cronticker" for action in ("add", "change", "delete", "view")),
        "django_ticker.change_gate",
        "django_ticker.view_worker",
    }


def check_jobs_finish(run_project_command, workers):
    stored = dict(Job.objects.values_list("description", "status"))
    unfinished = Job.objects.filter(
        pk__in=list(Job.objects.values_list("pk", flat=True)), status__in=UNFINISHED
    )
    slots = Job.objects.filter(cron_ticker__name="run-time", status="succeeded")
    slot_count, dead_worker = slots.count(), Worker.objects.get()
    holders = run_project_command("shell", "-v0", "-c", ENQUEUE_WITH_KEYS).stdout.splitlines()
    assert holders == ["key held", "unique for", "new"]

    worker = workers.start(**PROJECT_SETTINGS)
    wait_until(lambda: get_job("running").is_finished and get_job("ready").is_finished, timeout=60)
    assert get_job("queue paused").status == get_job("function paused").status == "ready"
    run_project_command("ticker", "resume", "--queue=paused", "--function=paused-function")
    for job in unfinished.filter(status="scheduled"):
        job.run_now()
    wait_until(lambda: not unfinished.exists() and slots.count() > slot_count, timeout=60)
    worker.stop()

    jobs = Job.objects.filter(description__in=EXPECTED_JOBS)
    assert {
        job.description: (stored[job.description], job.status, job.return_value) for job in jobs
    } == EXPECTED_JOBS
    assert sorted(job.return_value for job in Job.objects.filter(function="tickers.add")) == [3, 7]
    assert {job.status for job in Job.objects.exclude(kind="")} == {"succeeded"}
    assert not Job.objects.filter(worker_id=dead_worker.pk, status="running")
    crons = {cron.name: cron for cron in CronTicker.objects.all()}
    assert (crons["edited"].expression, crons["edited"].priority) == ("30 4 * * MON", 5)
    assert not crons["paused"].is_enabled
    assert not any(cron.error for cron in crons.values())


def test_the_first_migration_creates_the_released_schema(transactional_db):
    output = call_command("sqlmigrate", "django_ticker", "0001", stdout=io.StringIO())

    expected = (CAPTURED / "schema.sql").read_text().splitlines()
    assert sorted(tables.parse_statements(output)) == sorted(expected)


def test_migrated_rows_keep_their_values_and_the_jobs_finish(run_project_command, workers):
    run_project_command("migrate", "auth")
    run_project_command("migrate", "django_ticker", "0001")
    assert tables.get_columns() == {name: table["columns"] for name, table in TABLES.items()}
    tables.replace_rows(TABLES)

    run_project_command("migrate")

    for name, table in TABLES.items():
        rows = tables.read_rows(name, table["columns"])
        if name in ("auth_permission", "django_content_type"):  # A new model adds rows to these.
            rows = [row for row in rows if row in table["rows"]]
        assert rows == table["rows"], name
    check_returned_work_is_linked()
    check_permissions()
    check_jobs_finish(run_project_command, workers)


def test_the_released_inserts_fit_the_latest_schema(transactional_db):
    """A 0.1.0 process keeps writing between `migrate` and its own restart."""
    released = {name: table for name, table in TABLES.items() if name.startswith("django_ticker")}

    tables.replace_rows(released)
    get_job("ready").delete()
    with connection.cursor() as cursor:
        cursor.execute((CAPTURED / "enqueue.sql").read_text())

    assert Job.objects.count() == len(released["django_ticker_job"]["rows"])
    assert get_job("ready").arguments == {"value": "ready"}


def test_a_released_dump_loads_and_the_jobs_finish(run_project_command, workers):
    run_project_command("migrate")

    run_project_command("loaddata", RELEASE / "dump.jsonl")

    check_returned_work_is_linked()
    check_permissions()
    check_jobs_finish(run_project_command, workers)


def test_returned_work_is_linked_when_it_loads_before_its_occurrence(db, tmp_path):
    lines = (RELEASE / "dump.jsonl").read_text().splitlines()
    ticker_lines = [
        line for line in lines if json.loads(line)["model"].startswith("django_ticker.")
    ]
    (path := tmp_path / "reversed.jsonl").write_text("\n".join(reversed(ticker_lines)))

    call_command("loaddata", path, verbosity=0)

    check_returned_work_is_linked()
