"""An occurrence includes the work that it returns."""

import json
from datetime import timedelta
from io import StringIO
from itertools import pairwise

import pytest
from django.conf import settings as django_settings
from django.core.management import call_command

from django_ticker import Status, clock, group
from django_ticker.contrib.prometheus import TickerCollector
from django_ticker.db import get_dialect
from django_ticker.db.types import to_row
from django_ticker.jobs.claim import poll_jobs
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.jobs.overlap import advance_overlap_queues, read_overlap_states
from django_ticker.jobs.results import get_cron_info
from django_ticker.jobs.retention import prune_history
from django_ticker.models import CronTicker, Job
from django_ticker.monitoring.diagnostics import explain_ticker
from django_ticker.monitoring.health import check_health, find_failing_crons
from django_ticker.monitoring.statistics import get_latest_occurrences, select_last_outcome
from django_ticker.operations import ACTIONS
from django_ticker.scheduling.overdue import update_overdue_crons
from django_ticker.testing import virtual_time
from tests.project.app.pipelines import pipeline
from tests.support import event_log
from tests.support.admin import CRONS, HOME, get_change_url
from tests.support.api import call_api
from tests.support.jobs import (
    MONDAY,
    claim_next_job,
    create_live_worker,
    drain_jobs,
    get_history,
    make_cron,
    reload_instance,
)
from tests.support.read_cost import measure_read_cost
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db

nested = pytest.mark.parametrize("depth", [0, 2])


def create_cron(depth=0, expression="* * * * *", **fields):
    return make_cron(expression, "pipeline", arguments={"depth": depth}, **fields)


def set_work_paused(is_paused):
    set_gate_paused("queue", "etl", is_paused)


def run_occurrence(cron):
    job = cron.run_now()
    drain_jobs()
    return reload_instance(job)


def get_load_job(job):
    return job.descendants().filter(function="load").latest("pk")


def read_last_outcome():
    call_command("ticker", "list", "--json", stdout=(output := StringIO()))
    rows = json.loads(output.getvalue())
    return next(row["last_outcome"] for row in rows if row["function"] == "pipeline")


def read_last_success_metric():
    (family,) = (each for each in TickerCollector().collect() if "last_success" in each.name)
    return [sample.value for sample in family.samples]


@nested
@pytest.mark.parametrize(
    ("overlap", "during", "after"),
    [
        ("allow", ["succeeded"] * 3, ["succeeded"] * 3),
        ("skip", ["succeeded", "overlap", "overlap"], ["succeeded", "overlap", "overlap"]),
        ("wait", ["succeeded", "waiting", "overlap"], ["succeeded", "succeeded", "overlap"]),
    ],
)
def test_overlap_waits_for_returned_work(advance_clock, depth, overlap, during, after):
    cron = create_cron(depth, overlap=overlap)
    set_work_paused(True)
    for _ in range(3):
        advance_clock(minutes=1)
        drain_jobs()

    assert [status for _, status in get_history(cron)] == during
    assert not poll_jobs(clock.now()).has_unblocked_cron
    set_work_paused(False)
    drain_jobs()
    assert [status for _, status in get_history(cron)] == after
    assert not Job.objects.exclude(active_cron_id=None).exists()
    assert cron.run_now().status == Status.READY


@nested
@pytest.mark.parametrize("source", ["catchup", "backfill"])
def test_past_slots_run_one_at_a_time_with_their_work(advance_clock, depth, source):
    cron = create_cron(depth, "@hourly", catchup="all")
    if source == "catchup":
        advance_clock(hours=3, minutes=10)
    else:
        cron.backfill(MONDAY - timedelta(hours=3), MONDAY)

    functions = [job.function for job in drain_jobs()]

    assert functions == [*["pipeline"] * (depth + 1), "extract", "load"] * 3


def test_under_allow_a_backfill_does_not_wait_for_an_ordinary_occurrences_work(advance_clock):
    cron = create_cron(expression="@hourly")
    set_work_paused(True)
    run_occurrence(cron)

    jobs = cron.backfill(MONDAY - timedelta(hours=2), MONDAY)

    assert [job.status for job in jobs] == [Status.READY, Status.WAITING]


