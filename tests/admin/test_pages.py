import re

import pytest
from django.db import connection, connections
from django.db.backends.dummy.base import DatabaseWrapper
from django.test.utils import CaptureQueriesContext

from django_ticker import group, ticker_function
from django_ticker.models import Attempt, CronTicker, Gate, Job, TimeTicker
from tests.project.app import tickers
from tests.support.admin import CRONS, HOME, JOBS, get_change_url
from tests.support.jobs import claim_next_job, create_live_worker, drain_jobs, make_cron

pytestmark = pytest.mark.django_db


MARKUP = "<script>alert(1)</script>"
MODELS = ("timeticker", "cronticker", "cronoccurrence", "worker", "gate")


@pytest.fixture
def page_urls():
    """URLs of every page type, with markup in every user-controlled field."""

    @ticker_function(MARKUP)
    def emit_markup(text):
        """<script>alert(1)</script>"""
        tickers.logger.warning(text)
        tickers.get_context().progress(1, 2, text)
        raise ValueError(text)

    options = {"description": MARKUP, "queue_name": MARKUP}
    root = (
        emit_markup.using(key=MARKUP, **options)
        .step(MARKUP)
        .with_child(group(tickers.echo.step(MARKUP)), "on_failure")
        .enqueue()
    )
    cron = make_cron("@yearly", MARKUP, name=MARKUP, arguments={"text": MARKUP}, **options)
    occurrence = cron.run_now()
    drain_jobs()
    pending = emit_markup.using(**options).enqueue(MARKUP)
    rows = [
        *TimeTicker.objects.all(),
        cron,
        occurrence,
        pending,
        create_live_worker(hostname=MARKUP, queues=[MARKUP]),
    ]
    lists = [f"{HOME}{model}/" for model in MODELS]
    filtered = [
        f"{JOBS}?{query}"
        for query in (f"q={MARKUP}", f"function={MARKUP}x", f"group_id={root.pk}", "hours=1")
    ]
    return [
        HOME,
        *lists,
        *filtered,
        *map(get_change_url, rows),
        f"{JOBS}function/?name={MARKUP}",
        f"{CRONS}preview/?expression={MARKUP}",
    ]


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("site", ["/admin/", "/custom/"])
def test_every_page_escapes_markup(admin_client, page_urls, site, settings, use_tz):
    settings.USE_TZ = use_tz
    for url in [*page_urls, f"{JOBS}add/", f"{CRONS}add/"]:
        response = admin_client.get(url.replace("/admin/", site))

        assert response.status_code == 200, url
        assert "<script>alert" not in response.text, url
        assert site == "/admin/" or 'href="/admin/' not in response.text, url


def test_a_view_only_user_can_change_nothing(log_in, page_urls):
    client = log_in(*(f"view_{model}" for model in MODELS))
    for url in page_urls:
        response = client.get(url)
        assert response.status_code == 200
        assert not re.search(r'name="(_save|action|CHANGE_FORM-action)"', response.text), url

    def dump_rows():
        return [list(model.objects.order_by("pk").values()) for model in (Job, CronTicker, Gate)]

    before = dump_rows()
    for row in [
        *TimeTicker.objects.all(),
        *CronTicker.objects.all(),
        *CronTicker.objects.get().occurrences.all(),
        *Gate.objects.all()[:1],
    ]:
        for action in (
            "cancel",
            "retry",
            "run_now",
            "run_cron_now",
            "pause",
            "backfill",
            "delete_selected",
        ):
            data = {"_selected_action": row.pk, "confirmed": "yes", "description": "x"}
            client.post(f"{HOME}{row._meta.model_name}/", data | {"action": action})
            assert (
                client.post(get_change_url(row), data | {"CHANGE_FORM-action": action}).status_code
                == 403
            )
        assert (
            client.post(
                get_change_url(row).replace("change", "delete"), {"post": "yes"}
            ).status_code
            == 403
        )
    assert client.post(f"{JOBS}add/", {"function": "noop"}).status_code == 403
    assert dump_rows() == before


def test_the_overview_respects_view_permissions(log_in, admin_client):
    make_cron("@yearly", "end-as", name="secret-cron", arguments={"outcome": "failed"}).run_now()
    drain_jobs()

    assert "Cron secret-cron is failing" in admin_client.get(HOME).text
    page = log_in("view_worker").get(HOME).text
    assert ("No worker is alive" in page, "secret-cron" in page, "It broke" in page) == (
        True,
        False,
        False,
    )


def test_a_group_is_one_node(admin_client):
    root = group(tickers.echo.step() for _ in range(500)).with_child(tickers.noop.step()).enqueue()
    claim_next_job()()

    response = admin_client.get(get_change_url(root))

    assert [node.counts for node in response.context["nodes"]] == [
        {"ready": 499, "succeeded": 1},
        {},
    ]


@pytest.mark.parametrize(
    "query", ["status=%00", "q=%00", "cron_ticker=x", "hours=1e9", "p=999", "o=3", "id=x"]
)
def test_a_malformed_query_string_causes_no_server_error(admin_client, query):
    tickers.noop.enqueue()

    assert admin_client.get(f"{JOBS}?{query}", follow=True).status_code == 200


def test_queries_do_not_grow_with_the_rows_shown(admin_client):
    def count_queries():
        for _ in range(6):
            make_cron("@yearly", "end-as", arguments={"outcome": "failed"}).run_now()
            tickers.report.step().with_child(tickers.noop.using(run_after=60).step()).enqueue()
            drain_jobs()
            tickers.noop.enqueue()
            claim_next_job()
            create_live_worker()
        admin_client.get(f"{HOME}gate/")
        with CaptureQueriesContext(connection) as queries:
            for url in (HOME, *(f"{HOME}{model}/" for model in MODELS)):
                admin_client.get(url)
        return len(queries)

    assert count_queries() == count_queries()
    assert Attempt.objects.count() == 24


class NoReplicaRouter:
    def db_for_read(self, model, **hints):
        return "nowhere" if model._meta.app_label == "django_ticker" else None


def test_nothing_is_read_from_a_replica(settings, admin_client, request, monkeypatch):
    broken = DatabaseWrapper(connection.settings_dict, "nowhere")
    monkeypatch.setattr(connections._connections, "nowhere", broken, raising=False)
    settings.DATABASE_ROUTERS = [NoReplicaRouter()]
    routes = ("time-tickers", "cron-tickers", "occurrences", "workers", "stats")

    for url in [
        *request.getfixturevalue("page_urls"),
        *(f"/api/ticker/{route}/" for route in routes),
    ]:
        assert admin_client.get(url).status_code == 200, url
