"""Every admin page and API route shows a staff user only the models that they may view."""

from datetime import timedelta
from itertools import combinations
from types import SimpleNamespace

import pytest

from django_ticker import clock, group, ticker_function
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.models import Attempt, Job
from tests.project.app import tickers
from tests.support.admin import CRONS, HOME, get_change_url
from tests.support.api import call_api
from tests.support.jobs import MONDAY, claim_next_job, create_live_worker, drain_jobs, make_cron

pytestmark = pytest.mark.django_db

# Text that only rows of problem model contain.
MARKERS = {
    "timeticker": "ticker-only",
    "cronoccurrence": "occurrence-only",
    "cronticker": "cron-only",
    "worker": "worker-only",
    "gate": "gate-only",
}
API_ROUTES = {
    "timeticker": "time-tickers",
    "cronoccurrence": "occurrences",
    "cronticker": "cron-tickers",
    "worker": "workers",
}


@pytest.fixture
def rows(advance_clock):
    @ticker_function("return_group")
    def return_group():
        failing = tickers.finish_with.using(description="ticker-only member").step("failed")
        return group(failing, description="ticker-only group")

    cron = make_cron("@yearly", "return_group", name="cron-only", expect_success_within=60)
    returning_job, failed = cron.run_now(), cron.run_now()
    drain_jobs()
    Job.objects.filter(pk=failed.pk).update_unchecked(
        status="failed", reason="occurrence-only error"
    )
    Job.objects.filter(function="end-as").update_unchecked(reason="ticker-only error")
    Attempt.objects.update(worker="worker-only:1")
    running = [cron.run_now(), tickers.noop.enqueue()]
    claim_next_job(), claim_next_job()
    Job.objects.create(function="noop", parent=running[0])
    ready, scheduled = cron.run_now(), cron.run_now()
    Job.objects.filter_ids([ready.pk]).update_unchecked(queue_name="occurrence-only queue")
    Job.objects.filter_ids([scheduled.pk]).update_unchecked(status="scheduled")
    cron.occurrences.update_unchecked(description="occurrence-only description")
    tickers.noop.using(queue_name="ticker-only queue").enqueue()
    set_gate_paused("queue", "gate-only", True)
    advance_clock(minutes=10)
    worker = create_live_worker(hostname="worker-only", queues=["default"])
    for job, name in zip(running, ["occurrence-only", "ticker-only"], strict=True):
        Job.objects.filter(pk=job.pk).update_unchecked(
            worker_id=worker.pk, function=f"{name}-function"
        )
    return SimpleNamespace(cron=cron, worker=worker, returning_job=returning_job)


def list_urls(rows):
    by_model = {
        "timeticker": Job.objects.filter(origin=""),
        "cronoccurrence": Job.objects.exclude(origin=""),
        "cronticker": [rows.cron],
        "worker": [rows.worker],
    }
    yield from (HOME, "/metrics/", *(f"{HOME}{model}/" for model in MARKERS))
    for route in ("stats", "health", "gates", "functions", *API_ROUTES.values()):
        yield f"/api/ticker/{route}/"
    for model, instances in by_model.items():
        for instance in instances:
            yield f"{HOME}{model}/{instance.pk}/change/"
            for suffix in ("", "why/", "attempts/"):
                yield f"/api/ticker/{API_ROUTES[model]}/{instance.pk}/{suffix}"
    for model in ("timeticker", "cronoccurrence"):
        yield f"{HOME}{model}/?cron_ticker={rows.cron.pk}"
        for job in (rows.returning_job, rows.returning_job.children.get()):
            yield f"{HOME}{model}/?group_id={job.pk}"


@pytest.mark.parametrize(
    "models", [*combinations(MARKERS, 1), *combinations(MARKERS, 4)], ids="+".join
)
def test_a_user_sees_exactly_the_models_that_they_may_view(log_in, rows, models):
    client = log_in(*(f"view_{model}" for model in models))
    urls_by_model = {}
    for url in list_urls(rows):
        # The list of queues to pause names every queue that has a ready job.
        text = client.get(url).text
        visible = ["gate"] if url == f"{HOME}gate/" else MARKERS
        urls_by_model |= {model: url for model in visible if MARKERS[model] in text}

    assert urls_by_model.keys() == set(models), urls_by_model


def test_health_stays_unhealthy_when_the_details_are_hidden(log_in, rows):
    client = log_in("view_worker")

    response = call_api(client, "GET", "health/")

    assert response.status_code == 503
    assert [(problem["code"], problem["subject"]) for problem in response.json()["problems"]] == [
        ("backlog", ""),
        ("cron-overdue", ""),
        ("unserved-queue", ""),
    ]
    assert "No problems found" not in client.get(HOME).text


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        (["timeticker", "cronoccurrence"], 3),
        (["timeticker"], 2),
        (["cronoccurrence"], 1),
        (["cronticker", "worker"], 0),
    ],
)
def test_statistics_count_only_visible_jobs(log_in, models, expected):
    make_cron("@yearly").run_now()
    tickers.noop.enqueue_many([{}, {}])
    drain_jobs()
    client = log_in(*(f"view_{model}" for model in models))

    body = call_api(client, "GET", "stats/").json()

    assert body["counts"]["succeeded"] == expected
    assert sum(bucket["succeeded"] for bucket in body["last_hour"]) == expected
    charts = client.get(HOME).context.get("charts") or []
    assert [chart.succeeded for chart in charts] == ([expected] * 2 if expected else [])


def test_outcome_strips_need_the_permission_to_view_occurrences(log_in, rows):
    for url in (CRONS, get_change_url(rows.cron)):
        assert "cronoccurrence/" not in log_in("view_cronticker").get(url).text
        page = log_in("view_cronticker", "view_cronoccurrence").get(url).text
        assert f"cronoccurrence/{rows.returning_job.pk}/" in page


def test_the_permission_to_view_occurrences_does_not_list_functions(log_in):
    client = log_in("view_cronoccurrence")

    assert "pass-on" not in client.get(f"{HOME}cronoccurrence/").text
    assert client.get(f"{HOME}cronoccurrence/function/?name=echo").status_code == 403


@pytest.mark.parametrize("is_visible", [True, False])
@pytest.mark.parametrize("route", ["run-now", "backfill"])
def test_a_crons_actions_describe_only_visible_occurrences(
    log_in, advance_clock, route, is_visible
):
    cron = make_cron("@hourly", "echo", arguments={"value": "argument"})
    client = log_in("change_cronticker", *["view_cronoccurrence"] * is_visible)
    period = {"start": str(MONDAY - timedelta(hours=1)), "end": str(clock.now())}

    response = call_api(client, "POST", f"cron-tickers/{cron.pk}/{route}/", period)

    assert str(cron.occurrences.get().pk) in response.text
    assert ('"argument"' in response.text) == is_visible