@pytest.mark.parametrize(("overlap", "status"), [("skip", "skipped"), ("wait", "waiting")])
def test_run_now_and_retry_wait_for_returned_work(overlap, status):
    cron = create_cron(expression="@yearly", overlap=overlap)
    earlier = run_occurrence(cron)
    set_work_paused(True)
    run_occurrence(cron)

    assert cron.run_now().status == status
    assert earlier.retry() == (overlap == "wait")
    assert drain_jobs() == []


@nested
@pytest.mark.parametrize("overlap", ["skip", "wait"])
@pytest.mark.parametrize("target", ["member", "group"])
def test_a_retry_of_old_work_respects_the_overlap_policy(depth, overlap, target):
    cron = create_cron(depth, "@yearly", overlap=overlap)
    old = run_occurrence(cron)
    old_work = get_load_job(old) if target == "member" else old.children.get()
    set_work_paused(True)
    current = run_occurrence(cron)

    assert not old_work.retry()
    assert current.cancel()
    assert old_work.retry()
    assert cron.run_now().status == {"skip": Status.SKIPPED, "wait": Status.WAITING}[overlap]
    assert drain_jobs() == []


def test_a_member_of_the_work_in_progress_can_be_retried():
    cron = make_cron("@yearly", "fan-out", arguments={"outcomes": ["failed", "a"]}, overlap="skip")
    cron.run_now()
    claim_next_job()()
    claim_next_job()()

    assert Job.objects.get(status=Status.FAILED).retry()


def test_one_batch_reopens_one_occurrence_of_a_locked_cron():
    cron = create_cron(expression="@yearly", overlap="wait")
    loads = [get_load_job(run_occurrence(cron)).pk for _ in range(3)]

    assert len(ACTIONS["retry"](loads, clock.now())) == 1
    assert Job.objects.filter(status=Status.READY).count() == 1


@nested
def test_a_member_of_superseded_work_blocks_the_cron_but_not_its_outcome(depth):
    cron = create_cron(depth, "@yearly", overlap="skip")
    job = run_occurrence(cron)
    superseded_load = get_load_job(job)
    job.retry()
    assert not superseded_load.retry()
    drain_jobs()
    event_log.open_gate("warehouse")

    assert superseded_load.retry()
    assert (cron.run_now().reason, job.retry()) == ("overlap", False)
    drain_jobs()
    assert get_latest_occurrences([cron.pk], 2)[cron.pk][0].outcome == Status.FAILED


def test_work_that_an_old_worker_ended_without_clearing_its_link_blocks_nothing():
    cron = create_cron(expression="@yearly", overlap="skip")
    run_occurrence(cron).children.update_unchecked(active_cron_id=cron.pk)

    assert cron.run_now().status == Status.READY


@nested
def test_retry_does_not_duplicate_unfinished_returned_work(depth):
    job = pipeline.enqueue(depth)
    set_work_paused(True)
    drain_jobs()

    assert not any(each.retry() for each in Job.objects.filter(function="pipeline"))
    set_work_paused(False)
    assert [each.function for each in drain_jobs()] == ["extract", "load"]
    assert job.retry()


@nested
def test_retrying_a_job_together_with_its_work_runs_the_work_once(depth):
    pipeline.enqueue(depth)
    drain_jobs()

    ACTIONS["retry"](list(Job.objects.values_list("pk", flat=True)), clock.now())

    assert [job.function for job in drain_jobs()] == [
        *["pipeline"] * (depth + 1),
        "extract",
        "load",
    ]


def test_superseded_work_does_not_count_in_the_enclosing_group():
    root = group(pipeline.step()).enqueue()
    drain_jobs()
    root.children.get().retry()
    drain_jobs()
    event_log.open_gate("warehouse")

    assert root.retry()

    assert [job.function for job in drain_jobs()] == ["load"]
    assert reload_instance(root).status == Status.SUCCEEDED


@nested
def test_the_last_outcome_and_success_follow_returned_work(advance_clock, depth):
    cron = create_cron(depth, "@yearly")
    job = run_occurrence(cron)
    assert (job.status, read_last_outcome(), read_last_success_metric()) == (
        "succeeded",
        "failed",
        [],
    )
    assert [problem.subject for problem in find_failing_crons(clock.now())] == [cron.name]
    assert "The warehouse is down." in dict(explain_ticker(cron))["failed"]

    event_log.open_gate("warehouse")
    get_load_job(job).retry()
    assert (read_last_outcome(), read_last_success_metric()) == (None, [])
    assert "is unfinished" in dict(explain_ticker(cron))["running"]

    advance_clock(seconds=60)
    drain_jobs()
    assert (read_last_outcome(), read_last_success_metric()) == (
        "succeeded",
        [clock.get_timestamp()],
    )
    assert find_failing_crons(clock.now()) == []


def test_why_names_unfinished_work_behind_many_skipped_slots(advance_clock):
    cron = create_cron(overlap="skip")
    set_work_paused(True)
    for _ in range(12):
        advance_clock(minutes=1)
        drain_jobs()

    assert (
        "13:01:00 CET: Its function succeeded, and the work"
        in dict(explain_ticker(cron))["running"]
    )


def test_previous_success_stays_before_work_that_failed(advance_clock):
    create_cron(time_zone="UTC")
    event_log.open_gate("warehouse")
    for _ in range(3):
        advance_clock(minutes=1)
        drain_jobs()
        (event_log.get_directory() / "warehouse").unlink(missing_ok=True)

    assert event_log.get_labels("pipeline") == [None, *["2030-01-07 12:01:00+00:00"] * 2]


@pytest.mark.parametrize("use_tz", [True, False])
def test_overdue_detection_follows_returned_work(captured_signals, settings, use_tz):
    settings.USE_TZ = use_tz
    with virtual_time(MONDAY, raise_errors=False) as time:
        cron = create_cron(1, "*/10 * * * *", expect_success_within=1800)
        time.advance(timedelta(hours=1))
        assert "cron-overdue" in [problem.code for problem in check_health().problems]
        assert [name for name, _ in captured_signals if name.startswith("cron")] == ["cron_overdue"]

        event_log.open_gate("warehouse")
        assert get_load_job(cron.occurrences.order_by("-scheduled_for")[2]).retry()
        time.advance(timedelta(seconds=10))

    alerts = [name for name, _ in captured_signals if name.startswith("cron")]
    assert alerts == ["cron_overdue", "cron_recovered"]


def test_pruning_keeps_the_last_occurrence_whose_work_succeeded(advance_clock):
    cron = create_cron(expression="0 0 29 2 *")
    event_log.open_gate("warehouse")
    success = run_occurrence(cron)
    (event_log.get_directory() / "warehouse").unlink()
    for _ in range(12):
        run_occurrence(cron)
    advance_clock(days=100)

    list(prune_history(clock.now()))

    assert cron.occurrences.count() == 11
    assert cron.occurrences.earliest("scheduled_for") == success


def test_the_admin_and_the_api_show_the_outcome(admin_client):
    cron = create_cron(expression="@yearly")
    job = run_occurrence(cron)

    assert f'{job.pk}/change/" class="ticker-failed"' in admin_client.get(CRONS).text
    assert "ticker-badge ticker-failed" in admin_client.get(f"{HOME}cronoccurrence/").text
    assert f"Cron {cron} is failing" in admin_client.get(HOME).text
    (listed,) = call_api(admin_client, "GET", "occurrences/").json()["results"]
    assert (listed["status"], listed["outcome"]) == ("succeeded", "failed")

    get_load_job(job).retry()
    page = admin_client.get(get_change_url(job))
    assert [name for name, _ in page.context["buttons"]] == ["cancel"]
    assert 'id="ticker-outcome"><span class="ticker-badge ticker-running"' in page.text
    assert call_api(admin_client, "GET", f"occurrences/{job.pk}/").json()["outcome"] == "running"
    assert call_api(admin_client, "POST", f"occurrences/{job.pk}/retry/").status_code == 409


def insert_history(cron, count, status):
    """Occurrences before the cron's oldest, whose returned work has `status`."""
    oldest = cron.occurrences.earliest("scheduled_for").scheduled_for
    slots = [oldest - timedelta(minutes=index + 1) for index in range(count)]
    shared = {"function": "pipeline", "status": Status.SUCCEEDED, "has_children": True}
    jobs = [
        Job(cron_ticker=cron, origin="slot", scheduled_for=slot, finished_at=slot, **shared)
        for slot in slots
    ]
    work = [
        Job(parent=job, root_id=job.pk, kind="returned", status=status, finished_at=job.finished_at)
        for job in jobs
    ]
    get_dialect().insert(Job, {}, list(map(to_row, jobs + work)))


@pytest.mark.parametrize("status", ["succeeded", "failed"])
def test_reads_do_not_grow_with_history_or_waiting_jobs(advance_clock, status):
    cron = create_cron(expression="@yearly", overlap="wait", expect_success_within=600)
    set_work_paused(True)
    job = run_occurrence(cron)
    cron.run_now()
    create_live_worker()
    insert_history(cron, 20, status)
    advance_clock(minutes=20)
    update_overdue_crons(clock.now())
    assert reload_instance(cron).overdue_since

    def run_reads():
        assert not poll_jobs(clock.now()).has_unblocked_cron
        assert advance_overlap_queues(clock.now()) == 0
        assert read_overlap_states([cron.pk]) == {cron.pk: (True, True)}
        assert list(CronTicker.objects.values_list(select_last_outcome())) == [(status,)]
        if status == "succeeded":  # Otherwise the last success lies beyond all of the failures.
            update_overdue_crons(clock.now())
            assert get_cron_info(job.pk).previous_success

    baseline = measure_read_cost(run_reads)
    insert_history(cron, 3000, status)
    group(pipeline.step() for _ in range(3000)).enqueue().children.update_unchecked(
        status=Status.WAITING
    )

    assert measure_read_cost(run_reads) < baseline + 500


def test_a_real_worker_runs_a_failing_locked_pipeline_one_at_a_time(workers, tmp_path):
    (tmp_path / "etl").mkdir()
    (tmp_path / "etl" / "__init__.py").touch()
    (tmp_path / "etl" / "tickers.py").write_text(
        "import tests.project.app.pipelines\n"
        "from django.dispatch import receiver\n"
        "from django_ticker import signals\n"
        "from tests.support import event_log\n"
        "@receiver(signals.cron_overdue)\n"
        "def record(cron_ticker, **kwargs):\n"
        "    event_log.write_event('overdue', label=cron_ticker.name)\n"
    )
    cron = create_cron(expression="* * * * * *", overlap="skip", expect_success_within=2)
    set_work_paused(True)
    workers.start(INSTALLED_APPS=[*django_settings.INSTALLED_APPS, "etl"])

    def count_skipped_during_work():
        work = Job.objects.get(kind="returned")
        return cron.occurrences.filter(reason="overlap", scheduled_for__gt=work.created_at).count()

    wait_until(lambda: count_skipped_during_work() >= 2)
    set_work_paused(False)
    wait_until(lambda: Job.objects.filter(function="load", status=Status.FAILED).count() >= 3)
    assert wait_until(lambda: event_log.get_labels("overdue")) == [cron.name]
    assert "cron-overdue" in [problem.code for problem in check_health().problems]
    workers.started[0].stop()

    work = Job.objects.filter(kind="returned").select_related("parent").order_by("created_at")
    assert all(later.parent.started_at >= earlier.finished_at for earlier, later in pairwise(work))
    assert set(event_log.get_labels("pipeline")) == {None}
    assert read_last_outcome() in ("failed", "skipped")
    assert read_last_success_metric() == []
